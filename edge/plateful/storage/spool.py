"""A temporary file that buffers the samples of a Learn call, so that they use no memory."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from plateful import limits
from plateful.storage.samples import NewSample
from plateful.system.files import translate_write_errors

_MAX_IN_MEMORY_BYTES = limits.MIB
"""A smaller spool is never written to disk. A heuristic."""

_open_spools: "set[SampleSpool]" = set()


def get_spooled_bytes() -> int:
    """Return the total size of this process's open spools, which no directory listing shows."""
    return sum(spool.size_bytes for spool in _open_spools.copy())


class SampleSpool:
    """An append-only sequence of samples in an unnamed temporary file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES, dir=str(directory))  # noqa: SIM115
        self._record_sizes: list[int] = []
        self.size_bytes = 0

    def __len__(self) -> int:
        return len(self._record_sizes)

    def append(self, sample: NewSample) -> None:
        """Write `sample` to the file, or raise a storage error."""
        with translate_write_errors(self._directory):
            self._record_sizes.append(self._file.write(msgspec.msgpack.encode(sample)))
            self._file.flush()
        self.size_bytes += self._record_sizes[-1]
        _open_spools.add(self)

    def __iter__(self) -> Iterator[NewSample]:
        self._file.seek(0)
        for record_size in self._record_sizes:
            yield msgspec.msgpack.decode(self._file.read(record_size), type=NewSample)

    def close(self) -> None:
        """Delete the file."""
        _open_spools.discard(self)
        with suppress(OSError):  # On a full disk the final flush fails; its data is not needed.
            self._file.close()
