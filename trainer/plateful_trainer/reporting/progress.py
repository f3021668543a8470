"""Messages and progress bars on stderr. Under `torchrun`, only rank 0 writes them."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
U = TypeVar("U")

_IS_SILENT = os.environ.get("RANK", "0") != "0"
_CHUNK_SIZE = 256
"""The maximum number of results that `map_in_parallel` buffers."""


def log_message(message: str) -> None:
    """Write `message` to stderr without corrupting an active progress bar."""
    if not _IS_SILENT:
        tqdm.write(message, sys.stderr)


def track_progress[T](
    items: Iterable[T], total: int, description: str, initial: int = 0
) -> Iterator[T]:
    """Yield `items` with a progress bar, refreshed every 0.2 s on a terminal and 30 s in a log."""
    interval_seconds = 0.2 if sys.stderr.isatty() else 30
    yield from tqdm(
        items,
        description,
        total,
        initial=initial,
        mininterval=interval_seconds,
        maxinterval=30,
        delay=interval_seconds,
        disable=_IS_SILENT,
        leave=False,
    )


def map_in_parallel[T, U](
    function: Callable[[T], U], items: Sequence[T], description: str
) -> Iterator[U]:
    """Yield `function(item)` in input order, computed in a thread pool with a progress bar."""
    with ThreadPoolExecutor((os.cpu_count() or 1) + 1) as pool:
        chunks = (items[start : start + _CHUNK_SIZE] for start in range(0, len(items), _CHUNK_SIZE))
        results = (result for chunk in chunks for result in pool.map(function, chunk))
        yield from track_progress(results, len(items), description)
