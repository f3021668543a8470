"""The daemon's log: one line per record, as text or as JSON."""

import json
import logging
import re
from collections.abc import Iterable
from contextvars import ContextVar
from datetime import datetime, timezone

from plateful.system.text import escape_control_characters

TRACEPARENT_HEADER = "traceparent"
current_traceparent = ContextVar("traceparent", default="")
"""The W3C Trace Context of the current call, which each log record gets."""

_TRACEPARENT_PATTERN = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?=-|\Z)"
)
_TEXT_FORMAT = "%(asctime)s %(device_name)s %(levelname)s %(message)s"
_STANDARD_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
"""A record's other attributes come from `extra`, and become JSON keys."""


class _TextFormatter(logging.Formatter):
    """A formatter that escapes control characters."""

    def format(self, record: logging.LogRecord) -> str:
        """Escape the traceback too, because an exception's message may quote a user's text."""
        suffix = f" traceparent={value}" if (value := vars(record).get("traceparent")) else ""
        return escape_control_characters(super().format(record) + suffix)


class _JsonFormatter(logging.Formatter):
    """A formatter that writes one JSON object for each record."""

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, timezone.utc)
        fields = {
            "time": timestamp.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{
                key: value
                for key, value in vars(record).items()
                if key not in _STANDARD_RECORD_ATTRIBUTES
            },
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


def find_traceparent(metadata: Iterable[tuple[str, object]]) -> str:
    """Return the traceparent in a call's `metadata`; "" if it has none, or an invalid one."""
    for key, value in metadata:
        if key == TRACEPARENT_HEADER and (match := _TRACEPARENT_PATTERN.match(str(value))):
            return match[0]
    return ""


def configure_logging(as_json: bool = False, device_name: str = "-") -> None:
    """Log to stderr, at INFO level for the `plateful` logger."""

    def add_context(record: logging.LogRecord) -> bool:
        record.device_name = device_name
        if traceparent := current_traceparent.get():
            record.traceparent = traceparent
        return True

    handler = logging.StreamHandler()
    handler.addFilter(add_context)
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter(_TEXT_FORMAT))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("plateful").setLevel(logging.INFO)
