"""The `plateful watch` and `plateful door` commands."""

import math
import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plateful import limits
from plateful.camera.urls import redact_urls
from plateful.cli.output import (
    Output,
    identity_option,
    json_option,
    server_option,
)
from plateful.cli.settings import create_config_option, create_setting_option, resolve_path
from plateful.client import Client
from plateful.domain.detections import Box
from plateful.errors import WrongState
from plateful.rpc import addresses
from plateful.system import logs

if TYPE_CHECKING:
    from plateful.camera.events import Event

_SECRET_FLAG = "--webhook-secret"
_LIVE_TIMEOUT_SECONDS = 60
"""A heuristic. A hung daemon delays the next tray's bill by this long."""
_create_option = partial(create_setting_option, command_name="watch")


def _parse_region(text: str) -> Box:
    if not (match := re.fullmatch(r"(\d{1,5})[, ]+" * 3 + r"(\d{1,5})", text.strip())):
        raise ValueError(f"expected four whole numbers, such as 300,200,1600,1000, got {text!r}")
    left, top, right, bottom = map(int, match.groups())
    if left >= right or top >= bottom:
        raise ValueError(f"expected LEFT < RIGHT and TOP < BOTTOM, got {text!r}")
    return left, top, right, bottom


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{1,4})x([1-9]\d{1,4})", text)):
        raise ValueError(f"expected WIDTHxHEIGHT, such as 1280x720, got {text!r}")
    return int(match[1]), int(match[2])


def _parse_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        raise ValueError(f"expected up to 64 ASCII letters, digits, - and _, got {text!r}")
    return text


def _resolve_source(text: str, base_directory: Path) -> str:
    is_path = not re.match(r"\d+$|[A-Za-z][A-Za-z0-9]*:", text)
    return str(resolve_path(text, base_directory)) if is_path else text


def _resolve_server(address: str, base_directory: Path) -> str:
    path = addresses.parse_socket_path(address)
    return f"unix:{resolve_path(str(path), base_directory)}" if path else address


