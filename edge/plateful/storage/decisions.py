"""The rows of the decision log: decisions, retained images, gaps and daily counts.

Times are Unix microseconds, and `now` is a value of `DecisionFile.read_age_clock`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from sqlite3 import Connection

from google.protobuf.timestamp_pb2 import Timestamp

from plateful.domain.decisions import (
    MAX_RUN_MICROSECONDS,
    CountKey,
    normalize_price,
    parse_decision_id,
)
from plateful.v1.decisions_pb2 import Decision, DecisionGap

_MAX_LISTED_CORRECTIONS, _MAX_LISTED_GAPS = 20, 100
_MAX_TIME = 2**62


@dataclass(frozen=True)
class DecisionFilter:
    """Selects the decisions that meet every condition that is set."""

    decision_id: str = ""
    transaction_id: str = ""
    since: int = -_MAX_TIME
    before: int = _MAX_TIME
    price: str = ""


def build_timestamp(microseconds: int) -> Timestamp:
    """Return the message for a Unix time."""
    return Timestamp(seconds=microseconds // 10**6, nanos=microseconds % 10**6 * 1000)


def insert_decision(db: Connection, decision: Decision, time: int, now: int) -> int | None:
    """Return the sequence number of the new row, or None if the id is already logged."""
    prices = {decision.price, *(item.price for item in decision.items)} - {""}
    cursor = db.execute(
        "INSERT OR IGNORE INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            *(decision.id, now, time, time, decision.frame_count),
            decision.transaction_id or None,
            parse_decision_id(text) if (text := decision.overridden_decision_id) else None,
            f" {' '.join(map(normalize_price, prices))} ",
            decision.SerializeToString(),
        ),
    )
    return cursor.lastrowid if cursor.rowcount else None


def update_runs(db: Connection, runs: Mapping[str, tuple[int, int]]) -> None:
    """Store the frame count and the last frame's time of each stream decision in `runs`."""
    db.executemany(
        "UPDATE decisions SET frame_count = ?, last_frame_time = ? WHERE id = ?",
        [(*run, decision_id) for decision_id, run in runs.items()],
    )


def list_decisions(
    db: Connection, conditions: DecisionFilter, cursor: tuple[int, int] | None, max_count: int
) -> Iterator[tuple[tuple[int, int], Decision]]:
    """Yield the matching decisions after `cursor`, newest first, each with its own cursor."""
    # SQLite takes only one upper bound for its index scan.
    since, before = conditions.since, min(conditions.before, cursor[0] + 1 if cursor else _MAX_TIME)
    clauses = ["time >= ? AND last_frame_time >= ? AND time < ?"]
    parameters: list[object] = [since - MAX_RUN_MICROSECONDS, since, before]
    for clause, values in (
        ("id = ?", conditions.decision_id and [parse_decision_id(conditions.decision_id)]),
        ("transaction_id = ?", conditions.transaction_id and [conditions.transaction_id]),
        ("instr(prices, ?)", conditions.price and [f" {normalize_price(conditions.price)} "]),
        ("(time, sequence) < (?, ?)", cursor),
    ):
        if values:
            clauses.append(clause)
            parameters.extend(values)
    rows = db.execute(
        "SELECT time, sequence, last_frame_time, frame_count, message, "
        "(SELECT count(*) FROM images WHERE decision = sequence), "
        "EXISTS (SELECT 1 FROM decisions AS other WHERE other.overridden_id = decisions.id) "
        "FROM decisions "
        f"WHERE {' AND '.join(clauses)} ORDER BY time DESC, sequence DESC LIMIT ?",
        (*parameters, max_count),
    )
    for time, sequence, *row in rows.fetchall():
        last_frame_time, frame_count, message, image_count, is_corrected = row
        decision = Decision.FromString(message)
        decision.image_count, decision.frame_count = image_count, frame_count
        if frame_count:
            decision.last_frame_time.FromMicroseconds(last_frame_time)
        if is_corrected:
            decision.corrections.extend(list_corrections(db, decision.id))
        yield (time, sequence), decision


def find_decision(db: Connection, decision_id: str) -> Decision | None:
    """Return the decision with its corrections, or None if it is not in the log."""
    rows = list_decisions(db, DecisionFilter(decision_id), None, 1)
    return next((decision for _, decision in rows), None)


