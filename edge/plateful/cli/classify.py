"""The `plateful classify` command."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from plateful import limits
from plateful.cli.bill_text import format_review_status
from plateful.cli.boxes import (
    add_box_options,
    allocate_drawing_paths,
    draw_detections,
    select_region,
)
from plateful.cli.output import (
    Output,
    client_command,
    collect_images,
    format_allergens,
    format_price,
    message_to_dict,
    print_line,
    track_progress,
)
from plateful.client import Client
from plateful.domain import names
from plateful.domain.detections import Box
from plateful.errors import BadInput, BadPhoto, BadRequest
from plateful.system import memory
from plateful.v1 import kiosk_pb2

Prediction = kiosk_pb2.ClassifyResponse | kiosk_pb2.Item
FormattedResult = tuple[dict[str, Any], list[str]]
"""The JSON record and the human-readable lines."""

_ITEM_ONLY_KEYS = ("box", "confidence")
_MAX_CONCURRENT_REQUESTS = 12
"""A heuristic: enough to overlap file reads and RPCs with inference."""
_MAX_CONCURRENT_BILLS = 2
"""A bill can take seconds on a CPU, so more would only use up their deadlines in the queue."""
_MAX_PATH_COLUMN_WIDTH = 70
_UNKNOWN_REASON_TEXTS = {
    kiosk_pb2.NO_CLASSES: "the device has no classes",
    kiosk_pb2.UNFAMILIAR: "not similar to any class",
    kiosk_pb2.TOO_CLOSE: "ambiguous between classes",
    kiosk_pb2.OFF_MENU: "not on the menu",
}


@click.command("classify")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--menu",
    default="",
    metavar="NAME",
    help="Choose among this menu's classes, not the default menu's; * for all.",
)
@click.option(
    "--caution",
    type=click.Choice(["low", "normal", "high"]),
    default="normal",
    help="The confidence that the device requires before it returns a label.",
)
@click.option("--candidates", type=click.IntRange(1, limits.MAX_CANDIDATES), default=5)
@click.option(
    "--matches",
    type=click.IntRange(0, limits.MAX_MATCHES),
    default=0,
    help="List this many stored samples that are most similar to the image.",
)
@click.option(
    "--transaction",
    "transaction_id",
    default="",
    metavar="ID",
    help="Your own id for the sale, by which `plateful decisions` finds it.",
)
@click.option("--staged", is_flag=True, help="Use the staged release. Nothing is logged.")
@add_box_options
@click.option("--together", is_flag=True, help="The images show one item; return one result.")
@click.option(
    "--items",
    "detect_items",
    is_flag=True,
    help="Detect every item in each image, and compute totals.",
)
@click.option("--rerank", is_flag=True, help="With --items: favour classes that co-occur.")
@click.option(
    "--draw",
    "drawing_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="With --items: save each image here with its boxes drawn.",
)
@client_command
def classify_images(
    client: Client,
    output: Output,
    paths: tuple[Path, ...],
    box: Box | None,
    tighten: bool,
    together: bool,
    detect_items: bool,
    rerank: bool,
    drawing_directory: Path | None,
    **classify_options: Any,
) -> None:
    """Classify the food in each image. PATHS are files or directories."""
    if together and detect_items:
        raise click.UsageError("--together classifies one item, so it cannot be used with --items")
    if (rerank or drawing_directory) and not detect_items:
        raise click.UsageError("--draw and --rerank need --items")
    image_paths, has_failed = collect_images(paths), False
    image_paths, other_view_paths = (
        (image_paths[:1], image_paths[1:]) if together else (image_paths, [])
    )
    drawing_paths = (
        allocate_drawing_paths(image_paths, drawing_directory) if drawing_directory else {}
    )

    def classify_image(image_path: Path) -> FormattedResult | BadInput:
        try:
            region, *other_views = (
                select_region(view, box, tighten) for view in (image_path, *other_view_paths)
            )
            if not detect_items:
                prediction = client.classify(region, other_views=other_views, **classify_options)
                return _prediction_to_dict(prediction), [_format_prediction(prediction)]
            response = client.classify_items(region, rerank=rerank, **classify_options)
            if image_path in drawing_paths:
                draw_detections(image_path, response, drawing_paths[image_path])
            largest_item = max(response.items, key=_compute_area, default=None)
            main_prediction = largest_item or client.classify(region, **classify_options)
            return _format_bill(response, main_prediction)
        except (BadPhoto, BadRequest) as error:
            # --box can be outside one image and valid for the others.
            if not (box or isinstance(error, BadPhoto)):
                raise
            return error

    path_width = min(max(len(str(path)) for path in image_paths), _MAX_PATH_COLUMN_WIDTH)
    memory.retain_freed_memory()
    executor = ThreadPoolExecutor(
        _MAX_CONCURRENT_BILLS if detect_items else _MAX_CONCURRENT_REQUESTS
    )
    try:
        results = zip(image_paths, executor.map(classify_image, image_paths), strict=True)
        for image_path, result in track_progress(results, len(image_paths), "Classifying"):
            file = names.format_path(image_path)
            if isinstance(result, BadInput):
                prefix = "in one view: " if other_view_paths else ""
                output.print_file_error(file, result.reason(), f"{prefix}{result}")
                has_failed = True
                continue
            record, (summary, *item_lines) = result
            if other_view_paths:
                record["other_views"] = list(map(names.format_path, other_view_paths))
            output.print_record({"file": file} | record, f"{file:{path_width}}  {summary}")
            for line in () if output.as_json else item_lines:
                print_line(f"  {line}")
    finally:
        executor.shutdown(cancel_futures=True)
    if has_failed:
        sys.exit(1)


def _prediction_to_dict(prediction: Prediction) -> dict[str, Any]:
    record = {"label": None, "attributes": None} | message_to_dict(prediction)
    return record | ({"unknown_reason": None} if prediction.label else {})


def bill_to_dict(response: kiosk_pb2.ClassifyItemsResponse) -> dict[str, Any]:
    """Return `response` as a JSON object, in which each item's `box` is a list."""
    items = [_prediction_to_dict(item) | {"box": _get_coordinates(item)} for item in response.items]
    return message_to_dict(response) | {"items": items}


