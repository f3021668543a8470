"""The decision log's buffer, retention and failures, on a real file."""

import shutil
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from plateful import limits
from plateful.domain.decisions import DecisionLogOptions, generate_decision_id
from plateful.services import decision_counts
from plateful.services.class_statistics import rank_classes
from plateful.services.decision_log import DecisionLog
from plateful.storage import decision_file, decisions
from plateful.storage.database import Database
from plateful.v1.decisions_pb2 import Decision
from support.helpers import create_jpeg, fill_disk

DAY = decision_file.SECONDS_PER_DAY


@pytest.fixture
def open_log(tmp_path):
    """A function that opens the log of a directory, with `DecisionLogOptions`."""
    with ExitStack() as stack:

        def open_directory(directory=tmp_path, **options):
            database = stack.enter_context(closing(Database(directory / "lessons.sqlite")))
            log = DecisionLog(database, DecisionLogOptions(**options))
            return stack.enter_context(closing(log))

        yield open_directory


def append_decisions(log, count, class_id="rice", images=(), **fields):
    """Append `count` decisions of one item, which is unknown if `class_id` is empty."""
    ids = []
    for _ in range(count):
        now = int(time.time() * 1e6)
        ids.append(generate_decision_id(now))
        item = {"class_id": class_id, "quantity": 1, "candidates": [{"class_id": "rice"}]}
        timestamp = decisions.build_timestamp(now)
        decision = Decision(id=ids[-1], time=timestamp, method="Classify", items=[item], **fields)
        log.append(lambda decision=decision: decision, now, images)
    return ids


def list_logged(log):
    """Return the logged decisions, oldest first."""
    conditions = decisions.DecisionFilter()
    rows = log.run_query(lambda db: list(decisions.list_decisions(db, conditions, None, -1)))
    return [decision for _, decision in reversed(rows)]


def shift_clocks(monkeypatch, seconds, names):
    for name in names:
        clock = getattr(time, name)
        monkeypatch.setattr(time, name, lambda clock=clock: clock() + seconds)


def test_size_limit_evicts_stream_decisions_before_bills(open_log, tmp_path):
    log = open_log(max_bytes=200_000)
    bill_ids = append_decisions(log, 50)
    append_decisions(log, 2000, frame_count=1)
    assert set(bill_ids) <= {decision.id for decision in list_logged(log)}
    newest_id = append_decisions(log, 2000)[-1]
    ids = [decision.id for decision in list_logged(log)]
    assert (newest_id in ids, bill_ids[0] in ids) == (True, False)
    assert (tmp_path / "decisions.sqlite").stat().st_size <= 200_000
    assert "--decision-log-mib" in log.get_warnings()[0]


def test_age_limits_count_downtime(open_log, monkeypatch):
    options = {"max_days": 5, "image_days": 2}
    log = open_log(**options)
    append_decisions(log, 1, images=[create_jpeg("rice")])
    for day_count, expected_image_counts in (1, [1]), (2, [0]), (3, []):
        log.close()
        shift_clocks(monkeypatch, day_count * DAY, ["time"])
        log = open_log(**options)
        assert [decision.image_count for decision in list_logged(log)] == expected_image_counts


def test_wall_clock_jump_expires_no_decision(open_log, monkeypatch):
    log = open_log(max_days=5)
    append_decisions(log, 1)
    log.flush()
    shift_clocks(monkeypatch, 30 * DAY, ["time"])
    shift_clocks(monkeypatch, 3600, ["monotonic"])
    assert len(list_logged(log)) == 1
    log.close()
    shift_clocks(monkeypatch, 57 * 365 * DAY, ["time"])
    log = open_log(max_days=5)
    assert len(list_logged(log)) == 1
    shift_clocks(monkeypatch, 6 * DAY, ["monotonic"])
    assert list_logged(log) == []


