"""Reports the failure of a call or of one frame."""

import logging

import grpc

from plateful.errors import NotAllowed, PlatefulError
from plateful.rpc import statuses

log = logging.getLogger(__name__)


def report_failure(method_name: str, error: Exception) -> grpc.Status:
    """Log `error`, clear its tracebacks and return its status."""
    public_error = (
        error if isinstance(error, PlatefulError) else PlatefulError("see the daemon's log")
    )
    status = statuses.error_to_status(public_error)
    fields = {"method": method_name, "reason": public_error.reason()}
    if status.code in (grpc.StatusCode.INTERNAL, grpc.StatusCode.DATA_LOSS):
        exc_info = None if public_error is error else error
        log.error("%s failed: %s", method_name, error, exc_info=exc_info, extra=fields)
    elif isinstance(error, NotAllowed):
        log.warning("rejected: %s", status.details, extra=fields)
    else:  # `status.details` is truncated, unlike `error`, which may quote a request's field.
        log.warning(
            "%s failed: %s: %s", method_name, fields["reason"], status.details, extra=fields
        )
    clear_tracebacks(error)
    return status


def report_cancellation(method_name: str, reason: str) -> None:
    """Log a call that the client, its deadline or the transport ended."""
    log.info("%s failed: %s", method_name, reason, extra={"method": method_name, "reason": reason})


def clear_tracebacks(error: BaseException | None) -> None:
    """Break the cycles from `error` through its frames, which keep a request until a full GC."""
    while error:
        error.__traceback__ = None
        error = error.__context__
