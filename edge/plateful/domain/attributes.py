"""The attributes of a class: SKU, barcodes, price, energy, allergens and custom fields."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from plateful import limits
from plateful.errors import BadRequest
from plateful.v1 import common_pb2

STANDARD_FIELDS = (
    "sku",
    "price",
    "kcal",
    "allergens",
    "currency",
    "pinned_price",
    "description",
    "barcodes",
    "by_name",
)
PRICE_FIELDS = ("price", "pinned_price")
CUSTOM_PREFIX = "custom."
ALL_FIELDS = "*"
"""The field mask that replaces every attribute (AIP-134)."""

FieldValues = dict[str, Any]
"""JSON values by field name, as they are stored. A field that is not set is absent or None."""


class _Fingerprint(msgspec.Struct):
    """Attributes as stored request fingerprints hash them. Its encoding must not change."""

    sku: str
    price: str
    kcal: float | None
    allergens: tuple[str, ...]
    custom: dict[str, str]
    other: dict[str, Any] | msgspec.UnsetType


@dataclass(frozen=True)
class Attributes:
    """A class's validated attributes. The field names are proto fields and keys of a pack."""

    sku: str = ""
    price: str = ""
    """A decimal string, which avoids floating-point rounding."""
    kcal: float | None = None
    allergens: tuple[str, ...] = ()
    custom: dict[str, str] = field(default_factory=dict)
    no_allergens: bool = False
    """Whether empty `allergens` means that there are none, and not that they are not stated."""
    currency: str = ""
    """The ISO 4217 code of both prices, or empty if it is unspecified."""
    pinned_price: str = ""
    """This site's own price, which is charged in place of `price` and is never exported."""
    description: str = ""
    barcodes: tuple[str, ...] = ()
    by_name: bool = False
    """Whether the class is recognised from its label and description."""

    def __post_init__(self) -> None:
        for price in filter(None, (self.price, self.pinned_price)):
            if not re.fullmatch(r"-?[0-9]{1,12}(\.[0-9]{1,6})?", price):
                raise BadRequest(f"the price {price[:30]!r} is not a number such as 3.50")
        if self.currency and not re.fullmatch("[A-Z]{3}", self.currency):
            raise BadRequest(f"currency={self.currency[:30]!r} is not an ISO 4217 code such as EUR")
        if self.kcal is not None and not 0 <= self.kcal < math.inf:
            raise BadRequest(f"expected a finite kcal >= 0, got kcal={self.kcal}")
        if self.no_allergens and self.allergens:
            raise BadRequest(f"no_allergens contradicts the allergen {self.allergens[0][:30]!r}")
        for barcode in self.barcodes:
            if not is_valid_gtin(barcode):
                raise BadRequest(
                    f"the barcode {barcode[:30]!r} is not a GTIN: expected 8, 12, 13 or 14 digits "
                    "that end in their check digit"
                )
        size = len(msgspec.json.encode({name: v for name, v in vars(self).items() if v}))
        if size > limits.MAX_ATTRIBUTES_BYTES:
            raise BadRequest(
                f"a class's attributes take {size} bytes, "
                f"over the limit of {limits.MAX_ATTRIBUTES_BYTES}"
            )

    @classmethod
    def from_message(cls, message: common_pb2.Attributes) -> "Attributes":
        """Return the attributes in the protobuf `message`."""
        return cls(
            message.sku,
            message.price,
            message.kcal if message.HasField("kcal") else None,
            tuple(message.allergens),
            dict(sorted(message.custom.items())),
            message.no_allergens,
            message.currency.upper(),
            message.pinned_price,
            message.description,
            tuple(message.barcodes),
            message.by_name,
        )

    def to_message(self) -> common_pb2.Attributes:
        """Return the attributes as a protobuf message."""
        return common_pb2.Attributes(**vars(self))

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "Attributes":
        """Return the attributes whose `to_values` is `values`."""
        standard: dict[str, Any] = {}
        custom = {}
        for name, value in sorted(values.items()):
            if value is not None and name.startswith(CUSTOM_PREFIX):
                custom[name.removeprefix(CUSTOM_PREFIX)] = value
            elif value is not None:
                standard[name] = tuple(value) if isinstance(value, list) else value
        return cls(**standard, custom=custom, no_allergens=standard.get("allergens") == ())

    def to_values(self) -> FieldValues:
        """Return the fields that are set. "No allergens" is an empty list."""
        values = {name: getattr(self, name) for name in STANDARD_FIELDS}
        values["by_name"] = self.by_name or None
        values |= {CUSTOM_PREFIX + key: value for key, value in self.custom.items()}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value not in ("", (), None) or (name == "allergens" and self.no_allergens)
        }

    def to_fingerprint(self) -> object:
        """Return the value that a request's fingerprint hashes."""
        other = {
            k: v for k, v in vars(self).items() if v and k not in _Fingerprint.__struct_fields__
        }
        return _Fingerprint(
            self.sku, self.price, self.kcal, self.allergens, self.custom, other or msgspec.UNSET
        )

    def resolve_price(self) -> "Attributes":
        """Return the attributes as a kiosk sees them, with `price` as the one to charge."""
        return (
            replace(self, price=self.pinned_price, pinned_price="") if self.pinned_price else self
        )

    def update_fields(self, source: "Attributes", fields: Sequence[str]) -> "Attributes":
        """Return a copy with `fields` set or cleared as in `source`, following AIP-134.

        Empty `fields` selects those that `source` sets. A price brings its currency with it.
        """
        if ALL_FIELDS in fields:  # Replacing a class's prices must not stop its recognition.
            keeps_name = self.by_name and "by_name" not in fields
            return replace(source, by_name=source.by_name or keeps_name)
        values, source_values = self.to_values(), source.to_values()
        selected_fields = fields or list(source_values)
        for name in selected_fields:
            if name == "no_allergens":  # Unset, it withdraws that statement but no allergen.
                if not (source.no_allergens or self.no_allergens):
                    continue
                name = "allergens"
            if name not in STANDARD_FIELDS and not name.startswith(CUSTOM_PREFIX):
                raise BadRequest(
                    f"the field {name[:30]!r} is not one of {', '.join(STANDARD_FIELDS)} "
                    f"or {CUSTOM_PREFIX}KEY"
                )
            values[name] = source_values.get(name)
            if name in PRICE_FIELDS and values[name] and source.currency:
                values["currency"] = source.currency
        kept_prices = [n for n in PRICE_FIELDS if values.get(n) and n not in selected_fields]
        is_currency_replaced = self.currency and source.currency not in ("", self.currency)
        is_price_set = any(values.get(n) for n in PRICE_FIELDS if n in selected_fields)
        if kept_prices and is_currency_replaced and is_price_set:
            raise BadRequest(
                f"the class's {kept_prices[0]} is in {self.currency}, so its other price cannot be "
                f"in {source.currency}; change both in one request"
            )
        had_price = self.price or self.pinned_price
        if had_price and not (values.get("price") or values.get("pinned_price") or source.currency):
            values["currency"] = None
        return self.from_values(values)

    def combine(self, other: "Attributes") -> "Attributes":
        """Return the union of the allergens and barcodes; other fields are `other`'s if unset."""
        values, other_values = self.to_values(), other.to_values()
        for name in {"allergens", "barcodes"} & values.keys() & other_values.keys():
            unique: dict[str, str] = {}
            for entry in values[name] + other_values[name]:
                key = normalize_gtin(entry) if name == "barcodes" else entry.casefold()
                unique.setdefault(key, entry)
            values[name] = list(unique.values())
        return self.from_values(other_values | values)

    def find_differences(self, other: "Attributes") -> dict[str, tuple[Any, Any]]:
        """Return this value and `other`'s, for each field that both set differently."""
        values, other_values = self.to_values(), other.to_values()
        return {
            name: (value, other_values[name])
            for name, value in values.items()
            if other_values.get(name, value) != value
        }


def is_valid_gtin(text: str) -> bool:
    """Return whether `text` is a GTIN with a correct check digit (GS1 General Specifications)."""
    if not re.fullmatch(r"[0-9]{8}|[0-9]{12,14}", text):
        return False
    return (sum(map(int, text[::-2])) + 3 * sum(map(int, text[-2::-2]))) % 10 == 0


def normalize_gtin(barcode: str) -> str:
    """Return `barcode` as 14 digits. A GTIN is the same with leading zeros (GS1)."""
    return barcode.zfill(14)


def format_value(value: Any) -> str:
    """Return a field's value as text for people. None, an unset field, gives an empty string."""
    if value is True:
        return "yes"
    if isinstance(value, list):
        return ", ".join(value) or "none"
    return f"{value:.15g}" if isinstance(value, float) else "" if value is None else str(value)
