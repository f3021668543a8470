"""Normalisation, comparison and formatting of labels, menu names and paths."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Sequence
from urllib.parse import unquote

from plateful import limits
from plateful.errors import BadName

_PERCENT_ESCAPE = re.compile(r"%(2[25AEF]|3[ACEF]|5[CF]|7C|24|40)")
_UNSAFE_CHARACTER = re.compile(rf'[/\\:*?"<>|]|^[.$@]|^_(?=_)|\.$|(?={_PERCENT_ESCAPE.pattern})%')
"""What a directory name must escape: it would traverse, be hidden, or be invalid on Windows."""
_MAX_DIRECTORY_NAME_BYTES = 240
"""Below the usual file system limit (NAME_MAX) of 255 bytes."""
_HASH_SUFFIX_LENGTH = 8
_MAX_LISTED_LABELS = 3


def normalize_name(name: str, kind: str = "label") -> str:
    """Return `name` as it is stored: NFC, with whitespace collapsed to single spaces.

    Raise `BadName` if it is invalid. `kind` is the noun that the error message uses.
    """
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if not name:
        raise BadName(f"the {kind} is empty")
    if len(name) > limits.MAX_NAME_LENGTH:
        raise BadName(
            f"the {kind} {name[:30]!r}... has {len(name)} characters, "
            f"over the limit of {limits.MAX_NAME_LENGTH}"
        )
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise BadName(f"the {kind} {name!r} contains a control character or is not valid Unicode")
    return name


def compute_name_key(name: str, kind: str = "label") -> str:
    """Return a key that is equal for names that differ only in case, spacing or Unicode form."""
    return unicodedata.normalize(
        "NFKC", unicodedata.normalize("NFKC", normalize_name(name, kind)).casefold()
    )


def encode_directory_name(label: str) -> str:
    """Return `label` as a percent-encoded directory name, which `decode_directory_name` inverts.

    A name that is too long is truncated and gets a hash suffix, which is not invertible.
    """
    name = _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", label).encode()
    if len(name) > _MAX_DIRECTORY_NAME_BYTES:
        prefix = name[: _MAX_DIRECTORY_NAME_BYTES - _HASH_SUFFIX_LENGTH - 1].decode(errors="ignore")
        name = f"{prefix} {hashlib.sha256(name).hexdigest()[:_HASH_SUFFIX_LENGTH]}".encode()
    return os.fsdecode(name)


def decode_directory_name(name: str) -> str:
    """Return the label that the directory `name` encodes."""
    return _PERCENT_ESCAPE.sub(lambda match: unquote(match[0]), format_path(name))


def format_labels(labels: Sequence[str]) -> str:
    """Return `labels` as a quoted list if there are few, and otherwise their count."""
    if len(labels) > _MAX_LISTED_LABELS:
        return f"{len(labels)} classes"
    return ", ".join(map(repr, labels))


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralised with "s" unless `count` is 1."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_path(path: str | os.PathLike[str]) -> str:
    """Return `path` as valid Unicode, with U+FFFD for undecodable bytes."""
    return os.fsencode(path).decode(errors="replace")
