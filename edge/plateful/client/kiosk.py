"""The client methods of the Kiosk service."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from google.protobuf.message import Message

from plateful import limits
from plateful.client.connection import Connection, RequestStream
from plateful.client.photos import LabelledBoxes, PhotoSource, build_label_fields, to_photo_message
from plateful.errors import BadRequest, ImageTooLarge
from plateful.v1 import kiosk_pb2 as pb
from plateful.v1.common_pb2 import Change
from plateful.v1.operator_pb2 import ClassifyStagedRequest, ClassifyStagedResponse

Caution = Literal["low", "normal", "high"]


class KioskCalls(Connection):
    """Classification, corrections and the price list."""

    def classify(
        self,
        photo: PhotoSource,
        *,
        candidates: int = 5,
        menu: str = "",
        caution: Caution = "normal",
        matches: int = 0,
        other_views: Iterable[PhotoSource] = (),
        transaction_id: str = "",
        camera: str = "",
        staged: bool = False,
    ) -> pb.ClassifyResponse:
        """Return the prediction for one item; its `label` is empty if the item is unknown.

        `other_views` are further images of the same item. `transaction_id` is your own id for the
        sale, and `camera` a name for the camera; the decision log records both. With `staged`,
        which needs the role operator, the staged release responds, and nothing is logged.
        """
        request = _build_classify_request(
            photo, candidates, menu, caution, matches, transaction_id, camera
        )
        request.other_views.extend(map(to_photo_message, other_views))
        if request.other_views:
            _check_request_size(request, len(request.other_views) + 1)
        if staged:
            return self._classify_staged(request, detect_items=False).prediction
        return self._call_read_rpc(self._kiosk.Classify, request)

    def _classify_staged(
        self, request: pb.ClassifyRequest, detect_items: bool
    ) -> ClassifyStagedResponse:
        # The first call after a change waits for a fit, so it has no deadline of a read.
        staged_request = ClassifyStagedRequest(request=request, detect_items=detect_items)
        return self._call_write_rpc(self._operator.ClassifyStaged, staged_request)

    def classify_items(
        self,
        photo: PhotoSource,
        *,
        candidates: int = 5,
        menu: str = "",
        caution: Caution = "normal",
        matches: int = 0,
        rerank: bool = False,
        transaction_id: str = "",
        camera: str = "",
        staged: bool = False,
    ) -> pb.ClassifyItemsResponse:
        """Return every item on a tray or a shelf, with its box, and their totals."""
        request = _build_classify_request(
            photo, candidates, menu, caution, matches, transaction_id, camera
        )
        request.rerank = rerank
        if staged:
            return self._classify_staged(request, detect_items=True).bill
        return self._call_read_rpc(self._kiosk.ClassifyItems, request, self.bill_timeout)

    def diff_shelves(
        self,
        shelves: Iterable[tuple[PhotoSource, PhotoSource]],
        *,
        menu: str = "",
        caution: Caution = "normal",
        transaction_id: str = "",
    ) -> pb.DiffShelvesResponse:
        """Return what was removed and added between the (before, after) images of each shelf.

        An item that moved, on its shelf or to another one of `shelves`, is not reported.
        """
        request = pb.DiffShelvesRequest(
            menu=menu, caution=_to_caution_value(caution), transaction_id=transaction_id
        )
        for shelf in shelves:
            if not isinstance(shelf, tuple | list) or len(shelf) != 2:
                raise BadRequest("expected shelves=[(before, after), ...], a pair for each shelf")
            request.shelves.add(before=to_photo_message(shelf[0]), after=to_photo_message(shelf[1]))
        _check_request_size(request, 2 * len(request.shelves))
        timeout = self.bill_timeout * max(len(request.shelves), 1)
        return self._call_read_rpc(self._kiosk.DiffShelves, request, timeout)

    def classify_stream(
        self,
        frames: Iterable[PhotoSource],
        *,
        candidates: int = 5,
        menu: str = "",
        caution: Caution = "normal",
        transaction_id: str | Callable[[], str] = "",
        camera: str = "",
    ) -> Iterator[pb.FrameResponse]:
        """Yield one response per frame. A frame that the daemon drops under load is `skipped`.

        A callable `transaction_id` is called after each frame is read, as a stream outlasts a sale.
        """
        get_id = transaction_id if callable(transaction_id) else lambda: transaction_id
        requests = RequestStream(
            _build_classify_request(frame, candidates, menu, caution, 0, get_id(), camera)
            for frame in frames
        )
        with requests.reraise_source_error():
            yield from self._call_streaming_rpc(self._kiosk.ClassifyStream, requests)

    def correct(
        self,
        photo: PhotoSource,
        label: str | LabelledBoxes,
        *,
        menu: str = "",
        reviewed: bool = False,
        create_classes: bool = False,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
        decision_id: str = "",
        transaction_id: str = "",
    ) -> Change:
        """Submit `label` as the true class of `photo`, and return the change.

        `label` is the label, id, SKU or barcode of an existing class. A list of (label, box)
        annotates every item of a tray. `decision_id` is that of the response that it overrides.

        A correction that is not safe to apply waits for review; the change's `correction.applied`
        says which happened. One that a technician marks as `reviewed` always applies at once,
        and with `create_classes` its labels may be new.
        `menu` is the one that `photo` was classified with.
        """
        request = pb.CorrectRequest(
            photo=to_photo_message(photo),
            menu=menu,
            reviewed=reviewed,
            create_classes=create_classes,
            request_id=request_id,
            decision_id=decision_id,
            transaction_id=transaction_id,
            **build_label_fields(label),
        )
        return self._submit_change(self._kiosk.Correct, request, expected_revision, dry_run).change

    def menu_items(self, menu: str = "") -> Iterator[pb.MenuItem]:
        """Yield the classes of `menu` or the default one, with the SKUs and prices to charge."""
        request = pb.ListMenuItemsRequest(menu=menu)
        return self._iterate_pages(self._kiosk.ListMenuItems, request, "items")


def _to_caution_value(caution: Caution) -> pb.Caution.ValueType:
    return pb.Caution.Value(f"CAUTION_{caution.upper()}")


def _check_request_size(request: Message, view_count: int) -> None:
    if (size := request.ByteSize()) > limits.MAX_REQUEST_BYTES:
        raise ImageTooLarge(
            f"the {view_count} views total {size / limits.MIB:.0f} MiB, over "
            f"the limit of {limits.MAX_REQUEST_BYTES // limits.MIB} MiB for one request; "
            "send smaller frames, or encode them as JPEG"
        )


def _build_classify_request(
    photo: PhotoSource,
    candidates: int,
    menu: str,
    caution: Caution,
    matches: int,
    transaction_id: str,
    camera: str,
) -> pb.ClassifyRequest:
    return pb.ClassifyRequest(
        photo=to_photo_message(photo),
        max_candidates=candidates,
        menu=menu,
        caution=_to_caution_value(caution),
        max_matches=matches,
        transaction_id=transaction_id,
        camera=camera,
    )
