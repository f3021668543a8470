"""Finds the change that set a class's price."""

import json
from sqlite3 import Connection

from google.protobuf.timestamp_pb2 import Timestamp

from plateful.v1.decisions_pb2 import PriceChange

_LATEST_EDIT_QUERY = (
    "SELECT change, time, actor, field, old, new FROM edits JOIN changes ON change = changes.id "
    "WHERE entity = 'class' AND field = ? AND edits.key = (SELECT id FROM classes WHERE uuid = ?) "
    "AND change <= ? ORDER BY edits.id DESC LIMIT 1"
)


def find_price_change(
    db: Connection, class_uuid: str, revision: int, price: str
) -> PriceChange | None:
    """Return the change that made `price` the one to charge at `revision`; None if pruned."""
    pin, edit = (
        db.execute(_LATEST_EDIT_QUERY, (field, class_uuid, revision)).fetchone()
        for field in ("pinned_price", "price")
    )
    is_pinned = pin and json.loads(pin[-1])
    if is_pinned:
        edit = pin
    if not edit or json.loads(edit[-1]) != price:
        return None
    if pin and pin[0] > edit[0]:  # Removing the pin brought this price into effect.
        edit = pin
    change_id, seconds, actor, field, old, _ = edit
    return PriceChange(
        change_id=change_id,
        time=Timestamp(seconds=seconds),
        actor=actor,
        field=field,
        old_value=json.loads(old),
    )
