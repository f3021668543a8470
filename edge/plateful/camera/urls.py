"""URLs that may contain secrets. A password can be in the user information, path or query."""

import re
from urllib.parse import SplitResult, urlsplit

from plateful.errors import BadRequest

_URL_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*://)(?:.*@)?([^/?#]*).*", re.DOTALL)


def redact_urls(text: str) -> str:
    """Return `text` up to its first URL, of which only the scheme, host and port remain.

    >>> redact_urls("--mqtt=mqtt://kiosk:p@ss/word@broker:1883/?token=1")
    '--mqtt=mqtt://broker:1883'
    """
    return _URL_PATTERN.sub(r"\1\2", text)


def parse_url(url: str, schemes: tuple[str, ...], parameter_name: str) -> SplitResult:
    """Return the parts of `url`, or raise `BadRequest` with a message that does not quote it."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in schemes and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[^!-~]", url):
        raise BadRequest(
            f"expected {parameter_name} as SCHEME://[USER:PASSWORD@]HOST[:PORT][/PATH] with the "
            f"scheme {' or '.join(schemes)}. Percent-encode spaces and other special characters: "
            "in a password, # is %23, / is %2F and ? is %3F"
        )
    return parts