def _get_coordinates(item: kiosk_pb2.Item) -> list[int]:
    return [item.box.left, item.box.top, item.box.right, item.box.bottom]


def _compute_area(item: kiosk_pb2.Item) -> int:
    return (item.box.right - item.box.left) * (item.box.bottom - item.box.top)


def _format_bill(
    response: kiosk_pb2.ClassifyItemsResponse, main_prediction: Prediction
) -> FormattedResult:
    """Return the items and totals, with `main_prediction` as the image's label and candidates."""
    record = {
        key: value
        for key, value in _prediction_to_dict(main_prediction).items()
        if key not in _ITEM_ONLY_KEYS
    }
    record |= bill_to_dict(response)
    totals = response.totals
    totals_texts = [names.format_count(totals.count, "item")]
    totals_texts += [f"{totals.unknown} unknown"] if totals.unknown else []
    if any(item.attributes.price for item in response.items):
        price = format_price(totals.price, totals.currency)
        totals_texts.append(f"price {price}{' (incomplete)' * totals.price_incomplete}")
    if any(item.attributes.HasField("kcal") for item in response.items):
        totals_texts.append(f"{totals.kcal:.0f} kcal{' (incomplete)' * totals.kcal_incomplete}")
    if totals.allergens:
        allergens = ", ".join(totals.allergens)
        totals_texts.append(
            f"allergens: {allergens}{' (incomplete)' * totals.allergens_incomplete}"
        )
    elif response.items:
        totals_texts.append(f"allergens: {'not stated' if totals.allergens_incomplete else 'none'}")
    lines = [_format_item(item, totals.currency) for item in response.items]
    return record, [f"{', '.join(totals_texts)}; {format_review_status(totals)}", *lines]


def _format_item(item: kiosk_pb2.Item, currency: str) -> str:
    text = f"{','.join(map(str, _get_coordinates(item))):19}  {_format_prediction(item, currency)}"
    allergens = format_allergens(item.attributes) or "not stated"
    return f"{text}; allergens: {allergens}" if item.label else text


def _format_prediction(prediction: Prediction, device_currency: str = "") -> str:
    candidate_texts = [
        f"{candidate.label} {candidate.confidence:.0%}" for candidate in prediction.candidates
    ]
    if prediction.label:
        attributes = prediction.attributes
        price = format_price(attributes.price, attributes.currency or device_currency)
        text = candidate_texts[0] + (f", price {price}" if price else "")
    else:
        text = f"unknown, {_UNKNOWN_REASON_TEXTS[prediction.unknown_reason]}"
        text += f" ({', '.join(candidate_texts[:3])})" if candidate_texts else ""
    sample_ids = ", ".join(str(match.sample_id) for match in prediction.matches)
    return text + (f"; samples {sample_ids}" if sample_ids else "")


COMMANDS = [classify_images]
