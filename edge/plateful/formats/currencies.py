"""Parsing of currency codes and symbols into the ISO 4217 currencies that they can denote."""

import functools
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

from babel import Locale, UnknownLocaleError, numbers

from plateful.errors import BadTable

_ISO_CODES = """
    AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN
    BZD CAD CDF CHF CLP CNY COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS
    GIP GMD GNF GTQ GYD HKD HNL HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW KRW
    KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MYR MZN NAD
    NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG SEK SGD
    SHP SLE SOS SRD SSP STN SVC SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD UYU UZS VED
    VES VND VUV WST XAF XCD XCG XOF XPF YER ZAR ZMW ZWG
"""
"""The circulating currencies of ISO 4217."""
_DOLLAR_CODES = """
    ARS AUD BBD BMD BND BRL BSD BZD CAD CLP COP CUP CVE DOP FJD GYD HKD JMD KYD LRD MOP MXN NAD NIO
    NZD SBD SGD SRD TOP TTD TWD USD UYU WST XCD
"""
"""The currencies whose symbol is or contains a dollar sign."""
_CODES_BY_SYMBOL = {code: code for code in _ISO_CODES.split()} | {
    "€": "EUR",
    "£": "GBP",
    "₹": "INR",
    "₩": "KRW",
    "₺": "TRY",
    "₽": "RUB",
    "₪": "ILS",
    "NIS": "ILS",
    "฿": "THB",
    "RM": "MYR",
    "RMB": "CNY",
    "ZŁ": "PLN",
    "KČ": "CZK",
    "US$": "USD",
    "A$": "AUD",
    "AU$": "AUD",
    "CA$": "CAD",
    "HK$": "HKD",
    "MX$": "MXN",
    "NT$": "TWD",
    "NTD": "TWD",
    "NZ$": "NZD",
    "R$": "BRL",
    "S$": "SGD",
    "SG$": "SGD",
    "C$": "CAD NIO",
    "¥": "CNY JPY",
    "元": "CNY TWD",
    "円": "JPY",
    "KR": "DKK ISK NOK SEK",
    "DKR": "DKK",
    "NKR": "NOK",
    "SKR": "SEK",
    "FR": "CHF XAF XOF XPF",
    "SFR": "CHF",
    "FRANKEN": "CHF",
    "EURO": "EUR",
    "EUROS": "EUR",
    "POUNDS": "EGP GBP",
    "DOLLAR": _DOLLAR_CODES,
    "DOLLARS": _DOLLAR_CODES,
    "YEN": "JPY",
    "ZL": "PLN",
    "FT": "HUF",
    "LEI": "MDL RON",
    "TL": "TRY",
    "₴": "UAH",
    "ГРН": "UAH",
    "РУБ": "BYN RUB",
    "₫": "VND",
    "₱": "PHP",
}
"""Upper-case codes and symbols, each with the codes that it can denote."""
_ORDINARY_WORDS = re.compile(r"all|cup|top|try|pen|All|Bob|Cup|Gel|Mad|Pen|Ron|Top|Try")
"""Words beside a price, as in `Price (per cup)`, that are ISO 4217 codes in upper case."""


@dataclass(frozen=True)
class CurrencySymbol:
    """A code or a symbol as it was written, and the currencies that it can denote."""

    text: str
    codes: frozenset[str]


def find_symbol(text: str) -> CurrencySymbol | None:
    """Return the code or symbol that `text` is, in any case, or None."""
    key = unicodedata.normalize("NFKC", text).upper().removesuffix(".")
    default = _DOLLAR_CODES if re.fullmatch(r"[A-Z]{0,2}\$", key) else ""
    codes = _CODES_BY_SYMBOL.get(key, default).split()
    return CurrencySymbol(text, frozenset(codes)) if codes else None


def find_unit_symbol(text: str) -> CurrencySymbol | None:
    """Return `find_symbol`'s result for a word beside a price, unless it is an ordinary word."""
    return None if _ORDINARY_WORDS.fullmatch(text) else find_symbol(text)


def parse_symbol(text: str) -> CurrencySymbol:
    """Return `find_symbol`'s result, or raise `BadTable`."""
    if symbol := find_symbol(text):
        return symbol
    raise BadTable(f"the currency {text[:30]!r} is not an ISO 4217 code such as EUR")


def find_heading_symbols(heading: str) -> list[CurrencySymbol]:
    """Return the currencies in a heading such as `Price (EUR, net)` or `Price €`."""
    words = re.findall(r"\b[A-Z]{1,2}\$|[^\W\d_]+|\S", unicodedata.normalize("NFKC", heading))
    return list(filter(None, map(find_unit_symbol, words)))


def is_group_separator(separator: str, codes: Collection[str]) -> bool:
    """Return whether `separator`, before three digits, groups thousands in all currencies `codes`.

    A point does so only without a minor unit, since databases write 12.5 as `12.500`.
    """
    precisions = (0, 2) if separator == "," else (0,)
    return bool(codes) and all(
        _get_group_symbol(code) == separator and numbers.get_currency_precision(code) in precisions
        for code in codes
    )


@functools.cache
def _get_group_symbol(code: str) -> str:
    """Return the thousands separator in the country of currency `code`, or "" if it has none."""
    if code.startswith(("EU", "X")):  # Any other code starts with its country's (ISO 4217).
        return ""
    try:
        return numbers.get_group_symbol(Locale.parse(f"und_{code[:2]}"))
    except (UnknownLocaleError, ValueError):
        return ""


class CurrencyResolver:
    """Checks that all the prices of one request can be in one currency."""

    def __init__(self, device_currency: str) -> None:
        self._device_currency = device_currency
        self._seen_symbols: dict[CurrencySymbol, None] = {}

    def find_codes(self, symbols: list[CurrencySymbol]) -> frozenset[str]:
        """Return the currencies that a price with `symbols` can be in; none if that is unknown."""
        code_sets = [symbol.codes for symbol in symbols]
        if self._device_currency:
            code_sets.append(frozenset([self._device_currency]))
        return frozenset.intersection(*code_sets) if code_sets else frozenset()

    def resolve_symbols(self, symbols: list[CurrencySymbol]) -> str:
        """Return the code that one class's `symbols` state, or "" if none is unambiguous.

        Raise `BadTable` if one contradicts an earlier symbol. The daemon compares a code with the
        device's currency; it never gets an ambiguous symbol, so that is compared here.
        """
        for symbol in symbols:
            for other in self._seen_symbols:
                if symbol.codes.isdisjoint(other.codes):
                    raise BadTable(
                        f"{symbol.text!r} and {other.text!r} are different currencies, "
                        "and a device has only one"
                    )
            self._seen_symbols[symbol] = None
        for symbol in symbols:
            if len(symbol.codes) == 1:
                return min(symbol.codes)
        for symbol in symbols:
            if self._device_currency and self._device_currency not in symbol.codes:
                raise BadTable(
                    f"{symbol.text!r} cannot be the device's currency, {self._device_currency}"
                )
        return ""
