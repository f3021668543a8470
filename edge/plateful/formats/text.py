"""Decoding of users' text files."""

import chardet

from plateful.errors import BadInput

_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = (
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1258))),
    *("gb18030", "big5", "mac-roman"),
)
"""What Windows and macOS programs save. Among all of its encodings, chardet reads most short
Windows-1252 price lists with a euro sign as DOS Hebrew."""


def detect_encoding(data: bytes) -> str:
    """Return the name of the encoding of `data`, or raise `BadInput` if it is not text."""
    encoding = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_UNICODE_ENCODINGS + _CODE_PAGES
    )["encoding"]
    if encoding is None:
        raise BadInput("it is not text: it has binary data, such as NUL bytes")
    return encoding


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Return `data` decoded with `encoding`, by default the detected one, or raise `BadInput`."""
    encoding = encoding or detect_encoding(data)
    try:
        return data.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except LookupError:
        raise BadInput(f"{encoding!r} is not a text encoding such as utf-8 or cp1252") from None
    except UnicodeError as error:
        raise BadInput(f"it is not valid {encoding}: {error}") from None
