"""A daemon as a child process, for the demo, tests and benchmarks."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from plateful.client import Client
from plateful.errors import TimedOut, Unavailable

_POLL_TIMEOUT_SECONDS = 0.5
"""The interval between checks that a starting daemon has not exited. A heuristic."""


@dataclass(frozen=True)
class Daemon:
    """A running daemon process and a client that is connected to it."""

    process: subprocess.Popen[bytes]
    client: Client

    def kill(self) -> None:
        """Send SIGKILL, and wait for the process to exit."""
        self.process.kill()
        self.process.wait()


@contextmanager
def launch_daemon(
    data_directory: Path,
    *options: str | Path,
    log: IO[bytes] | int | None = None,
    program: Sequence[str | Path] = ("-m", "plateful"),
) -> Iterator[Daemon]:
    """Yield a ready `plateful serve` on a private Unix socket; terminate it on exit.

    `log` receives its stderr. `program` is the Python interpreter's arguments before `serve`.
    """
    with (
        tempfile.TemporaryDirectory() as socket_directory,
        Client(f"unix:{socket_directory}/socket", retry_for=0) as client,
    ):
        command = [sys.executable, *program, "serve", "--listen", client.target]
        with subprocess.Popen(
            [*command, "--data", data_directory, *options], stderr=log
        ) as process:
            try:
                while not _poll_readiness(client):
                    if process.poll() is not None:
                        raise Unavailable(f"the daemon stopped with status {process.returncode}")
                yield Daemon(process, client)
            finally:
                process.terminate()


def _poll_readiness(client: Client) -> bool:
    with suppress(TimedOut):
        return bool(client.wait_until_ready(_POLL_TIMEOUT_SECONDS))
    return False
