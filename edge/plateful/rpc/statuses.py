"""Converts errors to gRPC statuses in the daemon, and statuses to errors in clients."""

from collections.abc import Iterator

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from plateful import errors
from plateful.errors import PlatefulError

ERROR_DOMAIN = "plateful"
_MAX_MESSAGE_BYTES = 1200
"""Trailers are limited to 8 KiB, and carry the message twice: once percent-encoded, at up to 3x."""

STATUS_CODES: dict[type[PlatefulError], grpc.StatusCode] = {
    errors.BadInput: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Conflict: grpc.StatusCode.ALREADY_EXISTS,
    errors.NotAllowed: grpc.StatusCode.PERMISSION_DENIED,
    errors.WrongState: grpc.StatusCode.FAILED_PRECONDITION,
    errors.StaleRevision: grpc.StatusCode.ABORTED,
    errors.Exhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.TimedOut: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.DamagedData: grpc.StatusCode.DATA_LOSS,
    PlatefulError: grpc.StatusCode.INTERNAL,
}


def error_to_status(error: PlatefulError) -> grpc.Status:
    """Return the status for `error`, with its reason in an `ErrorInfo` detail."""
    code = next(code for base_class, code in STATUS_CODES.items() if isinstance(error, base_class))
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason(), domain=ERROR_DOMAIN)
    )
    grpc_status: grpc.Status = rpc_status.to_status(status)
    return grpc_status


def error_from_call(call: grpc.RpcError) -> PlatefulError:
    """Return the error that the daemon raised or, if gRPC itself failed, the class for its code."""
    info = error_details_pb2.ErrorInfo()
    status = rpc_status.from_call(call)
    if status and status.details:
        status.details[0].Unpack(info)
    base_class = next(
        (error_class for error_class, code in STATUS_CODES.items() if code == call.code()),
        PlatefulError,
    )
    error_class = next(
        (
            error_class
            for error_class in _iterate_subclasses(base_class)
            if error_class.reason() == info.reason
        ),
        base_class,
    )
    return error_class(call.details())


def _iterate_subclasses(error_class: type[PlatefulError]) -> Iterator[type[PlatefulError]]:
    """Yield `error_class` and its subclasses, recursively."""
    yield error_class
    for subclass in error_class.__subclasses__():
        yield from _iterate_subclasses(subclass)
