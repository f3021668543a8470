"""`plateful serve`, which kills itself inside a migration or a background refit on request.

`python benchmarks/crash_injection.py TRIGGER_PATH serve OPTION...`

Both phases are too short for a timer to hit. Once TRIGGER_PATH contains `PHASE CALL_COUNT`, the
process sends itself SIGKILL at that many function calls into PHASE. Small galleries get online
updates too, and refits start with no debounce, so that they overlap with changes.
"""

import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal
from unittest import mock

from plateful.cli import main
from plateful.services import refitter, snapshot_builder
from plateful.storage import database

Phase = Literal["migration", "refit"]


def get_program(trigger_path: Path) -> list[str]:
    """Return the `program` argument of `launch_daemon`."""
    return [__file__, str(trigger_path)]


def schedule_kill(trigger_path: Path, phase: Phase, call_count: int) -> None:
    """Make the daemon that watches `trigger_path` kill itself `call_count` calls into `phase`."""
    trigger_path.with_suffix(".new").write_text(f"{phase} {call_count}")
    trigger_path.with_suffix(".new").replace(trigger_path)


class CallCounter:
    """Counts the calls of Python and C functions, and kills the process above `max_count`."""

    def __init__(self) -> None:
        self.count = 0
        self.max_count = sys.maxsize

    @contextmanager
    def count_calls(self) -> Iterator[None]:
        """Count the calls of the current thread."""
        sys.setprofile(self._handle_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _handle_event(self, frame: object, event: str, argument: object) -> None:
        self.count += event in ("call", "c_call")
        if self.count > self.max_count:
            os.kill(os.getpid(), signal.SIGKILL)


def _inject_kill(owner: object, name: str, phase: Phase, trigger_path: Path) -> None:
    """Wrap the function `name` of `owner`. Its calls are counted across invocations."""
    function: Callable[..., object] = getattr(owner, name)
    counter = CallCounter()

    @functools.wraps(function)
    def call_function(*arguments: Any) -> object:
        trigger = []
        with suppress(FileNotFoundError):
            trigger = trigger_path.read_text().split()
        if trigger[:1] != [phase]:
            return function(*arguments)
        counter.max_count = int(trigger[1])
        with counter.count_calls():
            return function(*arguments)

    setattr(owner, name, call_function)


if __name__ == "__main__":
    path = Path(sys.argv.pop(1))
    _inject_kill(database, "apply_migrations", "migration", path)
    _inject_kill(refitter.Refitter, "refit_models", "refit", path)
    _inject_kill(refitter.Refitter, "_store_models", "refit", path)
    with (
        mock.patch.multiple(refitter, _POLL_INTERVAL_SECONDS=0.01, _DEBOUNCE_SECONDS=0),
        mock.patch.object(snapshot_builder, "MAX_IMMEDIATE_FIT_SAMPLES", 4),
    ):
        main()
