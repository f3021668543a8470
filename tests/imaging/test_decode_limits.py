"""The decoder's memory budget, strip conversion and size limits."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from plateful import errors, limits
from plateful.imaging import decode as decoder
from plateful.imaging.budget import DecodeBudget
from plateful.imaging.synthetic_dishes import draw_dish
from support.helpers import create_jpeg, encode_image


def test_decode_budget_admits_an_oversized_reservation_only_alone():
    budget, started = DecodeBudget(), threading.Barrier(4)

    def get_reserved_bytes():
        started.wait()
        with budget.reserve(2 * limits.MAX_DECODE_BYTES):
            return budget.reserved_bytes

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(get_reserved_bytes) for _ in range(4)]
    assert [future.result() for future in futures] == [2 * limits.MAX_DECODE_BYTES] * 4
    assert budget.reserved_bytes == 0


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "LA", "I;16"])
def test_strip_conversion_equals_whole_conversion(monkeypatch, mode):
    image = draw_dish("pizza", 1).convert("L" if mode == "I;16" else mode).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    (exif := Image.Exif())[274] = 3
    encoded = encode_image(image, "PNG", exif=exif, **({"transparency": 0} if mode == "P" else {}))
    expected = decoder.decode_image(encoded, 999)
    monkeypatch.setattr(decoder, "_LARGE_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(decoder, "_STRIP_PIXELS", 9000)
    assert np.array_equal(decoder.decode_image(encoded, 999), expected)
    reduced = decoder.decode_full_image(encoded, 80)
    assert reduced.full_size == (400, 320)
    assert np.array_equal(reduced.image, expected.reduce(4))


def test_image_with_an_extreme_side_is_rejected():
    with pytest.raises(errors.ImageTooLarge, match="65535"):
        decoder.decode_image(encode_image(Image.new("1", (1, 70_000)), "PNG"), 256)


def test_multi_scan_baseline_jpeg_has_the_full_scale_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FULL_SCALE_PIXELS", 1000)
    encoded = create_jpeg("rice")
    assert decoder.decode_image(encoded, 999).size == Image.open(io.BytesIO(encoded)).size
    start = encoded.index(b"\xff\xda")
    luma_scan_header = b"\xff\xda\x00\x08\x01\x01\x00\x00\x3f\x00"
    with pytest.raises(errors.ImageTooLarge):
        decoder.decode_image(encoded[:start] + luma_scan_header + encoded[start + 14 :], 999)
