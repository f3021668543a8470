"""Queries and edits of samples and their stored images."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any, NoReturn

from plateful.domain import names
from plateful.domain.attributes import Attributes
from plateful.domain.catalog import SampleFilter, SampleSource, TrayBox
from plateful.errors import DamagedData, SampleNotFound
from plateful.imaging.tray_annotations import compute_tray_digest, embed_annotations
from plateful.storage import boxes, caches, catalog
from plateful.storage.convert_trays import convert_tray_image
from plateful.storage.integrity import IntegrityVerifier
from plateful.storage.transaction import Transaction

_SELECT_SAMPLES = (
    "SELECT samples.id, label, name, lesson, uuid, time, actor, source, is_unreviewed, tray_digest "
    "FROM samples JOIN classes ON class = classes.id"
)


@dataclass(frozen=True)
class NewSample:
    """A prepared sample that is not stored yet."""

    label: str
    name: str
    jpeg: bytes
    quantized_embedding: bytes
    extractor_key: str
    """The cache key of the embedding's extractor, which an update can replace before the commit."""
    attributes: Attributes | None = None
    """Defaults for the unset attributes of its class. With no `jpeg`, it defines only the class."""
    class_uuid: str = ""
    time: int | None = None
    source: SampleSource | None = None
    """These three come from another device's export."""
    boxes: tuple[TrayBox, ...] = ()
    is_unreviewed: bool = False
    """Whether it is a customer's correction, which the trusted classifier excludes."""
    correction_key: bytes = b""
    """Of a correction: the identity of the corrected image."""

    @property
    def tray_digest(self) -> bytes | None:
        """The digest of the image with its boxes, or None if it has no boxes."""
        return compute_tray_digest(self.jpeg, self.boxes) if self.boxes else None


@dataclass(frozen=True)
class Sample:
    """A stored sample. The fields are those of the API's `Sample`."""

    id: int
    label: str
    name: str
    lesson: int
    """The id of the change that added it."""
    class_id: str
    time: int
    actor: str
    source: SampleSource
    unreviewed: bool
    boxes: tuple[TrayBox, ...]


@dataclass(frozen=True)
class StoredSample:
    """What a correction needs to know of a sample with its image."""

    id: int
    class_id: int
    digest: bytes
    is_correction: bool
    is_unreviewed: bool


def insert_sample(
    transaction: Transaction, class_id: int, sample: NewSample, is_correction: bool
) -> int:
    """Store `sample` with its image and embedding, but not its boxes, and return its id."""
    db, digest = transaction.db, hashlib.sha256(sample.jpeg).digest()
    if not (image_id := _find_image(db, sample.jpeg)):
        statement = "INSERT INTO photos (sha256, size) VALUES (?, ?)"
        image_id = int(db.execute(statement, (digest, len(sample.jpeg))).lastrowid or 0)
        db.execute("INSERT INTO jpegs VALUES (?, ?)", (image_id, sample.jpeg))
    caches.put_embedding(db, digest, sample.extractor_key, sample.quantized_embedding)
    source = sample.source or ("corrected" if is_correction else "taught")
    row = class_id, image_id, sample.name, sample.time, source, sample.tray_digest
    cursor = db.execute(
        "INSERT INTO samples (class, photo, name, lesson, time, actor, source, tray_digest, "
        "is_unreviewed, correction_key) "
        "SELECT ?, ?, ?, id, coalesce(?, time), actor, ?, ?, ?, ? FROM changes WHERE id = ?",
        (*row, sample.is_unreviewed, sample.correction_key or None, transaction.change_id),
    )
    transaction.changed_class_ids.add(class_id)
    return int(cursor.lastrowid or 0)


def repair_image(transaction: Transaction, sample: NewSample) -> bool:
    """Overwrite the stored copy of the sample's image if that is corrupt; return whether it was."""
    db, jpeg = transaction.db, sample.jpeg
    annotated_jpeg = embed_annotations(jpeg, sample.boxes)
    # A tray that was corrupt in data format 2 could not be converted.
    if sample.boxes and (image_id := _find_image(db, annotated_jpeg)):
        rows = db.execute("SELECT class FROM samples WHERE photo = ?", (image_id,))
        transaction.changed_class_ids.update(class_id for (class_id,) in rows)
        convert_tray_image(db, image_id, annotated_jpeg)
        return True
    if not (image_id := _find_image(db, jpeg)):
        return False
    cursor = db.execute(
        "INSERT INTO jpegs VALUES (?, ?) ON CONFLICT (photo) "
        "DO UPDATE SET data = excluded.data WHERE data IS NOT excluded.data",
        (image_id, jpeg),
    )
    return cursor.rowcount > 0


