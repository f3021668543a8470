"""Wraps every handler with the access check, admission control, error statuses and metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import cache, partial
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory

from plateful import limits
from plateful.errors import BadRequest
from plateful.server import admission, failures
from plateful.server.access import AccessPolicy, current_authorizer
from plateful.storage import history
from plateful.system import logs, memory, metrics

_IDLE_STREAM_METHODS = ("ClassifyStream", "ServerReflectionInfo")
"""These hold no resources between messages."""
_DEADLINE_TOLERANCE_SECONDS = 0.05
"""A client's timer may cancel a call just before the server's deadline; a heuristic."""

# All of the process's servers share these. They are separate so that streams delay no unary call.
# The slot counts are heuristics.
_UNARY_READS = admission.ReadLimiter(2)
_STREAM_READS = admission.ReadLimiter(4)


class RequestInterceptor(grpc.aio.ServerInterceptor):
    """Serves every method as client-streaming, because gRPC reads a unary request eagerly."""

    def __init__(self, access: AccessPolicy) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        """Return the wrapped handler of the method, or None if the method is unknown."""
        if (handler := await continuation(handler_call_details)) is None:
            return None
        path = handler_call_details.method

        async def handle_call(_: object, context: Any) -> Any:
            return await self._handle_call(handler, path, context)

        create_handler = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        return create_handler(handle_call, response_serializer=handler.response_serializer)

    async def _handle_call(self, handler: Any, path: str, context: Any) -> Any:
        """Record the outcome. An abort's traceback keeps this frame, so it holds no request."""
        name = path.rpartition("/")[2]
        logs.current_traceparent.set(logs.find_traceparent(context.invocation_metadata() or ()))
        start, code = time.perf_counter(), grpc.StatusCode.CANCELLED
        try:
            response = await self._run_handler(handler, path, name, context)
            code = grpc.StatusCode.OK
            return response
        except grpc.aio.AbortError as error:  # Only gRPC's own services abort.
            failures.clear_tracebacks(error)
            failures.report_cancellation(name, "ABORTED")
            raise
        except asyncio.CancelledError as error:
            failures.clear_tracebacks(error)
            _report_cancellation(name, context)
            raise
        except Exception as error:
            if context.done():
                failures.clear_tracebacks(error)
                _report_cancellation(name, context)
                return None
            status = failures.report_failure(name, error)
            code = status.code
            await context.abort_with_status(status)
        finally:
            metrics.CALL_SECONDS.labels(name, code.name).observe(time.perf_counter() - start)
            if code is not grpc.StatusCode.OK:
                memory.request_trim()

    async def _run_handler(self, handler: Any, path: str, name: str, context: Any) -> Any:
        check_access = partial(self._access.authorize_call, path, context)
        history.current_actor.set(check_access())
        current_authorizer.set(partial(self._access.authorize_call, context=context))
        requests = admission.RequestStream(
            context,
            _get_request_class(path),
            _STREAM_READS if handler.request_streaming else _UNARY_READS,
            admission.classify_budget
            if name.startswith(("Classify", "Diff"))
            else admission.default_budget,
            check_access,
            may_idle=name in _IDLE_STREAM_METHODS,
        )
        if handler.request_streaming:
            method = handler.stream_unary or handler.stream_stream
            return await _send_responses(method(requests, context), context, check_access)
        if (request := await anext(requests, None)) is None:
            raise _create_missing_request_error()
        with requests.reserve_last_message():
            method = handler.unary_unary or handler.unary_stream
            return await _send_responses(method(request, context), context, check_access)


async def _send_responses(result: Any, context: Any, check_access: Callable[[], object]) -> Any:
    """Return the response of a coroutine, or write those of an asynchronous generator."""
    if isinstance(result, Awaitable):
        return await result
    async with aclosing(result):
        async for response in result:
            check_access()
            try:
                await asyncio.wait_for(context.write(response), limits.STREAM_TIMEOUT_SECONDS)
            except asyncio.TimeoutError:
                raise admission.create_timeout_error() from None
    return None


@cache
def _get_request_class(path: str) -> Any:
    """Return the request's message class for `path`, which is /PACKAGE.SERVICE/METHOD."""
    method = descriptor_pool.Default().FindMethodByName(path[1:].replace("/", "."))
    return message_factory.GetMessageClass(method.input_type)


def _create_missing_request_error() -> BadRequest:
    return BadRequest(
        "no request arrived: the call was cancelled, or its message exceeds "
        f"{limits.MAX_REQUEST_BYTES // limits.MIB} MiB"
    )


def _report_cancellation(method_name: str, context: Any) -> None:
    remaining_seconds = context.time_remaining()
    is_expired = remaining_seconds is not None and remaining_seconds < _DEADLINE_TOLERANCE_SECONDS
    failures.report_cancellation(method_name, "TIMED_OUT" if is_expired else "CANCELLED")