class _WatchCommand(click.Command):
    """A command whose secrets appear neither in the process list nor in a usage error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        arguments = [
            "***" if previous == _SECRET_FLAG else re.sub(f"^({_SECRET_FLAG}=).*", r"\1***", text)
            for previous, text in zip(["", *args], map(redact_urls, args), strict=False)
        ]
        if arguments != args:
            from setproctitle import setproctitle

            setproctitle(" ".join(["plateful watch", *arguments]))
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise click.UsageError(redact_urls(error.format_message()), ctx) from None


@contextmanager
def _stop_on_signal(stop: threading.Event) -> Iterator[None]:
    """Set `stop` on the first SIGINT or SIGTERM. A second one ends the process at once."""

    def request_stop(signal_number: int, _: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        threading.Thread(target=stop.set).start()  # The interrupted code may hold the event's lock.

    handlers = {
        number: signal.signal(number, request_stop) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


_state_option = _create_option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    default=Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "plateful/cameras"),
    callback=lambda _context, _option, path: path.expanduser(),
    show_default=True,
    help="The parent of each camera's directory, which has its outboxes.",
)


@click.command("watch", cls=_WatchCommand)
@click.argument("source", envvar="PLATEFUL_WATCH_SOURCE")
@create_config_option(
    "watch",
    "A TOML file with `source` and these options.",
    {"source": _resolve_source, "server": _resolve_server},
)
@_create_option(
    "--name", type=_parse_name, metavar="NAME", help="The camera's name in events and topics."
)
@_create_option(
    "--size",
    type=_parse_size,
    metavar="WIDTHxHEIGHT",
    help="Of a USB or CSI camera; by default 1920x1080.",
)
@_create_option(
    "--region", type=_parse_region, metavar="LEFT,TOP,RIGHT,BOTTOM", help="Watch only these pixels."
)
@_create_option("--menu", default="", metavar="NAME", help="Choose among this menu's classes.")
@_create_option(
    "--caution",
    type=click.Choice(["low", "normal", "high"]),
    default="normal",
    help="The confidence that a bill requires in order to need no review.",
)
@_create_option(
    "--settle-seconds",
    type=click.FloatRange(0.1, 2),
    default=0.25,
    help="How long a tray must be still before it is billed.",
)
@_create_option(
    "--frozen-seconds",
    type=click.FloatRange(0),
    default=5.0,
    help="How long an image may stay identical before the alarm; 0 for no alarm.",
)
@_create_option("--departures", is_flag=True, help="Also emit an event when a billed tray leaves.")
@_create_option("--realtime", is_flag=True, help="Play a file at its own speed, like a camera.")
@_create_option("--fridge", is_flag=True, help="Emit what was removed while a door was open.")
@_create_option("--door-topic", metavar="TOPIC", help="Read door events from this MQTT topic.")
@_create_option(
    "--door-command", metavar="COMMAND", help="Read door events from this shell command's output."
)
@_create_option("--webhook", metavar="URL", help="Post each event here.")
@_create_option(_SECRET_FLAG, metavar="SECRET", help="The webhook's signing key: whsec_BASE64.")
@_create_option("--mqtt", metavar="URL", help="Publish to mqtt[s]://[USER:PASSWORD@]HOST[:PORT].")
@_create_option(
    "--discovery-prefix",
    default="homeassistant",
    metavar="TOPIC",
    help="Home Assistant's discovery prefix; `none` for no discovery.",
)
@_create_option(
    "--outbox-events",
    type=click.IntRange(1, limits.MAX_OUTBOX_EVENTS),
    default=limits.DEFAULT_OUTBOX_EVENTS,
    help="How many events may wait for each receiver.",
)
@_state_option
@_create_option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here.")
@_create_option(
    "--draw",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Save annotated frames here, for aiming the camera.",
)
@server_option
@identity_option
@json_option
def watch_camera(
    source: str,
    size: tuple[int, int] | None,
    state: Path,
    server: str | None,
    identity: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Emit one bill for each tray that a camera sees, or what was taken from a fridge.

    SOURCE is /dev/videoN, csi:N, gst:PIPELINE, an rtsp:// or http:// URL, or a video file.
    """
    if options["door_topic"] and not options["mqtt"]:
        raise click.UsageError("--door-topic needs --mqtt")
    if math.isnan(options["settle_seconds"] + options["frozen_seconds"]):
        raise click.UsageError("expected --settle-seconds and --frozen-seconds as numbers, got nan")
    try:
        from plateful.camera.publisher import Publisher
        from plateful.camera.sources import parse_source
        from plateful.camera.watcher import Watcher, WatchSettings
        from plateful.cli.watch_records import build_record, format_event
    except ModuleNotFoundError as error:
        raise WrongState(f"{error}; install the extra: pip install '.[camera]'") from None
    logs.configure_logging()
    video_source, stop = parse_source(source, size), threading.Event()
    options["name"] = options["name"] or video_source.default_name
    options["fridge"] |= bool(options["door_topic"] or options["door_command"])
    if options["discovery_prefix"] == "none":
        options["discovery_prefix"] = ""
    settings = WatchSettings(state_directory=state / options["name"], **options)
    left, top, *_ = map(int, settings.region or (0, 0))
    is_file, output = video_source.kind == "file", Output(as_json)
    to_record = partial(
        build_record, camera_name=settings.name, origin=(left, top), is_file=is_file
    )

    def print_event(event: "Event", record: dict[str, Any]) -> None:
        output.print_record(record, "" if as_json else format_event(event, record))

    timeout = None if is_file or settings.fridge else _LIVE_TIMEOUT_SECONDS
    with Client(server, timeout, identity=identity, retry_for=0) as client, _stop_on_signal(stop):
        Watcher(video_source, settings, client, Publisher(to_record, print_event), stop).run()


@click.command("door")
@click.argument("door_state", type=click.Choice(["open", "closed", "close"]), metavar="open|closed")
@_create_option(
    "--name", type=_parse_name, metavar="NAME", help="The camera, if there are several."
)
@_state_option
@json_option
def report_door(door_state: str, name: str | None, state: Path, as_json: bool) -> None:
    """Tell a running `plateful watch --fridge` that its door has opened or closed."""
    from plateful.camera import doors

    name = doors.send_door_state(state, name, door_state)
    Output(as_json).print_record({"camera": name, "door": door_state}, f"{name}: {door_state}")


COMMANDS = [watch_camera, report_door]