def _find_image(db: Connection, jpeg: bytes) -> int | None:
    digest = hashlib.sha256(jpeg).digest()
    row = db.execute("SELECT id FROM photos WHERE sha256 = ?", (digest,)).fetchone()
    return int(row[0]) if row else None


def list_same_image_samples(db: Connection, sample: NewSample) -> list[tuple[int, int]]:
    """Return the id and class id of each sample in use with the image and boxes of `sample`."""
    query = (
        "SELECT id, class FROM samples WHERE photo = ? AND tray_digest IS ? AND removed_by IS NULL"
    )
    return db.execute(query, (_find_image(db, sample.jpeg), sample.tray_digest)).fetchall()


def is_in_class(db: Connection, class_id: int, sample: NewSample) -> bool:
    """Return whether the image of `sample` is in use in the class, with the same boxes.

    An unreviewed copy does not count for a technician's sample.
    """
    query = "SELECT is_unreviewed <= ? FROM samples WHERE id = ?"
    return any(
        db.execute(query, (sample.is_unreviewed, sample_id)).fetchone()[0]
        for sample_id, other_id in list_same_image_samples(db, sample)
        if other_id == class_id
    )


def was_removed_from_class(db: Connection, class_id: int, sample: NewSample) -> bool:
    """Return whether the image of `sample` was deleted from the class or moved out of it.

    A forgotten class with the sample's label counts too, as a pack may have no class ids.
    """
    return bool(
        db.execute(
            "SELECT 1 FROM classes WHERE (id = :class OR key = :key) AND id IN ("
            "  SELECT class FROM tombstones WHERE sha256 = :digest"
            "  UNION SELECT class FROM samples WHERE photo = :image AND is_deleted"
            "    AND tray_digest IS :tray_digest"
            "  UNION SELECT CAST(old AS INTEGER) FROM samples"
            "  CROSS JOIN edits ON entity = 'sample' AND field = 'class' "
            "    AND edits.key = +samples.id"
            "  JOIN changes ON change = changes.id AND kind = 'move' AND undone_by IS NULL"
            "  WHERE photo = :image AND tray_digest IS :tray_digest"
            ")",
            {
                "class": class_id,
                "key": names.compute_name_key(sample.label),
                "digest": compute_tray_digest(sample.jpeg, sample.boxes),
                "tray_digest": sample.tray_digest,
                "image": _find_image(db, sample.jpeg),
            },
        ).fetchone()
    )


def list_samples(
    db: Connection, sample_filter: SampleFilter, after_id: int = 0, max_count: int = -1
) -> list[Sample]:
    """Return up to `max_count` matching samples in use with ids above `after_id`, oldest first."""
    reference = sample_filter.class_reference
    conditions = {
        "samples.id > ?": after_id,
        "class = ?": catalog.require_class(Transaction(db), reference) if reference else None,
        "time >= ?": sample_filter.since,
        "time < ?": sample_filter.before,
        "instr(actor || ' as ', ? || ' as ') = 1": sample_filter.actor or None,
        "source = ?": sample_filter.source,
    }
    conditions = {sql: value for sql, value in conditions.items() if value is not None}
    rows = db.execute(
        f"{_SELECT_SAMPLES} "
        f"WHERE removed_by IS NULL AND {' AND '.join(conditions)} ORDER BY samples.id LIMIT ?",
        (*conditions.values(), max_count),
    )
    return [_build_sample(db, *row) for row in rows]


def list_samples_of_image(
    db: Connection, image_key: bytes, digests: Sequence[bytes]
) -> list[StoredSample]:
    """Return the samples in use that were corrected from an image, or have one of `digests`."""
    rows = db.execute(
        "SELECT samples.id, class, sha256, source = 'corrected' OR correction_key NOT NULL, "
        "is_unreviewed FROM samples JOIN photos ON photo = photos.id "
        "WHERE removed_by IS NULL AND samples.id IN ("
        "  SELECT id FROM samples WHERE correction_key = ?1"
        "  UNION SELECT samples.id FROM photos JOIN samples ON photo = photos.id"
        f"  WHERE sha256 IN (?1{', ?' * len(digests)}))",
        (image_key, *digests),
    )
    return [StoredSample(*row) for row in rows]


