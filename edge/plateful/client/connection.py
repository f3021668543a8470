"""The gRPC channel, and the deadlines, retries, cancellation and errors of every call."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import grpc

from plateful import limits
from plateful.client.liveness import LivenessMonitor, LivenessTimeouts
from plateful.errors import (
    BadRequest,
    Overloaded,
    PlatefulError,
    TextEncoderDownloading,
    TimedOut,
    Unavailable,
    WrongState,
)
from plateful.rpc import addresses, roles, statuses
from plateful.system import logs
from plateful.system.text import escape_control_characters
from plateful.v1.common_pb2 import ChangeOptions
from plateful.v1.kiosk_pb2 import ListMenuItemsRequest
from plateful.v1.kiosk_pb2_grpc import KioskStub
from plateful.v1.operator_pb2_grpc import OperatorStub
from plateful.v1.technician_pb2_grpc import TechnicianStub

log = logging.getLogger(__name__)

T = TypeVar("T")
ConnectionT = TypeVar("ConnectionT", bound="Connection")
_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": limits.MAX_MESSAGE_BYTES,
    "grpc.enable_http_proxy": 0,
    # gRPC's default backoff of 1 to 120 s would delay reconnection to a restarted daemon.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 100,
    "grpc.use_local_subchannel_pool": 1,  # Each channel has its own connection.
}
_DEFAULT_TIMEOUT_SECONDS, _DEFAULT_BILL_TIMEOUT_SECONDS = 30, 180
"""Heuristics. A dense shelf needs an encoder pass for each item, which is slow on a CPU."""
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.02, 0.5
"""The bounds of the exponential backoff between retries. Heuristics."""


class CancellationScope:
    """A handle with which another thread cancels the scope's current and future calls."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._call: Any = None

    def register_call(self, call: Any) -> None:
        """Make `call` the current call, and cancel it if the scope is already cancelled."""
        self._call = call
        if self.cancelled.is_set():
            call.cancel()

    def cancel(self) -> None:
        """Cancel the current call and all later ones."""
        self.cancelled.set()
        if self._call:
            self._call.cancel()


CANCELLATION_SCOPE: ContextVar[CancellationScope | None] = ContextVar("scope", default=None)


@contextmanager
def use_traceparent(traceparent: str) -> Iterator[None]:
    """Send a W3C `traceparent` with the calls that the block starts, for the daemon's logs."""
    if not (value := logs.find_traceparent([(logs.TRACEPARENT_HEADER, traceparent)])):
        raise BadRequest(f"traceparent={traceparent[:60]!r} is not a W3C Trace Context header")
    token = logs.current_traceparent.set(value)
    try:
        yield
    finally:
        logs.current_traceparent.reset(token)


