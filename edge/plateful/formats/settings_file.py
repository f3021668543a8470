"""Reading of a TOML settings file that a person typed or pasted.

No error quotes a line, since a value can contain a password.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from plateful.errors import BadInput, BadSettings
from plateful.formats.text import decode_text

MAX_SETTINGS_BYTES = 1 << 20
"""A heuristic that rejects a file passed by mistake."""
_STRING_OR_COMMENT = r""""(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*"""
_PASTED_SPACE = r"[\xa0\u2000-\u200b\u202f\u3000\ufeff]"
_CODE_FENCE = r"(?m)^[ \t]*```\w*[ \t]*$"
_SYNTAX_HINTS = {
    r"^\s*(;|//)": "a comment starts with #",
    r"[\u2018-\u201e\xab\xbb]": 'use straight quotes ("), not typographic ones',
    r"^\s*[\w-]+\s*[:\uff1d]|^[^=\[]*$": "write each setting as KEY = VALUE",
    r"^\s*[\w-]+\s+[\w-]+": "a key has no spaces; join its words with _",
    r"=\s*(#|$)": "the value is missing; set one, or remove the line",
    r"\"[^\"]*\\": "write a value that has backslashes in single quotes",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r"=\s*[0-9][0-9 ,.']*[A-Za-z]*\s*(#|$)": (
        "write a number with no unit, leading zero, comma or space, and text in quotes"
    ),
    r"=\s*\[?\s*[^\s\"'\[]": 'write text in quotes, as in KEY = "text"',
    r"=\s*[\"'].*[\"']\s*,\s*[\"']": 'write a list in brackets, as in KEY = ["a", "b"]',
}
"""The advice for a line that is not valid TOML, by the first pattern that it matches."""


def read_settings(path: Path, table_names: Collection[str]) -> list[tuple[str, Any]]:
    """Return the keys and values in the file at `path`, or raise `BadSettings`.

    The keys of a table in `table_names`, such as `[serve]`, count as top-level keys.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SETTINGS_BYTES + 1)
        if len(data) > MAX_SETTINGS_BYTES:
            raise BadInput(f"it is too large: over {MAX_SETTINGS_BYTES:,} bytes")
        text = _normalize_layout(decode_text(data))
        if not text.strip():  # The defaults would select a different, empty data directory.
            raise BadInput("it is empty")
        return list(_flatten_tables(_parse_toml(text), table_names))
    except (OSError, BadInput) as error:
        raise BadSettings(f"{path}: {error}") from None


def _normalize_layout(text: str) -> str:
    """Return `text` with LF line ends, no Markdown fence, and ASCII spaces outside strings."""
    text = re.sub(_CODE_FENCE, "", re.sub(r"\r\n?", "\n", text))
    return re.sub(f"({_STRING_OR_COMMENT})|{_PASTED_SPACE}", lambda match: match[1] or " ", text)


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        return msgspec.toml.decode(text + "\n", type=dict[str, Any])
    except RecursionError:
        raise BadInput("its lists or tables are nested too deeply") from None
    except msgspec.DecodeError as error:
        message = str(error)
    position = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(position[1]) - 1][:1000] if position else "="
    if "overwrite" in message:
        raise BadInput(f"{message}: {line.partition('=')[0].strip()} is set twice")
    hints = (hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, line))
    raise BadInput(f"{message}: {next(hints, 'this is not valid TOML')}" if position else message)


def _flatten_tables(
    table: dict[str, Any], table_names: Collection[str]
) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and key.lower() in table_names:
            yield from _flatten_tables(value, table_names)
        else:
            yield key, value
