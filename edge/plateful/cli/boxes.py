"""Boxes on the command line: the --box and --tighten options, and drawing of detections."""

import textwrap
from collections.abc import Callable
from pathlib import Path

import click

from plateful.cli.bill_text import format_review_status
from plateful.client import PhotoSource, boxed
from plateful.domain.detections import Box
from plateful.system.files import write_file_atomically
from plateful.v1.kiosk_pb2 import ClassifyItemsResponse

_GREEN, _RED = "#00803c", "#d01818"
_MAX_DRAWING_SIDE_PIXELS = 1600
"""This and the proportions in `draw_detections` are heuristics for legibility on a screen."""


def _parse_box(text: str) -> Box:
    coordinates = tuple(map(float, text.replace(",", " ").split()))
    if len(coordinates) != 4:
        raise ValueError(f"expected four numbers, such as 120,80,400,310, got {text!r}")
    left, top, right, bottom = coordinates
    return left, top, right, bottom


def add_box_options(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with the --box and --tighten options."""
    box_option = click.option(
        "--box",
        type=_parse_box,
        metavar="LEFT,TOP,RIGHT,BOTTOM",
        help="Use only this region, in pixels of the upright image.",
    )
    tighten_option = click.option(
        "--tighten", is_flag=True, help="Shrink each box to the food in it."
    )
    return box_option(tighten_option(command))


def select_region(image_path: Path, box: Box | None, tighten: bool) -> PhotoSource:
    """Return the image source for `image_path` with --box and --tighten applied."""
    return boxed(image_path, box, tighten) if box or tighten else image_path


def allocate_drawing_paths(image_paths: list[Path], output_directory: Path) -> dict[Path, Path]:
    """Return an output path for each image, distinct from all inputs and other outputs."""
    paths, used_paths = {}, {str(image_path.resolve()).casefold() for image_path in image_paths}
    for image_path in image_paths:
        path, suffix_number = output_directory / f"{image_path.stem}.items.png", 1
        while str(path.resolve()).casefold() in used_paths:
            suffix_number += 1
            path = output_directory / f"{image_path.stem}.{suffix_number}.items.png"
        used_paths.add(str(path.resolve()).casefold())
        paths[image_path] = path
    return paths


def draw_detections(image_path: Path, response: ClassifyItemsResponse, output_path: Path) -> None:
    """Write an owner-only PNG of the image, its boxes and the bill's review status.

    Unknown items and a bill that needs review are red, and the rest is green.
    """
    from PIL import ImageDraw, ImageFont

    from plateful.imaging.decode import decode_image

    image = decode_image(image_path.read_bytes(), _MAX_DRAWING_SIDE_PIXELS // 2)
    image.thumbnail((_MAX_DRAWING_SIDE_PIXELS, _MAX_DRAWING_SIDE_PIXELS))
    scale, font_size = image.width / response.width, max(max(image.size) // 55, 11)
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(font_size)
    line_width = max(int(2 * image.width / font_size) - 4, 1)  # A character is about half an em.
    status_lines = textwrap.wrap(format_review_status(response.totals), line_width)
    status_colour = _RED if response.totals.needs_review else _GREEN
    captions = [
        (0.0, image.height - 1.2 * font_size * row, f" {line} ", status_colour)
        for row, line in enumerate(reversed(status_lines), 1)
    ]
    for item in response.items:
        box, colour = item.box, _GREEN if item.label else _RED
        coordinates = [
            coordinate * scale for coordinate in (box.left, box.top, box.right, box.bottom)
        ]
        canvas.rectangle(coordinates, outline=colour, width=font_size // 5)
        text = f" {item.label} {item.confidence:.0%} " if item.label else " unknown "
        left = max(min(coordinates[0], image.width - font.getlength(text)), 0)
        captions.append((left, max(coordinates[1] - 1.2 * font_size, 0), text, colour))
    for left, top, text, colour in captions:
        canvas.rectangle((left, top, left + font.getlength(text), top + 1.2 * font_size), colour)
        canvas.text((left, top), text, "white", font)
    image.info = {}
    with write_file_atomically(output_path, 0o600) as file:
        image.save(file, "PNG", compress_level=1)
