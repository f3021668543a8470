"""JPEG files at camera resolutions, derived from the datasets' small images."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

FRAME_SIZES = {"VGA": (640, 480), "1080p": (1920, 1080), "12 MP": (4032, 3024)}
# Heuristics. An upscaled image without noise compresses far better than a camera's frame.
_NOISE_STANDARD_DEVIATION = 4
_JPEG_QUALITY = 90


def create_camera_frames(paths: list[Path], size: tuple[int, int]) -> list[bytes]:
    """Return the images as JPEG files of `size` (width, height), with simulated sensor noise."""
    width, height = size
    rng = np.random.default_rng(0)
    noise = rng.normal(0, _NOISE_STANDARD_DEVIATION, (height, width, 1)).astype(np.int16)
    frames = []
    for path in paths:
        pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), size)) + noise
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(buffer := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
        frames.append(buffer.getvalue())
    return frames
