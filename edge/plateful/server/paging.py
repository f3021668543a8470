"""Pagination of the list methods (AIP-158)."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from plateful import limits
from plateful.domain.catalog import ClassRecord
from plateful.errors import BadRequest
from plateful.server.messages import truncate_to_bytes

T = TypeVar("T")
M = TypeVar("M", bound=Message)
_MAX_PAGE_TOKEN_DIGITS = 10
"""A numeric page token is an id, which is a uint32."""


class PagedRequest(Protocol):
    """A request message with the pagination fields."""

    page_size: int
    page_token: str


def get_page_size(request: PagedRequest) -> int:
    """Return the most items that the response may have."""
    return min(request.page_size or limits.MAX_PAGE_SIZE, limits.MAX_PAGE_SIZE)


def parse_page_token(request: PagedRequest) -> int:
    """Return the id in the request's page token, or 0 for the first page."""
    token = request.page_token
    if token and not (token.isdecimal() and len(token) <= _MAX_PAGE_TOKEN_DIGITS):
        raise BadRequest(f"page_token={token[:30]!r} is not from a previous response")
    return int(token or 0)


def get_page(
    request: PagedRequest,
    remaining: Sequence[T],
    build_message: Callable[[T], M],
    get_token: Callable[[T], str],
) -> tuple[list[M], str]:
    """Return the messages of the first items that fit, and the last one's token if more follow."""
    page = truncate_to_bytes(map(build_message, remaining[: get_page_size(request)]))
    return page, get_token(remaining[len(page) - 1]) if len(remaining) > len(page) else ""


def get_class_page(
    request: PagedRequest, records: Sequence[ClassRecord], build_message: Callable[[ClassRecord], M]
) -> tuple[list[M], str]:
    """Return `get_page` of the `records` after the page token. They are ordered by key."""
    remaining = [record for record in records if record.key > request.page_token]
    return get_page(request, remaining, build_message, attrgetter("key"))
