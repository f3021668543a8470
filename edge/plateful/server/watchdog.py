"""Detects a failed or hung engine, and sends systemd its status and watchdog notifications."""

import asyncio
import os
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from plateful import limits
from plateful.errors import EngineFailed
from plateful.inference.extractor import Extractor
from plateful.recognition.recognizer import Recognizer

_POLL_INTERVAL_SECONDS = 0.5
"""Between engine checks. This and the next are heuristics."""
_NOTIFY_TIMEOUT_SECONDS = 5
_START_TIMEOUT_SECONDS = 3600
"""Equal to the systemd unit's TimeoutStartSec."""


def notify_ready() -> None:
    """Report readiness, and restore the watchdog timeout that `notify_restarting` extended."""
    _notify_systemd(
        "READY=1", "STATUS=serving", *_format_watchdog_timeout(os.environ.get("WATCHDOG_USEC"))
    )


def notify_restarting() -> None:
    """Extend the watchdog timeout: the service stays active while it may rebuild an engine."""
    _notify_systemd(
        "STATUS=restarting after an engine failure",
        *_format_watchdog_timeout(_START_TIMEOUT_SECONDS * 10**6),
    )


def notify_stopping() -> None:
    """Report that the daemon is draining its calls."""
    _notify_systemd("STOPPING=1", "STATUS=draining")


def _format_watchdog_timeout(microseconds: object) -> list[str]:
    return [f"WATCHDOG_USEC={microseconds}"] if os.environ.get("WATCHDOG_USEC") else []


def _notify_systemd(*lines: str) -> None:
    """Send `lines` as sd_notify(3) does."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(OSError):
            notify_socket.settimeout(_NOTIFY_TIMEOUT_SECONDS)
            target = "\0" + address[1:] if address.startswith("@") else address
            notify_socket.sendto("\n".join(lines).encode(), target)


async def wait_for_engine_failure(recognizer: Recognizer) -> str:
    """Return a description of the engine's failure, once it fails or hangs."""
    while True:
        # On a thread, so that a full notification socket blocks no call.
        await asyncio.to_thread(_notify_systemd, "WATCHDOG=1")
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        if failure := await _detect_engine_failure(recognizer):
            return failure


async def _detect_engine_failure(recognizer: Recognizer) -> str:
    extractor, failure = recognizer.snapshot.extractor, ""
    if _has_timed_out(extractor):
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)  # The whole process may have been paused.
        failure = "the engine hangs" if _has_timed_out(extractor) else ""
    elif failed_runners := [r for r in extractor.loaded_runners if r.failure_event.is_set()]:
        # One image may be the cause, so the reference check decides.
        for runner in failed_runners:
            runner.failure_event.clear()
        check_result: Future[str] = Future()
        check_result.set_running_or_notify_cancel()
        threading.Thread(
            target=_run_reference_check, args=(extractor, check_result), daemon=True
        ).start()
        try:
            failure = await asyncio.wait_for(
                asyncio.wrap_future(check_result), limits.ENGINE_TIMEOUT_SECONDS
            )
        except asyncio.TimeoutError:
            failure = "the engine hangs"
    return failure if recognizer.snapshot.extractor is extractor else ""


def _has_timed_out(extractor: Extractor) -> bool:
    now = time.monotonic()
    return any(
        now - start_time > limits.ENGINE_TIMEOUT_SECONDS
        for runner in extractor.loaded_runners
        for start_time in runner.call_start_times.copy().values()
    )


def _run_reference_check(extractor: Extractor, check_result: Future[str]) -> None:
    try:
        extractor.run_reference_check()
    except EngineFailed as error:
        check_result.set_result(f"the engine fails: {error}")
    else:
        check_result.set_result("")
