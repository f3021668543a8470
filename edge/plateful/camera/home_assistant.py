"""Home Assistant's MQTT discovery: the entities of a camera, and the state that they read."""

from collections.abc import Iterator
from typing import Any

from plateful import __version__

_PROBLEM: dict[str, Any] = {"device_class": "problem"}
_ENTITIES: tuple[tuple[str, str, str, dict[str, Any]], ...] = (
    ("sensor", "price", "Bill total", {"suggested_display_precision": 2}),
    ("sensor", "count", "Items", {}),
    ("binary_sensor", "needs_review", "Needs review", _PROBLEM),
    ("binary_sensor", "has_alarm", "Alarm", _PROBLEM),
)


def build_configs(
    prefix: str, camera_name: str, base_topic: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the topic and the payload that announce each entity."""
    device_id = f"plateful_{camera_name}"
    device = {"identifiers": [device_id], "name": f"Plateful {camera_name}"}
    for component, key, name, options in _ENTITIES:
        expression = f"value_json.{key}"
        if component == "binary_sensor":
            expression = f"'ON' if {expression} else 'OFF'"
        config = {
            "name": name,
            "unique_id": f"{device_id}_{key}",
            "state_topic": f"{base_topic}/state",
            "value_template": f"{{{{ {expression} }}}}",
            "json_attributes_topic": f"{base_topic}/state",
            "availability_topic": f"{base_topic}/availability",
            "device": device | {"sw_version": __version__},
        }
        yield f"{prefix}/{component}/{device_id}/{key}/config", config | options


def build_state(sale: dict[str, Any], alarm_reasons: list[str]) -> dict[str, Any]:
    """Return the summary of the latest bill or shelf record, which is empty before the first."""
    totals = sale.get("totals") or sale.get("removed_totals") or {}
    return {
        "event_id": sale.get("id"),
        "price": totals.get("price") or None,
        "currency": totals.get("currency", ""),
        "count": totals.get("count", 0),
        "needs_review": totals.get("needs_review", False),
        "has_alarm": bool(alarm_reasons),
        "alarms": alarm_reasons,
    }
