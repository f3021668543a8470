"""The CPU time that the decision log adds to a call: `python -m benchmarks.decision_log`.

It runs the daemon's own recorder and log on fixed responses, with no network. The request path is
the calling thread. The writer is all other threads, and includes SQLite's commits.
"""

import time
import uuid
from collections.abc import Callable
from contextlib import closing
from types import SimpleNamespace
from typing import Any

from benchmarks.common import create_temporary_directory, print_table
from plateful.domain.decisions import DecisionLogOptions
from plateful.server import decision_recorder
from plateful.services.decision_log import DecisionLog
from plateful.storage.database import Database
from plateful.system import logs
from plateful.v1 import kiosk_pb2 as pb

_CALL_COUNT = 2000
_METADATA = [("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01")]
_REQUEST = pb.ClassifyRequest(transaction_id="till-7-000123", menu="lunch")


def _build_prediction(label: str) -> dict[str, Any]:
    fields = {"label": label, "class_id": str(uuid.uuid4()), "attributes": {"price": "3.50"}}
    return fields | {"candidates": [fields | {"confidence": 0.2}] * 5}


def _measure_calls(
    record: Callable[[decision_recorder.DecisionRecorder], None], batch_size: int
) -> tuple[float, float, float]:
    """Return the request path's and the writer's CPU seconds, and the file's bytes, per call."""
    directory = create_temporary_directory()
    bundle = SimpleNamespace(manifest=SimpleNamespace(release=7))
    snapshot = SimpleNamespace(currency="EUR", extractor=SimpleNamespace(bundle=bundle))
    recognizer: Any = SimpleNamespace(snapshot=snapshot)
    call_count, request_seconds = min(_CALL_COUNT, 100 * batch_size), 0.0
    with (
        closing(Database(directory / "lessons.sqlite")) as database,
        closing(DecisionLog(database, DecisionLogOptions())) as log,
    ):
        recorder = decision_recorder.DecisionRecorder(log, recognizer, "till-7")
        record(recorder)
        log.flush()
        initial_bytes, start = (directory / "decisions.sqlite").stat().st_size, time.process_time()
        for _ in range(call_count // batch_size):
            batch_start = time.thread_time()
            for _ in range(batch_size):
                logs.current_traceparent.set(logs.find_traceparent(_METADATA))
                decision_recorder.check_caller_fields(_REQUEST)
                record(recorder)
            request_seconds += time.thread_time() - batch_start
            log.flush()
        writer_seconds = time.process_time() - start - request_seconds
    size = (directory / "decisions.sqlite").stat().st_size - initial_bytes
    return request_seconds / call_count, writer_seconds / call_count, size / call_count


def main() -> None:
    """Print the table."""
    prediction, run = pb.ClassifyResponse(**_build_prediction("rice")), decision_recorder.FrameRun()

    def create_bill_call(item_count: int) -> Callable[[decision_recorder.DecisionRecorder], None]:
        items = [pb.Item(**_build_prediction(f"dish {index}")) for index in range(item_count)]
        response = pb.ClassifyItemsResponse(items=items, totals=pb.Totals(price="14.00"))
        return lambda recorder: recorder.record_items(_REQUEST, response)

    calls: dict[str, Callable[[decision_recorder.DecisionRecorder], None]] = {
        "Classify": lambda recorder: recorder.record_prediction(_REQUEST, prediction),
        "A repeated frame": lambda recorder: recorder.record_prediction(_REQUEST, prediction, run),
        "A tray of 4 items": create_bill_call(4),
        "A shelf of 64 items": create_bill_call(64),
    }
    rows = []
    for name, record in calls.items():
        cold_request, single_writer, _ = _measure_calls(record, 1)
        request, writer, size = _measure_calls(record, 100)
        times = request, cold_request, writer, single_writer
        rows.append([name, *(f"{1000 * seconds:.3f}" for seconds in times), round(size)])
    header = ["Request path, ms", "One call a batch", "Writer, ms", "One call a batch", "Bytes"]
    print_table(["Call", *header], rows)


if __name__ == "__main__":
    main()
