"""Parses times and ranges of time as people type them, in the local time zone."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone

_TIME_PATTERN = re.compile(
    r"(?P<date>today|yesterday|\d{4}-\d\d?-\d\d?)?[ t]?"
    r"(?:(?P<hour>\d\d?)(?:[:.h](?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.\d+)?)?)?"
    r" ?(?P<half>[ap]m)? ?(?P<offset>z|utc|[+-]\d\d:?\d\d)?)?"
)
_CLOCK_RANGE_PATTERN = re.compile(r"((?:\D+ |\S+ )?\d\d?:\d\d(?: ?[ap]m)?) ?- ?(\d\d?:\d\d.*)")
_RANGE_SEPARATOR = re.compile(r" ?\.\. ?| to ")
_MIN_YEAR, _MAX_YEAR = 1970, 9998


@dataclass(frozen=True)
class TimeRange:
    """The times from `since` up to, and without, `before`."""

    since: datetime
    before: datetime


def parse_time_range(text: str, now: datetime | None = None) -> TimeRange:
    """Return the day, hour, minute or second that `text` names, or the range "FIRST..LAST".

    A time of day with no date is the latest one that has begun. The range includes all of LAST,
    which has the date of FIRST by default. `now` is naive local time. Raises `ValueError`.
    """
    text, now = " ".join(text.lower().split()), now or datetime.now()
    # After a "T" or after seconds, "-05:00" is an ISO 8601 offset and not the end of a range.
    clock_range = _CLOCK_RANGE_PATTERN.fullmatch(text)
    first, *rest = clock_range.groups() if clock_range else _RANGE_SEPARATOR.split(text, 1)
    start = _parse_time(first, now, now.date())
    if start.since > now.astimezone() and not _has_date(first):
        start = _parse_time(first, now, now.date() - timedelta(1))
    if not rest:
        return start
    end = _parse_time(rest[0], now, start.since.date())
    if end.before <= start.since and not _has_date(rest[0]):
        end = _parse_time(rest[0], now, start.since.date() + timedelta(1))
    if end.before <= start.since:
        raise ValueError(f"the range {text!r} ends before it starts")
    return TimeRange(start.since, end.before)


def _has_date(text: str) -> bool:
    return bool((match := _TIME_PATTERN.fullmatch(text)) and match["date"])


def _parse_time(text: str, now: datetime, default_date: date) -> TimeRange:
    match = _TIME_PATTERN.fullmatch(text)
    try:
        if not match or not (match["date"] or match["minute"] or match["half"]):
            raise ValueError
        named_dates = {
            None: default_date,
            "today": now.date(),
            "yesterday": now.date() - timedelta(1),
        }
        day = named_dates.get(match["date"]) or date(*map(int, match["date"].split("-")))
        hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
        if not _MIN_YEAR <= day.year <= _MAX_YEAR or (match["half"] and not 1 <= hour <= 12):
            raise ValueError
        if match["half"]:
            hour = hour % 12 + (12 if match["half"] == "pm" else 0)
        start = datetime.combine(day, time(hour, minute, second))
        if offset := match["offset"]:
            zone = timezone.utc if offset.isalpha() else datetime.strptime(offset, "%z").tzinfo
            start = start.replace(tzinfo=zone)
    except ValueError:
        raise ValueError(
            "expected a time such as 12:03, 'yesterday 12:03', 2026-03-01 or 12:00..12:30, "
            f"got {text[:50]!r}"
        ) from None
    if not match["hour"]:
        return TimeRange(start.astimezone(), (start + timedelta(1)).astimezone())
    duration = timedelta(seconds=1 if match["second"] else 60 if match["minute"] else 3600)
    if start.tzinfo:
        return TimeRange(start, start + duration)
    # When the clocks go back, a local time occurs twice, and the range covers both.
    occurrences = [start.replace(fold=fold).astimezone() for fold in (0, 1)]
    return TimeRange(min(occurrences), max(occurrences) + duration)
