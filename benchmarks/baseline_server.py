"""A grpcio server for `BaselineClassifier`.

`python -m benchmarks.baseline_server ADDRESS THREAD_COUNT DETECTOR_PATH GRAPH_PATH...`

It implements Learn, Classify and ClassifyItems of Plateful's API, so that the same client can time
it. DETECTOR_PATH may be empty.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from benchmarks.baseline_pipeline import BaselineClassifier, decode_image, open_session
from plateful.detection import queries
from plateful.v1 import kiosk_pb2, kiosk_pb2_grpc, technician_pb2, technician_pb2_grpc

_WORKER_COUNT = 8
"""One for each client of the throughput measurement."""
BILL_ITEM_COUNT = 3
"""The baseline names this many boxes, so it is timed only on trays with that many items."""


class BaselineServicer(
    BaselineClassifier, kiosk_pb2_grpc.KioskServicer, technician_pb2_grpc.TechnicianServicer
):
    """The handlers."""

    def __init__(self, graph_paths: list[str], thread_count: int, detector_path: str) -> None:
        super().__init__(graph_paths, thread_count)
        self._detector = detector_path and open_session(detector_path, thread_count)

    def Learn(
        self, request_iterator: Iterator[technician_pb2.LearnRequest], context: object
    ) -> technician_pb2.LearnResponse:
        samples = [request for request in request_iterator if request.label]
        self.fit_gallery(
            [sample.label for sample in samples], [sample.photo.encoded for sample in samples]
        )
        return technician_pb2.LearnResponse()

    def Classify(
        self, request: kiosk_pb2.ClassifyRequest, context: object
    ) -> kiosk_pb2.ClassifyResponse:
        (label,) = self.predict_labels([decode_image(request.photo.encoded)])
        return kiosk_pb2.ClassifyResponse(label=label)

    def ClassifyItems(
        self, request: kiosk_pb2.ClassifyRequest, context: object
    ) -> kiosk_pb2.ClassifyItemsResponse:
        assert self._detector
        image, size = decode_image(request.photo.encoded), self._detector.get_inputs()[0].shape[1:3]
        (boxes,), (embeddings,) = self._detector.run(
            ["boxes", "class_embeddings"], {"pixels": np.asarray(image.resize(size))[None]}
        )
        scores = (embeddings @ queries.load_query_embeddings(queries.ITEM_QUERIES).T).max(axis=1)
        centers, sizes = np.hsplit(boxes[np.argsort(-scores)[:BILL_ITEM_COUNT]], 2)
        corners = np.hstack([centers - sizes / 2, centers + sizes / 2]) * (image.size * 2)
        labels = self.predict_labels([image.crop(tuple(box)) for box in corners])
        return kiosk_pb2.ClassifyItemsResponse(items=[kiosk_pb2.Item(label=x) for x in labels])


def main() -> None:
    """Serve until the process is killed."""
    address, thread_count, detector_path, *graph_paths = sys.argv[1:]
    server = grpc.server(
        ThreadPoolExecutor(_WORKER_COUNT), options=[("grpc.max_receive_message_length", -1)]
    )
    servicer = BaselineServicer(graph_paths, int(thread_count), detector_path)  # type: ignore[abstract]
    kiosk_pb2_grpc.add_KioskServicer_to_server(servicer, server)
    technician_pb2_grpc.add_TechnicianServicer_to_server(servicer, server)
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    main()
