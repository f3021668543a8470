"""The `plateful decisions` command."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta, timezone
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

import click
from google.protobuf.timestamp_pb2 import Timestamp

from plateful.cli.csv_output import csv_option, export_csv
from plateful.cli.output import Output, client_command, format_price, message_to_dict, print_line
from plateful.cli.time_ranges import TimeRange, parse_time_range
from plateful.client import Client
from plateful.domain import names
from plateful.domain.decisions import DECISION_ID_PATTERN, parse_decision_id
from plateful.errors import ImageNotRetained, NotFound
from plateful.formats.csv_export import Cell
from plateful.system.files import write_file_atomically
from plateful.v1 import kiosk_pb2
from plateful.v1.decisions_pb2 import Decision, DecisionItem, ListDecisionsResponse

_DEFAULT_COUNT = 20
_NEARBY_MINUTES = 5
"""A receipt is printed after the decision, and by another clock. A heuristic."""
_REVIEW_REASON_NAMES = {number: name for name, number in kiosk_pb2.ReviewReason.items()}
_CSV_HEADINGS = """
    time device_name decision_id transaction_id method caller camera menu release revision total
    currency bill_confidence needs_review review_reasons item label class_id sku quantity price
    confidence unknown_reason price_change_id price_change_time price_change_actor frame_count
    overridden_decision_id corrected_to traceparent
""".split()  # noqa: SIM905


def _parse_text(text: str) -> str:
    """Return `text` unless it is empty, as an unset shell variable must not widen a search."""
    if not text.strip():
        raise ValueError("expected a value, got an empty string")
    return text


@click.command("decisions")
@click.argument("words", metavar="[ID | TRANSACTION | TIME]", nargs=-1, type=_parse_text)
@click.option("--id", "decision_id", type=_parse_text, metavar="ID", help="A decision_id.")
@click.option(
    "--transaction",
    "transaction_id",
    type=_parse_text,
    metavar="ID",
    help="The kiosk's own transaction id.",
)
@click.option("--at", "time_range", type=parse_time_range, metavar="TIME", help="At this time.")
@click.option("--since", type=parse_time_range, metavar="TIME", help="At or after this time.")
@click.option("--before", type=parse_time_range, metavar="TIME", help="Earlier than this time.")
@click.option(
    "--price", type=_parse_text, metavar="PRICE", help="The total, or the price of one item."
)
@click.option(
    "--last",
    "max_count",
    type=click.IntRange(1),
    help=f"At most this many. By default all that match, or {_DEFAULT_COUNT} with no condition.",
)
@csv_option
@click.option(
    "--save-images",
    "image_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Save the decisions' images here, if the daemon retains them.",
)
@client_command
def list_decisions(
    client: Client,
    output: Output,
    words: tuple[str, ...],
    time_range: TimeRange | None,
    since: TimeRange | None,
    before: TimeRange | None,
    price: str | None,
    max_count: int | None,
    csv_path: str | None,
    image_directory: Path | None,
    **ids: str | None,
) -> None:
    """Explain past sales, newest first: their items, and the prices charged at the time.

    TIME is local, such as 12:03, "yesterday 12:03", 2026-03-01 or 12:00..12:30. For example:

    plateful decisions 12:03 --price 12.00
    """
    conditions: dict[str, Any] = {name: value for name, value in ids.items() if value}
    if query := " ".join(words):
        if conditions or time_range:
            raise click.UsageError("an argument cannot be used with --id, --transaction or --at")
        conditions, time_range = _interpret_query(client, query)
    if time_range and (since or before):
        raise click.UsageError("--since and --before cannot be used with another time")
    times = {"since": since and since.since, "before": before and before.since}
    conditions |= vars(time_range) if time_range else {k: v for k, v in times.items() if v}
    if price:
        conditions["price"] = price.strip().replace(",", ".")
    if not (max_count or conditions or csv_path):
        max_count = _DEFAULT_COUNT

    may_widen = not (csv_path or output.as_json)
    decisions: Iterator[Decision] = islice(_search_log(client, conditions, may_widen), max_count)
    if image_directory:
        decisions = _save_images(client, decisions, image_directory)
    if csv_path:
        export_csv(
            output, csv_path, _CSV_HEADINGS, chain.from_iterable(map(_build_rows, decisions))
        )
        return
    for decision in decisions:
        if output.as_json:
            output.print_record(message_to_dict(decision), "")
        for line in () if output.as_json else _format_decision(decision):
            print_line(line)


def _interpret_query(client: Client, query: str) -> tuple[dict[str, str], TimeRange | None]:
    """Return the conditions for an argument. A transaction id may look like an id or a time."""
    if next(client.list_decisions(transaction_id=query), None) is None:
        if DECISION_ID_PATTERN.fullmatch(query.strip().lower()):
            return {"decision_id": query}, None
        with suppress(ValueError):
            return {}, parse_time_range(query)
    return {"transaction_id": query}, None


def _search_log(client: Client, conditions: dict[str, Any], may_widen: bool) -> Iterator[Decision]:
    """Yield the matching decisions, or else those of a wider search. Notes go to stderr."""
    first_pages: list[ListDecisionsResponse] = []

    def report_gaps(page: ListDecisionsResponse) -> None:
        for gap in () if first_pages else page.gaps:
            print_line(
                f"Not in the log: {names.format_count(gap.dropped_count, 'decision')} from "
                f"{_format_time(gap.start_time)} to {_format_time(gap.end_time)}.",
                to_stderr=True,
            )
        first_pages[:] = first_pages or [page]

    decisions = client.list_decisions(**conditions, on_page=report_gaps)
    first = next(decisions, None)
    for wider_conditions, note in _list_wider_searches(conditions) if may_widen else ():
        if not first:
            decisions = client.list_decisions(**wider_conditions)
            if first := next(decisions, None):
                print_line(note, to_stderr=True)
    if first:
        yield first
        yield from decisions
        return
    page = first_pages[0]
    has_decisions = page.HasField("oldest_time")
    extent = f"starts at {_format_time(page.oldest_time)}" if has_decisions else "is empty"
    terms = [
        f"{name} {value:%Y-%m-%d %H:%M:%S %z}"
        if name in ("since", "before")
        else f"{name} {value!r}"
        for name, value in conditions.items()
    ]
    message = f"no decision matches {', '.join(terms)}; the log {extent}"
    if conditions.keys() & {"decision_id", "transaction_id"}:
        raise NotFound(message)
    print_line(
        f"{message.replace('no', 'No', 1)}." if terms else "The log is empty.", to_stderr=True
    )


def _list_wider_searches(conditions: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield other conditions for a search of a single minute, each with a note for the reader."""
    since, before = conditions.get("since"), conditions.get("before")
    if since and before and before - since <= timedelta(minutes=1):
        margin = timedelta(minutes=_NEARBY_MINUTES)
        yield (
            conditions | {"since": since - margin, "before": before + margin},
            f"No decision matches at that time; these are within {_NEARBY_MINUTES} minutes.",
        )
        if "price" in conditions:
            yield (
                conditions | {"price": ""},
                "No single decision has that price; the kiosk may have added up some of these.",
            )


