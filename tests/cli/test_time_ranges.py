"""Times as people type them."""

import time
from datetime import datetime

import pytest

from plateful.cli.time_ranges import parse_time_range

NOW = datetime(2027, 3, 10, 13, 0)


@pytest.fixture(autouse=True)
def central_european_time():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "expected_since", "expected_seconds"),
    [
        ("12:03", "2027-03-10T12:03+01:00", 60),
        ("12.03", "2027-03-10T12:03+01:00", 60),
        ("14:03", "2027-03-09T14:03+01:00", 60),
        ("12:03:05 AM", "2027-03-10T00:03:05+01:00", 1),
        ("1pm", "2027-03-10T13:00+01:00", 3600),
        ("yesterday 12:03", "2027-03-09T12:03+01:00", 60),
        ("2027-03-28", "2027-03-28T00:00+01:00", 23 * 3600),
        ("2026-10-25 02:30", "2026-10-25T02:30+02:00", 3660),
        ("2027-03-01T12:03-05:00", "2027-03-01T12:03-05:00", 60),
        ("2027-03-01 12:03:00-05:00", "2027-03-01T12:03-05:00", 1),
        ("2027-03-01T12:03:00.123Z", "2027-03-01T12:03+00:00", 1),
        ("12:00-12:29", "2027-03-10T12:00+01:00", 1800),
        ("2027-03-01 12:00-12:29", "2027-03-01T12:00+01:00", 1800),
        ("23:00..0:59", "2027-03-09T23:00+01:00", 7200),
        ("2027-03-01 to 2027-03-02", "2027-03-01T00:00+01:00", 48 * 3600),
    ],
)
def test_parse_time_range_returns_local_range(text, expected_since, expected_seconds):
    actual = parse_time_range(text, NOW)
    assert actual.since == datetime.fromisoformat(expected_since)
    assert (actual.before - actual.since).total_seconds() == expected_seconds


@pytest.mark.parametrize(
    "text", ["", "12", "25:00", "13pm", "2027-02-30", "0001-01-01", "today..yesterday", "12:00.."]
)
def test_parse_time_range_rejects_invalid_text(text):
    with pytest.raises(ValueError, match=r"expected a time|ends before"):
        parse_time_range(text, NOW)
