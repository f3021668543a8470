"""The cache of embeddings, and the checksums and eviction of every cache.

Each entry is prefixed with a CRC-32, and an entry whose checksum mismatches is a cache miss.
"""

import zlib
from collections.abc import Callable, Sequence
from sqlite3 import Connection

import numpy as np

from plateful.learning.concatenation import (
    fuse_quantized_embeddings,
    list_network_keys,
    split_quantized_embedding,
)
from plateful.learning.gallery import ClassSamples
from plateful.storage.database import measure_used_bytes

_CHECKSUM_BYTES = 4


def add_checksum(data: bytes, entry_key: bytes) -> bytes:
    """Return `data` prefixed with the CRC-32 of `entry_key` and `data`."""
    return zlib.crc32(data, zlib.crc32(entry_key)).to_bytes(_CHECKSUM_BYTES, "big") + data


def verify_checksum(stored: object, entry_key: bytes) -> bytes | None:
    """Return the data of an `add_checksum` result, or None if its checksum mismatches."""
    if not isinstance(stored, bytes):
        return None
    data = stored[_CHECKSUM_BYTES:]
    return data if stored == add_checksum(data, entry_key) else None


def get_network_embeddings(
    db: Connection, image_digest: bytes, extractor_key: str
) -> dict[str, bytes]:
    """Return an image's cached quantized embeddings by network key, omitting each cache miss.

    An image is identified by its SHA-256, because SQLite can reuse its id after a purge.
    """
    query = (
        "SELECT code FROM photos JOIN embeddings ON photo = id WHERE sha256 = ? AND extractor = ?"
    )
    return {
        network_key: embedding
        for network_key in list_network_keys(extractor_key)
        for (stored,) in db.execute(query, (image_digest, network_key)).fetchall()
        if (embedding := verify_checksum(stored, image_digest))
    }


def put_embedding(
    db: Connection, image_digest: bytes, extractor_key: str, quantized_embedding: bytes
) -> None:
    """Store each network's part unless a valid one exists, so relearning changes no prediction."""
    cached = get_network_embeddings(db, image_digest, extractor_key)
    for network_key, part in split_quantized_embedding(extractor_key, quantized_embedding).items():
        if network_key not in cached:
            db.execute(
                "INSERT OR REPLACE INTO embeddings SELECT id, ?, ? FROM photos WHERE sha256 = ?",
                (network_key, add_checksum(part, image_digest), image_digest),
            )


def list_images_without_embedding(db: Connection, extractor_key: str) -> list[bytes]:
    """Return the SHA-256 of each image that has no embedding for some network of the extractor."""
    network_keys = list_network_keys(extractor_key)
    condition = "NOT EXISTS (SELECT 1 FROM embeddings WHERE photo = id AND extractor = ?)"
    conditions = " OR ".join([condition] * len(network_keys))
    query = f"SELECT sha256 FROM photos WHERE {conditions} ORDER BY id"
    return [image_digest for (image_digest,) in db.execute(query, network_keys)]


def evict_caches(db: Connection, max_used_bytes: int) -> None:
    """Delete trays' cells, then the classifier, until at most `max_used_bytes` are in use."""
    for table in ("studies", "learner"):
        statement = f"DELETE FROM {table} WHERE rowid = (SELECT min(rowid) FROM {table})"
        while measure_used_bytes(db) > max_used_bytes and db.execute(statement).rowcount:
            pass


def delete_other_embeddings(db: Connection, extractor_keys: Sequence[str]) -> None:
    """Delete the embeddings whose network is in none of `extractor_keys`."""
    network_keys = [key for keys in map(list_network_keys, extractor_keys) for key in keys]
    placeholders = ", ".join("?" * len(network_keys))
    db.execute(
        "DELETE FROM embeddings WHERE rowid IN "
        f"(SELECT rowid FROM embeddings WHERE extractor NOT IN ({placeholders}))",
        network_keys,
    )


def load_class_samples(
    db: Connection,
    class_id: int,
    extractor_key: str,
    extract_embedding: Callable[[bytes, int], bytes],
) -> ClassSamples:
    """Return a class's samples in use. Of the samples of one image, only the first is included.

    On a cache miss, `extract_embedding` is called with the image's SHA-256 and the sample's id.
    """
    query = (
        "SELECT sha256, min(samples.id), lesson, code FROM samples "
        "JOIN photos ON samples.photo = photos.id "
        "LEFT JOIN embeddings ON embeddings.photo = photos.id AND extractor = ? "
        "WHERE class = ? AND removed_by IS NULL GROUP BY sha256 ORDER BY sha256"
    )
    rows_by_network = [
        db.execute(query, (network_key, class_id)).fetchall()
        for network_key in list_network_keys(extractor_key)
    ]
    image_digests, sample_ids, change_ids, _ = zip(*rows_by_network[0], strict=True)
    embeddings_by_network = [
        [verify_checksum(stored, image_digest) for image_digest, _, _, stored in rows]
        for rows in rows_by_network
    ]
    embeddings = [
        b"".join(cached) if all(cached) else extract_embedding(image_digest, sample_id)
        for image_digest, sample_id, *cached in zip(
            image_digests, sample_ids, *embeddings_by_network, strict=True
        )
    ]
    stored_matrix = np.frombuffer(b"".join(embeddings), np.int8).reshape(len(embeddings), -1)
    matrix = fuse_quantized_embeddings(extractor_key, stored_matrix)
    return ClassSamples(matrix, np.array(sample_ids), np.array(change_ids))
