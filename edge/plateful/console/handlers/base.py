"""The base classes of the handlers."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from plateful.client import Client

# The upper bound is that of the proto fields.
PositiveUint32 = Annotated[int, Meta(ge=1, lt=2**32)]


class Handler(Struct, forbid_unknown_fields=True):
    """The base class of the handlers. A subclass is served at `/api/` plus its class name."""

    def call_daemon(self, client: Client) -> object:
        """Return the daemon's response: a protobuf message, a list of them, or JPEG bytes."""
        raise NotImplementedError


class WriteHandler(Handler, kw_only=True):
    """The base class of the handlers that make a change. `request_id` makes a retry idempotent."""

    request_id: str = ""


class ConditionalWriteHandler(WriteHandler, kw_only=True):
    """A `WriteHandler` that supports compare-and-swap and previews; see `Client`."""

    expected_revision: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    dry_run: bool = False

    def get_change_options(self) -> dict[str, Any]:
        """Return the keyword arguments that every change method of `Client` takes."""
        names = "request_id", "expected_revision", "dry_run"
        return {name: getattr(self, name) for name in names}
