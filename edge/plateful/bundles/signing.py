"""Ed25519 (RFC 8032) keys, and the signatures of bundles and catalog files.

The signature is in the ZIP file's comment, and covers every byte before it. A device therefore
verifies a file before any parser reads it, and detects a change to any bit.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from plateful.errors import BadKey, BadSignature, Unsigned, UntrustedKey
from plateful.system.files import create_new_file, write_file_atomically

_TRAILER_PREFIX = b"plateful-signature-1 "
_TRAILER_PATTERN = re.compile(_TRAILER_PREFIX + rb"([0-9a-f]{64}) ([0-9a-f]{128})")
_PUBLIC_KEY_HEX_LENGTH = 64
_SIGNATURE_HEX_LENGTH = 128
_TRAILER_BYTES = len(_TRAILER_PREFIX) + _PUBLIC_KEY_HEX_LENGTH + len(b" ") + _SIGNATURE_HEX_LENGTH
_MAX_KEY_FILE_BYTES = 1 << 16
"""Far above a PEM key's size; it bounds the read when the path names another kind of file."""
_READ_CHUNK_BYTES = 1 << 20


def generate_key_pair(private_key_path: Path, public_key_path: Path) -> None:
    """Write a new key pair as two PEM files, neither of which may exist."""
    key = Ed25519PrivateKey.generate()
    private_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public_pem = key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    create_new_file(private_key_path, private_pem)
    create_new_file(public_key_path, public_pem, 0o644)


def _load_key(path: Path, is_private: bool) -> object:
    """Return the key in the PEM file at `path`, or None if it cannot be parsed."""
    try:
        with path.open("rb") as file:
            pem = file.read(_MAX_KEY_FILE_BYTES)
        return (
            serialization.load_pem_private_key(pem, None)
            if is_private
            else serialization.load_pem_public_key(pem)
        )
    except OSError as error:
        raise BadKey(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None


def load_trusted_keys(key_paths: Iterable[Path]) -> set[bytes]:
    """Return the raw public keys in `key_paths`: key files, or directories of `.pub` files."""
    keys = set()
    for key_path in key_paths:
        for path in key_path.glob("[!.]*.[pP][uU][bB]") if key_path.is_dir() else [key_path]:
            if not isinstance(key := _load_key(path, is_private=False), Ed25519PublicKey):
                raise BadKey(f"{path} is not a public key (NAME.pub) from `plateful keygen`")
            keys.add(key.public_bytes_raw())
    return keys


@contextmanager
def write_signed_file(
    path: Path, private_key_path: Path, mode: int = 0o666
) -> Iterator[tuple[IO[bytes], bytes]]:
    """Yield a file and the ZIP comment that must end it. On exit, sign it and replace `path`."""
    if not isinstance(key := _load_key(private_key_path, is_private=True), Ed25519PrivateKey):
        raise BadKey(f"{private_key_path} is not a private key (NAME.key) from `plateful keygen`")
    unsigned_trailer = _TRAILER_PREFIX + key.public_key().public_bytes_raw().hex().encode() + b" "
    with write_file_atomically(path, mode) as file:
        yield file, unsigned_trailer.ljust(_TRAILER_BYTES)
        signature = key.sign(_compute_signed_message(file))
        file.seek(-_SIGNATURE_HEX_LENGTH, os.SEEK_END)
        file.write(signature.hex().encode())


def sign_bundle(path: Path, private_key_path: Path, release: int) -> None:
    """Set the bundle's release number and sign it in place, replacing any earlier signature."""
    from plateful.bundles.bundle import copy_bundle, read_bundle  # It loads NumPy.

    with write_signed_file(path, private_key_path) as (file, comment):
        bundle = read_bundle(path)
        manifest = replace(bundle.manifest, release=release)  # Validates the number.
        copy_bundle(bundle, file, manifest.release, comment=comment)


def check_key_is_trusted(key: bytes, trusted_keys: set[bytes]) -> None:
    """Raise `UntrustedKey` unless the raw public `key` is one of `trusted_keys`."""
    if key not in trusted_keys:
        raise UntrustedKey(f"this device does not trust the file's signing key {key[:32].hex()}")


def verify_signature(path: Path, trusted_keys: set[bytes] | None) -> bytes:
    """Return the key of the file's valid signature, which must be one of `trusted_keys`.

    With None, this detects only corruption, and the caller must have the key checked.
    """
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TRAILER_BYTES, 0))
        if not (trailer := _TRAILER_PATTERN.fullmatch(file.read())):
            raise Unsigned(
                "the file is not signed, or is truncated; see `plateful sign` or, for a catalog, "
                "`plateful catalog sign`"
            )
        key, signature = (bytes.fromhex(part.decode()) for part in trailer.groups())
        if trusted_keys is not None:
            check_key_is_trusted(key, trusted_keys)
        try:
            Ed25519PublicKey.from_public_bytes(key).verify(signature, _compute_signed_message(file))
        except InvalidSignature:
            raise BadSignature(
                "invalid signature: the file was modified or corrupted after it was signed"
            ) from None
    return key


def _compute_signed_message(file: IO[bytes]) -> bytes:
    """Return the message to sign: the prefix, and the SHA-256 of `file` up to its signature."""
    remaining_bytes, digest = file.seek(0, os.SEEK_END) - _SIGNATURE_HEX_LENGTH, hashlib.sha256()
    file.seek(0)
    while chunk := file.read(min(remaining_bytes, _READ_CHUNK_BYTES)):
        digest.update(chunk)
        remaining_bytes -= len(chunk)
    return _TRAILER_PREFIX + digest.digest()
