"""The background task that scans for corruption and bounds the history and the WAL.

Each step uses a short transaction of its own, so the task never blocks a checkpoint for long.
"""

import logging
import time
from collections.abc import Iterator
from itertools import chain

from plateful import limits
from plateful.errors import DamagedData, PlatefulError
from plateful.storage import disk_usage, history
from plateful.storage.database import Database

log = logging.getLogger(__name__)

MAX_HISTORY_BYTES = 128 * limits.MIB
"""The history is also limited to a quarter of the storage budget. Both are heuristics."""
_IMAGES_PER_STEP = 32
_STEP_INTERVAL_SECONDS = 0.05
"""Limits the scan to about 40 MB/s, as a step reads about 2 MB."""
_IDLE_INTERVAL_SECONDS = 1
"""The retry interval of a blocked checkpoint between scans."""
_MIN_SCAN_INTERVAL_SECONDS, _MAX_SCAN_INTERVAL_SECONDS = 60, 86_400
_IDLE_TO_SCAN_RATIO = 100
"""Scans run for about 1% of the time, within the interval limits above. A heuristic."""


def run_maintenance(database: Database, storage_budget: int) -> None:
    """Run scans, pruning and checkpoint retries until `database` is closed."""
    for delay_seconds in _run_steps(database, storage_budget):
        if database.closed_event.wait(delay_seconds):
            return
        if database.is_truncation_pending:
            database.truncate_wal(timeout_seconds=0)


def _run_steps(database: Database, storage_budget: int) -> Iterator[float]:
    """Yield the delay in seconds after each step."""
    while True:
        start_time = time.monotonic()
        try:
            for _ in chain(_scan_bundles(database), scan_images(database)):
                yield _STEP_INTERVAL_SECONDS
            recheck_corruption(database)
            prune_history(database, storage_budget)
            database.verifier.scan_error = ""
        except DamagedData as error:
            database.verifier.scan_error = str(error)
        except PlatefulError as error:
            log.error("storage maintenance failed: %s", error)
        for warning in database.verifier.get_warnings():
            log.error("%s", warning)
        interval_seconds = _IDLE_TO_SCAN_RATIO * (time.monotonic() - start_time)
        interval_seconds = min(
            max(interval_seconds, _MIN_SCAN_INTERVAL_SECONDS), _MAX_SCAN_INTERVAL_SECONDS
        )
        next_scan_time = time.monotonic() + interval_seconds
        while time.monotonic() < next_scan_time:
            yield _IDLE_INTERVAL_SECONDS


def _scan_bundles(database: Database) -> Iterator[object]:
    with database.read_transaction() as db:
        paths = disk_usage.list_bundle_paths(database.path.parent, db)
    for path in paths:
        yield from database.verifier.read_bundle_blocks(path)
    recheck_corruption(database)  # An update can have deleted a bundle since it was listed.


def scan_images(database: Database) -> Iterator[int]:
    """Verify every image with `database.verifier`, and yield the image count of each batch."""
    query, last_id = "SELECT id FROM photos WHERE id > ? ORDER BY id LIMIT ?", 0
    while True:
        with database.read_transaction() as db:
            rows = db.execute(query, (last_id, _IMAGES_PER_STEP)).fetchall()
            for (image_id,) in rows:
                database.verifier.read_image(db, image_id)
        if not rows:
            return
        (last_id,) = rows[-1]
        yield len(rows)


def recheck_corruption(database: Database) -> None:
    """Clear the warnings for images and bundles that were repaired or removed."""
    if database.verifier.get_warnings():
        with database.read_transaction() as db:
            database.verifier.recheck_corruption(
                db, disk_usage.list_bundle_paths(database.path.parent, db)
            )


def prune_history(database: Database, storage_budget: int) -> None:
    """Delete the oldest changes that exceed the history's size limit."""
    with database.read_transaction() as db:
        cutoff_id = history.find_prune_cutoff(db, min(MAX_HISTORY_BYTES, storage_budget // 4))
    if cutoff_id:
        # `samples` has no index on its change ids, so enforcement would scan it for each row.
        with database.write_without_foreign_keys() as db:
            history.prune_changes(db, cutoff_id)
