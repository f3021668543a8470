"""The cost of updates and of maintenance: `python -m benchmarks.updates [TABLE...]`.

`latency` measures Classify during Learn and updates, and the RSS over repeated updates. `shadow`
measures Classify in shadow mode. `growth` measures each maintenance operation with 10,000 and with
100,000 samples.
"""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.camera_frames import FRAME_SIZES, create_camera_frames
from benchmarks.release_factory import ReleaseFactory
from benchmarks.timing import measure_latencies_during, time_call
from plateful.bundles.bundle import Bundle, BundleManifest, write_bundle
from plateful.bundles.networks import Blob, EncoderSettings, ImageEncoder, create_reference_pixels
from plateful.client import Client
from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.domain.models import ModelName
from plateful.engines.cpu import CpuEngine
from plateful.engines.protocol import Graph
from plateful.imaging.decode import RawFrame
from plateful.imaging.preprocess import Preprocessing, encode_stored_image
from plateful.inference import densenet
from plateful.services.changes.learn import LearnSamples
from plateful.services.gate.shadow_report import DEFAULT_SHADOW_SHARE
from plateful.storage.samples import NewSample
from plateful.testing.daemon_process import Daemon
from tests.support.random_densenet import create_random_weights

Rows = Iterator[tuple[str, ...]]

_UPDATE_COUNT = 20
_SAMPLES_PER_CLASS = 100
_SMALL_INPUT_SIDE_PIXELS = 32
_SHADOW_MODELS: tuple[tuple[ModelName, ModelName], ...] = (
    ("fast", "fast"),
    ("fast", "accurate"),
    ("accurate", "accurate"),
)
_SHADOW_GAP_RATIOS, _SHADOW_CALL_COUNT = (0, 2), 200
# Heuristics.
_IDLE_MEASUREMENT_SECONDS = 15
_SETTLE_SECONDS = 3
_RSS_POLL_INTERVAL_SECONDS = 0.02


def measure_latency() -> Rows:
    """Yield the rows of `latency`, measured with the default bundle and real images."""
    releases, grocery = ReleaseFactory(common.create_temporary_directory()), common.load_grocery()
    bundle_path = common.get_default_bundle().path
    samples = common.label_by_directory(grocery.train[::3])
    (frame,) = create_camera_frames(grocery.test[:1], FRAME_SIZES["VGA"])
    small_batches = [
        [(f"new {offset}", path) for path in grocery.test[offset : offset + 5]]
        for offset in range(300, 2300, 200)
    ]
    large_batch = [("new", path) for path in grocery.test[:300]]
    with common.start_daemon(*releases.trust_arguments) as daemon:
        (client := daemon.client).learn(samples)
        release_path = releases.derive_release(bundle_path, 1)
        sleep = partial(time.sleep, _IDLE_MEASUREMENT_SECONDS)
        idle_p99_ms = np.percentile(measure_latencies_during(client, frame, sleep), 99)
        tasks: dict[str, Callable[[], object]] = {
            "ten Learn calls of 5 images": lambda: list(map(client.learn, small_batches)),
            "a Learn call of 300 images": partial(client.learn, large_batch),
            "an update": partial(client.install, release_path),
        }
        for name, task in tasks.items():
            latencies_ms = measure_latencies_during(client, frame, task)
            p99_ms = np.percentile(latencies_ms, 99)
            yield (
                f"Classify during {name}",
                f"{len(latencies_ms)} calls, none failed; p99 {p99_ms:.0f} ms, "
                f"{p99_ms / idle_p99_ms:.1f} times the idle {idle_p99_ms:.0f} ms",
            )
    with common.start_daemon(*releases.trust_arguments) as daemon:
        daemon.client.learn(samples[:20])
        initial_mb = _measure_settled_rss_mb(daemon, frame)
        for number in range(1, _UPDATE_COUNT + 1):
            daemon.client.install(releases.derive_release(bundle_path, number))
        final_mb = _measure_settled_rss_mb(daemon, frame)
        yield (
            f"RSS over {_UPDATE_COUNT} updates",
            f"{initial_mb:.0f} to {final_mb:.0f} MB ({final_mb / initial_mb - 1:+.1%})",
        )


def measure_shadow() -> Rows:
    """Yield the rows of `shadow`: each pair of default models, at each share and request rate."""
    releases, grocery = ReleaseFactory(common.create_temporary_directory()), common.load_grocery()
    (frame,) = create_camera_frames(grocery.test[:1], FRAME_SIZES["VGA"])
    for active_model, staged_model in _SHADOW_MODELS:
        release_path = releases.derive_release(common.get_default_bundle(staged_model).path, 1)
        bundle = common.get_default_bundle(active_model)
        with common.start_daemon(*releases.trust_arguments, bundle=bundle) as daemon:
            (client := daemon.client).learn(common.label_by_directory(grocery.train[::30]))
            measure_p99 = partial(_measure_p99_ms, client, frame)
            idle_p99_ms = {ratio: measure_p99(ratio) for ratio in _SHADOW_GAP_RATIOS}
            for share, ratio in product((DEFAULT_SHADOW_SHARE, 1), _SHADOW_GAP_RATIOS):
                gate = client.stage(release_path, force=True, shadow_share=share).gate
                p99_ms = measure_p99(ratio)
                while (shadow := client.status().gate.shadow).pending_count:
                    time.sleep(1)
                yield (
                    f"{active_model}, then {staged_model}",
                    f"{share:.0%}",
                    f"{1 / (1 + ratio):.0%}",
                    f"{shadow.compared_count - gate.shadow.compared_count}",
                    f"{p99_ms:.0f} ms, {p99_ms / idle_p99_ms[ratio]:.2f} times the baseline",
                )


