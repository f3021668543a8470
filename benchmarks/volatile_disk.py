"""A FUSE file system that simulates a power cut by discarding unsynced writes.

`python volatile_disk.py BACKING_DIRECTORY MOUNT_POINT SEED [--ignore-fsync]`

It loads BACKING_DIRECTORY into memory. When unmounted, it writes back what a disk could hold after
a power cut: all synced data, a random subset of each file's later writes, and a random prefix of
each directory's later changes. With `--ignore-fsync`, nothing written since the mount persists.
"""

import errno
import os
import random
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_PERSIST_PROBABILITIES = (0, 0.5, 0.9)
"""The probability that an unsynced write persists, drawn once per power cut. A heuristic."""


@dataclass
class File:
    """A file's current content, its durable content, and the writes between the two."""

    content: bytearray = field(default_factory=bytearray)
    synced_content: bytearray = field(default_factory=bytearray)
    unsynced_writes: list[tuple[int, bytes | None]] = field(default_factory=list)

    def write_data(self, offset: int, data: bytes | None) -> None:
        """Write `data` at `offset`, or truncate the file to `offset` if `data` is None."""
        _apply_write(self.content, offset, data)
        self.unsynced_writes.append((offset, data))

    def sync_changes(self, persist_probability: float = 1.0) -> None:
        """Make each unsynced write durable with `persist_probability`, and discard the others."""
        for offset, data in self.unsynced_writes:
            if random.random() < persist_probability:
                _apply_write(self.synced_content, offset, data)
        self.unsynced_writes.clear()


def _apply_write(content: bytearray, offset: int, data: bytes | None) -> None:
    content.extend(bytes(max(offset - len(content), 0)))
    content[offset : None if data is None else offset + len(data)] = data or b""


@dataclass
class Directory:
    """A directory's current entries, and its versions from the last synced one onwards."""

    entries: "dict[str, File | Directory]" = field(default_factory=dict)
    versions: "list[dict[str, File | Directory]]" = field(default_factory=lambda: [{}])

    def record_version(self) -> None:
        """Append the current entries to `versions`."""
        self.versions.append(dict(self.entries))

    def sync_changes(self) -> None:
        """Make the latest version durable."""
        del self.versions[:-1]


def _load_tree(path: Path) -> File | Directory:
    if path.is_file():
        return File(bytearray(path.read_bytes()), bytearray(path.read_bytes()))
    entries = {child.name: _load_tree(child) for child in path.iterdir()}
    return Directory(entries, [dict(entries)])


def _save_tree(node: File | Directory, path: Path, persist_probability: float) -> None:
    if isinstance(node, File):
        node.sync_changes(persist_probability)
        path.write_bytes(node.synced_content)
        return
    path.mkdir()
    entries = random.choice(node.versions) if persist_probability else node.versions[0]
    for name, child in entries.items():
        _save_tree(child, path / name, persist_probability)


class FuseOperations:
    """The FUSE callbacks on an in-memory tree. mfusepy defines their names and signatures."""

    use_ns = True

    def __init__(self, root: File | Directory, ignore_fsync: bool) -> None:
        self._root, self._ignore_fsync = root, ignore_fsync

    def _find_node(self, path: str) -> Any:
        node: Any = self._root
        for name in Path(path).parts[1:]:
            if (node := node.entries.get(name)) is None:
                raise OSError(errno.ENOENT, path)
        return node

    def _set_entry(self, path: str, node: File | Directory | None) -> int:
        """Link `node` at `path`, or unlink `path` if `node` is None. Return FUSE's success code."""
        parent, name = self._find_node(str(Path(path).parent)), Path(path).name
        parent.entries.pop(name, None)
        parent.entries.update({name: node} if node else {})
        parent.record_version()
        return 0

    def getattr(self, path: str, *_: object) -> dict[str, int]:
        if isinstance(node := self._find_node(path), Directory):
            file_type, size = stat.S_IFDIR, len(node.entries)
        else:
            file_type, size = stat.S_IFREG, len(node.content)
        return {"st_mode": file_type | 0o700, "st_size": size, "st_nlink": 1}

    def statfs(self, *_: object) -> dict[str, int]:
        return dict.fromkeys(("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail"), 1 << 16)

    def readdir(self, path: str, *_: object) -> list[str]:
        return [".", "..", *self._find_node(path).entries]

    def mkdir(self, path: str, *_: object) -> int:
        return self._set_entry(path, Directory())

    def create(self, path: str, *_: object) -> int:
        return self._set_entry(path, File())

    def unlink(self, path: str) -> int:
        return self._set_entry(path, None)

    def rename(self, old_path: str, new_path: str) -> int:
        old_parent = self._find_node(str(Path(old_path).parent))
        return self._set_entry(new_path, old_parent.entries.pop(Path(old_path).name))

    def read(self, path: str, size: int, offset: int, *_: object) -> bytes:
        return bytes(self._find_node(path).content[offset : offset + size])

    def write(self, path: str, data: bytes, offset: int, *_: object) -> int:
        self._find_node(path).write_data(offset, data)
        return len(data)

    def truncate(self, path: str, length: int, *_: object) -> int:
        self._find_node(path).write_data(length, None)
        return 0

    def fsync(self, path: str, *_: object) -> int:
        if not self._ignore_fsync:
            self._find_node(path).sync_changes()
        return 0

    fsyncdir = fsync

    def chmod(self, *_: object) -> int:
        return 0

    chown = utimens = chmod


@contextmanager
def mount_file_system(
    backing_directory: Path, mount_point: Path, seed: int, ignore_fsync: bool = False
) -> Iterator[None]:
    """Mount the file system, and simulate a power cut when the block exits.

    Every process that uses the file system must have exited by then.
    """
    command = [sys.executable, __file__, str(backing_directory), str(mount_point), str(seed)]
    with subprocess.Popen([*command, *(["--ignore-fsync"] if ignore_fsync else [])]) as process:
        while not os.path.ismount(mount_point):
            if process.poll() is not None:
                raise OSError(f"FUSE cannot mount {mount_point}: exit status {process.returncode}")
            time.sleep(0.005)
        try:
            yield
        finally:
            subprocess.run(["fusermount3", "-uz", mount_point], check=True)
    if process.returncode:
        raise RuntimeError(f"the FUSE process exited with status {process.returncode}")


def main() -> None:
    """Serve the file system until it is unmounted, then write back what persists."""
    import mfusepy  # Imported here, since it fails without libfuse.

    backing_directory, mount_point, seed = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    ignore_fsync = "--ignore-fsync" in sys.argv[4:]
    random.seed(seed)
    root = _load_tree(backing_directory)
    mfusepy.FUSE(FuseOperations(root, ignore_fsync), mount_point, foreground=True, nothreads=True)
    shutil.rmtree(backing_directory)
    persist_probability = 0 if ignore_fsync else random.choice(_PERSIST_PROBABILITIES)
    _save_tree(root, backing_directory, persist_probability)


if __name__ == "__main__":
    main()
