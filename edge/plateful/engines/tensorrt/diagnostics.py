"""Converts the errors of TensorRT and pycuda to log records and `EngineFailed`."""

import logging
import threading
import traceback
from collections import deque
from collections.abc import Iterable
from functools import cache
from typing import Any

from plateful.errors import EngineFailed

log = logging.getLogger("plateful.engines.tensorrt")

_OUT_OF_MEMORY_REMEDY = "If memory ran out, stop other programs or add swap, then restart Plateful."
_MAX_RECENT_ERRORS = 3
"""The number of logged errors that an exception's message quotes. A heuristic."""


class _RecentErrors(threading.local):
    """The calling thread's latest errors. TensorRT reports a failure's cause only to its logger."""

    def __init__(self) -> None:
        self.errors: deque[str] = deque(maxlen=_MAX_RECENT_ERRORS)


_recent = _RecentErrors()


@cache  # TensorRT keeps a pointer to the first logger it sees, for the life of the process.
def get_tensorrt_logger(trt: Any) -> Any:
    """Return the TensorRT logger, which forwards to Python's `logging`."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, msg: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                _recent.errors.append(msg)
                log.error("TensorRT: %s", msg)
            elif severity == trt.ILogger.Severity.WARNING:
                log.warning("TensorRT: %s", msg)
            else:
                log.debug("TensorRT: %s", msg)

    return Logger()


def check_result(
    result: Any, action: str, remedy: str = _OUT_OF_MEMORY_REMEDY, causes: Iterable[str] = ()
) -> Any:
    """Return a TensorRT call's `result`; raise `EngineFailed` if it is None or False."""
    logged_errors = list(_recent.errors)
    _recent.errors.clear()
    if result is None or result is False:
        cause = "; ".join(dict.fromkeys([*causes, *logged_errors])) or "no error was logged"
        raise EngineFailed(f"TensorRT could not {action} ({cause}). {remedy}")
    return result


def format_error(error: Exception) -> str:
    """Return `error` as a message for the user.

    Only text may leave the GPU thread: an exception's traceback keeps GPU objects alive, and the
    thread that dropped it would then free them without a current context.
    """
    if isinstance(error, EngineFailed):
        return str(error)
    log.debug("%s", "".join(traceback.format_exception(error)))
    return f"The GPU engine failed ({type(error).__name__}: {error}). {_OUT_OF_MEMORY_REMEDY}"
