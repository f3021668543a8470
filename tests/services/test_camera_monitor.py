"""The camera warnings, on synthetic scenes."""

import random
import time

import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from plateful.services.camera_monitor import CameraMonitor


def draw_rectangles(image, seed, count, region):
    generator, draw = random.Random(seed), ImageDraw.Draw(image)
    for _ in range(count):
        x, y = generator.randrange(*region), generator.randrange(*region)
        colour = tuple(generator.randrange(256) for _ in range(3))
        draw.rectangle((x, y, x + generator.randrange(15, 40), y + 25), colour)
    return image


def draw_scene(seed, shift=0, counter_seed=-1):
    """Return a fixed counter with items that depend on `seed`, seen `shift` pixels to the right."""
    counter = draw_rectangles(Image.new("RGB", (160, 160), "grey"), f"{counter_seed}", 40, (0, 150))
    return draw_rectangles(counter, seed, 4, (30, 80)).crop((shift, 0, shift + 128, 128))


def analyse_images(monitor, images):
    """Return the warnings after each of `images`."""
    warnings = []
    for image in images:
        monitor.analyse_image("top", image, image.size)
        warnings.append(" ".join(monitor.get_warnings()))
    return warnings


def test_ordinary_traffic_raises_no_warning(tmp_path):
    images = [ImageEnhance.Brightness(draw_scene(n)).enhance(1 - n % 3 / 5) for n in range(30)]
    images[20:20] = [Image.new("RGB", (128, 128))] * 3  # A hand over the lens.
    images += [draw_scene(99)] * 15  # A tray that stays.
    images += [draw_scene(n, counter_seed=n) for n in range(15)]  # A technician's photos.
    assert not any(analyse_images(CameraMonitor(tmp_path), images))


@pytest.mark.parametrize(
    ("fault", "degrade"),
    [
        ("dark", lambda image: ImageEnhance.Brightness(image).enhance(0.1)),
        ("blurred", lambda image: image.filter(ImageFilter.GaussianBlur(4))),
    ],
)
def test_quality_warning_lasts_as_long_as_fault(tmp_path, fault, degrade):
    monitor, scenes = CameraMonitor(tmp_path), list(map(draw_scene, range(6)))
    assert fault in analyse_images(monitor, map(degrade, scenes))[-1]
    assert analyse_images(monitor, scenes)[-1] == ""


def test_camera_moved_during_restart_warns_until_moved_back_or_accepted(tmp_path, monkeypatch):
    analyse_images(CameraMonitor(tmp_path), map(draw_scene, range(12)))
    monitor = CameraMonitor(tmp_path)

    def analyse_scenes(first_seed, shift):
        seeds = range(first_seed, first_seed + 12)
        return analyse_images(monitor, (draw_scene(seed, shift) for seed in seeds))[-1]

    assert "'top' has moved" in analyse_scenes(100, shift=12)
    assert analyse_scenes(200, shift=0) == ""
    assert "'top' has moved" in analyse_scenes(300, shift=12)
    monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + 90_000)
    assert analyse_scenes(400, shift=12) == ""
