"""Overload, rejected requests and a soak test.

`python -m benchmarks.load [overload] [rejections] [soak]`
"""

import asyncio
import io
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image

from benchmarks import common
from benchmarks.release_factory import ReleaseFactory
from benchmarks.timing import time_call
from plateful import limits
from plateful.bundles.bundle import read_bundle
from plateful.client import Client
from plateful.errors import BadPhoto, NotFound
from plateful.imaging.synthetic_dishes import DISHES, draw_dish
from plateful.v1.common_pb2 import Photo
from plateful.v1.kiosk_pb2 import ClassifyRequest
from plateful.v1.kiosk_pb2_grpc import KioskStub

Rows = Iterator[tuple[str, str]]
SoakOperation = Callable[[Client, bytes], object]

_CAPACITY_CLIENT_COUNT = 8
_OVERLOAD_CLIENT_COUNT, _OVERLOAD_FACTOR, _OVERLOAD_SECONDS = 64, 4, 10
_CALLS_PER_HEALTH_CHECK = 20
_REJECTION_RUN_COUNT = 10
_SOAK_REQUEST_COUNT, _SOAK_ROUND_COUNT = 100_000, 20


def format_latencies(latencies_seconds: list[float]) -> str:
    """Return the median and the 99th percentile, formatted in ms."""
    median_ms, p99_ms = 1000 * np.percentile(latencies_seconds, [50, 99])
    return f"median {median_ms:.1f} ms, p99 {p99_ms:.1f} ms"


def measure_overload() -> Rows:
    """Yield the daemon's capacity, then each outcome's rate and latency under overload."""
    paths = common.load_grocery().train[::20]
    with common.start_daemon() as daemon, ThreadPoolExecutor(_CAPACITY_CLIENT_COUNT) as pool:
        (client := daemon.client).learn(common.label_by_directory(paths))
        query_paths = paths * 3
        capacity = len(query_paths) / time_call(
            lambda: list(pool.map(client.classify, query_paths))
        )
        request = ClassifyRequest(photo=Photo(encoded=paths[0].read_bytes()))
        latencies_by_outcome = asyncio.run(
            _send_open_loop_load(client.target, request, _OVERLOAD_FACTOR * capacity)
        )
    yield f"Capacity, with {_CAPACITY_CLIENT_COUNT} clients", f"{capacity:.0f} images/s"
    for outcome, latencies in latencies_by_outcome.items():
        yield (
            f"{_OVERLOAD_CLIENT_COUNT} clients at {_OVERLOAD_FACTOR} times that: {outcome}",
            f"{len(latencies) / _OVERLOAD_SECONDS:.0f} calls/s; {format_latencies(latencies)}",
        )


async def _send_open_loop_load(
    target: str, request: ClassifyRequest, calls_per_second: float
) -> dict[str, list[float]]:
    """Return the latencies in seconds, by outcome, of calls that start at random times.

    No call waits for an earlier response, and each client has its own connection.
    """
    latencies_by_outcome: defaultdict[str, list[float]] = defaultdict(list)

    async def record_call(channel: grpc.aio.Channel, is_health_check: bool = False) -> None:
        start, outcome = time.perf_counter(), "health checks" if is_health_check else "OK"
        try:
            if is_health_check:
                await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            else:
                await KioskStub(channel).Classify(request)
        except grpc.aio.AioRpcError as error:
            outcome = error.code().name
        latencies_by_outcome[outcome].append(time.perf_counter() - start)

    call_count = int(calls_per_second * _OVERLOAD_SECONDS)
    offsets_seconds = np.sort(np.random.default_rng(0).uniform(0, _OVERLOAD_SECONDS, call_count))
    async with AsyncExitStack() as stack:
        options = [("grpc.use_local_subchannel_pool", 1)]
        channels = [
            await stack.enter_async_context(grpc.aio.insecure_channel(target, options))
            for _ in range(_OVERLOAD_CLIENT_COUNT)
        ]
        await asyncio.gather(*(channel.channel_ready() for channel in channels))
        tasks, start = [], time.perf_counter()
        for index, offset_seconds in enumerate(offsets_seconds):
            await asyncio.sleep(start + offset_seconds - time.perf_counter())
            tasks.append(asyncio.create_task(record_call(channels[index % len(channels)])))
            if index % _CALLS_PER_HEALTH_CHECK == 0:
                tasks.append(asyncio.create_task(record_call(channels[0], is_health_check=True)))
        await asyncio.gather(*tasks)
    return latencies_by_outcome