def _measure_p99_ms(client: Client, frame: bytes, gap_ratio: float) -> float:
    """Return the p99 of calls with exponential gaps, whose mean is `gap_ratio` times a call."""
    call_seconds = min(time_call(client.classify, frame) for _ in range(5))
    latencies_ms = []
    for gap in np.random.default_rng(0).exponential(gap_ratio * call_seconds, _SHADOW_CALL_COUNT):
        time.sleep(gap)
        latencies_ms.append(1000 * time_call(client.classify, frame))
    return float(np.percentile(latencies_ms, 99))


def _measure_settled_rss_mb(daemon: Daemon, frame: bytes) -> float:
    """Return the daemon's RSS after `_SETTLE_SECONDS` of Classify calls."""
    measure_latencies_during(daemon.client, frame, partial(time.sleep, _SETTLE_SECONDS))
    return common.measure_rss_mb(daemon)


def _create_small_bundle(path: Path) -> Bundle:
    """Return a bundle with a small random network and a small input, written to `path`."""
    side = _SMALL_INPUT_SIDE_PIXELS
    weights, preprocessing = create_random_weights(), Preprocessing(side)
    model, block_widths = (
        densenet.write_graph(weights, size=side),
        densenet.get_block_widths(weights),
    )
    pixels, mask = create_reference_pixels(preprocessing), np.ones(sum(block_widths), bool)
    engine = CpuEngine(Graph(lambda: model, "", side, len(mask)), force_float32=True)
    settings, features = (
        EncoderSettings(block_widths, 0.5, preprocessing),
        engine.compute_features(pixels),
    )
    encoder = ImageEncoder("small", settings, Blob.from_bytes(model), mask, pixels, features)
    return write_bundle(path, BundleManifest("small", ""), [encoder])


def _populate_data_directory(data_directory: Path, bundle: Bundle, class_count: int) -> None:
    """Learn 64x64 images of noise. Each class has its own colour in each quadrant."""
    rng = np.random.default_rng(0)
    with open_device(DeviceOptions(data_directory, bundle.path)) as device:
        extractor = device.services.recognizer.snapshot.extractor
        samples: list[NewSample] = []
        for label in map(str, range(class_count)):
            quadrant_colors = rng.integers(0, 200, (2, 1, 2, 1, 3))
            for noise in rng.integers(0, 56, (_SAMPLES_PER_CLASS, 2, 32, 2, 32, 3)):
                pixels = (quadrant_colors + noise).astype(np.uint8)
                jpeg = encode_stored_image(RawFrame(pixels.tobytes(), 64, 64))
                embedding = extractor.compute_quantized_embedding(jpeg)
                samples.append(NewSample(label, "", jpeg, embedding, extractor.cache_key))
        device.services.change_runner.apply_change(LearnSamples(samples))


def _measure_cost(daemon: Daemon, function: Callable[..., object], *arguments: object) -> str:
    """Return the duration of `function(*arguments)` and the daemon's peak RSS growth, formatted."""
    rss_readings_mb, finished = [common.measure_rss_mb(daemon)], threading.Event()

    def poll_rss() -> None:
        while not finished.wait(_RSS_POLL_INTERVAL_SECONDS):
            rss_readings_mb.append(common.measure_rss_mb(daemon))

    (poller := threading.Thread(target=poll_rss)).start()
    try:
        elapsed_seconds = time_call(function, *arguments)
    finally:
        finished.set()
        poller.join()
    return f"{elapsed_seconds:.2f} s, +{max(rss_readings_mb) - rss_readings_mb[0]:.0f} MB"


def measure_operations(class_count: int) -> dict[str, str]:
    """Return each maintenance operation's formatted cost on a device with `class_count` classes."""
    releases = ReleaseFactory(common.create_temporary_directory())
    data_directory = common.create_temporary_directory()
    bundle = _create_small_bundle(releases.directory / "small")
    backup_path, pack_path = releases.directory / "backup", releases.directory / "pack"
    _populate_data_directory(data_directory, bundle, class_count)
    release_path, start = releases.derive_release(bundle.path, 1), time.perf_counter()
    with common.start_daemon(
        *releases.trust_arguments, data_directory=data_directory, bundle=bundle
    ) as daemon:
        start_seconds, client = time.perf_counter() - start, daemon.client
        costs = {
            "Starting": f"{start_seconds:.2f} s, {common.measure_rss_mb(daemon):.0f} MB",
            "Listing classes": _measure_cost(daemon, lambda: list(client.classes())),
            "Listing samples": _measure_cost(daemon, lambda: list(client.samples())),
            "Backing up": _measure_cost(daemon, client.back_up, backup_path),
            "Exporting a pack": _measure_cost(daemon, client.export_pack, pack_path),
            "Installing an update": _measure_cost(daemon, client.install, release_path),
            "Rolling back": _measure_cost(daemon, client.roll_back),
        }
    shutil.rmtree(data_directory)
    restore_seconds = time_call(backups.restore_backup, backup_path, DataDirectory(data_directory))
    return costs | {"Restoring": f"{restore_seconds:.2f} s"}


def measure_growth() -> Rows:
    """Yield the rows of `growth`. The network and images are small, so inference is negligible."""
    small_costs, large_costs = measure_operations(100), measure_operations(1000)
    return ((name, small_costs[name], large_costs[name]) for name in small_costs)


def main() -> None:
    """Print the tables that the arguments name, or all of them."""
    tables = {
        "latency": (["Case", "Cost"], measure_latency),
        "shadow": (["Models", "Share", "Load", "Compared", "p99"], measure_shadow),
        "growth": (["Operation", "10,000 samples", "100,000 samples"], measure_growth),
    }
    for name in sys.argv[1:] or tables:
        header, measure = tables[name]
        common.print_table(header, measure())


if __name__ == "__main__":
    main()
