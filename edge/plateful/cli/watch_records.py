"""The events of `plateful watch`, as JSON records and as text. docs/cameras.md describes them."""

import uuid
from collections import Counter
from datetime import datetime, timezone

from plateful.camera.events import Alarm, Bill, Departure, Event, MissedSale, Record, ShelfDiff
from plateful.cli.bill_text import format_review_status
from plateful.cli.classify import bill_to_dict
from plateful.cli.output import format_price, message_to_dict
from plateful.cli.shelves import format_shelf_diff


def build_record(event: Event, camera_name: str, origin: tuple[int, int], is_file: bool) -> Record:
    """Return the record of `event`, with a new id. `origin` is the region's corner in the frame."""
    record: Record = {
        "id": str(uuid.uuid4()),
        "camera": camera_name,
        "timestamp": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
    }
    if is_file and event.time is not None:
        record["video_seconds"] = round(event.time, 3)
    match event:
        case Bill():
            bill = bill_to_dict(event.response)
            for item in bill["items"]:
                item["box"] = [side + origin[index % 2] for index, side in enumerate(item["box"])]
            return {
                "type": "bill",
                **record,
                "tray_id": event.tray_id,
                "revision": event.revision,
                **{key: bill[key] for key in ("items", "totals", "decision_id")},
            }
        case Departure():
            return {
                "type": "departure",
                **record,
                "tray_id": event.tray_id,
                "revision": event.revision,
            }
        case ShelfDiff():
            diff = message_to_dict(event.response)
            del diff["revision"]
            return {"type": "shelf", **record, **diff}
        case MissedSale():
            return {"type": "missed", **record, "message": event.message}
        case Alarm():
            fields = {"reason": event.reason, "active": event.is_active, "message": event.message}
            return {"type": "alarm", **record, **fields}


def format_event(event: Event, record: Record) -> str:
    """Return one line of text for `event`, whose record is `record`."""
    match event:
        case Bill(response=response):
            totals, counts = response.totals, Counter(item.label for item in response.items)
            texts = [f"{count} x {label or 'unknown item'}" for label, count in counts.items()]
            if any(item.attributes.price for item in response.items):
                texts.append(f"price {format_price(totals.price, totals.currency)}")
            revision = f", revision {event.revision}" if event.revision > 1 else ""
            summary = f"{', '.join(texts) or 'no items'}; {format_review_status(totals)}"
            text = f"Tray {event.tray_id[:8]}{revision}: {summary}"
        case Departure():
            text = f"Tray {event.tray_id[:8]} left"
        case ShelfDiff():
            text = "; ".join(format_shelf_diff(event.response))
        case MissedSale():
            text = f"Missed: {event.message}"
        case Alarm():
            text = f"Alarm {event.reason}: {event.message if event.is_active else 'cleared'}"
    seconds = record.get("video_seconds")
    return f"{record['timestamp'] if seconds is None else f'{seconds:7.1f} s'}  {text}"
