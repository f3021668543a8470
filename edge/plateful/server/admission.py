"""Admission control: bounds the memory of request messages, before and after they are read.

gRPC reveals a message's size only after it has buffered the whole message. Until a read starts,
HTTP/2 flow control leaves all but one window of it with the client. Hence three bounds:

1. `ReadLimiter` starts only a few reads at a time.
2. `ByteBudget` rejects a message that has been read if too many bytes already await processing.
3. A read of an idle or slow stream cannot keep its slot, and cannot be paused. If many such streams
   send at once, `shed_reads` ends some of their calls.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from plateful import limits
from plateful.errors import BadRequest, Overloaded, TimedOut
from plateful.server import wire_format
from plateful.server.executors import BoundedExecutor
from plateful.server.pressure import growth_monitor
from plateful.system import memory

M = TypeVar("M", bound=Message)

_LEASE_SECONDS = 0.25
"""A read that takes longer continues, but releases its slot. This and the next are heuristics."""
_PRESSURE_LEASE_SECONDS, _PRESSURE_BYTES = 5, 48 * limits.MIB
"""After this much growth, reads are slow because they are large, and keep their slot longer."""
_DOUBLE_CHARGE_BYTES = 40 * limits.MIB
"""A message larger than a raw 12 MP frame counts twice, to leave room for the workers' copies."""
_UNMONITORED_READ_COUNT = 4
"""With at most this many pending reads, `limits.MAX_REQUEST_BYTES` alone bounds their memory."""

_BULK_MESSAGE_NAMES = frozenset(
    {
        "DeleteSamplesRequest",
        "ExportSamplesRequest",
        "MoveSamplesRequest",
        "SetMenuRequest",
        "TeachNamesRequest",
        "UpdateMenuRequest",
        "UpdateAttributesRequest",
    }
)
_scan_executor = BoundedExecutor("scan", 1)
"""Scans the bulk messages, whose millions of fields would block the event loop for seconds."""

_limited_reads: dict[asyncio.Future[bytes | None], int] = {}
_idle_stream_reads: dict[asyncio.Future[bytes | None], int] = {}
"""The pending reads with and without a slot, oldest first, with their previous message sizes."""


class Reservation:
    """Bytes of a `ByteBudget`. As a context manager, it releases them on exit."""

    def __init__(self, budget: "ByteBudget", size: int) -> None:
        self._budget, self.size = budget, size
        budget.reserved_bytes += size

    def release(self) -> None:
        """Return the bytes to the budget. Idempotent."""
        self._budget.reserved_bytes -= self.size
        self.size = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


class ByteBudget:
    """The bytes of queued and running requests, at most `limits.MAX_QUEUED_BYTES`."""

    def __init__(self) -> None:
        self.reserved_bytes = 0

    def reserve(self, size: int) -> Reservation:
        """Reserve `size` bytes or raise `Overloaded`. Large messages never displace small ones."""
        if size <= limits.SMALL_MESSAGE_BYTES:
            return Reservation(self, 0)
        charged_size = 2 * size if size > _DOUBLE_CHARGE_BYTES else size
        charged_size = min(charged_size, limits.MAX_QUEUED_BYTES)  # The largest is admitted alone.
        if self.reserved_bytes + charged_size > limits.MAX_QUEUED_BYTES:
            raise Overloaded(
                f"a request of {size} bytes does not fit in the queue of "
                f"{limits.MAX_QUEUED_BYTES // limits.MIB} MiB; try again shortly"
            )
        return Reservation(self, charged_size)


# Separate, so that Learn calls cannot exhaust the budget of classification.
classify_budget, default_budget = ByteBudget(), ByteBudget()


class ReadLimiter:
    """A LIFO semaphore: a new call waits for one slot, not for a backlog of stalled calls."""

    def __init__(self, slot_count: int) -> None:
        self._free_slot_count = slot_count
        self._waiters: deque[asyncio.Future[None]] = deque()

    async def acquire(self) -> None:
        """Wait for a slot. Raise `Overloaded` if too many newer calls are waiting."""
        if self._free_slot_count:
            self._free_slot_count -= 1
            return
        if len(self._waiters) >= limits.MAX_UNREAD_CALLS:
            oldest = self._waiters.popleft()
            _fail_future(oldest, Overloaded("too many calls wait to be read; try again shortly"))
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            elif not waiter.cancelled() and not waiter.exception():
                self.release()
            raise

    def release(self) -> None:
        """Pass the slot to the newest waiter, or free it."""
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)
                return
        self._free_slot_count += 1


