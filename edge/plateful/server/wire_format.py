"""Bounds the memory of a protobuf message before it is parsed.

An empty repeated entry takes two bytes on the wire and dozens once parsed, and protobuf's parser
has no memory limit. The format is specified at https://protobuf.dev/programming-guides/encoding/.
"""

from functools import cache
from typing import Any

from google.protobuf.message import DecodeError

from plateful import limits
from plateful.errors import BadRequest

FIELD_BYTES = 64
"""The estimated memory of one parsed field: an empty message and its slot in a growing array."""
_VARINT, _I64, _LEN, _I32 = 0, 1, 2, 5
"""The wire types of proto3, which has no groups."""
_MAX_VARINT_BITS = 70


def estimate_field_bytes(data: bytes, descriptor: Any, max_bytes: int) -> int:
    """Return the estimated memory of the parsed `data`, without the contents of `bytes` fields.

    Raise `BadRequest` as soon as it exceeds `max_bytes`, and `DecodeError` for malformed `data`.
    """
    total_bytes, offset = 0, 0
    stack = [(_get_fields(descriptor), len(data))]
    while stack:
        fields, end = stack[-1]
        if offset >= end:
            if offset > end:
                raise DecodeError("a field extends past the end of its message")
            stack.pop()
            continue
        tag, offset = _read_varint(data, offset)
        total_bytes += FIELD_BYTES
        if (wire_type := tag & 7) == _VARINT:
            offset = _read_varint(data, offset)[1]
        elif wire_type in (_I64, _I32):
            offset += 8 if wire_type == _I64 else 4
        elif wire_type == _LEN:
            length, offset = _read_varint(data, offset)
            field = fields.get(tag >> 3)
            if field and field.message_type:
                stack.append((_get_fields(field.message_type), offset + length))
            else:
                offset += length
                total_bytes += _estimate_content_bytes(field, length) if field else 0
        else:
            raise DecodeError(f"unsupported wire type {wire_type}")
        if total_bytes > max_bytes:
            raise BadRequest(
                f"the {descriptor.name} has too many entries: without its images, it would take "
                f"over {max_bytes // limits.MIB} MiB of memory; send fewer entries per request"
            )
    return total_bytes


def _estimate_content_bytes(field: Any, length: int) -> int:
    """Return the memory of a length-delimited `field` that is not a message."""
    if field.type == field.TYPE_BYTES:
        return 0
    if field.type != field.TYPE_STRING:  # Packed numbers: each may be as short as one byte.
        return length * FIELD_BYTES
    if length > limits.MAX_FIELD_BYTES:
        raise BadRequest(
            f"{field.name} has {length} bytes, over the limit of {limits.MAX_FIELD_BYTES}"
        )
    return length


@cache
def _get_fields(descriptor: Any) -> dict[int, Any]:
    return dict(descriptor.fields_by_number)


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset after it."""
    value = shift = 0
    while offset < len(data) and shift < _MAX_VARINT_BITS:
        byte = data[offset]
        value, offset, shift = value | (byte & 0x7F) << shift, offset + 1, shift + 7
        if byte < 0x80:
            return value, offset
    raise DecodeError("a varint is truncated or too long")
