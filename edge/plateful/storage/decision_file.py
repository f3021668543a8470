"""The decision log's SQLite file: its schema, its errors and its retention.

It is separate from the main database, so that its writes never wait for a change, and its
corruption loses no sample. A backup omits it, and a restore leaves it in place.
"""

import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError

from plateful import limits
from plateful.domain.decisions import DecisionLogOptions
from plateful.errors import DamagedData, NewerFormat, StorageFailed
from plateful.storage.database import measure_used_bytes
from plateful.system.files import translate_write_errors

log = logging.getLogger(__name__)

FILE_NAME = "decisions.sqlite"
FORMAT_VERSION = 1
SECONDS_PER_DAY = 86_400
_APPLICATION_ID = int.from_bytes(b"PLTD", "big")
_BUSY_TIMEOUT_SECONDS = 1
"""How long a statement waits for another process's lock. A failed batch is retried."""
_MAX_DOWNTIME_SECONDS = 366 * SECONDS_PER_DAY
"""A longer interval between two runs is taken for a wrong clock. A heuristic."""
_EVICTION_DIVISOR = 20
"""One step of eviction deletes this part of a table's rows. A heuristic."""

# `time` columns are Unix microseconds, and `logged_at` columns are values of `read_age_clock`.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE decisions (
    sequence        INTEGER PRIMARY KEY,
    id              TEXT NOT NULL UNIQUE,
    logged_at       INTEGER NOT NULL,
    time            INTEGER NOT NULL,
    last_frame_time INTEGER NOT NULL,
    frame_count     INTEGER NOT NULL,     -- 0 unless it is a stream's decision
    transaction_id  TEXT,
    overridden_id   TEXT,
    prices          TEXT NOT NULL,        -- the normalized total and item prices, between spaces
    message         BLOB NOT NULL         -- a plateful.v1.Decision
);
CREATE INDEX decisions_by_time ON decisions (time);
CREATE INDEX decisions_by_transaction ON decisions (transaction_id) WHERE transaction_id NOT NULL;
CREATE INDEX decisions_by_overridden ON decisions (overridden_id) WHERE overridden_id NOT NULL;
CREATE TABLE images (
    decision  INTEGER NOT NULL REFERENCES decisions ON DELETE CASCADE,
    position  INTEGER NOT NULL,
    logged_at INTEGER NOT NULL,
    time      INTEGER NOT NULL,
    revision  INTEGER NOT NULL,
    jpeg      BLOB NOT NULL,
    UNIQUE (decision, position)
);
CREATE TABLE gaps (
    logged_at     INTEGER NOT NULL,
    start_time    INTEGER NOT NULL,
    end_time      INTEGER NOT NULL,
    dropped_count INTEGER NOT NULL
);
CREATE TABLE counts (
    date      TEXT NOT NULL,
    class_id  TEXT NOT NULL,
    kind      TEXT NOT NULL,
    target_id TEXT NOT NULL,
    count     INTEGER NOT NULL,
    logged_at INTEGER NOT NULL,
    PRIMARY KEY (date, class_id, kind, target_id)
) WITHOUT ROWID;
CREATE TABLE labels (class_id TEXT PRIMARY KEY, label TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE clock (age_seconds REAL NOT NULL, unix_seconds REAL NOT NULL);
INSERT INTO clock VALUES (0, 0);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class DecisionFile:
    """The file in `directory`, which the first transaction creates. Not thread-safe."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / FILE_NAME
        self.corrupt_path = directory / f"{FILE_NAME}.corrupt"
        self._db: sqlite3.Connection | None = None
        self._clock_offset = 0.0

    def read_age_clock(self) -> int:
        """Return the seconds by which ages are measured. Valid within a transaction.

        This clock is monotonic while the daemon runs, and adds the time between runs. A device with
        no clock battery starts in 1970, and a jump of the wall clock must not expire its log.
        """
        return int(time.monotonic() + self._clock_offset)

    @contextmanager
    def read_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a transaction. A corrupt file is renamed to `corrupt_path`."""
        try:
            with translate_write_errors(self.path), self._open() as db:
                db.execute("BEGIN")
                yield db
        except (sqlite3.DatabaseError, DecodeError) as error:
            self.close()  # A connection that was opened on a read-only disk stays read-only.
            if isinstance(error, sqlite3.OperationalError) and "decode" not in str(error):
                raise StorageFailed(f"cannot use {self.path}: {error}") from None
            with translate_write_errors(self.path):
                self.path.replace(self.corrupt_path)
            message = f"{self.path} is corrupt ({error}), and was renamed to {self.corrupt_path}"
            log.error("%s", message)
            raise DamagedData(message) from None

    @contextmanager
    def write_transaction(self) -> Iterator[sqlite3.Connection]:
        """Extend `read_transaction` by storing the clock."""
        with self.read_transaction() as db:
            statement = "UPDATE clock SET age_seconds = ?, unix_seconds = ?"
            db.execute(statement, (time.monotonic() + self._clock_offset, time.time()))
            yield db

    def _open(self) -> sqlite3.Connection:
        if not self.path.exists():
            self.close()  # Otherwise the writes would go to a file that was deleted.
            self.path.touch(0o600)
        if self._db:
            return self._db
        db = self._db = sqlite3.connect(
            self.path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        # Unlike a WAL, a rollback journal keeps no deleted image, and can be read on a full disk.
        db.executescript(
            "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
            "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;"
        )
        application_id, version, table_count = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not table_count:
            db.executescript(_SCHEMA)
        elif application_id != _APPLICATION_ID:
            raise sqlite3.DatabaseError(f"application_id={application_id}")
        elif version > FORMAT_VERSION:
            self.close()
            raise NewerFormat(
                f"{self.path} has format {version}, and the maximum supported is "
                f"{FORMAT_VERSION}; upgrade Plateful, or move the file"
            )
        age_seconds, unix_seconds = db.execute("SELECT * FROM clock").fetchone()
        downtime = time.time() - unix_seconds
        age_seconds += downtime if 0 < downtime < _MAX_DOWNTIME_SECONDS else 0
        self._clock_offset = age_seconds - time.monotonic()
        return db

    def close(self) -> None:
        """Close the connection. The next transaction opens another."""
        if self._db:
            self._db.close()
            self._db = None


def delete_expired_rows(db: sqlite3.Connection, options: DecisionLogOptions, now: int) -> None:
    """Delete what is older than its limit. `now` is a value of `read_age_clock`."""
    cutoff = now - options.max_days * SECONDS_PER_DAY
    # `logged_at` ascends with `sequence`, so this reads only the expired rows.
    db.execute(
        "DELETE FROM decisions WHERE sequence < coalesce(("
        "  SELECT sequence FROM decisions WHERE logged_at >= ? ORDER BY sequence LIMIT 1"
        "), 1 << 62)",
        (cutoff,),
    )
    db.execute("DELETE FROM gaps WHERE logged_at < ?", (cutoff,))
    # An image shows people, so it expires as soon as either clock says so.
    image_seconds = options.image_days * SECONDS_PER_DAY
    db.execute(
        "DELETE FROM images WHERE logged_at <= ? OR time <= ?",
        (now - image_seconds, (time.time() - image_seconds) * 1e6),
    )
    cutoff = now - limits.MAX_STATISTICS_DAYS * SECONDS_PER_DAY
    if db.execute("DELETE FROM counts WHERE logged_at < ?", (cutoff,)).rowcount:
        db.execute(
            "DELETE FROM labels WHERE class_id NOT IN "
            "(SELECT class_id FROM counts UNION SELECT target_id FROM counts)"
        )


def evict_rows(db: sqlite3.Connection, max_bytes: int) -> set[str]:
    """Delete the oldest rows until the file fits in `max_bytes`; return what kinds were deleted.

    Images go first. A stream's decisions go next while they are the majority, so that a flickering
    camera cannot displace the bills.
    """
    evicted_kinds = set()
    while measure_used_bytes(db) > max_bytes:
        image_count, decision_count, stream_count = db.execute(
            "SELECT (SELECT count(*) FROM images), count(*), total(frame_count > 0) FROM decisions"
        ).fetchone()
        if image_count:
            kind, table, condition, row_count = "images", "images", "1", image_count
        elif 2 * stream_count > decision_count:
            kind, table, condition = "stream decisions", "decisions", "frame_count"
            row_count = int(stream_count)
        elif decision_count > 1:
            kind, table, condition, row_count = "decisions", "decisions", "1", decision_count
        else:
            statement = "DELETE FROM counts WHERE date = (SELECT min(date) FROM counts)"
            if not db.execute(statement).rowcount:
                break
            evicted_kinds.add("statistics")
            continue
        db.execute(
            f"DELETE FROM {table} WHERE rowid IN "
            f"(SELECT rowid FROM {table} WHERE {condition} ORDER BY rowid LIMIT ?)",
            (row_count // _EVICTION_DIVISOR + 1,),
        )
        evicted_kinds.add(kind)
    return evicted_kinds
