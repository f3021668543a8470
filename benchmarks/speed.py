"""Classify's latency and throughput, compared with peer servers.

`python -m benchmarks.speed [--model fast] [--rounds N] [--size NAME]...`

All serve the model's networks, in interleaved rounds. Each peer runs in two configurations, with
its threads set for latency and for throughput, and each row reports the better of the two.
"""

import argparse
import os
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import common, peers
from benchmarks.camera_frames import FRAME_SIZES, create_camera_frames
from benchmarks.peers import ClassifyFunction
from benchmarks.timing import time_call, time_command
from plateful.client import Client, pixels
from plateful.inference.extractor import open_extractor

CLIENT_COUNT = 8
_PEER_LAUNCHERS: dict[str, Callable[..., AbstractContextManager[ClassifyFunction]]] = {
    "Baseline": peers.launch_baseline_server,
    "MLServer": peers.launch_mlserver,
}
_PROCESS_RUN_COUNT = 3
"""The number of runs of a measurement that starts a process. The median is reported."""
_CLI_SECONDS = 4
"""About how long `plateful classify` runs, which amortizes its start-up. A heuristic."""
_SPIN_WAIT_SECONDS = 0.2
"""The pause in which the previous server's threads stop busy-waiting. A heuristic."""
_SPLIT_CLASS_COUNT = 19
"""The number of grocery's 81 classes that are split in two, to make 100."""


def measure_median(measure: Callable[[], float]) -> float:
    """Return the median of `_PROCESS_RUN_COUNT` results of `measure`."""
    return median(measure() for _ in range(_PROCESS_RUN_COUNT))


def measure_throughput(classify: ClassifyFunction, frames: list[bytes]) -> float:
    """Return the images per second with `CLIENT_COUNT` concurrent callers."""
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return len(frames) / time_call(lambda: list(pool.map(classify, frames)))


def measure_cli_throughput(client: Client, frames: list[bytes], image_count: int) -> float:
    """Return the images per second of `plateful classify` on a directory of `image_count` files."""
    directory, copies = common.create_temporary_directory(), [*islice(cycle(frames), image_count)]
    for index, frame in enumerate(copies):
        (directory / f"{index}.jpg").write_bytes(frame)
    return len(copies) / measure_median(partial(time_command, client, "classify", directory))


def compare_servers(
    client: Client,
    servers: Mapping[str, list[ClassifyFunction]],
    image_paths: list[Path],
    size_names: list[str],
    round_count: int,
) -> Iterator[list[str]]:
    """Yield the latency and throughput rows for each frame size.

    `servers` has one function for each configuration of a server. Its first entry is Plateful, its
    last is Plateful's engine alone, and those between are the peers.
    """

    def format_row(name: str, values: list[float], speedup: float) -> list[str]:
        cells = [f"{value:.1f}" for value in values] + [""] * (len(servers) - len(values))
        return [name, *cells, f"{speedup:.2f}x"]

    functions = [classify for configurations in servers.values() for classify in configurations]
    for size_name in size_names:
        frames = create_camera_frames(image_paths, FRAME_SIZES[size_name])
        latencies_ms: dict[ClassifyFunction, list[float]] = {classify: [] for classify in functions}
        rates: dict[ClassifyFunction, list[float]] = {classify: [] for classify in functions}
        for classify in functions:  # Warmup: the engine, for example, is still loading its streams.
            measure_throughput(classify, frames)
        for classify in functions * round_count:
            time.sleep(_SPIN_WAIT_SECONDS)
            classify(frames[0])
            latencies_ms[classify] += [1000 * time_call(classify, frame) for frame in frames]
            rates[classify].append(measure_throughput(classify, frames))
        for percentile, statistic in ((50, "median"), (99, "p99")):
            best_ms = [
                min(float(np.percentile(latencies_ms[key], percentile)) for key in configurations)
                for configurations in servers.values()
            ]
            speedup = min(best_ms[1:-1]) / best_ms[0]
            yield format_row(f"{size_name}, {statistic} ms", best_ms, speedup)
        best_rates = [
            max(median(rates[key]) for key in configurations) for configurations in servers.values()
        ]
        peer_rate = max(best_rates[1:-1])
        cli_rate = measure_cli_throughput(client, frames, round(_CLI_SECONDS * best_rates[0]))
        yield format_row(f"{size_name}, images/s", best_rates, best_rates[0] / peer_rate)
        yield format_row(
            f"{size_name}, images/s by `plateful classify`", [cli_rate], cli_rate / peer_rate
        )


