"""The layout of safetensors files: reading one tensor at a time, and selecting some of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
from numpy.typing import NDArray

from plateful.errors import BadBundle

RangeReader = Callable[[int, int], Iterable[bytes]]
"""A function that yields a file's bytes from a start offset to a stop offset, in chunks."""

_LENGTH_BYTES = 8
"""The size of the header's length field, and the alignment of the tensor data."""
_MAX_HEADER_BYTES = 100_000_000
"""The limit in the safetensors specification."""
_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "I32": "<i4", "I64": "<i8"}
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class _TensorEntry:
    """One value of a header. The field names are its JSON keys."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def create_file_reader(path: Path) -> RangeReader:
    """Return a `RangeReader` of the file at `path`."""

    def read_range(start: int, stop: int) -> Iterator[bytes]:
        with path.open("rb") as file:
            file.seek(start)
            while chunk := file.read(min(_CHUNK_BYTES, stop - file.tell())):
                yield chunk

    return read_range


def _read_header(read_range: RangeReader) -> tuple[int, dict[str, _TensorEntry]]:
    """Return the offset of the tensor data, and each tensor's entry. Raise `ValueError`."""
    length = int.from_bytes(b"".join(read_range(0, _LENGTH_BYTES)), "little")
    if not 0 < length <= _MAX_HEADER_BYTES:
        raise ValueError(f"expected a header of 1 to {_MAX_HEADER_BYTES} bytes, got {length}")
    data_offset = _LENGTH_BYTES + length
    header = msgspec.json.decode(
        b"".join(read_range(_LENGTH_BYTES, data_offset)), type=dict[str, Any]
    )
    header.pop("__metadata__", None)
    return data_offset, msgspec.convert(header, dict[str, _TensorEntry])


def select_tensors(
    read_range: RangeReader, prefixes: tuple[str, ...]
) -> tuple[bytes, list[tuple[int, int]]]:
    """Return a file with only the tensors whose names start with one of `prefixes`.

    The result is that file's header, and the (start, stop) of the source's ranges that follow it.
    """
    data_offset, entries = _read_header(read_range)
    selected_entries, ranges, size = {}, list[tuple[int, int]](), 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if name.startswith(prefixes):
            start, stop = (data_offset + offset for offset in entry.data_offsets)
            selected_entries[name] = replace(entry, data_offsets=(size, size + stop - start))
            size += stop - start
            is_adjacent = ranges and ranges[-1][1] == start
            ranges.append((ranges.pop()[0] if is_adjacent else start, stop))
    header = msgspec.json.encode(selected_entries)
    header += b" " * (-len(header) % _LENGTH_BYTES)
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header, ranges


class TensorFile(Mapping[str, NDArray[Any]]):
    """The tensors of a safetensors file, by name.

    Each lookup returns a read-only memory map, so only the pages in use occupy memory.
    """

    def __init__(self, path: Path) -> None:
        """Raise `BadBundle` if `path` is not a complete safetensors file."""
        self._path = path
        try:
            safetensors.safe_open(path, "numpy")  # Validates the offsets against the file's size.
            self._data_offset, self._entries = _read_header(create_file_reader(path))
        except (OSError, safetensors.SafetensorError) as error:
            raise BadBundle(f"cannot read the weights in {path}: {error}") from None

    def __getitem__(self, name: str) -> NDArray[Any]:
        entry = self._entries[name]
        if entry.dtype not in _DTYPES:
            raise BadBundle(
                f"{self._path}: expected a dtype in {list(_DTYPES)}, got {entry.dtype} for {name}"
            )
        offset = self._data_offset + entry.data_offsets[0]
        return np.asarray(np.memmap(self._path, _DTYPES[entry.dtype], "r", offset, entry.shape))

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
