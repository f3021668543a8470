"""The `plateful fleet` group, and the options that select its devices."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from plateful.cli.output import EXISTING_FILE, Output, identity_option, json_option, track_progress
from plateful.client import Client
from plateful.fleet import runner
from plateful.fleet.devices import Device, collect_devices

T = TypeVar("T")


@click.group("fleet")
def manage_fleet() -> None:
    """Keep many devices on one catalog, and monitor them."""


@dataclass(frozen=True)
class Fleet:
    """The devices and connection options of one command."""

    devices: list[Device]
    identity: Path | None
    concurrency: int
    timeout: float

    def run_operation(
        self, operation: Callable[[Client], T], description: str
    ) -> Iterator[runner.DeviceResult[T]]:
        """Yield each device's result as it completes, with a progress bar on a terminal."""
        results = runner.run_on_devices(self.devices, operation, self.concurrency, self.timeout)
        return track_progress(results, len(self.devices), description)


def fleet_command(command: Callable[..., None]) -> Callable[..., None]:
    """Add ADDR... and the fleet's options, and pass `command` a `Fleet` and an `Output`."""

    @click.argument("addresses", nargs=-1, metavar="ADDR...")
    @click.option(
        "--devices", "list_path", type=EXISTING_FILE, help="A file with one address per line."
    )
    @click.option(
        "-i",
        "--inventory",
        "inventory_path",
        type=click.Path(exists=True, path_type=Path),
        help="An Ansible inventory. A host's address is its plateful_server, or else HOST:50051.",
    )
    @click.option("--limit", default="", metavar="PATTERN", help="Select hosts of the inventory.")
    @click.option(
        "--concurrency",
        type=click.IntRange(1, 1024),
        default=runner.DEFAULT_CONCURRENCY,
        show_default=True,
        help="The number of devices to serve at once.",
    )
    @click.option(
        "--timeout",
        type=click.FloatRange(0, 3600, min_open=True),
        default=runner.DEFAULT_TIMEOUT_SECONDS,
        show_default=True,
        metavar="SECONDS",
        help="How long a device may be unresponsive before it counts as unreachable.",
    )
    @identity_option
    @json_option
    @functools.wraps(command)
    def run_with_fleet(
        addresses: tuple[str, ...],
        list_path: Path | None,
        inventory_path: Path | None,
        limit: str,
        concurrency: int,
        timeout: float,
        identity: Path | None,
        as_json: bool,
        **arguments: Any,
    ) -> None:
        devices = collect_devices(addresses, list_path, inventory_path, limit, identity)
        command(Fleet(devices, identity, concurrency, timeout), Output(as_json), **arguments)

    return run_with_fleet


COMMANDS = [manage_fleet]
