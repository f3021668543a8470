"""Transforms from ICC profiles, such as Display P3, Adobe RGB and CMYK, to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_TEST_COLOURS = Image.fromarray(np.indices((5, 5, 5), np.uint8).reshape(3, 1, -1).T * np.uint8(63))
"""A 5x5x5 grid over the RGB cube."""
_IDENTITY_TOLERANCE_LEVELS = 2
"""A transform that moves no test colour by more 8-bit levels is skipped. A heuristic."""


@lru_cache(8)
def get_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB, for images of the Pillow `mode`.

    Return None if the profile is equivalent to sRGB, or is invalid, which browsers ignore too.
    """
    try:
        # NOCACHE disables the one-pixel cache, which makes the transform thread-safe.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        colours, transformed = np.asarray(_TEST_COLOURS), np.asarray(transform.apply(_TEST_COLOURS))
        if np.allclose(transformed, colours, rtol=0, atol=_IDENTITY_TOLERANCE_LEVELS):
            return None
    return transform
