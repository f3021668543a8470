"""Reads the catalog and the samples of one revision, for another device or the trainer."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from uuid import uuid4

from plateful.domain.catalog import ClassRecord, Menu
from plateful.storage import catalog, history, name_embeddings, samples, state
from plateful.storage.database import Database
from plateful.storage.transaction import Transaction

_DEVICE_ID_KEY = "device id"
_BATCH_SIZE = 8
"""Images per transaction. Measured: opening one costs as much as reading 15 images."""


@dataclass(frozen=True)
class ExportSelection:
    """What one export contains."""

    revision: int
    classes: list[tuple[ClassRecord, Sequence[int]]]
    """Each class with the id of one sample for each distinct image and annotation."""
    menus: list[Menu]
    name_embeddings: dict[int, bytes | None]
    """By class id, the encoded embedding of its name."""
    default_menu: str
    removed_classes: dict[str, str]
    """As in `Manifest`. Like `menus`, these two are empty unless all classes are exported."""


def select_export(database: Database, references: Sequence[str]) -> ExportSelection:
    """Return the classes that `references` names or, if it is empty, all classes and menus."""
    # Of equal trays, the newest has the links that the detection head is fitted to.
    query = (
        "SELECT iif(tray_digest IS NULL, "
        "  coalesce(min(id) FILTER (WHERE NOT is_unreviewed), min(id)), max(id)"
        ") AS sample FROM samples "
        "WHERE class = ? AND removed_by IS NULL GROUP BY photo, tray_digest ORDER BY sample"
    )
    with database.read_transaction() as db:
        class_ids = {catalog.require_class(Transaction(db), name) for name in references}
        records = [r for r in catalog.list_classes(db) if r.id in class_ids or not class_ids]
        return ExportSelection(
            history.get_revision(db),
            [
                (record, array("q", (row[0] for row in db.execute(query, (record.id,)))))
                for record in records
            ],
            [] if class_ids else catalog.list_menus(db),
            {record.id: name_embeddings.get_class_embedding(db, record) for record in records},
            "" if class_ids else catalog.get_default_menu(db),
            {} if class_ids else catalog.list_removed_classes(db, {r.id for r in records}),
        )


def get_or_create_device_id(database: Database) -> str:
    """Return the id that tells devices with one host name apart; empty if it cannot be stored."""
    with database.read_transaction() as db:
        if device_id := state.get_value(db, _DEVICE_ID_KEY):
            return device_id.decode()
    with database.suppress_write_errors(), database.write_transaction() as db:
        device_id = state.get_value(db, _DEVICE_ID_KEY) or uuid4().hex.encode()
        state.put_value(db, _DEVICE_ID_KEY, device_id)
        return device_id.decode()
    return ""


def read_samples(
    database: Database, sample_ids: Sequence[int]
) -> Iterator[tuple[samples.Sample, bytes]]:
    """Yield each sample with its JPEG, unless it has been purged.

    No transaction is open between items, so a slow consumer blocks no checkpoint.
    """
    for start in range(0, len(sample_ids), _BATCH_SIZE):
        with database.read_transaction() as db:
            batch = [
                (sample, samples.read_jpeg(db, database.verifier, sample_id, allow_removed=True))
                for sample_id in sample_ids[start : start + _BATCH_SIZE]
                if (sample := samples.find_sample(db, sample_id))
            ]
        yield from batch
