"""The inputs of door events: a message's payload, a child process, and `plateful door`."""

import json
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from plateful.errors import Unavailable

_SOCKET_NAME = "door.sock"
_OPEN_WORDS = "open", "opened", "on", "true", "1"
_CLOSED_WORDS = "closed", "close", "off", "false", "0"
_MAX_MESSAGE_LENGTH = 4096
_RESTART_SECONDS = _SEND_TIMEOUT_SECONDS = 2.0
"""Heuristics."""


def parse_door_state(text: str) -> bool | None:
    """Return whether a message says that the door is open; None if it says neither."""
    value: object = text[:_MAX_MESSAGE_LENGTH]
    with suppress(ValueError, RecursionError):
        value = json.loads(str(value))
    if isinstance(value, dict):
        contact = value.get("contact")  # Zigbee2MQTT's sensors report true for a closed door.
        value = not contact if isinstance(contact, bool) else value.get("state", value.get("door"))
    word = str(value).strip().lower()
    return word in _OPEN_WORDS if word in _OPEN_WORDS + _CLOSED_WORDS else None


def send_door_state(parent_directory: Path, camera_name: str | None, state: str) -> str:
    """Send `state` to the watcher `camera_name`, by default the only one, and return its name."""
    if not camera_name:
        names = sorted(path.parent.name for path in parent_directory.glob(f"*/{_SOCKET_NAME}"))
        if len(names) != 1:
            raise Unavailable(
                f"expected one `plateful watch --fridge` in {parent_directory}, found "
                f"{', '.join(names) or 'none'}; give its --name and --state"
            )
        camera_name = names[0]
    directory = parent_directory / camera_name
    try:
        with _create_socket(directory) as (sender, address):
            sender.settimeout(_SEND_TIMEOUT_SECONDS)
            sender.sendto(state.encode(), address)
    except OSError as error:
        raise Unavailable(
            f"no `plateful watch --fridge` listens in {directory}: {error.strerror or error}"
        ) from None
    return camera_name


@contextmanager
def listen_for_door_states(
    state_directory: Path, handle_message: Callable[[str], None]
) -> Iterator[None]:
    """Pass the messages of `send_door_state` to `handle_message`, on a background thread."""

    def receive_messages() -> None:
        with suppress(OSError):
            while message := listener.recv(_MAX_MESSAGE_LENGTH):
                handle_message(message.decode(errors="replace"))

    (state_directory / _SOCKET_NAME).unlink(missing_ok=True)
    with _create_socket(state_directory) as (listener, address):
        listener.bind(address)
        threading.Thread(target=receive_messages, name="door", daemon=True).start()
        try:
            yield
        finally:
            (state_directory / _SOCKET_NAME).unlink(missing_ok=True)


@contextmanager
def _create_socket(directory: Path) -> Iterator[tuple[socket.socket, str]]:
    """Yield a socket, and an address in `directory` that fits the limit of 108 bytes."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as door_socket:
            yield door_socket, f"/proc/self/fd/{descriptor}/{_SOCKET_NAME}"
    finally:
        os.close(descriptor)


@contextmanager
def run_door_command(
    command: str, handle_message: Callable[[str], None], report_fault: Callable[[str | None], None]
) -> Iterator[None]:
    """Pass each line of a shell command to `handle_message`, and restart it when it exits."""
    stop, lock = threading.Event(), threading.Lock()
    processes: list[subprocess.Popen[bytes]] = []

    def read_lines() -> None:
        while True:
            with lock:
                if stop.is_set():
                    return
                process = subprocess.Popen(
                    command, shell=True, stdout=subprocess.PIPE, start_new_session=True
                )
                processes[:] = [process]
            with process:
                while process.stdout and (line := process.stdout.readline(_MAX_MESSAGE_LENGTH)):
                    report_fault(None)
                    handle_message(line.decode(errors="replace"))
            if not stop.is_set():
                report_fault(f"the door command exited with status {process.returncode}")
            stop.wait(_RESTART_SECONDS)

    threading.Thread(target=read_lines, name="door-command", daemon=True).start()
    try:
        yield
    finally:
        with lock, suppress(ProcessLookupError):
            stop.set()
            for process in processes:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGTERM)
