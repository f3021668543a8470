"""Matching of the image that an annotation names to a file."""

import operator
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from plateful.domain import names
from plateful.errors import BadTable
from plateful.formats.annotations.entries import ImageEntry
from plateful.formats.annotations.layout import find_split


def compute_file_key(name: str) -> str:
    """Return a key that is equal for names that Windows or macOS treats as one file."""
    text = name.encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", text).casefold()


class ImageIndex:
    """The images below `root`, by name and by stem."""

    def __init__(self, root: Path, image_paths: list[Path]) -> None:
        self._root = root
        self._paths_by_name: dict[str, list[Path]] = defaultdict(list)
        self._paths_by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in image_paths:
            self._paths_by_name[compute_file_key(path.name)].append(path)
            self._paths_by_stem[compute_file_key(path.stem)].append(path)

    def has_image(self, file: Path) -> bool:
        """Return whether `file` is named after an image: `a.xml` or `a.jpg.xml`."""
        key = compute_file_key(file.stem)
        return key in self._paths_by_stem or key in self._paths_by_name

    def find_by_file_stem(self, entry: ImageEntry) -> list[Path]:
        """Return the nearest images that the file of `entry` is named after."""
        key = compute_file_key(entry.file.stem)
        paths = self._paths_by_stem.get(key) or self._paths_by_name.get(key, [])
        return self._select_nearest(entry, PurePosixPath(entry.file.name), paths)

    def find_by_image_name(self, entry: ImageEntry) -> list[Path]:
        """Return the nearest images with `entry.image_name`, or else with another extension."""
        for name in (entry.image_name, unquote(entry.image_name)):
            declared_path = PurePosixPath(name.replace("\\", "/"))
            key = compute_file_key(declared_path.name)
            paths = (
                self._paths_by_name.get(key)
                or self._paths_by_stem.get(key)
                or self._paths_by_stem.get(compute_file_key(declared_path.stem))
            )
            if paths:
                return self._select_nearest(entry, declared_path, paths)
        return []

    def _select_nearest(
        self, entry: ImageEntry, declared_path: PurePosixPath, paths: list[Path]
    ) -> list[Path]:
        """Return those of `paths` whose location fits the file of `entry` best."""
        file_directories = entry.file.parent.relative_to(self._root).parts
        hints = [*file_directories, entry.subset, "" if entry.is_sidecar else entry.file.stem]
        words, split = _split_words(hints), find_split([*hints, *declared_path.parent.parts])
        declared_directory = Path(os.path.normpath(entry.file.parent / declared_path.parent))
        declared_names = [compute_file_key(name) for name in reversed(declared_path.parent.parts)]
        score_by_path = {}
        for path in paths:
            directories = path.parent.relative_to(self._root).parts
            is_declared = Path(os.path.normpath(path.parent)) == declared_directory
            # Splits often repeat names. One directory may also serve several COCO splits.
            is_other_split = split and find_split(directories) not in (None, split)
            if is_other_split and not is_declared and (entry.is_sidecar or len(paths) > 1):
                continue
            actual_names = [compute_file_key(name) for name in reversed(directories)]
            score_by_path[path] = (
                is_declared,
                _count_common_prefix(file_directories, directories),
                _count_common_prefix(declared_names, actual_names),
                len(words & _split_words(directories)),
                -len(directories),
                path.stem == declared_path.stem,
            )
        best_score = max(score_by_path.values(), default=None)
        return [path for path, score in score_by_path.items() if score == best_score]

    def find_image(self, entry: ImageEntry, sidecars: dict[Path, ImageEntry]) -> Path:
        """Return the image of `entry`. `sidecars` has each one-image entry by its file's path.

        The name in the file takes precedence over the file's own stem. It is outdated, and ignored,
        if no such image exists nearby, or if that image's own annotation file names it too.
        """
        named = self.find_by_image_name(entry)
        same_stem = self.find_by_file_stem(entry) if entry.is_sidecar else []
        paths = named or same_stem
        if named and same_stem and named[0] not in same_stem:
            named_distance, stem_distance = (
                -_count_common_prefix(entry.file.parent.parts, candidates[0].parent.parts)
                for candidates in (named, same_stem)
            )
            other = sidecars.get(entry.file.with_name(named[0].stem + entry.file.suffix), entry)
            if stem_distance < named_distance:
                paths = same_stem
            elif other is not entry:
                if self.find_by_image_name(other) != named:
                    raise BadTable(
                        f"its image is ambiguous: it is named after {same_stem[0]}, but it names "
                        f"{named[0]}, for which {other.file} exists. Correct the name in the file"
                    )
                paths = same_stem
        if len(paths) != 1:
            name = entry.image_name[-200:] or names.format_path(entry.file.stem)
            listing = "".join(f", {path}" for path in paths[:2])
            raise BadTable(f"expected 1 image named {name!r}, found {len(paths)}{listing}")
        return paths[0]


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of leading elements that are equal in `first` and `second`."""
    return len(list(takewhile(bool, map(operator.eq, first, second))))


def _split_words(path_components: Iterable[str]) -> set[str]:
    keys = list(map(compute_file_key, path_components))
    return {*keys, *(word for key in keys for word in re.split(r"[-_. ]", key))} - {""}
