"""Parsing of an XML file in its declared encoding."""

import re
import sys
from xml.etree import ElementTree

from plateful.formats.annotations.entries import decode_document
from plateful.formats.xlsx import check_no_dtd

_DECLARED_ENCODING = re.compile(
    rb"""\s*<\?xml[^>]{0,100}encoding\s*=\s*["'](?!utf-?(?:16|32))([\w.:-]+)""", re.IGNORECASE
)
"""A declaration that is readable as ASCII and claims UTF-16 is wrong, as .NET writes it."""
_SUPERSET_BY_ENCODING = {
    "iso-8859-1": "cp1252",
    "gb2312": "gb18030",
    "shift_jis": "cp932",
    "euc-kr": "cp949",
}
"""What Windows programs write under these names, as in the WHATWG Encoding Standard."""


def parse_xml(data: bytes) -> ElementTree.Element:
    """Return the root element of `data`, with every tag in lower case and without namespace."""
    declaration = _DECLARED_ENCODING.match(data)
    encoding = declaration[1].decode().lower() if declaration else "utf-8"
    text = decode_document(data, _SUPERSET_BY_ENCODING.get(encoding, encoding))
    check_no_dtd(text.encode(errors="replace"))
    root = ElementTree.fromstring(text.strip())
    for element in root.iter():
        element.tag = sys.intern(element.tag.rpartition("}")[2].lower())
    return root


def get_text(element: ElementTree.Element, path: str) -> str:
    """Return the stripped text at `path` below `element`, or "" if there is none."""
    return element.findtext(path, "").strip()
