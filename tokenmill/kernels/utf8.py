"""Check UTF-8 as strictly as Python's decoder does, without the GIL."""

import numpy as np

from .chars import byte_at
from .intrinsics import load64
from .jit import helper, kernel
from .ragged import Array, Ragged

HIGH_BITS = np.uint64(0x8080808080808080)


def invalid_rows(texts: Ragged) -> Array:
    """Which rows `bytes.decode` would refuse."""
    invalid = np.empty(len(texts), np.bool_)
    _invalid_rows(texts.values, texts.offsets, invalid)
    return invalid


@helper
def is_utf8(text: Array, at: int, end: int) -> bool:
    while at < end:
        if at + 8 <= end and not load64(text, at) & HIGH_BITS:
            at += 8
            continue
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
def _invalid_rows(text: Array, offsets: Array, invalid: Array) -> None:
    for row in range(len(invalid)):
        invalid[row] = not is_utf8(text, offsets[row], offsets[row + 1])
