"""The inputs of door events."""

import pytest

from plateful.camera import doors
from support.helpers import wait_until


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("open\n", True),
        ("OFF", False),
        ("1", True),
        ('{"contact": true, "battery": 90}', False),
        ('{"state": "open"}', True),
        ('{"battery": 90}', None),
        ("[" * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_parse_door_state_returns_whether_door_is_open(message, expected):
    assert doors.parse_door_state(message) is expected


def test_run_door_command_passes_lines_and_reports_exit():
    messages, faults = [], []
    with doors.run_door_command("echo open; echo closed; exit 3", messages.append, faults.append):
        wait_until(lambda: any(faults))
    assert messages[:2] == ["open\n", "closed\n"]
    assert "the door command exited with status 3" in faults
