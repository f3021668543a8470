"""The time and traffic of `plateful fleet sync`, and its atomicity under crashes.

`python -m benchmarks.fleet [DEVICE_COUNT [CLASS_COUNT [CRASH_COUNT]]]`

Every daemon is a real process with a tiny random network, on this machine. The simulation of a
large fleet runs the real client against stand-ins that replay one daemon's measured responses.
"""

import contextlib
import io
import json
import random
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks.common import create_temporary_directory, print_table
from benchmarks.crashes import CrashEnvironment, DiskMode
from benchmarks.release_factory import ReleaseFactory
from plateful.client import Client
from plateful.errors import PlatefulError, TimedOut, Unavailable
from plateful.fleet import runner
from plateful.fleet.devices import Device
from plateful.fleet.sources import CatalogSource, open_device_source
from plateful.fleet.sync import sync_device
from plateful.testing.daemon_process import launch_daemon
from plateful.v1 import catalog_pb2 as pb
from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import AttributesUpdate
from tests.support.random_owlvit import write_random_owlvit_weights

_PRICE_CHANGE_COUNT = 5
_CLASSIFY_INTERVAL_SECONDS = 0.5
_CRASH_CLASS_COUNT = 12
# The assumptions of the simulation.
_SIMULATED_DEVICE_COUNT, _UNREACHABLE_INTERVAL = 1000, 50
_ROUND_TRIP_SECONDS, _HANDSHAKE_ROUND_TRIPS = 0.05, 3
_LINK_BYTES_PER_SECOND = 2e6 / 8


def create_image(seed: int) -> bytes:
    """Return a JPEG of smooth random colours."""
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC).save(buffer, "JPEG")
    return buffer.getvalue()


def set_prices(client: Client, labels: Sequence[str], price: int) -> None:
    """Give each of `labels` the `price`, as one change."""
    attributes = Attributes(price=str(price), currency="EUR")
    client.update_attributes(AttributesUpdate(label=x, attributes=attributes) for x in labels)


def populate_source(client: Client, class_count: int) -> list[str]:
    """Teach priced classes of one sample each, all on one menu, and return their labels."""
    labels = [f"dish {index}" for index in range(class_count)]
    client.learn((label, create_image(index)) for index, label in enumerate(labels))
    set_prices(client, labels, 1)
    client.set_menu("all", labels)
    return labels


@contextlib.contextmanager
def classify_continuously(clients: Sequence[Client]) -> Iterator[list[bool]]:
    """Classify on every device within the block; yield whether each call succeeded."""
    outcomes: list[bool] = []
    stop_event, image = threading.Event(), create_image(0)

    def run_kiosk(client: Client) -> None:
        while not stop_event.wait(random.uniform(0, 2 * _CLASSIFY_INTERVAL_SECONDS)):
            try:
                outcomes.append(bool(client.classify(image).candidates))
            except PlatefulError:
                outcomes.append(False)

    with ThreadPoolExecutor(len(clients)) as pool:
        futures = [pool.submit(run_kiosk, client) for client in clients]
        try:
            yield outcomes
        finally:
            stop_event.set()
    for future in futures:
        future.result()


def run_sync_command(source: Client, targets: Sequence[Client]) -> tuple[float, list[Any]]:
    """Return the duration of `plateful fleet sync`, with the interpreter's start, and its rows."""
    command = [sys.executable, "-m", "plateful", "fleet", "sync", "--json", "--from", source.target]
    start_time = time.perf_counter()
    output = subprocess.check_output([*command, *(target.target for target in targets)])
    return time.perf_counter() - start_time, list(map(json.loads, output.splitlines()))


