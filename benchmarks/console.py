"""The console's latency on a device with 1,000 classes: `python -m benchmarks.console`.

Each class has one synthetic image. Durations are from the action until its result is rendered, in
headless Chromium with a phone's viewport, on the daemon's machine.
"""

import io
import sys
from collections.abc import Iterator
from itertools import cycle
from statistics import median

from playwright.sync_api import Browser, FilePayload, Page

from benchmarks import common
from benchmarks.browser import CHROMIUM_PATH, launch_chromium, launch_console
from benchmarks.timing import time_call
from plateful.imaging.synthetic_dishes import DISHES, draw_dish

CLASS_COUNT, RUN_COUNT = 1000, 5
# A timeout set in an animation frame callback fires after that frame has been painted.
_WAIT_FOR_PAINT_SCRIPT = """selector => new Promise(function pollSelector(resolve) {
    requestAnimationFrame(() =>
        document.querySelector(selector) ? setTimeout(resolve) : pollSelector(resolve));
})"""


def wait_for_paint(page: Page, selector: str) -> None:
    """Block until an element that matches `selector` has been painted."""
    page.evaluate(_WAIT_FOR_PAINT_SCRIPT, selector)


def create_phone_image(seed: int) -> FilePayload:
    """Return a synthetic 12 MP JPEG, as a file for a file input."""
    draw_dish("pizza", seed).resize((4000, 3000)).save(buffer := io.BytesIO(), "JPEG", quality=92)
    return {"name": f"{seed}.jpg", "mimeType": "image/jpeg", "buffer": buffer.getvalue()}


def measure_session(
    browser: Browser, login_url: str, run_index: int
) -> Iterator[tuple[str, float]]:
    """Yield each step's description and duration in seconds, in a new profile with no cache."""
    page = browser.new_page(viewport={"width": 390, "height": 780}, is_mobile=True)
    images = [create_phone_image(CLASS_COUNT + 6 * run_index + index) for index in range(6)]

    def run_script(script: str, selector: str) -> None:
        page.evaluate(script)
        wait_for_paint(page, selector)

    def upload_files(files: list[FilePayload], selector: str) -> None:
        page.set_input_files("input[type=file]", files)
        wait_for_paint(page, selector)

    page.goto(login_url)
    wait_for_paint(page, "form")
    last_row_selector = f".list li:nth-child({CLASS_COUNT})"
    list_seconds = time_call(run_script, "location.hash = 'classes'", last_row_selector)
    yield "Opening the list of classes", list_seconds
    thumbnail_seconds = time_call(run_script, "", ".list img[src]")
    yield "The same, until it has its first thumbnails", list_seconds + thumbnail_seconds
    page.evaluate("location.hash = 'teach'")
    page.get_by_label("Name of the dish").fill(f"new {run_index}")
    last_tile_selector = ".tile-grid li:nth-child(5) .tile"
    yield "Adding five 12 MP images", time_call(upload_files, images[:5], last_tile_selector)
    yield "Teaching them", time_call(run_script, "document.forms[0].requestSubmit()", ".assessment")
    run_script("location.hash = 'try'", ".viewer")
    yield "Trying a 12 MP image", time_call(upload_files, images[5:], ".prediction")
    page.close()


def main() -> None:
    """Print the median and the maximum duration of each step."""
    if not CHROMIUM_PATH:
        sys.exit("Install Chromium, so that `chromium` is on PATH.")
    durations_by_step: dict[str, list[float]] = {}
    with common.start_daemon() as daemon:
        dishes = zip(range(CLASS_COUNT), cycle(DISHES))
        daemon.client.learn((f"{dish} {seed}", draw_dish(dish, seed)) for seed, dish in dishes)
        with launch_console(daemon.client.target) as console, launch_chromium() as browser:
            for run_index in range(RUN_COUNT):
                for step, duration in measure_session(browser, console.login_url, run_index):
                    durations_by_step.setdefault(step, []).append(duration)
    rows = (
        (step, f"{median(durations):.2f} s", f"{max(durations):.2f} s")
        for step, durations in durations_by_step.items()
    )
    common.print_table([f"With {CLASS_COUNT:,} classes", "Median", f"Slowest of {RUN_COUNT}"], rows)


if __name__ == "__main__":
    main()