def _save_images(
    client: Client, decisions: Iterator[Decision], directory: Path
) -> Iterator[Decision]:
    saved_count = 0
    for decision in decisions:
        for index in range(decision.image_count):
            with suppress(ImageNotRetained):  # It expired or was purged since it was listed.
                jpeg = client.get_decision_image(decision.id, index)
                path = directory / f"{parse_decision_id(decision.id)}_{index}.jpg"
                with write_file_atomically(path, 0o600) as file:
                    file.write(jpeg)
                saved_count += 1
        yield decision
    hint = "" if saved_count else " See `plateful serve --decision-image-days`."
    print_line(f"Saved {names.format_count(saved_count, 'image')}.{hint}", to_stderr=True)


def _format_time(timestamp: Timestamp) -> str:
    return timestamp.ToDatetime(timezone.utc).astimezone().isoformat(" ", "seconds")


def _format_review_reasons(decision: Decision) -> str:
    reasons = (_REVIEW_REASON_NAMES.get(reason, str(reason)) for reason in decision.review_reasons)
    return ", ".join(name.removeprefix("REVIEW_REASON_").lower() for name in reasons)


def _format_unknown_reason(item: DecisionItem) -> str:
    return kiosk_pb2.UnknownReason.Name(item.unknown_reason).lower() if item.unknown_reason else ""


def _format_claim(correction: Decision) -> str:
    return ", ".join(item.label for item in correction.items) or "an empty tray"


