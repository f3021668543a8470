"""The ASGI application: static files, and `POST /api/NAME` for each handler."""

from functools import partial
from pathlib import Path

import msgspec
from google.protobuf.json_format import MessageToDict
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from plateful import errors, limits
from plateful.client import Client
from plateful.console.handlers import HANDLERS
from plateful.console.handlers.base import Handler
from plateful.console.images import normalize_image
from plateful.console.middleware import create_error_response

# Status codes of RFC 9110, section 15. Any other error is reported as 500.
_HTTP_STATUS_BY_ERROR = {
    errors.BadInput: 400,
    errors.NotAllowed: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.WrongState: 409,
    errors.StaleRevision: 409,
    errors.Exhausted: 503,
    errors.Unavailable: 503,
    errors.TimedOut: 504,
}
_TIMEOUT_MESSAGE = "the device did not respond in time; it may be overloaded or frozen"
"""In place of gRPC's "Deadline Exceeded"."""
_convert_message_to_dict = partial(
    MessageToDict, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
)


def create_app(client: Client) -> Starlette:
    """Return the application, which forwards API requests to `client`.

    It does not authenticate: wrap it in `SecurityMiddleware`.
    """
    endpoints = {"NormalizeImage": _handle_image_upload} | {
        name: partial(_handle_json_request, client, handler_type)
        for name, handler_type in HANDLERS.items()
    }
    api_routes = [
        Route(f"/api/{name}", endpoint, methods=["POST"]) for name, endpoint in endpoints.items()
    ]
    static_route = Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    exception_handlers = dict.fromkeys((errors.PlatefulError, ClientDisconnect), _handle_error)
    return Starlette(routes=[*api_routes, static_route], exception_handlers=exception_handlers)


async def _handle_json_request(
    client: Client, handler_type: type[Handler], request: Request
) -> Response:
    """Return the response to a JSON request, running its handler in a worker thread."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.MAX_MESSAGE_BYTES:
            raise errors.BadRequest(
                f"the request exceeds {limits.MAX_MESSAGE_BYTES // limits.MIB} MiB; "
                "teach fewer photos at a time"
            )
    return await run_in_threadpool(_run_handler, client, handler_type, body)


def _run_handler(client: Client, handler_type: type[Handler], body: bytearray) -> Response:
    """Return the result of the handler that `body` decodes to, as a JPEG or JSON response."""
    try:
        handler = msgspec.json.decode(body or b"{}", type=handler_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise errors.BadRequest(f"the request is malformed: {error}") from None
    result = handler.call_daemon(client)
    if isinstance(result, bytes):
        return Response(result, media_type="image/jpeg")
    content = msgspec.json.encode(result, enc_hook=_convert_message_to_dict)
    return Response(content, media_type="application/json")


async def _handle_image_upload(request: Request) -> Response:
    """Return the image file in the request body as a normalized JPEG."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        limits.check_image_bytes(len(body))
    return Response(await run_in_threadpool(normalize_image, bytes(body)), media_type="image/jpeg")


def _handle_error(_request: Request, error: Exception) -> Response:
    """Return the HTTP response for a `PlatefulError` or a `ClientDisconnect`."""
    if not isinstance(error, errors.PlatefulError):
        return Response(status_code=400)  # The browser has disconnected.
    status_code = next(
        (code for base, code in _HTTP_STATUS_BY_ERROR.items() if isinstance(error, base)), 500
    )
    message = _TIMEOUT_MESSAGE if isinstance(error, errors.TimedOut) else str(error)
    return create_error_response(status_code, error.reason(), message)
