"""Classify characters as the reference does, step through UTF-8, and replace bytes.

Every kernel takes valid UTF-8: the readers refuse anything else.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from .intrinsics import store64
from .jit import inline, is_small_work, kernel
from .ragged import Array, Ragged

LETTER = 1  # \p{L}
NUMBER = 2  # \p{N}
SPACE = 4  # \s
SYMBOL = 8  # none of the three above
NEWLINE = 16  # [\r\n]
UPPER = 32  # may start an o200k word: any letter but a lowercase one, or a mark
LOWER = 64  # may end one: any letter but a capital, or a mark
DIGIT = 128  # isolated by the Digits pre-tokenizer, whose Unicode version is not the regex engine's

BLANK = ord(" ")
FIRST_SEPARATOR = 0x1C
LAST_SEPARATOR = 0x1F  # whitespace to Python's str.strip, though not to \s


@functools.cache
def char_classes() -> Array:
    edges = json.loads(Path(__file__).with_name("char_classes.json").read_bytes())
    flags = {"letter": LETTER, "number": NUMBER, "space": SPACE, "symbol": SYMBOL}
    flags |= {"newline": NEWLINE, "upper": UPPER, "lower": LOWER, "digit": DIGIT}
    flips = np.zeros(0x110000 + 1, np.uint8)
    for name, flag in flags.items():
        flips[edges[name]] |= flag
    return np.bitwise_xor.accumulate(flips)


@inline
def byte_at(text: Array, at: int) -> int:
    # An unsigned index spares numba's test for a negative one.
    return np.int64(text[np.uint64(at)])


@inline
def read_code(text: Array, at: int) -> tuple[int, int]:
    """Return the code point of the character at `at`, and where the next one starts."""
    lead = byte_at(text, at)
    if lead < 0x80:
        return lead, at + 1
    code = byte_at(text, at + 1) & 0x3F
    if lead < 0xE0:
        return (lead & 0x1F) << 6 | code, at + 2
    code = code << 6 | byte_at(text, at + 2) & 0x3F
    if lead < 0xF0:
        return (lead & 0x0F) << 12 | code, at + 3
    return (lead & 0x07) << 18 | code << 6 | byte_at(text, at + 3) & 0x3F, at + 4


@inline
def read_char(text: Array, at: int, classes: Array) -> tuple[int, int]:
    """Return the flags of the character at `at`, and where the next one starts."""
    code, after = read_code(text, at)
    return byte_at(classes, code), after


@inline
def flags_at(text: Array, at: int, end: int, classes: Array) -> int:
    """Return the flags of the character at `at`; none at the end of the text."""
    return read_char(text, at, classes)[0] if at < end else 0


@inline
def previous_char(text: Array, at: int) -> int:
    at -= 1
    while byte_at(text, at) & 0xC0 == 0x80:
        at -= 1
    return at


@inline
def skip(text: Array, at: int, end: int, classes: Array, wanted: int) -> int:
    """Return the end of the run of characters that have one of the `wanted` flags."""
    while at < end:
        flags, after = read_char(text, at, classes)
        if not flags & wanted:
            break
        at = after
    return at


def blank_rows(texts: Ragged) -> Array:
    """Return `[not text.strip() for text in texts]` as an array."""
    if is_small_work(_blank_rows, len(texts.values)):
        return np.array([not text.strip() for text in texts.to_strings()], np.bool_)
    blank = np.empty(len(texts), np.bool_)
    _blank_rows(texts.values, texts.offsets, char_classes(), blank)
    return blank


@kernel
def _blank_rows(text: Array, offsets: Array, classes: Array, blank: Array) -> None:
    for row in range(len(blank)):
        at = offsets[row]
        end = offsets[row + 1]
        while at < end:
            flags, after = read_char(text, at, classes)
            if not (flags & SPACE or FIRST_SEPARATOR <= text[at] <= LAST_SEPARATOR):
                break
            at = after
        blank[row] = at == end


MAX_REPLACEMENT_BYTES = 7  # an entry of the table has them in its low bytes, and their number in its top byte


def translation_table(replacements: Mapping[int, bytes]) -> Array:
    spelled = [replacements.get(byte, bytes([byte])) for byte in range(256)]
    return np.array([int.from_bytes(text, "little") | len(text) << 56 for text in spelled], np.uint64)


def translate(texts: Ragged, table: Array) -> Ragged:
    longest = int(table.max()) >> 56
    output = np.empty(len(texts.values) * longest + 8, np.uint8)
    offsets = np.zeros(len(texts) + 1, np.int64)
    translate_rows(texts.values, texts.offsets, table, output, offsets)
    return Ragged(output[: offsets[-1]], offsets)


@kernel
def translate_rows(text: Array, offsets: Array, table: Array, output: Array, new_offsets: Array) -> None:
    out = new_offsets[0]
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            entry = table[np.uint64(byte_at(text, at))]
            store64(output, out, entry)  # the next one overwrites what was too much
            out += np.int64(entry >> np.uint64(56))
        new_offsets[row + 1] = out
