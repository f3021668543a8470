"""The transaction that every change runs in.

One transaction holds the edits, the record of which models serve their result, and the outcome that
a retry gets. The new snapshot is published only after the commit.
"""

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from sqlite3 import Connection
from typing import Any

import msgspec

from plateful import limits
from plateful.domain import names
from plateful.domain.changes import LEARN_KINDS, ChangeKind, ChangeOptions, HistoryEntry
from plateful.errors import StaleRevision, StorageFull
from plateful.inference.extractor import Extractor
from plateful.recognition.recognizer import Recognizer
from plateful.recognition.snapshot import Snapshot
from plateful.services.changes.base import ChangeRequest
from plateful.services.changes.undo import build_history_entry
from plateful.services.changes.zero_shot import TeachNames, store_name_embeddings
from plateful.services.learn_report import LearnReport, build_learn_report
from plateful.services.name_report import build_name_reports
from plateful.services.snapshot_builder import SnapshotBuilder, UpdateMode
from plateful.services.snapshot_loader import SnapshotLoader
from plateful.storage import caches, history, maintenance, purge, samples
from plateful.storage.constraints import enforce_constraints
from plateful.storage.database import measure_used_bytes
from plateful.storage.transaction import Transaction, insert_edits
from plateful.system import memory, metrics

log = logging.getLogger(__name__)

_MAX_REPORTED_CHANGES, _MAX_REPORTED_EDITS = 5, 3
"""What a `StaleRevision` message lists, so that it fits in a gRPC status."""
_DEFAULT_OPTIONS = ChangeOptions()


@dataclass(frozen=True)
class ChangeResult:
    """The result of `ChangeRunner.apply_change`."""

    entry: HistoryEntry | None
    """None if the request had nothing to change. After a dry run the change's id is 0."""
    outcome: bytes
    """The JSON of `ChangeRequest.get_outcome`."""


class ChangeRunner:
    """Applies changes atomically, durably and idempotently. Thread-safe; changes are serial."""

    def __init__(self, builder: SnapshotBuilder, recognizer: Recognizer) -> None:
        self._builder, self._recognizer = builder, recognizer
        self._database, self._storage_budget = builder.database, builder.storage_budget
        self.purge_hooks: list[Callable[[], list[purge.Residual]]] = []
        """Each erases images outside the database after a purge, and returns what remains."""

    def apply_change(
        self,
        request: ChangeRequest[Any],
        options: ChangeOptions = _DEFAULT_OPTIONS,
        extractor: Extractor | None = None,
        name_embeddings: Mapping[str, bytes] | None = None,
    ) -> ChangeResult:
        """Apply `request`. If `extractor` is given, it serves from the new snapshot on.

        Raise `MissingNameEmbeddings` if it gives a class a name that `name_embeddings` lacks.
        """
        if options.request_id:
            names.normalize_name(options.request_id, "request id")
        fingerprint, database = _compute_fingerprint(request), self._database
        with database.write_lock:
            if request.kind in (*LEARN_KINDS, "sync"):
                database.check_wal_size()
            with database.write_transaction() as db:
                result, snapshot = self._run_change(
                    db, request, options, fingerprint, extractor, name_embeddings or {}
                )
                if snapshot is None:
                    db.rollback()
            if snapshot:
                self._recognizer.snapshot = snapshot
            if request.kind == "purge" and not options.dry_run:
                residuals = msgspec.json.decode(result.outcome or b"[]", type=list[purge.Residual])
                residuals += purge.erase_stale_copies(database)
                for erase_images in self.purge_hooks:
                    residuals += erase_images()
                result = replace(result, outcome=msgspec.json.encode(residuals))
        if snapshot and result.entry:
            maintenance.recheck_corruption(database)
            memory.trim_heap()
            change = result.entry.change
            metrics.CHANGE_COUNT.labels(change.kind).inc()
            fields = {"change": change.id, "kind": change.kind, "actor": change.actor}
            log.info("change %d by %r: %s", change.id, change.actor, change.summary, extra=fields)
        return result

    def _run_change(
        self,
        db: Connection,
        request: ChangeRequest[Any],
        options: ChangeOptions,
        fingerprint: bytes,
        extractor: Extractor | None,
        name_embeddings: Mapping[str, bytes],
    ) -> tuple[ChangeResult, Snapshot | None]:
        """Return the result, and the next snapshot unless there is nothing to commit."""
        builder, previous, kind = self._builder, self._recognizer.snapshot, request.kind
        if history.get_revision(db) != previous.revision:  # A failed commit was durable.
            previous = self._recognizer.snapshot = builder.rebuild_snapshot(db, previous.extractor)
        if stored := history.find_change_by_request_id(db, options.request_id, kind, fingerprint):
            return ChangeResult(build_history_entry(db, stored[0]), stored[1]), None
        _check_revision(db, options.expected_revision, previous.revision, kind)

        initial_bytes = measure_used_bytes(db)
        change_id = history.begin_change(db, kind, options.request_id, fingerprint)
        transaction = Transaction(db, change_id)
        result = request.apply(transaction)
        outcome = request.get_outcome(result)
        if request.is_empty(result):
            return ChangeResult(None, msgspec.json.encode(outcome)), None
        enforce_constraints(transaction)
        transaction.write_values()
        insert_edits(db, change_id, transaction.edits)
        taught_ids = list(result) if isinstance(request, TeachNames) else []
        store_name_embeddings(transaction, kind, taught_ids, previous.settings, name_embeddings)
        if kind in LEARN_KINDS or (kind == "sync" and samples.list_added_samples(db, change_id)):
            _check_storage_budget(db, self._storage_budget, initial_bytes)

        snapshot = None
        if not options.dry_run:
            mode = "batch" if extractor else _select_update_mode(db, kind, change_id)
            snapshot, fit_result = builder.build_next_snapshot(
                db, previous, extractor or previous.extractor, transaction.changed_class_ids, mode
            )
            if kind == "lesson" and isinstance(outcome, LearnReport):
                outcome = build_learn_report(db, snapshot, fit_result, outcome)
        if taught_ids:
            loader = SnapshotLoader(self._database, previous.extractor)
            current = snapshot or loader.load_snapshot(db, previous)
            outcome = build_name_reports(previous, current, taught_ids)
        encoded_outcome = b"" if outcome is None else msgspec.json.encode(outcome)
        change = history.finish_change(db, change_id, request.describe(result), encoded_outcome)
        entry = build_history_entry(db, change)
        if options.dry_run:
            entry = replace(entry, change=replace(change, id=0), undo_error="it was a dry run")
        return ChangeResult(entry, encoded_outcome), snapshot


