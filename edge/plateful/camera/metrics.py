"""A watcher's Prometheus metrics. docs/cameras.md lists them."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    start_http_server,
)

from plateful.camera.events import ALARM_REASONS
from plateful.errors import BadRequest, CannotListen
from plateful.rpc import addresses

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
FRAME_COUNT = Counter("plateful_watch_frames", "Frames that were analysed", registry=REGISTRY)
EVENT_COUNT = Counter("plateful_watch_events", "Events by type", ["type"], registry=REGISTRY)
CALL_SECONDS = Histogram(
    "plateful_watch_call_seconds", "Duration of calls to the daemon", registry=REGISTRY
)
ALARM_STATE = Gauge("plateful_watch_alarm", "1 during an alarm", ["reason"], registry=REGISTRY)
ALARM_COUNT = Counter("plateful_watch_alarms", "Alarms by reason", ["reason"], registry=REGISTRY)
OUTBOX_EVENTS = Gauge(
    "plateful_watch_outbox_events", "Undelivered events", ["receiver"], registry=REGISTRY
)
OUTBOX_DROPPED_EVENTS = Gauge(
    "plateful_watch_outbox_dropped_events",
    "Events that were dropped undelivered since the start",
    ["receiver"],
    registry=REGISTRY,
)
for _reason in ALARM_REASONS:
    ALARM_STATE.labels(_reason)
    ALARM_COUNT.labels(_reason)


def start_metrics_server(address: str) -> None:
    """Serve the metrics on a loopback `address`, from a background thread."""
    host, _, port = address.rpartition(":")
    if not (addresses.is_loopback(host) and port.isdecimal() and int(port) < 2**16):
        raise BadRequest(f"expected --metrics as a loopback HOST:PORT, got {address!r}")
    try:
        start_http_server(int(port), host.strip("[]"), REGISTRY)
    except OSError as error:
        raise CannotListen(f"cannot serve metrics on {address}: {error}") from None
