"""Check UTF-8 as strictly as Python's decoder does, without the GIL."""

import numpy as np

from .chars import byte_at
from .intrinsics import WINDOW, between, bit_length, equal
from .jit import helper, inline, is_small_work, kernel
from .ragged import Array, Ragged


def invalid_rows(texts: Ragged) -> Array:
    """Return which rows `bytes.decode` would refuse."""
    if is_small_work(_invalid_rows, len(texts.values)):
        return np.array([row.decode(errors="ignore").encode() != row for row in texts.to_bytes()], np.bool_)
    invalid = np.empty(len(texts), np.bool_)
    _invalid_rows(texts.values, texts.offsets, invalid)
    return invalid


def first_invalid(text: bytes | bytearray) -> int | None:
    """Return where `bytes.decode` would fail, or None. For valid text this takes a tenth of its time."""
    if text.isascii():
        return None
    if not is_small_work(_is_valid, len(text)) and _is_valid(np.frombuffer(bytes(text), np.uint8)):
        return None
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


@inline
def _valid_bytes(text: Array, at: int) -> int:
    """Return how far a window is valid, which is up to its last character; 0 if it holds a fault."""
    tails = between(text, at, 0x80, 0xBF)
    expected = between(text, at, 0xC0, 0xFF) << 1 | between(text, at, 0xE0, 0xFF) << 2
    expected |= between(text, at, 0xF0, 0xFF) << 3
    faults = expected ^ tails | between(text, at, 0xC0, 0xC1) | between(text, at, 0xF5, 0xFF)
    under_90 = between(text, at, 0x80, 0x8F)
    under_a0 = between(text, at, 0x80, 0x9F)
    faults |= equal(text, at, 0xE0) << 1 & under_a0 | equal(text, at, 0xED) << 1 & ~under_a0
    faults |= equal(text, at, 0xF0) << 1 & under_90 | equal(text, at, 0xF4) << 1 & ~under_90
    return 0 if faults else bit_length(~tails) - 1


@helper
def is_utf8(text: Array, at: int, end: int) -> bool:
    """Say whether `text[at:end]` is valid, a window at a time and then a character at a time."""
    while at + WINDOW <= end:
        valid = _valid_bytes(text, at) if between(text, at, 0x80, 0xFF) else WINDOW
        if not valid:
            return False
        at += valid
    while at < end:
        lead = byte_at(text, at)
        if lead < 0x80:
            at += 1
            continue
        size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
        if not 0xC2 <= lead <= 0xF4 or at + size > end:
            return False
        # The second byte's range rules out overlong forms, surrogates and code points past U+10FFFF.
        low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
        high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
        if not low <= byte_at(text, at + 1) <= high:
            return False
        if byte_at(text, at + size - 1) & 0xC0 != 0x80 or (size == 4 and byte_at(text, at + 2) & 0xC0 != 0x80):
            return False
        at += size
    return True


@kernel
def _is_valid(text: Array) -> bool:
    return is_utf8(text, 0, len(text))


@kernel
def _invalid_rows(text: Array, offsets: Array, invalid: Array) -> None:
    """Short rows are much quicker to check together. In valid text, a row is valid if it cuts no character."""
    is_valid_together = is_utf8(text, offsets[0], offsets[-1])
    for row in range(len(invalid)):
        start = offsets[row]
        end = offsets[row + 1]
        is_whole = end < len(text) and byte_at(text, start) & 0xC0 != 0x80 and byte_at(text, end) & 0xC0 != 0x80
        invalid[row] = not (is_valid_together and is_whole) and not is_utf8(text, start, end)
