"""A bill's latency beside the baseline's, and a device's memory and start-up times.

`python -m benchmarks.bill_speed [--model fast]`
"""

import argparse
import os
import shutil
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import common, peers
from benchmarks.baseline_server import BILL_ITEM_COUNT
from benchmarks.detection import load_annotations
from benchmarks.speed import list_samples_of_100_classes, measure_median
from benchmarks.timing import time_call, time_command
from plateful.bundles.bundle import Bundle
from plateful.client import Client
from plateful.domain.models import ModelName

_ROUND_COUNT, _FIRST_TRAY_COUNT = 3, 8
_POLL_INTERVAL_SECONDS = 0.2
_TRIM_WAIT_SECONDS = 3
"""An idle daemon returns the memory of a finished change within this time."""


def time_first_trays(client: Client) -> float:
    """Return the seconds that `plateful teach` takes for a device's first annotated trays."""
    directory = common.create_temporary_directory()
    for annotation in load_annotations("kiosk", "teach")[:_FIRST_TRAY_COUNT]:
        path = annotation.image_path
        for source in path.parent.glob(f"{path.stem}.*"):
            shutil.copy(source, directory)
    while client.status().detector_state == "loading":
        time.sleep(_POLL_INTERVAL_SECONDS)
    return time_command(client, "teach", directory)


def compare_bills(client: Client, model: ModelName, trays: list[bytes]) -> tuple[float, float]:
    """Return the median seconds for a bill of `client`, and of the baseline on all cores."""
    samples = common.label_by_directory(common.load_grocery().train[::300])
    with peers.launch_baseline_server(model, os.cpu_count() or 1, samples, True) as baseline:
        functions: list[peers.ClassifyFunction] = [client.classify_items, baseline]
        seconds: dict[peers.ClassifyFunction, list[float]] = {f: [] for f in functions}
        for compute_bill in functions * _ROUND_COUNT:
            compute_bill(trays[0])
            seconds[compute_bill] += [time_call(compute_bill, tray) for tray in trays]
    return median(seconds[functions[0]]), median(seconds[baseline])


def time_warm_start(data_directory: Path, bundle: Bundle, method_name: str, image: bytes) -> float:
    """Return the seconds from launching a daemon until the response of the client's method."""
    start = time.perf_counter()
    with common.start_daemon(data_directory=data_directory, bundle=bundle) as daemon:
        getattr(daemon.client, method_name)(image)
        return time.perf_counter() - start


def main() -> None:
    """Print the measurements of one model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["accurate", "fast"], default="accurate")
    model = parser.parse_args().model
    bundle, data_directory = common.get_default_bundle(model), common.create_temporary_directory()
    trays = [
        annotation.image_path.read_bytes()
        for annotation in load_annotations("kiosk", "test")
        if len(annotation.detections) == BILL_ITEM_COUNT
    ]
    results = {}
    with common.start_daemon(data_directory=data_directory, bundle=bundle) as daemon:
        client = daemon.client
        results["Teaching the first eight trays"] = f"{time_first_trays(client):.1f} s"
        seconds, baseline_seconds = compare_bills(client, model, trays)
        results[f"A bill of {BILL_ITEM_COUNT} items, median of {len(trays)} trays"] = (
            f"{seconds:.2f} s; the baseline {baseline_seconds:.2f} s; "
            f"{baseline_seconds / seconds:.2f}x"
        )
        client.learn(list_samples_of_100_classes(common.load_grocery()))
        client.classify_items(trays[0])
        time.sleep(_TRIM_WAIT_SECONDS)
        status = client.status()
        results[f"RSS with {status.classes} classes"] = f"{common.measure_rss_mb(daemon):.0f} MB"
    for method_name in "classify", "classify_items":
        measure = partial(time_warm_start, data_directory, bundle, method_name, trays[0])
        results[f"Warm start to the first `{method_name}`"] = f"{measure_median(measure):.1f} s"
    common.print_table([f"{status.backend}, {status.precision}", ""], results.items())


if __name__ == "__main__":
    main()
