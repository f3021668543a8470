"""Launchers of a console process and of Chromium, for the console's benchmark and tests."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

# Distributions install the executable under either name.
CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")


@dataclass(frozen=True)
class ConsoleProcess:
    """A running `plateful console`, described by what it printed at start-up."""

    startup_output: str
    pid: int

    @property
    def login_url(self) -> str:
        """The first printed URL, which includes the session token."""
        return self.startup_output.split()[1]


@contextmanager
def launch_console(daemon_address: str, *options: str | Path) -> Iterator[ConsoleProcess]:
    """Yield a `plateful console` process that listens on a free port; terminate it on exit."""
    command = [sys.executable, "-m", "plateful", "console", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(
        [*command, "--server", daemon_address, *options], stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        try:
            startup_output = ""
            for line in process.stdout or ():
                startup_output += line
                if "Ctrl+C" in line:  # The last line that the command prints.
                    break
            yield ConsoleProcess(startup_output, process.pid)
        finally:
            process.terminate()


@contextmanager
def launch_chromium(*flags: str) -> Iterator[Browser]:
    """Yield a headless Chromium that was started with the command-line `flags`."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=flags)
