"""Decision ids, and the records that the decision log and its statistics share."""

import hashlib
import random
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from plateful import limits
from plateful.errors import BadRequest

DECISION_ID_PATTERN = re.compile(r"([0-9a-f]{24})(?:-[0-9]{1,9})?")
"""The suffix numbers the later frames of a stream's decision."""
MAX_RUN_MICROSECONDS = 60_000_000
"""The longest run of frames that is one decision. It bounds the index scan of a search by time."""
_PRICE_PATTERN = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,6})?")
_id_generator = random.Random()
"""Seeded by the kernel. `os.urandom` would release the GIL on the request path."""


@dataclass(frozen=True)
class DecisionLogOptions:
    """The retention limits of the decision log."""

    max_days: int = limits.DEFAULT_DECISION_DAYS
    max_bytes: int = limits.DEFAULT_DECISION_LOG_BYTES
    image_days: int = 0
    """0 retains no images."""


class CountKey(NamedTuple):
    """Identifies one daily count. These values are stored."""

    date: str
    class_id: str
    """Empty for a count of the whole device."""
    kind: str
    target_id: str = ""
    """For the kind "corrected": the new class, or empty for background."""


def generate_decision_id(time_microseconds: int) -> str:
    """Return a unique id. It starts with the time, so that inserts touch few index pages."""
    return f"{time_microseconds // 1000 % 16**11:011x}{_id_generator.getrandbits(52):013x}"


def derive_decision_id(request_id: str) -> str:
    """Return the id of the decision of an idempotent request, which is the same for a retry."""
    return hashlib.sha256(request_id.encode()).hexdigest()[:24]


def parse_decision_id(decision_id: str) -> str:
    """Return `decision_id` without its frame number, or raise `BadRequest`."""
    if not (match := DECISION_ID_PATTERN.fullmatch(decision_id.strip().lower())):
        raise BadRequest(f"decision_id={decision_id[:50]!r} is not the decision_id of a response")
    return match[1]


def normalize_price(price: str) -> str:
    """Return a form of `price` that is equal for equal amounts, or raise `BadRequest`."""
    if not _PRICE_PATTERN.fullmatch(price):
        raise BadRequest(f"the price {price[:30]!r} is not a number such as 3.50")
    return f"{Decimal(price).normalize():f}"
