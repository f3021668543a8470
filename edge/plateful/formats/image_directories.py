"""Discovery of image files in a directory tree, and their labels from directory names."""

import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from plateful.domain import names
from plateful.errors import BadRequest

_IGNORED_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "lost+found"}
"""Metadata that Windows, macOS, Synology and fsck create, in lower case."""
_DOCUMENT_SUFFIXES = {
    *(".txt", ".md", ".csv", ".tsv", ".xlsx", ".json", ".xml", ".yaml", ".yml", ".pdf", ".html"),
    *(".aae", ".xmp", ".mov", ".mp4", ".zip"),
    *(".names", ".labels", ".data", ".cache", ".cfg", ".jsonl", ".ndjson", ".tfrecord", ".pbtxt"),
}
_DOCUMENT_NAMES = {"LICENSE", "README"}


@dataclass
class ScanResult:
    """The files that `find_images` found."""

    images: list[Path] = field(default_factory=list)
    """Candidate images. The decoder identifies the format by content, not by suffix."""
    documents: list[Path] = field(default_factory=list)
    """Files whose name marks them as non-images, such as text, annotations and sidecar files."""
    symlink_loops: list[Path] = field(default_factory=list)
    """The skipped symlinks that lead to themselves, or to a directory that contains them."""


def find_images(paths: list[Path]) -> ScanResult:
    """Return the files in `paths`, and the non-hidden files below its directories, in order."""
    result = ScanResult()
    for path in paths:
        if _is_symlink_loop(path):
            result.symlink_loops.append(path)
        elif os.path.isdir(path):  # noqa: PTH112 - `Path.is_dir` can raise before Python 3.14.
            for file in _walk_directory(path, frozenset(), result.symlink_loops):
                is_document = (
                    file.suffix.lower() in _DOCUMENT_SUFFIXES or file.name in _DOCUMENT_NAMES
                )
                (result.documents if is_document else result.images).append(file)
        else:
            result.images.append(path)
    return result


def _is_symlink_loop(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _walk_directory(
    directory: Path, ancestors: frozenset[Path], symlink_loops: list[Path]
) -> Iterator[Path]:
    """Yield the files below `directory`, sorted by name. `ancestors` detects symlink cycles."""
    if (resolved := directory.resolve()) in ancestors:
        symlink_loops.append(directory)
        return
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError:
        yield directory  # The caller's read fails too, and reports it as an unreadable file.
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES:
            continue
        path = directory / entry.name
        if entry.is_symlink() and _is_symlink_loop(path):
            symlink_loops.append(path)
        elif os.path.isdir(path):  # noqa: PTH112
            yield from _walk_directory(path, ancestors | {resolved}, symlink_loops)
        elif entry.is_symlink() or entry.is_file():
            yield path


def label_by_directory(root: Path, image_paths: list[Path]) -> dict[Path, str]:
    """Return each image's label: its topmost directory below `root` that directly has images.

    So `fruit/apple/1.jpg` has the label `apple`, as has `apple/more/2.jpg` if `apple/1.jpg` exists.
    Images directly in `root` are omitted.
    """
    image_directories = {image_path.parent for image_path in image_paths} - {root}
    class_directories = {
        parent: next(
            ancestor
            for ancestor in (*reversed(parent.parents), parent)
            if ancestor in image_directories
        )
        for parent in image_directories
    }
    labels = {
        directory: names.decode_directory_name(directory.name)
        for directory in sorted(set(class_directories.values()))
    }
    directory_by_key: dict[str, Path] = {}
    for directory, label in labels.items():
        first_directory = directory_by_key.setdefault(names.compute_name_key(label), directory)
        if first_directory.parent != directory.parent:
            raise BadRequest(
                f"{first_directory} and {directory} would both be the class {label!r}. Pass the "
                "parent of the class directories, or teach each class with --label"
            )
    return {
        image_path: labels[class_directories[image_path.parent]]
        for image_path in image_paths
        if image_path.parent != root
    }
