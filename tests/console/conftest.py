"""Fixtures that start a console and a browser."""

import pytest
from console_helpers import DEVICE_PROFILES, TIMEOUT_MS, remove_fragment
from playwright.sync_api import expect

from benchmarks.browser import CHROMIUM_PATH, launch_chromium, launch_console
from plateful.imaging.synthetic_dishes import draw_dish
from support.helpers import encode_image

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def console(shared_client):
    """Yield a console process that is connected to the module's daemon."""
    with launch_console(shared_client.target) as process:
        yield process


# Playwright occupies the thread's event loop, so it must not outlive the module.
@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Yield a Chromium whose fake camera shows a salad."""
    if not CHROMIUM_PATH:
        pytest.skip("requires chromium on PATH")
    video_path = tmp_path_factory.mktemp("camera") / "salad.mjpeg"
    video_path.write_bytes(encode_image(draw_dish("salad", 70)))
    with launch_chromium(
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-video-capture={video_path}",
        "--use-fake-ui-for-media-stream",
    ) as chromium:
        yield chromium


@pytest.fixture
def open_page(browser, console):
    """Yield a function that logs in, in a new browser context, and returns the page at `route`.

    An uncaught script error, a CSP violation or a cross-origin request fails the test. A test taps
    faster than a person, so the page detects no double tap unless `detects_double_taps` is set.
    """
    contexts, violations = [], []

    def open_route(
        route="teach", device="phone", login_url=console.login_url, detects_double_taps=False
    ):
        context = browser.new_context(**DEVICE_PROFILES[device], ignore_https_errors=True)
        contexts.append(context)
        context.set_default_timeout(TIMEOUT_MS)
        if not detects_double_taps:  # A click with no count is taken for the keyboard's.
            context.add_init_script(
                "Object.defineProperty(UIEvent.prototype, 'detail', {value: 0})"
            )
        page, base_url = context.new_page(), remove_fragment(login_url)
        page.on("pageerror", lambda error: violations.append(error))
        page.on(
            "console", lambda entry: "Security Policy" in entry.text and violations.append(entry)
        )
        page.on(
            "request", lambda request: base_url in request.url or violations.append(request.url)
        )
        page.goto(login_url)
        page.locator("main :is(h1, h2)").first.wait_for()
        if route != "teach":
            page.goto(f"{base_url}#{route}")
            expect(page.get_by_role("heading", name="Teach a dish")).to_be_hidden()
        return page

    yield open_route
    for context in contexts:
        context.close()
    assert not violations
