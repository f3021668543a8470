"""Prints the cost of each feature: `python -m benchmarks.features [GROUP...]`.

The groups are `shelves` and the keys of `OPERATION_GROUPS`. Only the text encoder runs in full: the
image encoders are linear projections, and the shelves' networks use the output cache.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

from benchmarks import common
from benchmarks.browser import launch_console
from benchmarks.features.device import populate_data_directory, write_linear_bundle
from benchmarks.features.meter import INTERFACES, Cost, Meter
from benchmarks.features.operations import OPERATION_GROUPS, Context, list_shelf_operations
from benchmarks.release_factory import ReleaseFactory
from benchmarks.shelves import load_annotations
from plateful import limits
from tests.support.random_owlvit import write_random_owlvit_weights

Measurements = Iterator[tuple[str, str, Cost | None]]
"""Each operation's name, an interface and the cost."""
_SCALES = 1, 10
_TAUGHT_SHELF_COUNT = 4


def measure_groups(groups: Sequence[str], scale: int) -> Measurements:
    """Yield the costs of the operations of `groups` on a new device of `scale`."""
    releases = ReleaseFactory(common.create_temporary_directory())
    bundle = write_linear_bundle(releases.directory / "linear.plateful")
    populate_data_directory(data_directory := common.create_temporary_directory(), bundle, scale)
    # Without this, every daemon would load the real detector.
    weights_directory = write_random_owlvit_weights(releases.directory)  # type: ignore[no-untyped-call]
    options = *releases.trust_arguments, f"--weights={weights_directory}", "--review-queue=items"
    with ExitStack() as stack:
        daemons = [
            stack.enter_context(common.start_daemon(*options, data_directory=path, bundle=bundle))
            for path in (data_directory, None)
        ]
        client, replica = (daemon.client for daemon in daemons)
        meter = Meter(daemons, stack.enter_context(launch_console(client.target)))
        context = Context(scale, client, replica, bundle.path, releases)
        for group in groups:
            for run_index, interface in enumerate(INTERFACES):
                for operation in OPERATION_GROUPS[group](context, run_index):
                    yield operation.name, interface, meter.measure_operation(operation, interface)


def measure_shelves() -> Measurements:
    """Yield the costs of one shelf, and then of the most that a call accepts."""
    with (
        common.start_daemon(module="benchmarks.output_cache") as daemon,
        launch_console(daemon.client.target) as console,
    ):
        taught, meter = load_annotations("teach")[:_TAUGHT_SHELF_COUNT], Meter([daemon], console)
        daemon.client.learn((image.detections, image.image_path) for image in taught)
        for shelf_count in 1, limits.MAX_SHELVES:
            for operation in list_shelf_operations(daemon.client, shelf_count):
                for interface in INTERFACES:
                    yield operation.name, interface, meter.measure_operation(operation, interface)


def print_costs(measurements: Iterable[tuple[str, str, Cost | None]]) -> None:
    """Print a row for each operation, in which a cell has the seconds at each scale."""
    columns = [
        ("Daemon, CPU", "", "daemon_cpu_seconds"),
        *((f"{name}, CPU", name, "cpu_seconds") for name in INTERFACES),
        *((f"{name}, wall", name, "wall_seconds") for name in INTERFACES),
    ]
    costs: dict[str, dict[str, list[Cost]]] = {}
    for name, interface, cost in measurements:
        if cost:
            costs.setdefault(name, {key: [] for key in INTERFACES})[interface].append(cost)
            print(f"{name}, {interface}: {cost.cpu_seconds:.2f} s of CPU", file=sys.stderr)
    for row in costs.values():  # The daemon's part is from the thinnest interface that was run.
        row[""] = row["Client"] or row["CLI"]
    rows = (
        [name, *(", ".join(f"{getattr(c, f):.2f}" for c in row[i]) for _, i, f in columns)]
        for name, row in costs.items()
    )
    common.print_table(["Seconds", *(title for title, _, _ in columns)], rows)


def measure_features(groups: Sequence[str]) -> Measurements:
    """Yield the costs of `groups` at each scale."""
    if device_groups := [group for group in groups if group != "shelves"]:
        for scale in _SCALES:
            yield from measure_groups(device_groups, scale)
    if "shelves" in groups:
        yield from measure_shelves()


if __name__ == "__main__":
    print_costs(measure_features(sys.argv[1:] or [*OPERATION_GROUPS, "shelves"]))
