"""The daemon's peak and retained memory under load: `python -m benchmarks.memory`."""

import io
import queue
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import grpc
from PIL import Image

from benchmarks import common
from plateful.testing.daemon_process import Daemon
from plateful.v1.common_pb2 import Photo, RawPixels
from plateful.v1.kiosk_pb2 import ClassifyRequest, FrameResponse

TIMEOUT_SECONDS = 300
SIZE_12_MP, SIZE_1080P = (4000, 3000), (1920, 1080)
_SETTLE_SECONDS = 4


class MemoryMeter:
    """The growth of a process's resident set since this object's creation, in MB."""

    def __init__(self, pid: int) -> None:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets VmHWM.
        self._read_mb = partial(common.read_process_status_mb, pid)
        self._initial_mb = self._read_mb("VmRSS")

    def get_growth_mb(self) -> float:
        return self._read_mb("VmRSS") - self._initial_mb

    def get_peak_growth_mb(self) -> float:
        return self._read_mb("VmHWM") - self._initial_mb


def create_raw_photo(size: tuple[int, int]) -> Photo:
    width, height = size
    data = bytes(3 * width * height)
    return Photo(raw=RawPixels(data=data, width=width, height=height, order=RawPixels.RGB))


def create_raw_request(size: tuple[int, int], menu: str = "") -> bytes:
    return ClassifyRequest(photo=create_raw_photo(size), menu=menu).SerializeToString()


def create_png_request(side: int = 8000) -> bytes:
    """Return a serialized request with a translucent square PNG."""
    Image.new("RGBA", (side, side), (200, 90, 30, 128)).save(file := io.BytesIO(), "PNG")
    return ClassifyRequest(photo=Photo(encoded=file.getvalue())).SerializeToString()


def open_channel(target: str) -> grpc.Channel:
    """Return a channel that shares its connection with no other."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
    return grpc.insecure_channel(target, options)


def call_concurrently(
    target: str,
    request: bytes,
    call_count: int,
    connection_count: int = 1,
    method: str = "Kiosk/Classify",
) -> Counter[str]:
    """Send `request` in `call_count` simultaneous calls, and count their status codes."""
    with ExitStack() as stack:
        channels = [stack.enter_context(open_channel(target)) for _ in range(connection_count)]
        stubs: list[grpc.UnaryUnaryMultiCallable[bytes, bytes]] = [
            channel.unary_unary(f"/plateful.v1.{method}") for channel in channels
        ]
        calls = [
            stubs[index % connection_count].future(request, TIMEOUT_SECONDS)
            for index in range(call_count)
        ]
        return Counter(call.code().name for call in calls)


def call_serially(target: str, request: bytes, call_count: int) -> Counter[str]:
    """Send `request` in `call_count` consecutive calls, and count their status codes."""
    with open_channel(target) as channel:
        stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
            "/plateful.v1.Kiosk/Classify"
        )
        return Counter(stub.future(request, TIMEOUT_SECONDS).code().name for _ in range(call_count))


@contextmanager
def open_streams(target: str, stream_count: int) -> Iterator[Callable[[bytes], Counter[str]]]:
    """Yield a function that sends one frame on each of the streams and counts the outcomes."""
    queues = [queue.SimpleQueue[bytes | None]() for _ in range(stream_count)]
    with open_channel(target) as channel:
        stub: grpc.StreamStreamMultiCallable[bytes, FrameResponse] = channel.stream_stream(
            "/plateful.v1.Kiosk/ClassifyStream", response_deserializer=FrameResponse.FromString
        )
        streams: list[Iterator[FrameResponse]] = []

        def send_frame(request: bytes) -> Counter[str]:
            for frames in queues:
                frames.put(request)
            if not streams:
                streams.extend(stub(iter(frames.get, None), TIMEOUT_SECONDS) for frames in queues)
            return Counter(map(_read_outcome, streams))

        try:
            yield send_frame
        finally:
            for frames in queues:
                frames.put(None)


def _read_outcome(stream: Iterator[FrameResponse]) -> str:
    try:
        return next(stream).error.reason or "OK"
    except grpc.RpcError as error:
        return str(error.code().name)


def measure_load(daemon: Daemon, run_load: Callable[[], Counter[str]]) -> tuple[str, str, str]:
    """Return the peak growth, the retained growth and the outcomes of `run_load`."""
    meter = MemoryMeter(daemon.process.pid)
    outcomes = ", ".join(f"{count} {name}" for name, count in run_load().most_common())
    time.sleep(_SETTLE_SECONDS)
    return f"{meter.get_peak_growth_mb():.0f}", f"{meter.get_growth_mb():.0f}", outcomes


def measure_loads() -> Iterator[tuple[str, ...]]:
    """Yield one table row for each load, each measured on a new daemon."""
    missing_menu_request = create_raw_request(SIZE_12_MP, menu="missing")
    loads = {
        "100 concurrent raw 12 MP calls": partial(
            call_concurrently, request=create_raw_request(SIZE_12_MP), call_count=100
        ),
        "120 serial raw 12 MP calls that name a missing menu": partial(
            call_serially, request=missing_menu_request, call_count=120
        ),
        "One PNG of 64 megapixels": partial(
            call_serially, request=create_png_request(), call_count=1
        ),
    }
    for name, run_load in loads.items():
        with common.start_daemon() as daemon:
            yield name, *measure_load(daemon, partial(run_load, daemon.client.target))
    with common.start_daemon() as daemon, open_streams(daemon.client.target, 200) as send_frame:
        row = measure_load(daemon, partial(send_frame, create_raw_request(SIZE_1080P)))
        yield "200 idle streams that each sent one raw 1080p frame", *row


if __name__ == "__main__":
    header = ("Load", "Peak growth, MB", f"Growth {_SETTLE_SECONDS} s later, MB", "Outcomes")
    common.print_table(header, measure_loads())
