"""Runs an operation through one interface, and measures all the processes that take part."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.browser import ConsoleProcess
from benchmarks.features.operations import POLL_INTERVAL_SECONDS, Operation
from benchmarks.timing import time_call
from plateful.testing.daemon_process import Daemon

INTERFACES = "Client", "CLI", "Console"


class Cost(NamedTuple):
    """The seconds of one call. CPU time includes any background refit that the call causes."""

    wall_seconds: float
    cpu_seconds: float
    daemon_cpu_seconds: float


class Meter:
    """Measures operations on the first of `daemons`, which `console` serves."""

    def __init__(self, daemons: Sequence[Daemon], console: ConsoleProcess) -> None:
        self._daemons, self._console = daemons, console

    def measure_operation(self, operation: Operation, interface: str) -> Cost | None:
        """Return the cost of `operation`, or None if `interface` lacks it."""
        call: Callable[[], object] | None = operation.call_client
        if interface == "CLI":
            call = partial(self._run_command, *a) if (a := operation.cli_arguments) else None
        elif interface == "Console":
            call = partial(self._post_request, *r) if (r := operation.console_request) else None
        if not call:
            return None
        initial_daemon, initial_caller = self._read_settled_cpu_seconds()
        wall_seconds = time_call(call)
        daemon, caller = self._read_settled_cpu_seconds()
        if operation.is_undone:
            self._daemons[0].client.undo()
        daemon -= initial_daemon
        return Cost(wall_seconds, daemon + caller - initial_caller, daemon)

    def _read_settled_cpu_seconds(self) -> tuple[float, float]:
        """Return the CPU time of the daemons, once they have refitted, and that of the callers."""
        caller_seconds = _read_cpu_seconds(os.getpid()) + _read_cpu_seconds(self._console.pid)
        while any(
            status.refit_pending or status.detector_state in ("downloading", "loading")
            for status in (daemon.client.status() for daemon in self._daemons)
        ):
            time.sleep(POLL_INTERVAL_SECONDS)
        return sum(_read_cpu_seconds(d.process.pid) for d in self._daemons), caller_seconds

    def _run_command(self, *arguments: str | Path) -> None:
        result = subprocess.run(
            [sys.executable, "-m", "plateful", *arguments],
            env=os.environ | {"PLATEFUL_SERVER": self._daemons[0].client.target},
            capture_output=True,
            text=True,
        )
        is_warning = arguments[:2] == ("fleet", "status") and result.returncode == 1
        if result.returncode and not is_warning:
            raise RuntimeError(f"{arguments} exited with {result.returncode}: {result.stderr}")

    def _post_request(self, name: str, body: dict[str, object]) -> None:
        origin, token = self._console.login_url.split("/#token=")
        headers = {"Authorization": f"Bearer {token}"}
        request = urllib.request.Request(f"{origin}/api/{name}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            response.read()


def _read_cpu_seconds(pid: int) -> float:
    """Return the user and system time of a process and of its children that have exited."""
    return float(sum(psutil.Process(pid).cpu_times()[:4]))
