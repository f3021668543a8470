"""The `plateful serve` command. Its parameter names are the keys of the settings file."""

import signal
import socket
import sys
from pathlib import Path
from typing import Any, get_args

import click

from plateful import limits
from plateful.cli.output import EXISTING_FILE
from plateful.cli.settings import config_option, create_setting_option, data_option
from plateful.domain import names
from plateful.domain.decisions import DecisionLogOptions
from plateful.domain.models import MODEL_NAMES
from plateful.domain.review import ReviewScope
from plateful.errors import BadRequest
from plateful.learning.settings import VARIANTS
from plateful.rpc import addresses
from plateful.rpc.roles import Role
from plateful.system import logs, memory

trust_option = create_setting_option(
    "--trust",
    type=click.Path(exists=True, path_type=Path),
    multiple=True,
    help="Accept updates signed with this KEY.pub, or any key in this directory. May be repeated.",
)
backend_option = create_setting_option(
    "--backend", type=click.Choice(["auto", "tensorrt", "cpu"], False), default="auto"
)
precision_option = create_setting_option(
    "--precision",
    type=click.Choice(["auto", "int8", "float"], False),
    default="auto",
    help="Whether to try the 8-bit graphs. By default most x86 CPUs do, but not for the detector.",
)


@click.command("serve")
@config_option
@data_option
@create_setting_option(
    "--listen",
    metavar="ADDR",
    multiple=True,
    help="HOST:PORT or unix:PATH; may be repeated. By default an owner-only Unix socket.",
)
@create_setting_option(
    "--group",
    metavar="GROUP",
    help="Give this group every role on the Unix sockets and on loopback without TLS.",
)
@create_setting_option(
    "--kiosk-group",
    metavar="GROUP",
    help="Give this group a kiosk.sock beside the first Unix socket, with one role.",
)
@create_setting_option(
    "--kiosk-role",
    type=click.Choice(["kiosk", "corrector"], False),
    default="kiosk",
    help="The role on kiosk.sock.",
)
@create_setting_option(
    "--identity", type=EXISTING_FILE, help="The device's file from `plateful certs issue`, for TLS."
)
@trust_option
@create_setting_option(
    "--bundle",
    type=EXISTING_FILE,
    help="Serve this bundle, unless the device has a later release. Samples are preserved.",
)
@create_setting_option(
    "--weights",
    type=click.Path(exists=True, path_type=Path),
    help="A directory from `plateful weights download`, whose files need no download.",
)
@create_setting_option(
    "--model",
    type=click.Choice(MODEL_NAMES, False),
    help="The bundle that a new data directory starts on. By default accurate, or fast if "
    "--weights has only a DenseNet.",
)
@backend_option
@precision_option
@create_setting_option(
    "--learner", type=click.Choice(VARIANTS, False), help="Override the bundle's learner."
)
@create_setting_option(
    "--ball-budget",
    type=click.IntRange(0),
    default=0,
    help="The maximum number of balls for the learners auto and auto-adj.",
)
@create_setting_option(
    "--storage-mib",
    type=click.IntRange(1),
    default=limits.DEFAULT_STORAGE_BUDGET_BYTES // limits.MIB,
    show_default=True,
    help="The size limit of the database, which stores the images and their embeddings.",
)
@create_setting_option(
    "--device-name",
    metavar="NAME",
    default=socket.gethostname,
    help="The name in the status, the logs and exported packs. By default the host name.",
)
@create_setting_option(
    "--decision-days",
    type=click.IntRange(1, 3660),
    default=limits.DEFAULT_DECISION_DAYS,
    show_default=True,
    help="How long the decision log keeps a decision.",
)
@create_setting_option(
    "--decision-log-mib",
    type=click.IntRange(1),
    default=limits.DEFAULT_DECISION_LOG_BYTES // limits.MIB,
    show_default=True,
    help="The size limit of the decision log, with any retained images.",
)
@create_setting_option(
    "--decision-image-days",
    type=click.IntRange(0, 3660),
    default=0,
    help="Retain the classified images for this many days. By default none is stored.",
)
@create_setting_option(
    "--review-queue",
    type=click.Choice(get_args(ReviewScope), False),
    default="corrections",
    show_default=True,
    help="What the review queue stores: unsafe corrections; also the crops of unknown items and "
    "flagged trays; or also those trays' whole images, which can show people.",
)
@create_setting_option(
    "--review-days",
    type=click.IntRange(1, 3650),
    default=limits.DEFAULT_REVIEW_DAYS,
    show_default=True,
    help="The age at which an entry of the review queue is erased.",
)
@create_setting_option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here.")
@create_setting_option("--log-format", type=click.Choice(["text", "json"], False), default="text")
def run_daemon(
    listen: tuple[str, ...],
    group: str | None,
    kiosk_group: str | None,
    kiosk_role: Role,
    identity: Path | None,
    metrics: str | None,
    storage_mib: int,
    log_format: str,
    device_name: str,
    decision_days: int,
    decision_log_mib: int,
    decision_image_days: int,
    **options: Any,
) -> None:
    """Run the daemon."""
    # The server replaces this handler with one that drains its calls.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    device_name = names.normalize_name(device_name, "device name")
    logs.configure_logging(log_format == "json", device_name)
    if decision_image_days > decision_days:
        raise BadRequest(
            f"an image expires with its decision: --decision-image-days {decision_image_days} "
            f"must not exceed --decision-days {decision_days}"
        )
    listen_addresses = [
        addresses.parse_address(address, bool(identity)) for address in listen if address
    ]
    has_socket = any(isinstance(address, Path) for address in listen_addresses)
    if kiosk_group and not has_socket:
        raise BadRequest("--kiosk-group needs --listen unix:PATH, in a directory that it may enter")
    if group and not has_socket and (identity or not listen_addresses):
        raise BadRequest(
            "--group needs --listen unix:PATH, in a directory that it may enter, or a loopback "
            "--listen HOST:PORT without --identity"
        )
    if metrics and isinstance(addresses.parse_address(metrics, bool(identity)), Path):
        raise BadRequest(f"--metrics takes HOST:PORT, got {metrics!r}")
    memory.configure_daemon_allocator()

    from plateful.device.options import DeviceOptions
    from plateful.server import daemon
    from plateful.server.listeners import ListenerConfig

    listen_addresses = list(dict.fromkeys(listen_addresses)) or [
        addresses.get_default_socket_path()
    ]
    listeners = ListenerConfig(listen_addresses, identity, metrics, group, kiosk_group, kiosk_role)
    log_options = DecisionLogOptions(
        decision_days, decision_log_mib * limits.MIB, decision_image_days
    )
    daemon.run_daemon(
        DeviceOptions(storage_budget=storage_mib * limits.MIB, **options),
        listeners,
        device_name,
        log_options,
    )


COMMANDS = [run_daemon]