def measure_price_changes(
    source: Client, targets: Sequence[Client], label: str
) -> Iterator[tuple[str, str]]:
    """Yield the table's rows for changes of one price, while every device classifies."""
    durations = []
    with classify_continuously(targets) as outcomes:
        for price in range(2, 2 + _PRICE_CHANGE_COUNT):
            set_prices(source, [label], price)
            seconds, rows = run_sync_command(source, targets)
            durations.append(seconds)
            assert [row["state"] for row in rows] == ["changed"] * len(targets), rows
            for target in targets:
                item = next(item for item in target.menu_items() if item.label == label)
                assert item.attributes.price == str(price), item
        repeat_seconds, repeat_rows = run_sync_command(source, targets)
    assert {row["state"] for row in repeat_rows} == {"unchanged"}, repeat_rows
    yield (
        f"One price to {len(targets)} daemons, median and maximum of {len(durations)}",
        f"{statistics.median(durations):.1f} s, {max(durations):.1f} s",
    )
    yield "Classify calls that failed meanwhile", f"{outcomes.count(False)} of {len(outcomes)}"
    yield "A repeat, which changes nothing", f"{repeat_seconds:.1f} s"


@dataclass(frozen=True)
class RecordedSync:
    """One daemon's responses to a sync, and how long each took."""

    index: pb.GetCatalogIndexResponse
    index_seconds: float
    response: pb.SyncCatalogResponse
    response_seconds: float


def record_sync(target: Client, source: CatalogSource) -> RecordedSync:
    """Sync `target`, which must need no images, and return its responses."""
    calls: list[Any] = []

    def record_call(method: Any, *arguments: object) -> Any:
        start_time = time.perf_counter()
        calls.extend([method(*arguments), time.perf_counter() - start_time])
        return calls[-2]

    methods = "get_catalog_index", "send_catalog_delta"
    client = mock.Mock(**{name: partial(record_call, getattr(target, name)) for name in methods})
    sync_device(client, source)
    return RecordedSync(*calls)


class SimulatedClient(contextlib.AbstractContextManager["SimulatedClient"]):
    """A stand-in for `Client` that replays `recorded` across a slow link, or is unreachable."""

    def __init__(self, recorded: RecordedSync, address: str, timeout: float, **_: object) -> None:
        self._recorded, self._timeout = recorded, timeout
        self._is_unreachable = int(address) % _UNREACHABLE_INTERVAL == 0

    def __exit__(self, *_: object) -> None:
        pass

    def get_catalog_index(self, digest: str) -> pb.GetCatalogIndexResponse:
        """Return the recorded index, after the TLS handshake."""
        if self._is_unreachable:
            time.sleep(self._timeout)
            raise TimedOut("the simulated device is unreachable")
        time.sleep(_HANDSHAKE_ROUND_TRIPS * _ROUND_TRIP_SECONDS)
        self._wait_for_call(self._recorded.index.ByteSize(), self._recorded.index_seconds)
        return self._recorded.index

    def send_catalog_delta(self, header: pb.SyncCatalogRequest, _: object) -> Any:
        """Return the recorded report."""
        byte_count = header.ByteSize() + self._recorded.response.ByteSize()
        self._wait_for_call(byte_count, self._recorded.response_seconds)
        return self._recorded.response

    def _wait_for_call(self, byte_count: int, daemon_seconds: float) -> None:
        time.sleep(_ROUND_TRIP_SECONDS + byte_count / _LINK_BYTES_PER_SECOND + daemon_seconds)


def simulate_fleet(source: CatalogSource, recorded: RecordedSync) -> Iterator[tuple[str, str]]:
    """Yield the table's rows for a sync of `_SIMULATED_DEVICE_COUNT` stand-ins."""
    devices = [Device(str(index)) for index in range(_SIMULATED_DEVICE_COUNT)]
    operation = partial(sync_device, source=source)
    for concurrency in (runner.DEFAULT_CONCURRENCY, 256):
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        with mock.patch.object(runner, "Client", partial(SimulatedClient, recorded)):
            results = [r.value for r in runner.run_on_devices(devices, operation, concurrency)]
        seconds, cpu_seconds = (
            time.perf_counter() - start_time,
            time.process_time() - start_cpu_time,
        )
        yield (
            f"Simulated: one price to {len(devices):,} devices, {concurrency} at a time",
            f"{seconds:.0f} s, with {cpu_seconds:.1f} s of the client's CPU",
        )
    result = next(filter(None, results))
    yield (
        "Messages for one price, to and from each device",
        f"{result.sent_bytes / 1e3:.1f} kB, {result.received_bytes / 1e3:.1f} kB",
    )


