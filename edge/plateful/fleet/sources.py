"""The source of a sync: a device or a catalog file. Also the writing of such a file."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

from plateful.client import Client
from plateful.domain.catalog_manifest import IndexedManifest, Manifest, decode_json, encode_image_id
from plateful.errors import BadRequest, PlatefulError, UnreadableFile
from plateful.fleet.runner import DEFAULT_TIMEOUT_SECONDS
from plateful.formats.catalog_files import open_catalog_file, write_catalog_file
from plateful.system.files import translate_write_errors, write_file_atomically


class CatalogSource(IndexedManifest):
    """One state of a catalog, with access to its images. Thread-safe."""

    def __init__(self, manifest: Manifest, read_image: Callable[[str], bytes]) -> None:
        super().__init__(manifest)
        self.read_image = read_image
        self.instance_id = ""
        """That of the daemon, if the source is a device."""
        self.version, self.signing_key = 0, b""
        """Those of a signed file."""

    def get_image_digest(self, image_id: bytes) -> str:
        """Return the SHA-256 of an image that a device reports as missing."""
        if not (digest := self._image_digests.get(image_id)):
            raise BadRequest(f"the device requested the unknown image {image_id[:32].hex()}")
        return digest

    @cached_property
    def _image_digests(self) -> dict[bytes, str]:
        digests = (sample.sha256 for entry in self.manifest.classes for sample in entry.samples)
        return {encode_image_id(digest): digest for digest in digests}

    def write_file(self, path: Path, key_path: Path | None = None, version: int = 0) -> None:
        """Write the catalog to `path` or, with the private key `key_path`, sign it as `version`."""
        if key_path:
            from plateful.bundles import signing

            with signing.write_signed_file(path, key_path, 0o600) as (file, comment):
                write_catalog_file(file, self.manifest, self.read_image, version, comment)
        else:
            with write_file_atomically(path, 0o600) as file:
                write_catalog_file(file, self.manifest, self.read_image)


@contextmanager
def open_source(
    location: str | os.PathLike[str],
    identity: Path | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> Iterator[CatalogSource]:
    """Yield the catalog of the file `location` or, if there is no such file, of that address."""
    text = os.fspath(location)
    if Path(text).is_file():
        with open_file_source(Path(text)) as source:
            yield source
    elif ":" in text or (text and Path(text).is_socket()):
        with (
            Client(text, timeout, identity=identity) as client,
            open_device_source(client) as source,
        ):
            yield source
    else:
        raise UnreadableFile(f"the source {text!r} is neither a file, HOST:PORT nor unix:PATH")


@contextmanager
def open_file_source(path: Path) -> Iterator[CatalogSource]:
    """Yield the catalog in a pack. If that has a version, its signature must be intact."""
    with open_catalog_file(path) as catalog_file:
        source = CatalogSource(catalog_file.manifest, catalog_file.read_image)
        if catalog_file.version:
            from plateful.bundles import signing  # Importing cryptography is slow.

            source.version = catalog_file.version
            source.signing_key = signing.verify_signature(path, trusted_keys=None)
        yield source


@contextmanager
def open_device_source(client: Client) -> Iterator[CatalogSource]:
    """Yield a device's catalog. Each image is downloaded once, into a temporary directory."""
    response, lock = client.get_manifest(), threading.Lock()

    def read_image(directory: Path, digest: str) -> bytes:
        with lock, translate_write_errors(directory):
            if not (path := directory / digest).exists():
                try:
                    jpeg = client.get_manifest_image(digest)
                except PlatefulError as error:  # It must not be attributed to a target.
                    raise UnreadableFile(f"cannot read an image of the source: {error}") from None
                (partial_path := directory / "partial").write_bytes(jpeg)
                partial_path.rename(path)
            return path.read_bytes()

    with tempfile.TemporaryDirectory(prefix="plateful-sync-") as directory:
        manifest = decode_json(response.data, Manifest)
        source = CatalogSource(manifest, partial(read_image, Path(directory)))
        source.instance_id = response.instance_id
        yield source
