"""Runs one operation on many devices concurrently. A device's failure affects no other."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context
from dataclasses import dataclass
from typing import Generic, TypeVar

from plateful.client import Client
from plateful.client.connection import CANCELLATION_SCOPE, CancellationScope
from plateful.errors import PlatefulError, TimedOut, Unavailable
from plateful.fleet.devices import Device

T = TypeVar("T")

DEFAULT_CONCURRENCY = 32
DEFAULT_TIMEOUT_SECONDS = 10
"""Heuristics. The timeout bounds how long an unresponsive device occupies a thread."""


@dataclass(frozen=True)
class DeviceResult(Generic[T]):
    """The return value of the operation on one device, or else its error."""

    device: Device
    value: T | None
    error: PlatefulError | None
    seconds: float

    @property
    def is_unreachable(self) -> bool:
        """Whether the device did not respond, as opposed to rejecting the call."""
        return isinstance(self.error, Unavailable | TimedOut)


def run_on_devices(
    devices: Sequence[Device],
    operation: Callable[[Client], T],
    concurrency: int = DEFAULT_CONCURRENCY,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> Iterator[DeviceResult[T]]:
    """Yield each device's result as it completes. Closing the iterator cancels the other calls.

    `timeout` is that of `Client`: it limits a read, and a silence during a change.
    """

    def run_operation(device: Device, scope: CancellationScope) -> DeviceResult[T]:
        CANCELLATION_SCOPE.set(scope)
        start_time, value, error = time.monotonic(), None, None
        try:
            with Client(device.address, timeout, identity=device.identity) as client:
                value = operation(client)
        except PlatefulError as caught:
            error = caught
        return DeviceResult(device, value, error, time.monotonic() - start_time)

    scopes = [CancellationScope() for _ in devices]
    pool = ThreadPoolExecutor(concurrency, "fleet")
    try:
        futures = [
            pool.submit(copy_context().run, run_operation, device, scope)
            for device, scope in zip(devices, scopes, strict=True)
        ]
        for future in as_completed(futures):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for scope in scopes:
            scope.cancel()
        pool.shutdown()
