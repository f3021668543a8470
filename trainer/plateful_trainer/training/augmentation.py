"""Data augmentation presets: random transforms from a decoded image to a network's input.

The geometric transforms and their parameters are Al-Ashwal's (University of Malaya, 2019).
"""

from collections.abc import Callable, Sequence
from math import exp, log, sqrt
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageEnhance

from plateful.domain.detections import Box
from plateful.imaging.decode import decode_image

Augmentation = Callable[[Image.Image, int, Random], Image.Image]
"""A function of the image, the output size and the random number generator."""
Distortion = Callable[[Image.Image, Random], Image.Image]
"""A random transform that preserves the image size."""

DECODE_SIDE = 384
"""The minimum shorter side that an image is decoded at, equal to that of a stored sample."""
_RESAMPLING = Image.Resampling.BICUBIC


def sample_crop(size: tuple[int, int], rng: Random, min_area: float) -> Box:
    """Return a random crop (Szegedy et al., CVPR 2015), of aspect ratio 3/4 to 4/3.

    `min_area` is a fraction of the area of the largest square in an image of `size`.
    """
    side = min(size) * sqrt(rng.uniform(min_area, 1))
    stretch = exp(rng.uniform(-1, 1) * log(4 / 3) / 2)
    width, height = min(side * stretch, size[0]), min(side / stretch, size[1])
    left, top = rng.uniform(0, size[0] - width), rng.uniform(0, size[1] - height)
    return left, top, min(left + width, size[0]), min(top + height, size[1])


def sample_crop_and_flip(size: tuple[int, int], rng: Random) -> Box:
    """Return a crop of at least 30% of the area. Half of the time, left and right are swapped."""
    left, top, right, bottom = sample_crop(size, rng, 0.3)
    return (right, top, left, bottom) if rng.random() < 0.5 else (left, top, right, bottom)


def distort_elastically(image: Image.Image, rng: Random) -> Image.Image:
    """Return `image` with each interior vertex of a 4 x 4 grid displaced by up to 8 pixels."""
    lines = [round(image.width * index / 4) for index in range(5)]
    vertices = {
        (i, j): (x + is_interior * rng.uniform(-8, 8), y + is_interior * rng.uniform(-8, 8))
        for i, x in enumerate(lines)
        for j, y in enumerate(lines)
        for is_interior in [0 < i < 4 and 0 < j < 4]
    }
    mesh = [
        (
            (lines[i], lines[j], lines[i + 1], lines[j + 1]),
            (*vertices[i, j], *vertices[i, j + 1], *vertices[i + 1, j + 1], *vertices[i + 1, j]),
        )
        for i in range(4)
        for j in range(4)
    ]
    return image.transform(image.size, Image.Transform.MESH, mesh, _RESAMPLING)


def shear_randomly(image: Image.Image, rng: Random) -> Image.Image:
    """Return `image` sheared horizontally by up to 10 degrees in either direction."""
    slope = np.tan(np.radians(rng.uniform(-10, 10)))
    matrix = (1, slope, -slope * image.height / 2, 0, 1, 0)
    return image.transform(
        image.size, Image.Transform.AFFINE, matrix, _RESAMPLING, fillcolor="gray"
    )


def rotate_randomly(image: Image.Image, rng: Random) -> Image.Image:
    """Return `image` rotated by 0 to 360 degrees."""
    return image.rotate(rng.uniform(0, 360), _RESAMPLING, fillcolor="gray")


DISTORTIONS: dict[str, Distortion] = {
    "elastic": distort_elastically,
    "shear": shear_randomly,
    "rotation": rotate_randomly,
}


def crop_and_flip(image: Image.Image, size: int, rng: Random) -> Image.Image:
    """Return a random crop of at least 30% of the area, flipped horizontally half of the time."""
    left, top, right, bottom = sample_crop_and_flip(image.size, rng)
    image = image.resize(
        (size, size), _RESAMPLING, (min(left, right), top, max(left, right), bottom)
    )
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if left > right else image


def augment_geometry(image: Image.Image, size: int, rng: Random) -> Image.Image:
    """Return a random crop of at least 90% of the area, with all of `DISTORTIONS` applied."""
    image = image.resize((size, size), _RESAMPLING, sample_crop(image.size, rng, 0.9))
    for distort in DISTORTIONS.values():
        image = distort(image, rng)
    return image


def augment_color(image: Image.Image, size: int, rng: Random) -> Image.Image:
    """Return a random crop with color jitter, after Hassannejad et al. (2016)."""
    image = crop_and_flip(image, size, rng)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(0.7, 1.3))
    hue_offset = rng.randint(-10, 10)
    hue, saturation, value = image.convert("HSV").split()
    shifted_hue = hue.point([(level + hue_offset) % 256 for level in range(256)])
    return Image.merge("HSV", (shifted_hue, saturation, value)).convert("RGB")


PRESETS: dict[str, Augmentation] = {
    "crops": crop_and_flip,
    "geometric": augment_geometry,
    "photometric": augment_color,
}


def write_preview(paths: Sequence[Path], preset: str, output_path: Path) -> None:
    """Write an image grid with one row per path: the original, then 7 augmented views."""
    grid = Image.new("RGB", (8 * 164, len(paths) * 164), "white")
    for row, path in enumerate(paths):
        image = decode_image(path.read_bytes(), DECODE_SIDE)
        views = [PRESETS[preset](image, 224, Random(8 * row + seed)) for seed in range(7)]
        for column, view in enumerate([image, *views]):
            view.thumbnail((160, 160))
            grid.paste(view, (164 * column + 2, 164 * row + 2))
    grid.save(output_path, quality=90)