def _encode_image(image: Image.Image, image_format: str = "JPEG") -> bytes:
    image.save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()


def measure_rejections() -> Rows:
    """Yield the latency of each invalid request, sent without the Python client's own checks."""
    payloads = {
        "a PNG of 400 megapixels": _encode_image(Image.new("1", (20_000, 20_000)), "PNG"),
        "10 MiB in no image format": bytes(10 * limits.MIB),
        "a message of 100 MiB": bytes(100 * limits.MIB),
    }
    with common.start_daemon() as daemon, grpc.insecure_channel(daemon.client.target) as channel:
        stub = channel.unary_unary("/plateful.v1.Kiosk/Classify")  # type: ignore[var-annotated]

        def send_invalid_request(request: bytes, name: str) -> None:
            with suppress(grpc.RpcError):
                stub(request)
                raise AssertionError(f"expected the daemon to reject {name}")

        for name, payload in payloads.items():
            request = ClassifyRequest(photo=Photo(encoded=payload)).SerializeToString()
            latencies = [
                time_call(send_invalid_request, request, name) for _ in range(_REJECTION_RUN_COUNT)
            ]
            yield f"Rejecting {name}", format_latencies(latencies)


def _learn_and_undo(client: Client, image: bytes) -> None:
    client.undo(client.learn([("temporary", image)]).change.id)


_SOAK_PERCENTAGES: dict[SoakOperation, float] = {
    lambda client, image: client.classify(image, matches=3): 55,
    lambda client, image: list(client.classify_stream([image] * 2)): 5,
    lambda client, image: client.classify(image[:2000]): 10,  # A truncated JPEG.
    lambda client, _: client.status(): 10,
    lambda client, _: list(client.classes()): 5,
    lambda client, _: list(client.samples("rice")): 5,
    lambda client, _: client.sample_photo(1): 5,
    lambda client, _: client.forget("missing"): 4.5,
    _learn_and_undo: 0.5,
}


def measure_soak() -> Rows:
    """Yield the RSS before and after a mix of requests that leaves the samples unchanged.

    The network is small, because a leak depends on the number of calls and not on their duration.
    """
    samples = [
        (dish, _encode_image(draw_dish(dish, seed))) for dish in DISHES for seed in range(20)
    ]
    releases, rng = ReleaseFactory(common.create_temporary_directory()), random.Random(0)
    bundle = read_bundle(releases.create_unsigned_bundle(0))
    with common.start_daemon(bundle=bundle) as daemon, ThreadPoolExecutor(4) as pool:
        daemon.client.learn(samples)

        def run_operation(operation: SoakOperation) -> None:
            with suppress(BadPhoto, NotFound):
                operation(daemon.client, rng.choice(samples)[1])

        rss_readings_mb = []
        for _ in range(1 + _SOAK_ROUND_COUNT):  # The first round is a warmup.
            operations = rng.choices(
                list(_SOAK_PERCENTAGES),
                list(_SOAK_PERCENTAGES.values()),
                k=_SOAK_REQUEST_COUNT // _SOAK_ROUND_COUNT,
            )
            list(pool.map(run_operation, operations))
            rss_readings_mb.append(common.measure_rss_mb(daemon))
    initial_mb, final_mb = rss_readings_mb[0], rss_readings_mb[-1]
    yield (
        f"RSS over {_SOAK_REQUEST_COUNT:,} mixed requests",
        f"{initial_mb:.1f} to {final_mb:.1f} MB ({final_mb / initial_mb - 1:+.1%}), "
        f"at most {max(rss_readings_mb):.1f}",
    )


def main() -> None:
    """Print the rows of the benchmarks that the arguments name, or of all."""
    jobs = {"overload": measure_overload, "rejections": measure_rejections, "soak": measure_soak}
    rows = (row for name in sys.argv[1:] or jobs for row in jobs[name]())
    common.print_table(["Case", "Result"], rows)


if __name__ == "__main__":
    main()
