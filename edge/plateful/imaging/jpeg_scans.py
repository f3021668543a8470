"""The scans of a JPEG file (ITU-T T.81, Annex B): finding their end without an EOI marker."""

import re

END_OF_IMAGE = b"\xff\xd9"
_START_OF_IMAGE = b"\xff\xd8"
_START_OF_SCAN, _SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME = 0xDA, (0xC0, 0xC1), 0xC2
_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
"""Any marker that ends entropy-coded data, so neither a stuffed byte nor a restart marker."""
_FINAL_DATA_BYTES = re.compile(rb"(?:\xff?\x00){0,2}")
"""The bytes that may still be scan data, at the start of a file's padding."""
_COEFFICIENT_COUNT = 64
_MAX_SEGMENTS = 10_000
"""A heuristic that bounds the time for a file of empty segments."""


def append_end_marker(data: bytes) -> bytes | None:
    """Return a JPEG up to the end of its last scan, and an EOI marker, if that marker is missing.

    Return None for any other `data`, including a JPEG that lacks a scan. The last scan itself may
    be incomplete, which only decoding shows.
    """
    if not data.startswith(_START_OF_IMAGE) or data.endswith(END_OF_IMAGE):
        return None
    if (start := _find_last_scan_data(data)) is None:
        return None
    marker = _MARKER.search(data, start)
    if marker and marker[0] == END_OF_IMAGE:
        return None
    # A decoder would read the padding of a preallocated file as scan data.
    end = max(len(data[: marker.start() if marker else None].rstrip(b"\x00\xff")), start)
    final_bytes = _FINAL_DATA_BYTES.match(data, end)
    return data[: final_bytes.end() if final_bytes else end] + END_OF_IMAGE


def _find_last_scan_data(jpeg: bytes) -> int | None:
    """Return the offset of the data of the scan that completes every coefficient, if any."""
    offset, is_progressive = len(_START_OF_IMAGE), False
    missing: set[tuple[int, int]] = set()  # Pairs of a component id and a coefficient index.
    for _ in range(_MAX_SEGMENTS):
        if not (marker := _MARKER.search(jpeg, offset)) or marker[0] == END_OF_IMAGE:
            break
        offset = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2], "big")
        code, payload = marker[0][1], jpeg[marker.end() + 2 : offset]
        if code in (*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME):
            is_progressive = code == _PROGRESSIVE_FRAME
            component_ids = payload[6:18:3]
            missing = {(c, index) for c in component_ids for index in range(_COEFFICIENT_COUNT)}
        elif code == _START_OF_SCAN and missing and len(payload) > 3:
            first, last, bits = payload[-3:] if is_progressive else (0, _COEFFICIENT_COUNT - 1, 0)
            if bits & 0x0F == 0:  # The scan has the least significant bit.
                missing -= {
                    (c, index) for c in payload[1:-3:2][:4] for index in range(first, last + 1)
                }
            if not missing:
                return offset
    return None


def pad_last_scan(jpeg: bytes) -> bytes:
    """Return `jpeg` with more scan data, which changes its pixels only if it was incomplete."""
    filler, end = b"\x55" * 4096, jpeg.rfind(END_OF_IMAGE)
    intervals = b"".join(bytes([0xFF, 0xD0 + index]) + filler for index in range(8))
    return jpeg[:end] + filler + intervals + jpeg[end:]
