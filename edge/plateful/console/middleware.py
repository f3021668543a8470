"""The security middleware, which validates each request's Host, Origin and session token.

The page stores the token and sends it in the Authorization header. A cookie would also be sent to
every other port of the host, and with cross-site requests.
"""

import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECURITY_HEADERS = {
    # With Trusted Types required, the browser rejects any attempt to parse a string as markup.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; object-src 'none'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_error_response(status_code: int, reason: str, message: str) -> Response:
    """Return a JSON error response, which api.js converts to a `ConsoleError`."""
    return JSONResponse({"reason": reason, "message": message}, status_code)


@dataclass(frozen=True)
class SecurityMiddleware:
    """ASGI middleware that rejects unauthorized requests and adds security headers to responses."""

    app: ASGIApp
    allowed_hosts: Collection[str]
    """Lower-case and without IPv6 brackets. Any port is accepted, because a tunnel changes it."""
    session_token: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Only the static files are public; they contain no device data.
        requires_token = scope["path"].startswith("/api/")

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cache_headers = {"Cache-Control": "no-store" if requires_token else "no-cache"}
                MutableHeaders(scope=message).update(_SECURITY_HEADERS | cache_headers)
            await send(message)

        error_response = self._validate_request(scope, requires_token)
        await (error_response or self.app)(scope, receive, send_with_headers)

    def _validate_request(self, scope: Scope, requires_token: bool) -> Response | None:
        """Return the response that rejects the request, or None if the request is allowed."""
        headers = Headers(scope=scope)
        host_header = headers.get("host", "").lower()
        hostname = re.sub(r":[0-9]+$", "", host_header).strip("[]")
        if hostname not in self.allowed_hosts and hostname != scope["server"][0]:
            return PlainTextResponse(
                "This host name is not allowed. Open the link that `plateful console` printed, "
                "or add the name with --host.",
                403,
            )
        expected_origin = f"{scope['scheme']}://{host_header}"
        if headers.get("origin", expected_origin).lower() != expected_origin:
            return create_error_response(
                403, "INVALID_ORIGIN", f"cross-origin request: expected Origin {expected_origin}"
            )
        actual_credentials = headers.get("authorization", "").encode()
        expected_credentials = f"Bearer {self.session_token}".encode()
        if requires_token and not secrets.compare_digest(actual_credentials, expected_credentials):
            return create_error_response(
                401, "UNAUTHENTICATED", "open the link that `plateful console` printed"
            )
        return None
