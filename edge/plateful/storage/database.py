"""The SQLite database file: connections, migrations and transactions."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib import resources
from pathlib import Path

from plateful import limits
from plateful.errors import DamagedData, NewerFormat, StorageFailed, StorageFull
from plateful.storage.convert_format_2 import convert_format_2
from plateful.storage.integrity import IntegrityVerifier
from plateful.system.files import sync_directory, translate_write_errors

log = logging.getLogger(__name__)

_APPLICATION_ID = int.from_bytes(b"PLTF", "big")
_MIGRATION_DIRECTORY = resources.files("plateful.storage") / "migrations"
MIGRATIONS = [
    file.read_text("utf-8")
    for file in sorted(_MIGRATION_DIRECTORY.iterdir(), key=lambda file: file.name)
]
WRITE_ERRORS = (StorageFull, StorageFailed)

RETAINED_WAL_BYTES = 16 * limits.MIB
"""A larger WAL is truncated after the commit. A heuristic: 4 times SQLite's autocheckpoint size."""
MAX_BLOCKED_WAL_BYTES = 256 * limits.MIB
"""Above this size, a WAL that cannot be truncated makes Learn fail. A heuristic."""
_BUSY_TIMEOUT_SECONDS = 30
"""How long a statement waits for another process's lock. A heuristic."""
_CHECKPOINT_TIMEOUT_SECONDS = 1
"""Short, because a blocked checkpoint holds the write lock and is retried later."""
MAX_VACUUM_BYTES = 64 * limits.MIB
"""VACUUM copies the rows to memory, and blocks changes while it runs. A heuristic."""