def _select_update_mode(db: Connection, kind: ChangeKind, change_id: int) -> UpdateMode:
    if kind in ("lesson", "accept"):
        return "batch" if len(samples.list_added_samples(db, change_id)) > 1 else "online"
    if kind == "sync" and len(samples.list_added_samples(db, change_id)) > 1:
        return "batch"
    if kind == "correction":
        return "online"
    return "purge" if kind == "purge" else "edit"


def _compute_fingerprint(request: ChangeRequest[Any]) -> bytes:
    """Return a SHA-256 of the request. It is stored, so its encoding must not change."""
    digest = hashlib.sha256(request.kind.encode())
    for field in request.get_fingerprint_fields():
        digest.update(msgspec.msgpack.encode(field, order="deterministic"))
    return digest.digest()


def _check_revision(db: Connection, expected: int | None, actual: int, kind: ChangeKind) -> None:
    """Raise `StaleRevision` with what changed since `expected`, unless that is None or `actual`."""
    if expected is None or expected == actual:
        return
    descriptions = []
    for change in history.list_changes(db, 0, _MAX_REPORTED_CHANGES):
        if change.id > expected and kind != "correction":  # A corrector may not read the history.
            edits = islice(history.list_edits(db, change.id), _MAX_REPORTED_EDITS)
            details = "".join(f"; {edit.describe()}" for edit in edits)
            descriptions.append(
                f" Change {change.id} by {change.actor}: {change.summary}{details}."
            )
    raise StaleRevision(
        f"expected revision {expected}, but the device is at {actual}.{''.join(descriptions)}"
    )


def _check_storage_budget(db: Connection, budget_bytes: int, initial_bytes: int) -> None:
    """Raise `StorageFull` if the database grew past the budget, even with its caches evicted."""
    caches.evict_caches(db, budget_bytes)
    if (used_bytes := measure_used_bytes(db)) > max(budget_bytes, initial_bytes):
        raise StorageFull(
            f"these samples would take storage to {used_bytes / limits.MIB:.1f} MiB, over the "
            f"budget of {budget_bytes / limits.MIB:g} MiB. Delete samples or forget classes and "
            "then purge, or start the daemon with a larger --storage-mib"
        )
