"""Helpers that drive the console's pages and its HTTP API."""

import http.client
import json
import ssl
from contextlib import closing
from urllib.parse import urlsplit

from playwright.sync_api import expect

# The same 90 s that kit.py allows for a loaded machine.
TIMEOUT_MS = 90_000
# Browser context options on either side of the 900 px breakpoint in base.css.
DEVICE_PROFILES = {
    "phone": {"viewport": {"width": 340, "height": 700}, "is_mobile": True, "has_touch": True},
    "desktop": {"viewport": {"width": 1280, "height": 800}},
}
# Bounds the search for an element that is not in the tab order.
MAX_TAB_PRESSES = 60


def send_request(console, path, body=b"", method="POST", ca_path=None, **headers):
    """Return the console's response, with its content in the attribute `body`.

    The request has the session token unless `headers` overrides it, and uses TLS if `ca_path` is
    set. A dict `body` is sent as JSON.
    """
    url = urlsplit(console.login_url)
    headers = {"Authorization": f"Bearer {url.fragment.removeprefix('token=')}"} | headers
    if ca_path:
        context = ssl.create_default_context(cafile=ca_path)
        connection = http.client.HTTPSConnection("127.0.0.1", url.port, context=context)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", url.port)
    with closing(connection):
        connection.request(method, path, json.dumps(body) if type(body) is dict else body, headers)
        response = connection.getresponse()
        response.body = response.read()
        return response


def remove_fragment(url):
    """Return `url` without its fragment, which contains the route or the token."""
    return url.partition("#")[0]


def get_button(page, name):
    """Return the locator of the button whose accessible name is exactly `name`."""
    return page.get_by_role("button", name=name, exact=True)


def click_dialog_button(page, name):
    get_button(page.get_by_role("dialog"), name).click()


def upload_images(page, *encoded_images):
    """Select `encoded_images` in the page's file input, as files named image1, image2 and so on."""
    files = [
        {"name": f"image{number}", "mimeType": "application/octet-stream", "buffer": content}
        for number, content in enumerate(encoded_images, 1)
    ]
    page.set_input_files("input[type=file]", files)


def wait_for_change(page, expected_text):
    """Wait for a success toast that contains `expected_text`, and for the next page to render."""
    expect(page.locator("#toast .success")).to_contain_text(expected_text)
    expect(page.locator("main[aria-busy], dialog[open]")).to_have_count(0)


def has_horizontal_overflow(page):
    """Return whether the document is wider than the viewport."""
    return page.evaluate("document.documentElement.scrollWidth") > page.viewport_size["width"]


def focus_by_keyboard(page, locator):
    """Press Tab until `locator` has focus."""
    locator.wait_for()
    for _ in range(MAX_TAB_PRESSES):
        if locator.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"{locator} has no focus after {MAX_TAB_PRESSES} presses of Tab")


def activate_by_keyboard(page, locator, key="Enter"):
    """Focus `locator` with Tab, and press `key`."""
    focus_by_keyboard(page, locator)
    page.keyboard.press(key)