def list_unreviewed_ids(db: Connection) -> dict[int, list[int]]:
    """Return by class the unreviewed samples in use, except copies of a reviewed one."""
    sample_ids = defaultdict(list)
    for class_id, sample_id in db.execute(
        "SELECT class, id FROM samples WHERE is_unreviewed AND removed_by IS NULL AND NOT EXISTS ("
        "  SELECT 1 FROM samples AS other WHERE other.photo = samples.photo"
        "  AND +other.class = samples.class AND other.removed_by IS NULL"
        "  AND NOT other.is_unreviewed)"
    ):
        sample_ids[class_id].append(sample_id)
    return dict(sample_ids)


def find_sample(db: Connection, sample_id: int) -> Sample | None:
    """Return a sample, even a removed one, or None if it was purged."""
    row = db.execute(f"{_SELECT_SAMPLES} WHERE samples.id = ?", (sample_id,)).fetchone()
    return _build_sample(db, *row) if row else None


def _build_sample(db: Connection, *row: Any) -> Sample:
    fields: tuple[Any, ...] = (
        *row[:-2],
        bool(row[-2]),
        boxes.list_boxes(db, row[0]) if row[-1] else (),
    )
    return Sample(*fields)


def read_jpeg(
    db: Connection, verifier: IntegrityVerifier, sample_id: int, allow_removed: bool = False
) -> bytes:
    """Return the verified image of a sample, which must be in use unless `allow_removed`."""
    query = "SELECT photo FROM samples WHERE id = ? AND (removed_by IS NULL OR ?)"
    if not (row := db.execute(query, (sample_id, allow_removed)).fetchone()):
        raise SampleNotFound(f"there is no sample {sample_id}")
    return verifier.read_image(db, row[0]) or _raise_corrupt_image(sample_id)


def _raise_corrupt_image(sample_id: int) -> NoReturn:
    raise DamagedData(
        f"the image of sample {sample_id} is corrupt. Teach or import it again, or run `plateful "
        f"samples delete {sample_id}` or, if the daemon cannot start, `plateful restore BACKUP`"
    )


def read_jpeg_by_digest(db: Connection, verifier: IntegrityVerifier, digest: bytes) -> bytes | None:
    """Return the image with the SHA-256 `digest`, or None if it is corrupt or was purged."""
    row = db.execute("SELECT id FROM photos WHERE sha256 = ?", (digest,)).fetchone()
    return verifier.read_image(db, row[0]) if row else None


def has_ever_had_samples(db: Connection) -> bool:
    """Return whether any sample was ever inserted, even if it has been purged since."""
    return bool(db.execute("SELECT 1 FROM sqlite_sequence WHERE name = 'samples'").fetchone())


def count_added_samples(db: Connection, change_id: int) -> tuple[int, int]:
    """Return how many stored samples `change_id` added, and how many of those are in use."""
    query = "SELECT count(*), count(*) - count(removed_by) FROM samples WHERE lesson = ?"
    added_count, active_count = db.execute(query, (change_id,)).fetchone()
    return added_count, active_count


def list_added_samples(
    db: Connection, change_id: int
) -> list[tuple[int, int, str, int | None, int | None]]:
    """Return a row for each sample that `change_id` added.

    A row has the sample's id, class id and name, and then the id and class id of the earliest
    older sample in use with the same image, or None for both. One of another class comes first.
    """
    return db.execute(
        "SELECT new.id, new.class, new.name, old.id, old.class FROM samples AS new "
        "LEFT JOIN samples AS old ON old.id = ("
        "  SELECT coalesce(min(id) FILTER (WHERE class != new.class), min(id)) FROM samples"
        "  WHERE photo = new.photo AND id < new.id AND removed_by IS NULL"
        "  AND tray_digest IS new.tray_digest"
        ") WHERE new.lesson = ? ORDER BY new.id",
        (change_id,),
    ).fetchall()
