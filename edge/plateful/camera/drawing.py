"""The annotated frames of `--draw`."""

import logging
from collections import deque
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from plateful import limits
from plateful.camera.billed_tray import get_relative_boxes
from plateful.camera.decoding import FrameConverter, get_upright_size, load_pixels
from plateful.camera.events import Bill
from plateful.camera.views import CENTRE_BOX
from plateful.domain.arrays import BoolArray
from plateful.errors import PlatefulError
from plateful.system import files

log = logging.getLogger(__name__)

_GREEN, _RED, _BLUE, _YELLOW = "#00803c", "#d01818", "#1860e0", "#ffd000"
_LATEST_INTERVAL_SECONDS = 1.0


class FrameDrawer:
    """Writes `latest.jpg` every second, and an image for each of the newest bills."""

    def __init__(self, output_directory: Path, converter: FrameConverter) -> None:
        self._directory, self._converter = output_directory, converter
        with files.translate_write_errors(output_directory):
            files.create_directory(output_directory, 0o700)
            paths = output_directory.glob("bill-????????-????-????-????-????????????-*.jpg")
            self._bill_paths = deque(sorted(paths, key=lambda path: path.stat().st_mtime))
        self._latest_time = float("-inf")
        self._has_failed = False

    def draw_latest(self, time: float, moving: BoolArray) -> None:
        """Draw the whole frame, with the region, its centre and the pixels that are `moving`."""
        video_frame = self._converter.last_frame
        if not video_frame or time - self._latest_time < _LATEST_INTERVAL_SECONDS:
            return
        self._latest_time, size = time, get_upright_size(video_frame)
        left, top, right, bottom = region = self._converter.clip_region(*size)
        region_size = right - left, bottom - top
        image = Image.fromarray(load_pixels(video_frame, (0, 0, *size)))
        if not moving.all():
            opacity = Image.fromarray(moving.astype(np.uint8) * 96).resize(region_size)
            image.paste(_YELLOW, region, opacity)
        centre = np.multiply(CENTRE_BOX, region_size * 2) + (left, top) * 2
        _draw_box(image, centre.tolist(), "centre", _GREEN)
        caption = f"region {left},{top},{right},{bottom} of {size[0]}x{size[1]}"
        _draw_box(image, [left, top, right - 1, bottom - 1], caption, _BLUE)
        self._save_image(image, self._directory / "latest.jpg")

    def draw_bill(self, bill: Bill) -> None:
        """Draw the image that was classified, with its items."""
        image = Image.fromarray(bill.pixels)
        for item, box in zip(bill.response.items, get_relative_boxes(bill.response), strict=True):
            caption = f"{item.label} {item.confidence:.0%}" if item.label else "unknown"
            corners = np.multiply(box, image.size * 2).tolist()
            _draw_box(image, corners, caption, _GREEN if item.label else _RED)
        if bill.response.totals.needs_review:
            _draw_box(image, [0, 0, image.width - 1, image.height - 1], "needs review", _RED)
        self._bill_paths.append(self._directory / f"bill-{bill.tray_id}-{bill.revision}.jpg")
        self._save_image(image, self._bill_paths[-1])

    def _save_image(self, image: Image.Image, path: Path) -> None:
        try:
            while len(self._bill_paths) > limits.MAX_DRAWN_BILLS:
                self._bill_paths.popleft().unlink(missing_ok=True)
            with files.write_file_atomically(path, 0o600) as file:
                image.save(file, "JPEG")
            self._has_failed = False
        except (PlatefulError, OSError) as error:  # A full disk must not stop the bills.
            if not self._has_failed:
                log.warning("%s", error)
            self._has_failed = True


def _draw_box(image: Image.Image, box: list[float], caption: str, colour: str) -> None:
    canvas, font_size = ImageDraw.Draw(image), max(image.width // 55, 11)
    font = ImageFont.load_default(font_size)
    canvas.rectangle(box, outline=colour, width=font_size // 5)
    canvas.text(
        (box[0] + 4, box[1] + 4), caption, "white", font, stroke_width=3, stroke_fill=colour
    )
