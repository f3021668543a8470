"""The text embeddings of the classes that are recognised by name, keyed by their text.

They are never evicted, as a device may have no text encoder. That of a former name stays until a
purge, so that an undo needs no encoder.
"""

import json
from sqlite3 import Connection

import numpy as np

from plateful.domain.arrays import FloatArray, l2_normalize
from plateful.domain.catalog import ClassRecord
from plateful.domain.zero_shot import build_name_text
from plateful.storage.caches import add_checksum, verify_checksum
from plateful.storage.transaction import IS_LIVE_SQL

_DTYPE = "<f2"


def encode_embedding(embedding: FloatArray) -> bytes:
    """Return a unit `embedding` as it is stored and exported."""
    return embedding.astype(_DTYPE).tobytes()


def decode_embedding(encoded: bytes) -> FloatArray:
    """Return the unit float32 vector for a result of `encode_embedding`."""
    return l2_normalize(np.frombuffer(encoded, _DTYPE).astype(np.float32))


def get_embedding(db: Connection, text: str) -> bytes | None:
    """Return the encoded embedding of `text`, or None if it is missing or corrupt."""
    row = db.execute("SELECT embedding FROM name_embeddings WHERE text = ?", (text,)).fetchone()
    return verify_checksum(row[0], text.encode()) if row else None


def get_class_embedding(db: Connection, record: ClassRecord) -> bytes | None:
    """Return the encoded embedding of a class's name, or None if it has none."""
    if not record.attributes.by_name:
        return None
    return get_embedding(db, build_name_text(record.label, record.attributes.description))


def put_embedding(db: Connection, text: str, encoded: bytes) -> None:
    """Store the embedding of `text`."""
    row = text, add_checksum(encoded, text.encode())
    db.execute("INSERT OR REPLACE INTO name_embeddings VALUES (?, ?)", row)


def count_named_classes(db: Connection) -> int:
    """Return the number of live classes that are recognised by name."""
    query = (
        "SELECT count(*) FROM attributes JOIN classes ON class = classes.id "
        f"WHERE field = 'by_name' AND {IS_LIVE_SQL}"
    )
    return int(db.execute(query).fetchone()[0])


def delete_unused_embeddings(db: Connection) -> None:
    """Delete every embedding but those of the classes' current names, forgotten classes too."""
    rows = db.execute(
        "SELECT label, (SELECT value FROM attributes "
        "  WHERE class = classes.id AND field = 'description') "
        "FROM classes WHERE id IN (SELECT class FROM attributes WHERE field = 'by_name')"
    )
    used_texts = {build_name_text(label, json.loads(value or '""')) for label, value in rows}
    stored_texts = {text for (text,) in db.execute("SELECT text FROM name_embeddings")}
    db.executemany("DELETE FROM name_embeddings WHERE text = ?", zip(stored_texts - used_texts))
