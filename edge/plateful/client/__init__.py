"""The Python client. Importing it loads no inference runtime.

    with Client() as client:
        client.learn(("pizza", path) for path in Path("pizza").iterdir())
        result = client.classify("lunch.jpg")
        print(result.label or "unknown")

Responses are the messages of `protos/plateful/v1`. Errors are the classes of `plateful.errors`.
`plateful.client.aio.AsyncClient` has the same methods for asyncio.
"""

from plateful.client.catalog import CatalogCalls
from plateful.client.classes import ClassCalls
from plateful.client.connection import use_traceparent
from plateful.client.decisions import DecisionCalls
from plateful.client.history import HistoryCalls
from plateful.client.kiosk import KioskCalls
from plateful.client.learning import LearningCalls
from plateful.client.menus import MenuCalls
from plateful.client.operator import OperatorCalls
from plateful.client.photos import PhotoSource, boxed, pixels
from plateful.client.review import ReviewCalls
from plateful.client.samples import SampleCalls

__all__ = ["Client", "PhotoSource", "boxed", "pixels", "use_traceparent"]


class Client(
    KioskCalls,
    LearningCalls,
    ClassCalls,
    SampleCalls,
    MenuCalls,
    HistoryCalls,
    ReviewCalls,
    OperatorCalls,
    DecisionCalls,
    CatalogCalls,
):
    """A thread-safe client. `server` defaults to $PLATEFUL_SERVER, then to the default socket.

    `identity`, or $PLATEFUL_IDENTITY, is a file from `plateful certs issue`, for mutual TLS. `role`
    restricts the client to that one role.

    `timeout` is the deadline in seconds of each read-only call: by default 30, and 180 for a bill
    or a shelf. A change has none unless `change_timeout` is given, as its duration grows with its
    size. Changes and streams raise `TimedOut` within `timeout` seconds (10 at least) after the
    daemon or the network stops responding.

    A call is retried for `retry_for` seconds if the daemon is overloaded, or is unavailable after
    it has responded once. Every change has a request id, so a retry is idempotent.

    A parameter that names a class takes its label, id, SKU or barcode.

    A change to the catalog or the samples also takes `expected_revision`, and raises
    `StaleRevision` if the device is at another one; and `dry_run`, with which the daemon validates
    and describes the change, gives it the id 0 and stores nothing.
    """
