"""Helpers that delay a page's API requests, and lose their responses."""

from support.helpers import wait_until


def hold_next_request(page, route_name):
    """Return a list that gets the next request to `route_name`, which waits for `continue_()`."""
    held_requests = []
    page.route(
        f"**/api/{route_name}",
        lambda route: route.fallback() if held_requests else held_requests.append(route),
    )
    return held_requests


def wait_for_held_request(page, held_requests):
    """Return the request that `hold_next_request` holds, once the page has sent it."""
    # Playwright dispatches events only during one of its calls.
    return wait_until(lambda: page.wait_for_timeout(10) or held_requests)[0]


def lose_next_response(page, route_name):
    """Let the console handle the next request to `route_name`, and then reset the connection."""

    def drop_response(route):
        route.fetch()
        route.abort("connectionreset")

    page.route(f"**/api/{route_name}", drop_response, times=1)