def list_corrections(db: Connection, decision_id: str) -> list[Decision]:
    """Return the latest corrections that override a decision, oldest first."""
    query = "SELECT message FROM decisions WHERE overridden_id = ? ORDER BY sequence DESC LIMIT ?"
    rows = db.execute(query, (decision_id, _MAX_LISTED_CORRECTIONS)).fetchall()
    return [Decision.FromString(message) for (message,) in reversed(rows)]


def get_oldest_time(db: Connection) -> Timestamp | None:
    """Return the earliest time of a decision, or None if the log is empty."""
    (time,) = db.execute("SELECT min(time) FROM decisions").fetchone()
    return None if time is None else build_timestamp(time)


def insert_images(
    db: Connection, sequence: int, decision: Decision, jpegs: Iterable[bytes], now: int
) -> None:
    """Store the images of the decision in the row `sequence`."""
    fields = now, decision.time.ToMicroseconds(), decision.revision
    db.executemany(
        "INSERT INTO images VALUES (?, ?, ?, ?, ?, ?)",
        [(sequence, position, *fields, jpeg) for position, jpeg in enumerate(jpegs)],
    )


def find_image(db: Connection, decision_id: str, index: int) -> bytes | None:
    """Return a retained JPEG, or None if there is none at `index`."""
    row = db.execute(
        "SELECT jpeg FROM images JOIN decisions ON decision = sequence WHERE id = ? "
        "ORDER BY position LIMIT 1 OFFSET ?",
        (parse_decision_id(decision_id), index),
    ).fetchone()
    return row[0] if row else None


def delete_images(db: Connection, before_revision: int | None) -> None:
    """Delete the images of the decisions before a revision, or all images if it is None."""
    if before_revision is not None:
        db.execute("DELETE FROM images WHERE revision < ?", (before_revision,))
    elif db.execute("SELECT 1 FROM images").fetchone():
        db.execute("DELETE FROM images")


def insert_gap(db: Connection, gap: DecisionGap, now: int) -> None:
    """Record that decisions were dropped."""
    times = gap.start_time.ToMicroseconds(), gap.end_time.ToMicroseconds()
    db.execute("INSERT INTO gaps VALUES (?, ?, ?, ?)", (now, *times, gap.dropped_count))


def list_gaps(db: Connection, conditions: DecisionFilter) -> list[DecisionGap]:
    """Return the latest gaps that overlap the time range of `conditions`."""
    rows = db.execute(
        "SELECT start_time, end_time, dropped_count FROM gaps "
        "WHERE end_time >= ? AND start_time < ? ORDER BY rowid DESC LIMIT ?",
        (conditions.since, conditions.before, _MAX_LISTED_GAPS),
    )
    return [
        DecisionGap(
            start_time=build_timestamp(start), end_time=build_timestamp(end), dropped_count=count
        )
        for start, end, count in rows
    ]


def add_counts(
    db: Connection, counts: Counter[CountKey], labels: Mapping[str, str], now: int
) -> None:
    """Add `counts` to the daily counts, and store the `labels` of their classes by class id."""
    db.executemany(
        "INSERT INTO counts VALUES (?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (date, class_id, kind, target_id) "
        "DO UPDATE SET count = count + excluded.count",
        [(*key, count, now) for key, count in counts.items() if count],
    )
    db.executemany(
        "INSERT INTO labels VALUES (?, ?) ON CONFLICT (class_id) "
        "DO UPDATE SET label = excluded.label WHERE label != excluded.label",
        labels.items(),
    )


def read_class_counts(
    db: Connection, first_date: str, last_date: str, is_daily: bool
) -> dict[CountKey, int]:
    """Return the classes' counts in a range of dates; unless `is_daily`, summed under date ""."""
    rows = db.execute(
        "SELECT iif(?, date, ''), class_id, kind, target_id, sum(count) FROM counts "
        "WHERE date BETWEEN ? AND ? AND class_id != '' GROUP BY 1, 2, 3, 4 HAVING sum(count) > 0",
        (is_daily, first_date, last_date),
    )
    return {CountKey(*key): count for *key, count in rows}


def read_device_counts(db: Connection, dates: list[str]) -> Counter[str]:
    """Return the counts of the whole device by kind, summed over `dates`."""
    rows = db.execute(
        f"SELECT kind, sum(count) FROM counts WHERE date IN ({', '.join('?' * len(dates))}) "
        "AND class_id = '' GROUP BY kind",
        dates,
    )
    return Counter(dict(rows))


def read_labels(db: Connection) -> dict[str, str]:
    """Return the last logged label of each counted class, by class id."""
    return dict(db.execute("SELECT class_id, label FROM labels"))
