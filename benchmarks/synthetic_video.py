"""Synthetic videos of trays on a counter, with noise, flicker, customers, arms and shadows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import av
import cv2
import numpy as np

from plateful.domain.arrays import PixelArray

Overlay = Callable[[PixelArray, float], PixelArray]
"""Takes an image and the progress of its scene from 0 to 1, and returns the image to show."""
_NOISE_FRAME_COUNT = 7


@dataclass
class SyntheticVideo:
    """A script of scenes, which is rendered when it is iterated. Images are RGB."""

    counter: PixelArray
    frame_rate: int = 10
    noise: float = 4
    """The standard deviation, in levels."""
    flicker: float = 0.04
    """The largest relative change of a frame's brightness."""
    has_customer: bool = False
    seconds: float = 0
    """The duration of the scenes so far."""
    _scenes: list[tuple[int, Callable[[float], PixelArray]]] = field(default_factory=list)

    def add_scene(self, seconds: float, render: Callable[[float], PixelArray]) -> None:
        """Append a scene. `render` takes its progress, from 0 to 1."""
        frame_count = max(round(seconds * self.frame_rate), 1)
        self._scenes.append((frame_count, render))
        self.seconds += frame_count / self.frame_rate

    def add_rest(
        self, seconds: float, tray: PixelArray | None = None, overlay: Overlay | None = None
    ) -> None:
        """Append a scene with `tray` at rest in the centre, or with the empty counter."""
        image = self.counter if tray is None else self.compose([(tray, 0)])
        self.add_scene(seconds, lambda progress: overlay(image, progress) if overlay else image)

    def add_slide(self, seconds: float, *moves: tuple[PixelArray, float, float]) -> None:
        """Append a scene in which each tray moves between two positions; see `compose`."""
        self.add_scene(
            seconds,
            lambda progress: self.compose(
                [(tray, start + progress * (end - start)) for tray, start, end in moves]
            ),
        )

    def add_visit(
        self, tray: PixelArray, rest_seconds: float = 4, slide_seconds: float = 1
    ) -> float:
        """Append a tray that slides in, rests and slides out. Return when it comes to rest."""
        self.add_slide(slide_seconds, (tray, -1, 0))
        rest_time = self.seconds
        self.add_rest(rest_seconds, tray)
        self.add_slide(slide_seconds, (tray, 0, 1))
        return rest_time

    def compose(self, trays: Iterable[tuple[PixelArray, float]]) -> PixelArray:
        """Return the counter with each tray at its offset from the centre, in frame widths."""
        image, (height, width, _) = self.counter.copy(), self.counter.shape
        for tray, offset in trays:
            left, top = (
                round((width - tray.shape[1]) / 2 + offset * width),
                (height - len(tray)) // 2,
            )
            start, stop = max(left, 0), min(left + tray.shape[1], width)
            if start < stop:
                image[top : top + len(tray), start:stop] = tray[:, start - left : stop - left]
        return image

    def __iter__(self) -> Iterator[PixelArray]:
        rng, index = np.random.default_rng(0), 0
        shape = _NOISE_FRAME_COUNT, *self.counter.shape
        noise = (self.noise * rng.standard_normal(shape, np.float32)).round().astype(np.int16)
        for frame_count, render in self._scenes:
            for frame_index in range(frame_count):
                image, index = render(frame_index / frame_count), index + 1
                if self.has_customer:
                    image = draw_customer(image, index / self.frame_rate)
                gain = 1 + rng.uniform(-self.flicker, self.flicker)
                frame_noise = noise[index % _NOISE_FRAME_COUNT]
                yield cast(
                    PixelArray, cv2.addWeighted(image, gain, frame_noise, 1, 0, dtype=cv2.CV_8U)
                )


def draw_customer(image: PixelArray, seconds: float) -> PixelArray:
    """Return `image` with a swaying torso in its top fifth."""
    image, (height, width, _) = image.copy(), image.shape
    x = round(width * (0.5 + 0.2 * np.sin(1.7 * seconds) + 0.03 * np.sin(7 * seconds)))
    cv2.ellipse(image, (x, 0), (width // 5, height // 5), 0, 0, 360, (40, 60, 150), -1)
    cv2.circle(image, (x, height // 20), height // 10, (200, 150, 120), -1)
    return image


def draw_arm(image: PixelArray, x: float, y: float) -> PixelArray:
    """Return `image` with an arm from its top edge to a hand at `x`, `y`, in fractions."""
    image, (height, width, _) = image.copy(), image.shape
    hand = round(x * width), round(y * height)
    cv2.line(image, (hand[0] + width // 10, -height // 5), hand, (60, 50, 110), width // 10)
    cv2.circle(image, hand, width // 12, (205, 150, 125), -1)
    return image


def draw_shadow(image: PixelArray, progress: float, softness: float = 0.05) -> PixelArray:
    """Return `image` with a band of shadow that crosses it as `progress` goes from 0 to 1."""
    distances = np.abs(np.linspace(0, 1, image.shape[1]) - (1.6 * progress - 0.3))
    gains = 1 - 0.45 * np.clip((0.2 - distances) / softness, 0, 1)
    return (image * gains[:, None].astype(np.float32)).astype(np.uint8)


def write_video(
    path: Path, images: Iterable[PixelArray], frame_rate: int, options: dict[str, str] | None = None
) -> None:
    """Encode `images` as H.264, with the `options` of libx264."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", frame_rate, options or {"preset": "ultrafast"})
        for index, image in enumerate(images):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width, _ = image.shape
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
