"""Detection of an unresponsive daemon during calls that have no deadline.

HTTP/2 keepalive alone is not sufficient. gRPC starts a ping's timer only once the ping is written,
which never happens behind an upload to a stopped process; and on a slow link a ping waits behind
the buffered upload, so a short timer ends calls that make progress. The monitor therefore sends
health checks, and repeats a pending one on a second connection.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import grpc

from plateful.errors import TimedOut

MIN_TIMEOUT_SECONDS = 10.0
"""A shorter client `timeout` limits reads only; a busy daemon can delay a health check."""
_MAX_TIMEOUT_SECONDS = 86_400.0
"""Keeps the channel options, which are in milliseconds, within 32 bits."""
_HEALTH_CHECK_METHOD = "/grpc.health.v1.Health/Check"


@dataclass(frozen=True)
class LivenessTimeouts:
    """Intervals in seconds, chosen so that an unresponsive daemon is detected within `total`."""

    total: float

    @classmethod
    def from_client_timeout(cls, timeout: float) -> "LivenessTimeouts":
        """Return the intervals for a client's `timeout` argument."""
        return cls(min(max(timeout, MIN_TIMEOUT_SECONDS), _MAX_TIMEOUT_SECONDS))

    @property
    def probe_interval(self) -> float:
        """The period of the health checks. Detection takes up to two more than `response`."""
        return self.total / 15

    @property
    def response(self) -> float:
        """The longest wait for a health check; by default above the daemon's 20 s drain."""
        return self.total * 0.7

    def get_channel_options(self) -> dict[str, int]:
        """Return the gRPC options that detect the loss of one connection to a responsive daemon."""
        seconds_by_option = {
            # The connect timeout, despite its name.
            "grpc.min_reconnect_backoff_ms": self.total / 2,
            # Sets TCP_USER_TIMEOUT, which ends a connection whose packets are dropped. It expires
            # after the monitor's timeout, so a call on a silent network is not retried.
            "grpc.keepalive_timeout_ms": self.total * 0.9,
            # For a proxy that acknowledges and discards the packets of one connection.
            "grpc.keepalive_time_ms": self.total,
            "grpc.http2.ping_timeout_ms": self.total * 4,
        }
        return {option: int(1000 * seconds) for option, seconds in seconds_by_option.items()}


class _HealthProbe:
    """At most one pending health check on a channel."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._check_health: Any = channel.unary_unary(_HEALTH_CHECK_METHOD)
        self._call: Any = None

    @property
    def is_pending(self) -> bool:
        return self._call is not None

    def poll_response(self) -> bool:
        """Return whether the daemon has responded, with any status, since the previous poll."""
        if self._call is None or not self._call.done():
            return False
        call, self._call = self._call, None
        return call.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)

    def send_request(self) -> None:
        """Send a health check, unless one is pending."""
        if self._call is None:
            with suppress(ValueError):  # The client has closed the channel.
                self._call = self._check_health.future(b"", wait_for_ready=True)

    def cancel_request(self) -> None:
        """Cancel the pending health check, if any."""
        if self._call is not None:
            self._call.cancel()


@dataclass(eq=False)
class _MonitoredCall:
    """An active call, and whether the monitor cancelled it."""

    call: grpc.RpcContext
    start_time: float
    has_timed_out: bool = False


class LivenessMonitor:
    """Cancels calls when the daemon stops responding. Its thread runs only during calls."""

    def __init__(
        self,
        target: str,
        timeouts: LivenessTimeouts,
        channel: grpc.Channel,
        create_channel: Callable[[], grpc.Channel],
    ) -> None:
        self._target, self._timeouts = target, timeouts
        self._channel, self._create_channel = channel, create_channel
        self._lock = threading.Lock()
        self._calls: set[_MonitoredCall] = set()
        self._is_running = False

    @contextmanager
    def monitor_call(self, call: grpc.RpcContext) -> Iterator[None]:
        """Raise `TimedOut` from the block if the daemon stops responding; cancel `call` on exit."""
        monitored = _MonitoredCall(call, time.monotonic())
        try:
            with self._lock:
                self._calls.add(monitored)
                if not self._is_running:
                    threading.Thread(
                        target=self._probe_daemon, name="plateful-liveness", daemon=True
                    ).start()
                    self._is_running = True
            yield
        except (grpc.RpcError, grpc.FutureCancelledError):
            if monitored.has_timed_out:
                raise TimedOut(
                    f"the daemon at {self._target} has not responded for "
                    f"{self._timeouts.response:.0f} s: its process is suspended or the network is "
                    "down. A change may have been applied; repeat it with the same request id"
                ) from None
            raise
        finally:
            call.cancel()
            with self._lock:
                self._calls.discard(monitored)

    def _wait_for_active_calls(self) -> list[_MonitoredCall]:
        """Return the active calls after one probe interval. With none, the thread must exit."""
        time.sleep(self._timeouts.probe_interval)
        with self._lock:
            calls = [monitored for monitored in self._calls if monitored.call.is_active()]
            self._is_running = bool(calls)
        return calls

    def _probe_daemon(self) -> None:
        last_response_time = float("-inf")
        probes: list[_HealthProbe] = []
        with ExitStack() as stack:

            def add_probe(channel: grpc.Channel) -> None:
                with suppress(ValueError):  # The client has closed the channel.
                    probes.append(probe := _HealthProbe(channel))
                    stack.callback(probe.cancel_request)

            add_probe(self._channel)
            while calls := self._wait_for_active_calls():
                now = time.monotonic()
                for probe in probes:
                    if probe.poll_response():
                        last_response_time = now
                if len(probes) == 1 and probes[0].is_pending:
                    add_probe(stack.enter_context(self._create_channel()))
                for probe in probes:
                    probe.send_request()
                for monitored in calls:
                    elapsed = now - max(last_response_time, monitored.start_time)
                    if elapsed >= self._timeouts.response:
                        monitored.has_timed_out = True
                        monitored.call.cancel()