def measure_used_bytes(db: sqlite3.Connection) -> int:
    """Return the size of the pages in use: images, caches, history and indexes."""
    page_count, free_page_count, page_size = (
        db.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((page_count - free_page_count) * page_size)


def apply_migrations(db: sqlite3.Connection, from_version: int, to_version: int) -> None:
    """Migrate the schema from `from_version` to `to_version`, in one transaction per version."""
    (foreign_keys,) = db.execute("PRAGMA foreign_keys").fetchone()
    for version, script in enumerate(MIGRATIONS[from_version:to_version], from_version + 1):
        with db:  # Commits, or rolls back.
            db.executescript(f"PRAGMA foreign_keys = OFF; BEGIN; {script}")
            if version == 3:
                convert_format_2(db)
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {version}")
        db.execute(f"PRAGMA foreign_keys = {foreign_keys}")


class Database:
    """A database with one writer at a time, whose commits are durable; readers never block.

    It opens on a full or read-only disk too, and resumes writing once the disk is writable.
    """

    def __init__(self, path: Path, *, must_exist: bool = False) -> None:
        """Open or create the database. With `must_exist`, a missing or empty file is corruption."""
        self.path = path
        self.write_lock = threading.RLock()
        self._writer: sqlite3.Connection | None = None
        self.write_error = ""
        """The error message of the latest write, or "" if it succeeded."""
        self.used_bytes = 0
        """`measure_used_bytes` at the latest commit."""
        self.is_truncation_pending = False
        """Whether the latest `truncate_wal` failed."""
        self.has_unerased_pages = False
        """Whether purged data is on disk until `truncate_wal` succeeds."""
        self.verifier = IntegrityVerifier()
        self.closed_event = threading.Event()
        self._background_threads: list[threading.Thread] = []
        self._schema_version = (
            self._read_schema_version() if path.exists() and path.stat().st_size else 0
        )
        if must_exist and not self._schema_version:
            raise self.create_corruption_error("it is missing or empty")
        if self._schema_version < len(MIGRATIONS):
            with self._translate_errors():
                self._open_writer()

    def _read_schema_version(self) -> int:
        """Return the file's data format; raise if it is newer or belongs to another application."""
        with self.read_transaction() as db:
            application_id, version, table_count = db.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master) "
                "FROM pragma_application_id, pragma_user_version"
            ).fetchone()
            self.used_bytes = measure_used_bytes(db)
        if table_count and application_id != _APPLICATION_ID:
            raise StorageFailed(
                f"{self.path} is not a Plateful database (application_id={application_id}); "
                "choose another data directory"
            )
        if version > len(MIGRATIONS):
            raise NewerFormat(
                f"{self.path} has data format {version}, and the maximum supported is "
                f"{len(MIGRATIONS)}; upgrade Plateful to use it"
            )
        return int(version)

    def _connect(self, uri_query: str, script: str) -> sqlite3.Connection:
        uri = f"{self.path.absolute().as_uri()}?{uri_query}"
        db = sqlite3.connect(
            uri,
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            db.executescript(script)
        except BaseException:
            db.close()
            raise
        return db

    def _open_writer(self) -> sqlite3.Connection:
        if self._writer is None:
            with translate_write_errors(self.path):
                if not self._schema_version:
                    self.path.touch(0o600)
                db = self._connect(
                    "mode=rw",
                    ("" if self._schema_version else "PRAGMA auto_vacuum = FULL;")
                    + "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                    "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;"
                    f"PRAGMA journal_size_limit = {RETAINED_WAL_BYTES};"
                    "PRAGMA temp_store = MEMORY;",
                )
                apply_migrations(db, self._schema_version, len(MIGRATIONS))
                self._schema_version = len(MIGRATIONS)
                sync_directory(self.path.parent)
            self._writer = db
        return self._writer

    @contextmanager
    def write_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a write transaction. A nested call joins the outer transaction."""
        with self.write_lock:
            if self._writer and self._writer.in_transaction:
                yield self._writer
                return
            try:
                with self._translate_errors(), self._open_writer() as db:
                    db.execute("BEGIN IMMEDIATE")
                    yield db
                    used_bytes = measure_used_bytes(db)
            except WRITE_ERRORS as error:
                if error.__cause__:
                    self.write_error = str(error)
                    self._close_writer()  # A connection opened on a read-only disk stays read-only.
                raise
            self.write_error, self.used_bytes = "", used_bytes
            # SQLite silently discards a corrupt WAL, so each commit is checkpointed immediately.
            with suppress(sqlite3.OperationalError):
                db.execute("PRAGMA wal_checkpoint(PASSIVE)")
            if self.is_truncation_pending or self.get_wal_bytes() > RETAINED_WAL_BYTES:
                self.truncate_wal(timeout_seconds=0)

    @contextmanager
    def write_without_foreign_keys(self) -> Iterator[sqlite3.Connection]:
        """Yield an outermost transaction, whose caller must keep all references valid."""
        with self.write_lock:
            with self._translate_errors():
                self._open_writer().execute("PRAGMA foreign_keys = OFF")
            try:
                with self.write_transaction() as db:
                    yield db
            finally:
                if self._writer:
                    self._writer.execute("PRAGMA foreign_keys = ON")

    @contextmanager
    def suppress_write_errors(self) -> Iterator[None]:
        """Log and suppress `WRITE_ERRORS`, for optional writes such as those of caches."""
        try:
            yield
        except WRITE_ERRORS as error:
            log.warning("%s", error)

    @contextmanager
    def read_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a read-only connection with a consistent snapshot of the committed data."""
        with self._translate_errors(), closing(self._open_reader()) as db:
            yield db

    def _open_reader(self) -> sqlite3.Connection:
        script = "BEGIN; SELECT count(*) FROM sqlite_master;"
        try:
            return self._connect("mode=ro", script)
        except sqlite3.OperationalError:
            # The WAL index (-shm) cannot be written. With an empty WAL, the file is complete.
            uri_query = "mode=ro&readonly_shm=1" if self.get_wal_bytes() else "immutable=1"
            return self._connect(uri_query, script)

    def get_wal_bytes(self) -> int:
        """Return the size of the WAL file, or 0 if it does not exist."""
        try:
            return self.path.with_name(f"{self.path.name}-wal").stat().st_size
        except FileNotFoundError:
            return 0

    def truncate_wal(self, timeout_seconds: float = _CHECKPOINT_TIMEOUT_SECONDS) -> None:
        """Checkpoint and empty the WAL, or else set `is_truncation_pending`."""
        with self.write_lock:
            try:
                db = self._open_writer()
                db.execute(f"PRAGMA busy_timeout = {int(1000 * timeout_seconds)}")
                # A checkpoint that a reader blocks returns busy=1; it does not raise.
                is_blocked = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
                db.execute(f"PRAGMA busy_timeout = {1000 * _BUSY_TIMEOUT_SECONDS}")
            except (sqlite3.DatabaseError, *WRITE_ERRORS):
                self._close_writer()
                is_blocked = self.get_wal_bytes() > 0
            self.is_truncation_pending = bool(is_blocked)
            self.has_unerased_pages &= self.is_truncation_pending

    def check_wal_size(self) -> None:
        """Raise StorageFull if the WAL is over `MAX_BLOCKED_WAL_BYTES` and cannot be truncated."""
        if self.get_wal_bytes() > MAX_BLOCKED_WAL_BYTES:
            self.truncate_wal()
            if self.is_truncation_pending:
                raise StorageFull(self._describe_blocked_checkpoint())

    def _describe_blocked_checkpoint(self) -> str:
        return (
            f"the WAL of {self.path} ({self.get_wal_bytes() / limits.MIB:.1f} MiB) cannot be "
            "checkpointed, so purged data stays on disk: close other programs that read the "
            "database, and check that the disk is writable"
        )

    def vacuum(self) -> bool:
        """Rebuild a file of at most `MAX_VACUUM_BYTES`, and return whether it was rebuilt."""
        with self.write_lock, self.suppress_write_errors(), self._translate_errors():
            if self.used_bytes <= MAX_VACUUM_BYTES:
                db = self._open_writer()
                db.executescript("PRAGMA auto_vacuum = FULL; VACUUM;")
                self.used_bytes = measure_used_bytes(db)
                return True
        return False

    def get_warnings(self) -> list[str]:
        """Return the warnings about corruption and a blocked checkpoint."""
        warnings = self.verifier.get_warnings()
        if self.has_unerased_pages or (
            self.is_truncation_pending and self.get_wal_bytes() > MAX_BLOCKED_WAL_BYTES
        ):
            warnings.append(self._describe_blocked_checkpoint())
        return warnings

    def start_background_task(self, task: Callable[[], None]) -> None:
        """Run `task` in a thread that `close` joins. It must return once `closed` is set."""
        thread = threading.Thread(target=task, name="storage maintenance", daemon=True)
        thread.start()
        self._background_threads.append(thread)

    def _close_writer(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def close(self) -> None:
        """Join the background tasks, and close the writer."""
        self.closed_event.set()
        for thread in self._background_threads:
            thread.join()
        with self.write_lock:
            self._close_writer()

    def create_corruption_error(self, cause: object) -> DamagedData:
        """Return the error for a corrupt database file, with the remedy."""
        return DamagedData(
            f"{self.path} is corrupt ({cause}), and was not modified. Stop the daemon and run "
            f"`plateful restore BACKUP --data {self.path.parent}`, or move that directory to "
            "start with an empty one"
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert SQLite's errors to `StorageFull`, `DamagedData` or `StorageFailed`."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if "disk is full" in str(error):
                raise StorageFull(f"the disk that holds {self.path} is full") from error
            if type(error) is sqlite3.DatabaseError or "decode" in str(error):
                raise self.create_corruption_error(error) from error
            raise StorageFailed(
                f"cannot use {self.path} ({error}); check for a full, read-only or failing disk"
            ) from error
