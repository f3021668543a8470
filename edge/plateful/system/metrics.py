"""The daemon's Prometheus metrics. docs/operators.md lists them; no label holds a user's text."""

from contextlib import AbstractContextManager

from prometheus_client import Counter, Gauge, Histogram

_LATENCY_BUCKETS_SECONDS = (
    0.0005,
    0.001,
    0.002,
    0.005,
    0.01,
    0.02,
    0.05,
    0.1,
    0.2,
    0.5,
    1,
    2,
    5,
    20,
    120,
)

CALL_SECONDS = Histogram(
    "plateful_call_seconds",
    "Duration of RPCs",
    ["method", "code"],
    buckets=_LATENCY_BUCKETS_SECONDS,
)
STAGE_SECONDS = Histogram(
    "plateful_stage_seconds",
    "Duration of each stage of an image's processing",
    ["stage"],
    buckets=_LATENCY_BUCKETS_SECONDS,
)
QUEUE_DEPTH = Gauge("plateful_queue_depth", "Tasks that are queued or running", ["lane"])
PREDICTION_COUNT = Counter(
    "plateful_answers", "Predictions by result: labelled, or the reason for unknown", ["result"]
)
BILL_COUNT = Counter("plateful_bills", "Bills by result: complete or needs_review", ["result"])
REVIEW_REASON_COUNT = Counter(
    "plateful_bill_review_reasons", "Bills that need review, by each reason", ["reason"]
)
BILL_CONFIDENCE = Histogram(
    "plateful_bill_confidence",
    "The probability that a bill is correct",
    buckets=(0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99),
)
CHANGE_COUNT = Counter("plateful_changes", "Changes by kind, including corrections", ["kind"])
REVIEW_DROP_COUNT = Counter(
    "plateful_review_dropped",
    "Images that the review queue's limits erased or kept out, unreviewed",
)
DROPPED_DECISION_COUNT = Counter("plateful_dropped_decisions", "Decisions that were not logged")


def time_stage(name: str) -> AbstractContextManager[object]:
    """Return a context manager that records its duration under the stage `name`."""
    return STAGE_SECONDS.labels(name).time()
