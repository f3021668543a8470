"""The image quality measures."""

import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy.ndimage import uniform_filter1d

from plateful.imaging.quality import measure_image_quality
from support.trays import draw_tray


def add_noise(image):
    noise = np.random.default_rng(0).normal(0, 6, (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda image: image, []),
        (lambda image: image.resize((3840, 2880)), []),
        (lambda image: draw_tray()[0], []),
        (lambda image: add_noise(image.point(lambda value: value // 10)), ["dark"]),
        (lambda image: Image.new("RGB", (1, 1)), ["dark"]),
        (lambda image: image.point(lambda value: min(value + 230, 255)), ["overexposed"]),
        (lambda image: image.filter(ImageFilter.GaussianBlur(10)), ["blurred"]),
        (lambda image: Image.fromarray(uniform_filter1d(np.asarray(image), 50, 1)), ["blurred"]),
        (lambda image: add_noise(Image.new("RGB", image.size, (170, 90, 80))), ["occluded"]),
    ],
)
def test_measure_image_quality_reports_only_the_defect(transform, expected):
    quality = measure_image_quality(transform(draw_tray("pizza", "salad")[0]))
    defects = "dark", "overexposed", "blurred", "occluded"
    assert [name for name in defects if getattr(quality, f"is_{name}")] == expected
