"""The data directory: its lock, its database and its bundles. docs/formats.md describes it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from plateful.bundles.bundle import Bundle, read_bundle
from plateful.domain.release_state import Slot
from plateful.errors import FolderInUse, StorageFailed
from plateful.storage import disk_usage
from plateful.storage.database import Database
from plateful.system.files import TEMPORARY_FILE_PATTERN, create_directory, try_lock_file


@dataclass(frozen=True)
class DataDirectory:
    """The paths of one data directory, and the operations on its files."""

    path: Path

    @property
    def database_path(self) -> Path:
        """The path of the SQLite database."""
        return self.path / disk_usage.DATABASE_NAME

    @property
    def bundle_directory(self) -> Path:
        """The directory of the bundles, each named by its SHA-256."""
        return self.path / disk_usage.BUNDLES_NAME

    @property
    def engine_directory(self) -> Path:
        """The directory of the engine cache."""
        return self.path / disk_usage.ENGINES_NAME

    @property
    def detector_path(self) -> Path:
        """The path of the default detector's graph."""
        return self.path / disk_usage.DETECTOR_NAME

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory if necessary, and hold its exclusive lock within the block."""
        try:
            create_directory(self.path, 0o700)
            lock_file = try_lock_file(self.path / "lock")
        except OSError as error:
            raise StorageFailed(
                f"cannot use {self.path} as the data directory: {error.strerror}"
            ) from None
        if lock_file is None:
            raise FolderInUse(f"another daemon is using {self.path}")
        with lock_file:
            yield

    def has_database(self) -> bool:
        """Return whether the database file exists and is not empty."""
        return self.database_path.exists() and self.database_path.stat().st_size > 0

    def open_database(self) -> Database:
        """Return the database, which is created if the directory is new."""
        # The database is created before any bundle, so a bundle with no database means data loss.
        return Database(
            self.database_path, must_exist=any(self.bundle_directory.glob("*.plateful"))
        )

    def get_bundle_path(self, slot: Slot) -> Path:
        """Return the path of the bundle in `slot`."""
        return disk_usage.get_bundle_path(self.path, slot)

    def load_bundle(self, slot: Slot) -> Bundle:
        """Return the bundle in `slot`, marked as verified if the slot is."""
        return read_bundle(self.get_bundle_path(slot), slot.is_verified)

    def delete_unreferenced_bundles(self, slots: Iterable[Slot]) -> None:
        """Delete the bundles that are in none of `slots`."""
        _delete_files(
            set(self.bundle_directory.glob("*.plateful")) - set(map(self.get_bundle_path, slots))
        )

    def delete_temporary_files(self) -> None:
        """Delete the temporary files that an interrupted process left."""
        _delete_files(
            [
                *self.path.glob(TEMPORARY_FILE_PATTERN),
                *self.path.glob(f"*/{TEMPORARY_FILE_PATTERN}"),
            ]
        )


def _delete_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # On a read-only disk, a later start deletes it.
            path.unlink()
