"""Wall-clock timing of function calls, of CLI commands and of Classify under a background task."""

import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from plateful.client import Client


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Return the duration of `function(*arguments)` in seconds."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def run_command(client: Client, *arguments: str | Path) -> None:
    """Run `plateful ARGUMENTS` in a new process, against the daemon of `client`."""
    command = [sys.executable, "-m", "plateful", *arguments, "--server", client.target]
    subprocess.run(command, check=True, capture_output=True)


def time_command(client: Client, *arguments: str | Path) -> float:
    """Return the duration of `run_command` in seconds, including the interpreter's start-up."""
    return time_call(run_command, client, *arguments)


def measure_latencies_during(
    client: Client, image: bytes, task: Callable[[], object]
) -> list[float]:
    """Return the latencies in ms of consecutive Classify calls while `task` runs in a thread.

    An exception from a call or from `task` propagates.
    """
    latencies_ms = []
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(task)
        while not future.done():
            latencies_ms.append(1000 * time_call(client.classify, image))
        future.result()
    return latencies_ms
