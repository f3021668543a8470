"""Detection of Plateful's archives among the other files that a command accepts."""

from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile


def is_archive(path: Path, suffix: str) -> bool:
    """Return whether `path` is a file with `suffix`, or a ZIP file with a manifest."""
    if not path.is_file() or path.suffix == suffix:
        return path.is_file()
    with suppress(BadZipFile, OSError), ZipFile(path) as archive:
        return "manifest.json" in archive.namelist()
    return False
