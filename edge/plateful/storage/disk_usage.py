"""The layout of the data directory, and the size of each of its parts."""

import os
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from sqlite3 import Connection

from plateful.domain.release_state import Slot
from plateful.storage import state

DATABASE_NAME = "lessons.sqlite"
BUNDLES_NAME = "bundles"
DETECTOR_NAME = "default.detector"
ENGINES_NAME = "engines"
REPLACED_PATTERN = "replaced-*"
"""Directories to which `plateful restore` moved a database."""

_CATEGORY_BY_PATTERN = {
    DATABASE_NAME: "database",
    f"{DATABASE_NAME}-*": "wal",
    BUNDLES_NAME: "bundle",
    DETECTOR_NAME: "bundle",
    ENGINES_NAME: "engine",
    REPLACED_PATTERN: "replaced",
    "*": "other",
}


def get_bundle_path(data_directory: Path, slot: Slot) -> Path:
    """Return the path of the bundle in `slot`."""
    return data_directory / BUNDLES_NAME / f"{slot.sha256}.plateful"


def list_bundle_paths(data_directory: Path, db: Connection) -> list[Path]:
    """Return the paths of the active, previous and staged bundles."""
    releases = state.get_releases(db)
    return [get_bundle_path(data_directory, slot) for slot in releases.slots] if releases else []


def list_replaced_directories(data_directory: Path) -> list[Path]:
    """Return the directories that match `REPLACED_PATTERN`, oldest first."""
    return sorted(data_directory.glob(REPLACED_PATTERN))


def measure_data_directory(data_directory: Path) -> Counter[str]:
    """Return the total file size for each category of `_CATEGORY_BY_PATTERN`."""
    sizes = Counter[str]()
    for parent, _, file_names in os.walk(data_directory):
        for path in (Path(parent, name) for name in file_names):
            top_name = path.relative_to(data_directory).parts[0]
            category = next(
                name for pattern, name in _CATEGORY_BY_PATTERN.items() if fnmatch(top_name, pattern)
            )
            with suppress(OSError):  # Unlinked since it was listed.
                sizes[category] += path.lstat().st_size
    return sizes