def read_catalog(client: Client) -> object:
    """Return all that a sync can change, through calls that the sync does not use."""
    return (
        [(c.id, c.label, c.attributes) for c in client.classes(include_empty=True)],
        sorted((sample.label, sample.photo.encoded) for sample in client.export_samples()),
        list(client.menus()),
    )


def run_crash_test(
    source: Client, serve_options: Sequence[str], crash_count: int, disk_mode: DiskMode
) -> Counter[str]:
    """Kill a daemon in syncs from `source`, which this edits, and count the outcomes.

    Raise `AssertionError` if it recovers neither catalog, or loses an acknowledged sync.
    """
    rng, counts = random.Random(0), Counter[str]()
    environment = CrashEnvironment(create_temporary_directory(), disk_mode, rng)
    expected: dict[str, object] = {}

    def edit_source() -> None:
        labels, seed = [entry.label for entry in source.classes()], source.status().revision
        source.forget(labels[0])
        source.rename(labels[1], f"renamed {seed}")
        source.learn([(f"new {seed}", create_image(10**6 + seed))])
        set_prices(source, labels[2:], seed)
        source.set_menu("all", labels[2:])

    while True:
        with environment.launch_daemon(*serve_options) as daemon:
            if expected:
                actual = read_catalog(daemon.client)
                states = [state for state, catalog in expected.items() if catalog == actual]
                assert states, f"a crash left {actual}; expected one of {expected}"
                assert not daemon.client.status().catalog_modified
                counts[states[0]] += 1
            if counts.total() == crash_count:
                return counts
            for _ in range(2):  # The first catches up, and the second is timed.
                edit_source()
                with open_device_source(source) as catalog:
                    start_time = time.perf_counter()
                    sync_device(daemon.client, catalog)
                    seconds = time.perf_counter() - start_time
            edit_source()
            expected = {"old": read_catalog(daemon.client), "new": read_catalog(source)}
            with open_device_source(source) as catalog, contextlib.suppress(Unavailable):
                threading.Timer(rng.uniform(0, 1.1 * seconds), daemon.kill).start()
                sync_device(daemon.client, catalog)
                expected = {"acknowledged": expected["new"]}
            daemon.process.wait()


def measure_fleet(
    device_count: int = 20, class_count: int = 1000, crash_count: int = 30
) -> Iterator[tuple[str, str]]:
    """Yield each measurement with its result."""
    root = create_temporary_directory()
    bundle_path = ReleaseFactory(root).create_unsigned_bundle(0)

    # Without this, every daemon would load the real detector.
    write_random_owlvit_weights(root)  # type: ignore[no-untyped-call]
    options = "--bundle", str(bundle_path), "--weights", str(root)

    def start_daemon(name: str) -> Any:
        return launch_daemon(root / name, *options, log=subprocess.DEVNULL)

    with contextlib.ExitStack() as stack:
        source = stack.enter_context(start_daemon("source")).client
        labels = populate_source(source, class_count)
        with start_daemon("template") as daemon:
            seconds, _ = run_sync_command(source, [daemon.client])
        yield f"The first sync of one daemon, {class_count:,} classes", f"{seconds:.1f} s"
        targets = []
        for name in map(str, range(device_count)):
            shutil.copytree(root / "template", root / name)
            targets.append(stack.enter_context(start_daemon(name)).client)
        while any(t.status().detector_state in ("downloading", "loading") for t in targets):
            time.sleep(1)
        yield from measure_price_changes(source, targets, labels[0])
        set_prices(source, labels[:1], 99)
        with open_device_source(source) as catalog:
            recorded = record_sync(targets[0], catalog)
            stack.close()
            yield from simulate_fleet(catalog, recorded)
    with start_daemon("crash source") as daemon:
        populate_source(daemon.client, _CRASH_CLASS_COUNT)
        modes: dict[DiskMode, str] = {"durable": "Kills", "volatile": "Power cuts"}
        for disk_mode, title in modes.items() if crash_count else ():
            counts = run_crash_test(daemon.client, options, crash_count, disk_mode)
            yield (
                f"{title} in {crash_count} syncs: left the old catalog, the new, or neither",
                f"{counts['old']}, {counts['new'] + counts['acknowledged']}, 0",
            )


if __name__ == "__main__":
    print_table(["Measurement", "Result"], measure_fleet(*map(int, sys.argv[1:])))