def measure_overhead_ms(client: Client, metrics_address: str, frames: list[bytes]) -> float:
    """Return a call's mean latency, less the daemon's time in decoding and in inference."""

    def read_stage_seconds() -> float:
        with urllib.request.urlopen(f"http://{metrics_address}") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        return sum(
            float(sample.value)
            for family in families
            for sample in family.samples
            if sample.name == "plateful_stage_seconds_sum"
            and sample.labels["stage"] in ("decode", "network")
        )

    initial_stage_seconds = read_stage_seconds()
    total_seconds = sum(time_call(client.classify, frame) for frame in frames)
    stage_seconds = read_stage_seconds() - initial_stage_seconds
    return 1000 * (total_seconds - stage_seconds) / len(frames)


def measure_empty_rpc_ms(client: Client) -> float:
    """Return a health check's median latency. A Classify before each one evicts the CPU caches."""
    frame, latencies_ms = pixels(np.zeros((224, 224, 3), np.uint8), "RGB"), []
    with grpc.insecure_channel(client.target) as channel:
        check_health = health_pb2_grpc.HealthStub(channel).Check
        for _ in range(100):
            client.classify(frame)
            latencies_ms.append(1000 * time_call(check_health, health_pb2.HealthCheckRequest()))
    return median(latencies_ms)


def list_samples_of_100_classes(grocery: common.ImageDataset) -> list[tuple[str, Path]]:
    """Return about five labelled training images for each of 100 classes."""
    paths = grocery.train[::5]
    return [
        (f"{label} {index % 2 if label < _SPLIT_CLASS_COUNT else 0}", path)
        for index, (label, path) in enumerate(zip(grocery.get_labels(paths), paths, strict=True))
    ]


def main() -> None:
    """Print the comparison, then Plateful's overhead."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["accurate", "fast"], default="accurate")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", action="append", choices=FRAME_SIZES, help="by default all")
    arguments = parser.parse_args()
    size_names = arguments.size or list(FRAME_SIZES)
    bundle = common.get_default_bundle(arguments.model)
    grocery, data_directory = common.load_grocery(), common.create_temporary_directory()
    metrics_address, test_paths = f"127.0.0.1:{common.find_free_port()}", grocery.test[::155][:16]
    samples = list_samples_of_100_classes(grocery)
    with ExitStack() as stack:
        daemon = stack.enter_context(
            common.start_daemon(
                "--metrics", metrics_address, data_directory=data_directory, bundle=bundle
            )
        )
        (client := daemon.client).learn(samples)
        status = client.status()
        print(f"{status.device}, {os.cpu_count()} cores; {status.backend} at {status.precision}")
        servers: dict[str, list[ClassifyFunction]] = {"Plateful": [client.classify]}
        for name, launch_peer in _PEER_LAUNCHERS.items():
            servers[name] = [
                stack.enter_context(launch_peer(arguments.model, thread_count, samples[::50]))
                for thread_count in {1, os.cpu_count() or 1}
            ]
        extractor = open_extractor(bundle, data_directory / "engines")
        batches = [encoder.reference_pixels[:1] for encoder in bundle.encoders]
        servers["Engine only"] = [lambda _: extractor.compute_features(batches)]
        common.print_table(
            ["Through gRPC", *servers, "Speedup"],
            compare_servers(client, servers, test_paths, size_names, arguments.rounds),
        )
        vga_frames = create_camera_frames(test_paths, FRAME_SIZES["VGA"])
        overhead_ms = measure_overhead_ms(
            client, metrics_address, vga_frames * 2 * arguments.rounds
        )
        results = {
            "VGA latency, less decoding and inference": f"{overhead_ms:.2f} ms",
            "Of which an empty gRPC call": f"{measure_empty_rpc_ms(client):.2f} ms",
            "`plateful status`": f"{measure_median(partial(time_command, client, 'status')):.2f} s",
        }
    common.print_table(["Plateful", ""], results.items())


if __name__ == "__main__":
    main()
