"""The durable queue of events."""

import json
import threading

from plateful.camera.outbox import Outbox
from plateful.errors import Unavailable
from support.helpers import fill_disk, wait_until


class FlakyReceiver:
    """Fails the first attempt, and records the id of every attempt."""

    def __init__(self):
        self.ids = []

    def deliver_event(self, body):
        self.ids.append(json.loads(body)["id"])
        if len(self.ids) == 1:
            raise Unavailable("down")


def append_events(outbox, ids):
    for event_id in ids:
        outbox.append_event(json.dumps({"id": event_id}).encode())


def deliver_all(outbox):
    receiver, stop = FlakyReceiver(), threading.Event()
    threading.Thread(target=outbox.deliver_events, args=(receiver, "down", stop)).start()
    try:
        wait_until(lambda: not len(outbox))
    finally:
        stop.set()
    return receiver.ids


def test_outbox_delivers_in_order_after_restart_and_skips_damaged_file(tmp_path):
    append_events(Outbox(tmp_path, 20, lambda *_: None), range(11))
    min(tmp_path.iterdir()).write_text('{"i')
    outbox = Outbox(tmp_path, 20, lambda *_: None)
    append_events(outbox, [11])
    assert deliver_all(outbox) == [1, *range(1, 12)]
    assert (outbox.dropped_count, list(tmp_path.iterdir())) == (1, [])


def test_outbox_drops_oldest_events_over_limit_with_alarm(tmp_path):
    faults = {}
    outbox = Outbox(tmp_path, 2, faults.__setitem__)
    append_events(outbox, range(5))
    assert "is full" in faults["outbox_full"]
    assert (outbox.dropped_count, len(list(tmp_path.iterdir()))) == (3, 2)
    assert deliver_all(outbox) == [3, 3, 4]
    assert not any(faults.values())


def test_outbox_delivers_from_memory_when_disk_is_full(small_tmpfs):
    faults = {}
    outbox = Outbox(small_tmpfs / "outbox", 9, faults.__setitem__)
    append_events(outbox, [0])
    fill_disk(small_tmpfs)
    append_events(outbox, [1])
    assert "wait in memory" in faults["outbox_failed"]
    assert deliver_all(outbox) == [0, 0, 1]