def test_full_disk_buffers_decisions_and_records_overflow(open_log, small_tmpfs, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUFFERED_DECISION_ITEMS", 10)
    log = open_log(small_tmpfs)
    ids = append_decisions(log, 1)
    log.flush()
    fill_disk(small_tmpfs)
    ids += append_decisions(log, 13)
    assert len(list_logged(log)) == 1
    assert "10 decisions are buffered" in "".join(log.get_warnings())
    assert [gap.dropped_count for gap in log.get_unwritten_gaps()] == [13]

    (small_tmpfs / "filler").unlink()
    assert [decision.id for decision in list_logged(log)] == ids[:11]
    gaps = log.run_query(lambda db: decisions.list_gaps(db, decisions.DecisionFilter()))
    assert [gap.dropped_count for gap in gaps] == [3]
    (warning,) = log.get_warnings()
    assert "dropped" in warning


@pytest.mark.parametrize("offset", [0, 8192])
def test_corrupt_file_is_renamed_and_logging_continues(open_log, tmp_path, offset):
    log = open_log()
    append_decisions(log, 5)
    log.close()
    with (tmp_path / "decisions.sqlite").open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 20_000)
    log = open_log()
    ids = append_decisions(log, 2)
    assert [decision.id for decision in list_logged(log)] == ids
    assert "decisions.sqlite.corrupt" in log.get_warnings()[0]
    assert [residual.kind for residual in log.erase_images()] == ["decision_log"]


def test_deleted_file_is_created_again(open_log, tmp_path):
    log = open_log()
    append_decisions(log, 1)
    log.flush()
    (tmp_path / "decisions.sqlite").unlink()
    ids = append_decisions(log, 1)
    log.close()
    assert [decision.id for decision in list_logged(open_log())] == ids


def test_newer_format_is_not_modified(open_log, tmp_path):
    log, path = open_log(), tmp_path / "decisions.sqlite"
    append_decisions(log, 1)
    log.close()
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    expected, log = path.read_bytes(), open_log()
    append_decisions(log, 1)
    log.flush()
    assert ("has format 99" in log.get_warnings()[0], path.read_bytes()) == (True, expected)


def test_jump_in_unknown_items_warns_until_it_ends(open_log):
    log = open_log()
    for class_id, count, is_jump in (
        ("rice", 90, False),
        ("", 6, False),
        ("", 9, True),
        ("rice", 30, False),
    ):
        append_decisions(log, count, class_id)
        log.flush()
        assert any("unknown items jumped" in text for text in log.get_warnings()) == is_jump


def test_corrected_tray_is_compared_with_its_bill_by_box():
    def build_items(**lefts):
        return [
            {"class_id": name, "quantity": 1, "box": {"left": x, "right": x + 50, "bottom": 50}}
            for name, x in lefts.items()
        ]

    bill = Decision(method="ClassifyItems", items=build_items(rice=0, pizza=100, cup=200))
    claim = Decision(items=build_items(soup=300, salad=105, rice=5), whole_tray=True)
    counts = Counter()
    decision_counts.add_correction_counts(counts, claim, bill)
    assert {key[1:] for key in counts} == {
        ("pizza", "corrected", "salad"),
        ("cup", "corrected", ""),
        ("soup", "missed", ""),
    }


def test_rank_classes_puts_frequent_problem_before_single_error():
    counts = {
        decisions.CountKey("", class_id, kind): count
        for class_id, charged, unknown in [("rare", 0, 1), ("good", 99, 1), ("bad", 60, 40)]
        for kind, count in [("charged", charged), ("unknown", unknown)]
    }
    assert [entry.class_id for entry in rank_classes(counts, {}, [])] == ["bad", "rare", "good"]


def test_stored_format_1_opens_whole(open_log, tmp_path):
    shutil.unpack_archive(Path(__file__).parent.parent / "stored/decisions-1.zip", tmp_path)
    log = open_log(max_days=3660)
    (decision,) = list_logged(log)
    assert (decision.id, decision.items[0].label, decision.price) == ("a" * 24, "pizza", "12.00")
    counts = log.run_query(lambda db: decisions.read_class_counts(db, "2027", "2028", False))
    assert counts == {("", "1", "charged", ""): 1}
