"""Transport limits, memory monitoring and heap trimming of the gRPC server."""

import asyncio
import time

import grpc

from plateful import limits
from plateful.server import admission
from plateful.server.access import AccessPolicy
from plateful.server.interceptor import RequestInterceptor
from plateful.server.pressure import growth_monitor
from plateful.system import memory, scheduling

_MONITOR_INTERVAL_SECONDS = 0.02
"""Between checks of the resident set while many reads are pending; a heuristic."""
_IDLE_MONITOR_INTERVAL_SECONDS = 0.1
_MAX_TRIM_DELAY_SECONDS = 10
"""How long continuous load may postpone a heap trim; a heuristic."""

_SERVER_OPTIONS = {
    "grpc.max_receive_message_length": limits.MAX_REQUEST_BYTES,
    # A fixed HTTP/2 window. BDP probing would let each unread call buffer many megabytes.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 256 * 1024,
    "grpc.http2.max_frame_size": limits.MIB,
    "grpc.so_reuseport": 0,
    # Ends the calls of a peer that lost power.
    "grpc.keepalive_time_ms": 60_000,
    # Accept client keepalive pings; by default gRPC rejects them with "Too many pings".
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_ping_strikes": 0,
}


def create_server(access: AccessPolicy) -> grpc.aio.Server:
    """Return a server with no services or ports, whose calls are authorised by `access`."""
    interceptors = [RequestInterceptor(access)]
    return grpc.aio.server(interceptors=interceptors, options=[*_SERVER_OPTIONS.items()])


async def run_memory_monitors() -> None:
    """Bound the memory of pending reads during a burst, and return it to the kernel afterwards."""
    await asyncio.gather(_shed_reads_under_pressure(), _trim_heap_on_request())


async def _trim_heap_on_request() -> None:
    """Trim after concurrent, large or failed calls; small serial calls reuse their memory."""
    trimmed_at = time.monotonic()
    while True:
        await asyncio.sleep(1)
        now, requested_at = (
            time.monotonic(),
            max(scheduling.cpu_contention.contended_until, memory.trim_requested_at),
        )
        is_idle = requested_at < now - 1
        if trimmed_at < requested_at + 1 and (
            is_idle or now > trimmed_at + _MAX_TRIM_DELAY_SECONDS
        ):
            trimmed_at = now
            await asyncio.to_thread(memory.trim_heap)


async def _shed_reads_under_pressure() -> None:
    while True:
        growth_monitor.sample_baseline()
        if not admission.has_many_pending_reads():
            await asyncio.sleep(_IDLE_MONITOR_INTERVAL_SECONDS)
            continue
        if admission.is_over_receive_limit():
            memory.trim_heap()  # Freed memory is resident until it is trimmed.
            if admission.is_over_receive_limit():
                admission.shed_reads()
        await asyncio.sleep(_MONITOR_INTERVAL_SECONDS)