class RequestStream(AsyncIterator[M], Generic[M]):
    """The request messages of one call. It keeps no reference to a message that it has returned.

    With `may_idle`, reads have no timeout, and only the first one takes a slot of `limiter`.
    """

    def __init__(
        self,
        context: Any,
        message_class: type[M],
        limiter: ReadLimiter,
        budget: ByteBudget,
        check_access: Callable[[], object],
        may_idle: bool,
    ) -> None:
        self._context, self._check_access = context, check_access
        self._message_class = message_class
        self._limiter: ReadLimiter | None = limiter
        self._budget, self._may_idle, self._last_size = budget, may_idle, 0

    async def __anext__(self) -> M:
        if (data := await self._read_message()) is None:
            raise StopAsyncIteration
        self._check_access()
        try:
            self._last_size = len(data) + await self._estimate_field_bytes(data)
            if self._last_size > limits.SMALL_MESSAGE_BYTES:
                memory.request_trim()
            return self._message_class.FromString(data)
        except DecodeError as error:
            raise BadRequest(f"the request is not a valid protobuf message ({error})") from None

    def reserve_last_message(self) -> Reservation:
        """Charge the most recent message to the call's budget, or raise `Overloaded`."""
        return self._budget.reserve(self._last_size)

    async def _estimate_field_bytes(self, data: bytes) -> int:
        descriptor = self._message_class.DESCRIPTOR
        if descriptor.name not in _BULK_MESSAGE_NAMES:
            return wire_format.estimate_field_bytes(data, descriptor, limits.MAX_FIELD_BYTES)
        with self._budget.reserve(len(data)):
            return await _scan_executor(
                wire_format.estimate_field_bytes, data, descriptor, limits.MAX_BULK_FIELD_BYTES
            )

    async def _read_message(self) -> bytes | None:
        loop, limiter = asyncio.get_running_loop(), self._limiter
        if limiter:
            await limiter.acquire()

        def release_slot() -> None:
            nonlocal limiter
            if limiter:
                limiter.release()
                limiter = None

        def expire_lease(remaining_seconds: float) -> None:
            if remaining_seconds > 0 and growth_monitor.get_growth_bytes() > _PRESSURE_BYTES:
                remaining_seconds -= _LEASE_SECONDS
                timers.append(loop.call_later(_LEASE_SECONDS, expire_lease, remaining_seconds))
            else:
                release_slot()

        result: asyncio.Future[bytes | None] = loop.create_future()
        timers: list[asyncio.TimerHandle] = []
        if limiter:
            timers.append(loop.call_later(_LEASE_SECONDS, expire_lease, _PRESSURE_LEASE_SECONDS))
        if self._may_idle:
            self._limiter = None
        else:
            timers.append(
                loop.call_later(limits.STREAM_TIMEOUT_SECONDS, _fail_timed_out_read, result)
            )
        pending_reads = _limited_reads if limiter else _idle_stream_reads
        pending_reads[result] = self._last_size
        # A task of its own, which ends with the call: gRPC cannot cancel a read in progress.
        self._read_task = loop.create_task(_read_into(self._context, result))
        try:
            return await result
        finally:
            del pending_reads[result]
            release_slot()
            for timer in timers:
                timer.cancel()


def has_many_pending_reads() -> bool:
    """Return whether enough reads are pending that their memory must be monitored."""
    return max(len(_limited_reads), len(_idle_stream_reads)) > _UNMONITORED_READ_COUNT


def is_over_receive_limit() -> bool:
    """Return whether the growth that no budget accounts for exceeds `RECEIVE_GROWTH_BYTES`."""
    reserved_bytes = classify_budget.reserved_bytes + default_budget.reserved_bytes
    return growth_monitor.get_growth_bytes() - reserved_bytes > limits.RECEIVE_GROWTH_BYTES


def shed_reads() -> None:
    """End calls with `Overloaded`: half of the new calls, or else half of the camera streams."""
    if len(_limited_reads) > _UNMONITORED_READ_COUNT:
        reads = list(reversed(_limited_reads))
    else:  # Those with the largest frames, and among equals those whose frame is most overdue.
        reads = sorted(_idle_stream_reads, key=lambda read: -_idle_stream_reads[read])
    for read in reads[: len(reads) // 2]:
        _fail_future(read, Overloaded("too many large requests arrive at once; try again shortly"))


def create_timeout_error() -> TimedOut:
    """Return the error for a stream that exceeds `limits.STREAM_TIMEOUT_SECONDS`."""
    return TimedOut(f"the stream made no progress for {limits.STREAM_TIMEOUT_SECONDS} s")


async def _read_into(context: Any, result: asyncio.Future[bytes | None]) -> None:
    try:
        data = await context.read()
    except Exception as error:
        _fail_future(result, error)
    else:
        if not result.done():
            result.set_result(None if data is grpc.aio.EOF else data)


def _fail_timed_out_read(result: asyncio.Future[bytes | None]) -> None:
    _fail_future(result, create_timeout_error())


def _fail_future(future: asyncio.Future[Any], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)
