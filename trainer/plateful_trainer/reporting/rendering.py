"""Rendering of a report as a self-contained HTML file and a JSON file."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from plateful.domain import names
from plateful.domain.arrays import PixelArray
from plateful.imaging.preprocess import Preprocessing
from plateful.system.files import write_file_atomically


def render_report(
    template_name: str, results: dict[str, Any], html_path: Path, **html_context: Any
) -> Path:
    """Write `results` as HTML and as JSON in the same directory; return the JSON path.

    `html_context` is passed to the template only.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("plateful_trainer", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "percent": _format_percent,
        "thumbnail_uri": _encode_thumbnail,
        "image_uri": _encode_image,
    }
    json_path = html_path.with_suffix(".json")
    html_text = environment.get_template(template_name).render(results, **html_context)
    json_text = json.dumps(results, indent=1, default=_to_json_value) + "\n"
    for path, text in ((html_path, html_text), (json_path, json_text)):
        with write_file_atomically(path) as file:
            file.write(text.encode(errors="replace"))
    return json_path


def encode_chart(figure: Figure) -> str:
    """Return `figure` as an SVG data URI."""
    figure.savefig(buffer := io.BytesIO(), format="svg", bbox_inches="tight")
    return _to_data_uri("svg+xml", buffer)


def _to_json_value(value: Any) -> Any:
    return names.format_path(value) if isinstance(value, Path) else value.tolist()


def _format_percent(fraction: float | None) -> str:
    return "none" if fraction is None else f"{fraction:.1%}"


def _to_data_uri(image_format: str, buffer: io.BytesIO) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _encode_image(pixels: PixelArray, image_format: str = "jpeg") -> str:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format)
    return _to_data_uri(image_format, buffer)


def _encode_thumbnail(path: Path) -> str:
    return _encode_image(Preprocessing(128, 1)(path.read_bytes()))
