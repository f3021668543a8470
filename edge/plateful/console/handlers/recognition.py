"""The handlers that classify and learn images."""

from typing import Annotated

from msgspec import Meta, Struct

from plateful.client import Client, PhotoSource, boxed
from plateful.client.photos import LabelledBoxes
from plateful.console.handlers.base import Handler, WriteHandler
from plateful.v1.common_pb2 import Change
from plateful.v1.kiosk_pb2 import ClassifyItemsResponse, ClassifyResponse, DiffShelvesResponse
from plateful.v1.technician_pb2 import GetRequestOutcomeResponse, LearnResponse, TeachNamesResponse

# The upper bound is that of the proto fields.
PixelCoordinate = Annotated[int, Meta(ge=0, lt=2**31)]
PixelBox = tuple[PixelCoordinate, PixelCoordinate, PixelCoordinate, PixelCoordinate]
"""Left, top, right and bottom."""
# What one prediction card shows; `.matches` in recognition.css has four columns.
_MAX_CANDIDATES, _MAX_MATCHES = 4, 4


class ItemPayload(Struct, forbid_unknown_fields=True):
    """One item of a tray."""

    label: str
    box: PixelBox


class ImagePayload(Struct, forbid_unknown_fields=True):
    """An encoded image (base64 in JSON), with the box of one dish or all `items` of a tray."""

    data: bytes
    box: PixelBox | None = None
    items: list[ItemPayload] | None = None

    def to_source(self) -> PhotoSource:
        """Return the image in the form that `Client` accepts."""
        return boxed(self.data, self.box) if self.box else self.data

    def get_annotation(self, label: str) -> str | LabelledBoxes:
        """Return the labelled boxes of a tray, or else `label`."""
        return label if self.items is None else [(item.label, item.box) for item in self.items]


class Classify(Handler):
    """A request for the prediction of one dish."""

    image: ImagePayload
    menu: str = ""

    def call_daemon(self, client: Client) -> ClassifyResponse:
        return client.classify(
            self.image.to_source(), menu=self.menu, candidates=_MAX_CANDIDATES, matches=_MAX_MATCHES
        )


class ClassifyItems(Handler):
    """A request for the bill of a tray."""

    image: ImagePayload
    menu: str = ""

    def call_daemon(self, client: Client) -> ClassifyItemsResponse:
        return client.classify_items(
            self.image.to_source(), menu=self.menu, candidates=_MAX_CANDIDATES, matches=_MAX_MATCHES
        )


class DiffShelves(Handler):
    """A request for what was removed and added between two encoded images of one shelf."""

    before: bytes
    after: bytes
    menu: str = ""

    def call_daemon(self, client: Client) -> DiffShelvesResponse:
        return client.diff_shelves([(self.before, self.after)], menu=self.menu)


class Learn(WriteHandler):
    """A request to add `images`: each as a tray, or as a sample of `label`, which may be new."""

    images: list[ImagePayload]
    label: str = ""

    def call_daemon(self, client: Client) -> LearnResponse:
        samples = [(image.get_annotation(self.label), image.to_source()) for image in self.images]
        return client.learn(samples, request_id=self.request_id)


class TeachByName(WriteHandler):
    """A request to recognise the class `label` by name. An empty `description` changes none."""

    label: str
    description: str = ""

    def call_daemon(self, client: Client) -> TeachNamesResponse:
        return client.teach_by_name({self.label: self.description}, request_id=self.request_id)


class Correct(WriteHandler):
    """A request to add `image` as in `Learn`, in place of its earlier correction."""

    image: ImagePayload
    label: str = ""

    def call_daemon(self, client: Client) -> Change:
        return client.correct(
            self.image.to_source(),
            self.image.get_annotation(self.label),
            reviewed=True,
            create_classes=True,
            request_id=self.request_id,
        )


class GetRequestOutcome(Handler):
    """A request for what the write request `request_id` did."""

    request_id: str

    def call_daemon(self, client: Client) -> GetRequestOutcomeResponse:
        return client.get_request_outcome(self.request_id)
