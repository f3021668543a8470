"""Classes that are recognised by name: the text that is embedded, and the embedding's encoding."""

import math
import re
import struct

from plateful.errors import BadRequest

NAME_EMBEDDING_SIZE = 768
_EMBEDDING_FORMAT = struct.Struct(f"<{NAME_EMBEDDING_SIZE}e")
_NORM_TOLERANCE = 0.01
"""Well above the rounding error of float16."""
_WORD = re.compile(r"[A-Za-z]{3}|[^\W\d_A-Za-z]")
"""Three ASCII letters, or one other letter, as an ideograph can be a word. A heuristic."""


def build_name_text(label: str, description: str = "") -> str:
    """Return the text that the text encoder embeds for a class. A code with no word is omitted.

    Embeddings are stored and exported for this text, so a change to it needs a migration.

    >>> build_name_text("Pad_Thai", "rice noodles with  Prawns")
    'pad thai, rice noodles with prawns'
    >>> build_name_text("A-12", "寿司"), build_name_text("4711")
    ('寿司', '')
    """
    parts = (" ".join(text.replace("_", " ").lower().split()) for text in (label, description))
    return ", ".join(filter(_WORD.search, parts))


def validate_name_embedding(embedding: bytes) -> None:
    """Raise `BadRequest` unless `embedding` is a unit vector of little-endian float16 values."""
    if len(embedding) != _EMBEDDING_FORMAT.size:
        raise BadRequest(
            f"expected a name_embedding of {_EMBEDDING_FORMAT.size} bytes, got {len(embedding)}"
        )
    norm = math.hypot(*_EMBEDDING_FORMAT.unpack(embedding))
    if not abs(norm - 1) < _NORM_TOLERANCE:
        raise BadRequest(f"expected a name_embedding with norm 1, got norm={norm:.3g}")
