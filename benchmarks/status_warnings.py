"""False alarms and detections of the status's warnings: `python -m benchmarks.status_warnings`.

It runs no network. The camera's images are `kiosk/SPLIT`, by default `test`, in random orders.
"""

import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median

from PIL import Image, ImageEnhance, ImageFilter

from benchmarks.common import create_temporary_directory, get_dataset_directory, print_table
from plateful.imaging.decode import decode_full_image
from plateful.services.camera_monitor import CameraMonitor
from plateful.services.decision_counts import UnknownRateMonitor

_TRIAL_COUNT = 10
_SIMULATED_DECISIONS = 100_000


def _shift_image(image: Image.Image, share: float) -> Image.Image:
    """Return a crop of `image` that is `share` of its width to the right of the usual crop."""
    left = round(share * image.width)
    return image.crop((left, 0, left + round(0.9 * image.width), image.height))


_CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "None": lambda image: _shift_image(image, 0),
    "Light halved": lambda image: ImageEnhance.Brightness(_shift_image(image, 0)).enhance(0.5),
    "Light at 15%": lambda image: ImageEnhance.Brightness(_shift_image(image, 0)).enhance(0.15),
    "Blur of 1% of the height": lambda image: _shift_image(image, 0).filter(
        ImageFilter.GaussianBlur(image.height / 100)
    ),
    "Shift of 1%": lambda image: _shift_image(image, 0.01),
    "Shift of 5%": lambda image: _shift_image(image, 0.05),
    "Shift of 10%": lambda image: _shift_image(image, 0.1),
    "Rotation by 10 degrees": lambda image: _shift_image(image.rotate(10), 0),
}


def _load_images(pattern: str, max_count: int) -> list[Image.Image]:
    paths = sorted(get_dataset_directory().glob(pattern))
    paths = paths[:: max(len(paths) // max_count, 1)]
    return [decode_full_image(path.read_bytes(), 256).image for path in paths]


def _iterate_warnings(monitor: CameraMonitor, images: Iterable[Image.Image]) -> Iterator[bool]:
    for image in images:
        monitor.analyse_image("camera", image, image.size)
        yield bool(monitor.get_warnings())


def _measure_change(name: str, images: Sequence[Image.Image]) -> tuple[object, ...]:
    """Return how often, and how soon, a change after half of `images` raises a warning."""
    before, after = list(map(_CHANGES["None"], images)), list(map(_CHANGES[name], images))
    delays, half = [], len(images) // 2
    for seed in range(_TRIAL_COUNT):
        order = random.Random(seed).sample(range(len(images)), len(images))
        sequence = [before[i] for i in order[:half]] + [after[i] for i in order[half:]]
        warnings = _iterate_warnings(CameraMonitor(create_temporary_directory()), sequence)
        delays += [next((i + 1 - half for i, is_set in enumerate(warnings) if is_set), None)]
    raised = [delay for delay in delays if delay is not None]
    return name, f"{len(raised)} of {_TRIAL_COUNT}", median(raised) if raised else ""


def _count_false_jumps(rate: float) -> int:
    """Return how often independent decisions with a constant unknown `rate` raise the warning."""
    monitor, totals, generator = UnknownRateMonitor(), Counter[str](), random.Random(0)
    alarm_count, was_set = 0, False
    for _ in range(_SIMULATED_DECISIONS):
        unknown_count = int(generator.random() < rate)
        monitor.add_decision(1, unknown_count)
        totals.update(decisions=1, items=1, unknown=unknown_count)
        is_set = bool(monitor.describe_jump(totals))
        alarm_count, was_set = alarm_count + (is_set and not was_set), is_set
    return alarm_count


def main(split: str = "test") -> None:
    """Print the tables."""
    images = _load_images(f"kiosk/{split}/*.jpg", 100)
    rows = (_measure_change(name, images) for name in _CHANGES)
    print_table(["Change", "Trials with a warning", "Median samples until it"], rows)
    photo_split = "train" if split == "teach" else split
    patterns = [f"{name}/{split}/*.jpg" for name in ("plates", "trays", "cafeteria", "coolers")]
    counts = {
        pattern: list(_iterate_warnings(CameraMonitor(create_temporary_directory()), photos))
        for pattern in (*patterns, f"grocery/{photo_split}/*/*")
        if (photos := _load_images(pattern, 200))
    }
    print_table(
        ["Photos", "Count", "With a warning"], ((p, len(w), sum(w)) for p, w in counts.items())
    )
    print_table(
        ["Unknown rate", f"False jumps in {_SIMULATED_DECISIONS:,} decisions"],
        ((f"{rate:.0%}", _count_false_jumps(rate)) for rate in (0.05, 0.2, 0.4)),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