class Connection:
    """The channel and stubs that the services' methods share. `Client` documents the arguments."""

    def __init__(
        self,
        server: str | None = None,
        timeout: float | None = None,
        *,
        identity: str | os.PathLike[str] | None = None,
        role: roles.Role | None = None,
        change_timeout: float | None = None,
        retry_for: float = 10,
    ) -> None:
        identity = identity or os.environ.get("PLATEFUL_IDENTITY")
        address = addresses.parse_address(
            server or os.environ.get("PLATEFUL_SERVER"), bool(identity)
        )
        self.target = addresses.format_target(address)
        self.timeout = _DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout
        self.bill_timeout = _DEFAULT_BILL_TIMEOUT_SECONDS if timeout is None else timeout
        self.change_timeout, self.retry_for = change_timeout, retry_for
        self._role = role
        self._has_responded, self._uses_tls = False, False
        liveness_timeouts = LivenessTimeouts.from_client_timeout(self.timeout)
        options = list((_CHANNEL_OPTIONS | liveness_timeouts.get_channel_options()).items())
        if identity and not isinstance(address, Path):
            from plateful.rpc.certificates import Identity

            credentials, self._uses_tls = Identity.read(Path(identity)), True
            channel_credentials = grpc.ssl_channel_credentials(
                credentials.authority, credentials.key, credentials.certificate
            )
            create_channel = partial(grpc.secure_channel, self.target, channel_credentials, options)
        else:
            create_channel = partial(grpc.insecure_channel, self.target, options)
        self._channel = create_channel()
        self._monitor = LivenessMonitor(
            self.target, liveness_timeouts, self._channel, create_channel
        )
        self._kiosk = KioskStub(self._channel)
        self._technician = TechnicianStub(self._channel)
        self._operator = OperatorStub(self._channel)

    @property
    def _metadata(self) -> tuple[tuple[str, str], ...]:
        headers = {
            roles.ROLE_HEADER: self._role,
            logs.TRACEPARENT_HEADER: logs.current_traceparent.get(),
        }
        return tuple((key, value) for key, value in headers.items() if value)

    def close(self) -> None:
        """Close the channel, which cancels all active calls."""
        self._channel.close()

    def __enter__(self: ConnectionT) -> ConnectionT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call_read_rpc(
        self, method: Callable[..., T], request: object, timeout: float | None = None
    ) -> T:
        """Return the response of a read-only RPC. The timeout covers all attempts."""
        deadline = time.monotonic() + (timeout or self.timeout)
        return self._call_with_retries(
            lambda: self._call_once(method, request, deadline - time.monotonic()), deadline
        )

    def _iterate_pages(self, method: Any, request: Any, field_name: str) -> Iterator[Any]:
        """Yield the entries of the repeated field `field_name` from every page of a list RPC."""
        while True:
            page = self._call_read_rpc(method, request)
            yield from getattr(page, field_name)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _submit_change(
        self, method: Callable[..., T], request: Any, expected_revision: int | None, dry_run: bool
    ) -> T:
        """Return the response to `request`, sent with these `ChangeOptions`."""
        request.options.CopyFrom(self._build_change_options(expected_revision, dry_run))
        return self._call_write_rpc(method, request)

    def _build_change_options(self, expected_revision: int | None, dry_run: bool) -> ChangeOptions:
        """Return the options, or raise `WrongState` if the daemon would ignore them.

        Protobuf drops unknown fields, so a daemon that predates `ChangeOptions` would apply a dry
        run. Such a daemon also lacks ListMenuItems.
        """
        if dry_run or expected_revision is not None:
            try:
                self._call_read_rpc(self._kiosk.ListMenuItems, ListMenuItemsRequest(page_size=1))
            except PlatefulError as error:
                if type(error) is not PlatefulError:  # UNIMPLEMENTED has no subclass.
                    raise
                raise WrongState(
                    f"nothing was changed, as the daemon at {self.target} does not support dry_run "
                    f"or expected_revision ({error}); upgrade it"
                ) from None
        return ChangeOptions(expected_revision=expected_revision, dry_run=dry_run)

    def _call_write_rpc(self, method: Callable[..., T], request: Any) -> T:
        """Return the response of an RPC that changes the device. Retries reuse its request id."""
        if hasattr(request, "request_id"):
            request.request_id = request.request_id or generate_request_id()
        return self._call_with_retries(lambda: self._attempt_change(method, request))

    def _attempt_change(self, method: Callable[..., T], request: object) -> T:
        """Return the response of one attempt, which may run for as long as the daemon is live."""
        call = cast(Any, method).future(request, self.change_timeout, self._metadata)
        with self._supervise_call(call):
            return cast(T, call.result())

    def _call_once(
        self, method: Callable[..., T], request: object, timeout: float | None, **options: bool
    ) -> T:
        with self._translate_errors():
            if (scope := CANCELLATION_SCOPE.get()) is None:
                return method(request, timeout, self._metadata, **options)
            call = cast(Any, method).future(request, timeout, self._metadata, **options)
            scope.register_call(call)
            return cast(T, call.result())

    def _call_with_retries(self, attempt: Callable[[], T], deadline: float = float("inf")) -> T:
        """Return the result of `attempt`, retried with exponential backoff and jitter."""
        backoff_seconds, retry_deadline = _INITIAL_BACKOFF_SECONDS, deadline
        download_deadline = time.monotonic() + (self.change_timeout or float("inf"))
        while True:
            try:
                return attempt()
            except TextEncoderDownloading as progress:  # The daemon delays each such response.
                if time.monotonic() >= download_deadline:
                    raise
                log.warning("%s", escape_control_characters(str(progress)))
            except (Overloaded, Unavailable):
                retry_deadline = min(retry_deadline, time.monotonic() + self.retry_for)
                if not self._has_responded or time.monotonic() + backoff_seconds >= retry_deadline:
                    raise
            time.sleep(random.uniform(backoff_seconds / 2, backoff_seconds))
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _call_streaming_rpc(
        self, method: Callable[..., Iterator[T]], request: object
    ) -> Generator[T, None, None]:
        call: Any = method(request, None, self._metadata)
        with self._supervise_call(call):
            yield from call

    @contextmanager
    def _supervise_call(self, call: Any) -> Iterator[None]:
        """Cancel `call` on exit, when the current scope is cancelled, or on a liveness timeout."""
        if current_scope := CANCELLATION_SCOPE.get():
            current_scope.register_call(call)
        with self._translate_errors(), self._monitor.monitor_call(call):
            yield

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as call:
            error = statuses.error_from_call(call)
            if type(error) is Unavailable:
                raise Unavailable(self._format_unavailable_message(str(error))) from call
            if isinstance(error, TimedOut):
                raise TimedOut(f"the call to {self.target} timed out: {error}") from None
            self._has_responded |= isinstance(error, Overloaded | TextEncoderDownloading)
            raise error from None
        self._has_responded = True

    def _format_unavailable_message(self, cause: str) -> str:
        if self._uses_tls:
            return (
                f"no daemon answers at {self.target}, or the TLS handshake failed: both "
                "certificates must be from one authority, and the device's must name this host "
                f"({cause})"
            )
        tls_hint = "" if self.target.startswith("unix:") else ", and --identity if it has TLS"
        return (
            f"no daemon answers at {self.target}. Start one with `plateful serve`, wait for one "
            f"with `plateful status --wait 300`, or give another address or --server{tls_hint}"
        )


def generate_request_id() -> str:
    """Return a random 128-bit idempotency key, in hex."""
    return os.urandom(16).hex()


class RequestStream(Iterator[T]):
    """A request stream that stores its source's exception, which gRPC would only log."""

    def __init__(self, source: Iterator[T]) -> None:
        self._source = source
        self._error: Exception | None = None

    def __next__(self) -> T:
        try:
            return next(self._source)
        except Exception as error:
            self._error = None if isinstance(error, StopIteration) else error
            raise StopIteration from None

    @contextmanager
    def reraise_source_error(self) -> Iterator[None]:
        """Raise the source's exception, if any, on exit. It replaces the block's exception."""
        try:
            yield
        finally:
            if self._error:
                raise self._error from None
