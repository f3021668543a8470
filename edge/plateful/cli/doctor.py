"""The `plateful doctor` command."""

import sys
from pathlib import Path
from typing import Any

import click

from plateful.cli.output import EXISTING_FILE, Output, json_option, print_line, server_option
from plateful.cli.serve import backend_option, precision_option, trust_option
from plateful.cli.settings import config_option, create_setting_option, data_option
from plateful.rpc import addresses


@click.command("doctor")
@config_option
@data_option
@trust_option
@backend_option
@precision_option
@create_setting_option(
    "--bundle", type=EXISTING_FILE, help="Check this bundle if the data directory has none."
)
@create_setting_option(
    "--weights", type=click.Path(exists=True, path_type=Path), help="The daemon's --weights."
)
@create_setting_option("--identity", type=EXISTING_FILE, help="Check the device's certificate.")
@create_setting_option("--listen", multiple=True, hidden=True)
@server_option
@json_option
def check_device(
    as_json: bool,
    server: str | None,
    listen: tuple[str, ...],
    identity: Path | None,
    **options: Any,
) -> None:
    """Check this device, build and time its engine, and print a remedy for each problem.

    Run it as the daemon's user; the daemon may be running. It exits with 1 if a check fails.
    """
    import msgspec

    from plateful.cli.health_checks import run_checks
    from plateful.device.options import DeviceOptions

    server = server or next(filter(addresses.parse_socket_path, listen), None)
    has_failed = False
    for finding in run_checks(DeviceOptions(**options), server, identity):
        Output(as_json).print_record(
            msgspec.to_builtins(finding),
            f"{finding.level:5} {finding.check:10} {finding.description}",
        )
        if finding.remedy and not as_json:
            print_line(f"{'':16} {finding.remedy}")
        has_failed |= finding.level == "fail"
    sys.exit(int(has_failed))


COMMANDS = [check_device]