def _format_outcome(correction: Decision) -> str:
    outcome = "queued for review" if correction.queued else "applied"
    return f"{outcome} by change {correction.change_id}"


def _format_decision(decision: Decision) -> Iterator[str]:
    """Yield the lines that explain `decision`."""
    is_correction = decision.method == "Correct"
    summary = [format_price(decision.price, decision.currency) or "no price"]
    if is_correction:
        summary.append(f"correction of {decision.overridden_decision_id or 'an unnamed decision'}")
        summary.append(_format_outcome(decision))
    else:
        summary.append(f"confidence {decision.confidence:.0%}")
    if decision.needs_review:
        summary.append(f"needs review: {_format_review_reasons(decision) or 'unknown_item'}")
    yield f"{_format_time(decision.time)}  {decision.id}  {', '.join(summary)}"
    context = [f"{decision.method} by {decision.caller} on {decision.device_name}"]
    for name, value in (
        ("transaction", decision.transaction_id),
        ("camera", decision.camera),
        ("menu", decision.menu),
    ):
        context += [f"{name} {value!r}"] if value else []
    context.append(f"release {decision.release}, revision {decision.revision}")
    for noun, count in ("frame", decision.frame_count), ("retained image", decision.image_count):
        context += [names.format_count(count, noun)] if count else []
    context += [f"traceparent {decision.traceparent}"] if decision.traceparent else []
    yield f"  {'; '.join(context)}"
    for item in decision.items:
        yield f"  {_format_item(item, decision.currency, is_correction)}"
        if item.HasField("price_change"):
            yield f"    {_format_price_change(item)}"
    for correction in decision.corrections:
        price = format_price(correction.price, correction.currency) or "no price"
        yield (
            f"  Corrected to {_format_claim(correction)} ({price}) by {correction.caller} at "
            f"{_format_time(correction.time)}; {_format_outcome(correction)}"
        )


def _format_item(item: DecisionItem, currency: str, is_correction: bool) -> str:
    candidates = [f"{c.label} {c.confidence:.0%}" for c in item.candidates]
    if not item.label:
        return f"unknown ({'; '.join(filter(None, [_format_unknown_reason(item), *candidates]))})"
    text = f"{item.quantity} x {item.label}: {format_price(item.price, currency) or 'no price'}"
    if item.HasField("current_price") and item.current_price != item.price:
        text += f" (now {item.current_price or 'none'})"
    if is_correction:
        return text
    alternatives = f"; next {', '.join(candidates[1:])}" if candidates[1:] else ""
    return f"{text}, confidence {item.confidence:.0%}{alternatives}"


def _format_price_change(item: DecisionItem) -> str:
    change = item.price_change
    previous = f", from {change.old_value}" if change.old_value else ""
    return (
        f"{change.field} set by change {change.change_id}{previous}, by {change.actor} at "
        f"{_format_time(change.time)}"
    )


def _build_rows(decision: Decision) -> Iterator[list[Cell]]:
    """Yield a row for each item. Only the first has the total, so that the column can be summed."""
    context: list[Cell] = [
        *(_format_time(decision.time), decision.device_name, decision.id),
        *(decision.transaction_id, decision.method, decision.caller, decision.camera),
        *(decision.menu, decision.release, decision.revision),
    ]
    assessment: list[Cell] = [
        *(decision.currency, round(decision.confidence, 4), int(decision.needs_review)),
        _format_review_reasons(decision),
    ]
    links: list[Cell] = [
        *(decision.frame_count or None, decision.overridden_decision_id),
        _format_claim(decision.corrections[-1]) if decision.corrections else None,
        decision.traceparent,
    ]
    for index, item in enumerate(decision.items or [DecisionItem()]):
        change = item.price_change
        is_charge = index == 0 and decision.price and decision.method != "Correct"
        yield [
            *(*context, Decimal(decision.price) if is_charge else None, *assessment),
            index + 1 if decision.items else None,
            *(item.label, item.class_id, item.sku, item.quantity),
            Decimal(item.price) if item.price else None,
            *(round(item.confidence, 4), _format_unknown_reason(item), change.change_id or None),
            _format_time(change.time) if change.change_id else None,
            *(change.actor, *links),
        ]


COMMANDS = [list_decisions]
