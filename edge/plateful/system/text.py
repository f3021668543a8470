"""Escaping of users' text for logs and terminals."""

_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}
"""Unicode's C0 and C1 control characters, and DEL."""


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, which prevents log and ANSI injection."""
    return text.translate(_CONTROL_ESCAPES)
