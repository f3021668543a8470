"""Delivers events as HTTP requests that are signed as Standard Webhooks specifies."""

import base64
import http.client
import json
from contextlib import closing
from datetime import datetime, timezone
from urllib.parse import unquote_to_bytes

from standardwebhooks import Webhook

from plateful.camera.urls import parse_url, redact_urls
from plateful.errors import BadRequest, Unavailable

_TIMEOUT_SECONDS = 15
"""The lower end of the range that the specification recommends."""
_MIN_SECRET_BYTES = 16
"""A 128-bit key."""


class WebhookReceiver:
    """An HTTP endpoint. Only a 2xx status acknowledges an event, and no redirect is followed."""

    def __init__(self, url: str, secret: str | None) -> None:
        self._url, self._name = parse_url(url, ("http", "https"), "--webhook"), redact_urls(url)
        self._signer = Webhook(_decode_secret(secret or ""))

    def deliver_event(self, body: bytes) -> None:
        """Post `body`, or raise `Unavailable`."""
        url, now = self._url, datetime.now(timezone.utc)
        event_id = json.loads(body)["id"]
        headers = {
            "content-type": "application/json",
            "webhook-id": event_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(event_id, now, body.decode()),
        }
        if url.username:
            credentials = unquote_to_bytes(f"{url.username}:{url.password or ''}")
            headers["authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
        is_tls = url.scheme == "https"
        connection_type = http.client.HTTPSConnection if is_tls else http.client.HTTPConnection
        port = url.port or connection_type.default_port
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        connection = connection_type(url.hostname or "", port, timeout=_TIMEOUT_SECONDS)
        try:
            with closing(connection):
                connection.request("POST", target, body, headers)
                status = connection.getresponse().status
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = error if isinstance(error, OSError) else type(error).__name__
            raise Unavailable(f"cannot post to {self._name}: {cause}") from None
        if not 200 <= status < 300:
            raise Unavailable(f"{self._name} responded with status {status}")


def _decode_secret(secret: str) -> bytes:
    encoded_key = secret.strip().removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(encoded_key + "=" * (-len(encoded_key) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _MIN_SECRET_BYTES:
        raise BadRequest(
            f"--webhook needs webhook_secret or PLATEFUL_WATCH_WEBHOOK_SECRET: at least "
            f"{_MIN_SECRET_BYTES} bytes in base64, as from `echo whsec_$(openssl rand -base64 32)`"
        )
    return key
