"""Error capture for the sections of a report that may fail without aborting the others."""

from collections.abc import Callable
from typing import TypeVar

from plateful.errors import BadRequest, PlatefulError

T = TypeVar("T")


def capture_error[T](function: Callable[..., T], *arguments: object) -> T | str:
    """Return `function(*arguments)`, or the error message if it raises any exception."""
    try:
        return function(*arguments)
    except PlatefulError as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def unwrap_result[T](result: T | str) -> T:
    """Return the value of a `capture_error` result, or raise its message as `BadRequest`."""
    if isinstance(result, str):
        raise BadRequest(result)
    return result
