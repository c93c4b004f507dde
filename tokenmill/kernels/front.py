"""A small table of the ids of short, recent words, which stays in the processor's cache and is asked first.

A word has one place, and the latest word takes it. An entry is two uint64: the word's bytes, padded with 0xFF,
which UTF-8 never holds; and its ids, *packed*: up to seven bytes of them, with their number in the top byte. Two 32-bit
ids fit too, since the top byte of the second is zero.
"""

from typing import NamedTuple

import numpy as np

from .intrinsics import choose, load64
from .jit import helper, inline
from .ragged import Array
from .vectors import ONE, WINDOW, ZERO, below, equal, first_bit
from .words import BLOCK_WORDS, MIX_A, TOP_BYTE

PLACE_BITS = 14  # 256 KB. It holds some 85% of the words of code, and a larger one was slower
KEY_BYTES = 8
NO_KEY = ~ZERO  # of a word that is too long
ID_BYTES = (ONE << TOP_BYTE) - ONE  # of packed ids
_SHIFT = np.uint64(64 - PLACE_BITS)
_SPARE_ENTRY = np.uint64(2 << PLACE_BITS)  # takes what does not fit, which spares a branch
_PADDING = np.array([(1 << 64) - (1 << 8 * size) for size in range(KEY_BYTES + 1)] + [int(NO_KEY)], np.uint64)


class Block(NamedTuple):
    """The words that are being encoded together."""

    packed: Array  # each word's ids
    id_ends: Array  # where those end in the output, after an entry for where the first word's begin
    is_missing: Array  # from the front table
    missed: Array  # the numbers of the words that it lacks,
    starts: Array  # and where those are in the text
    ends: Array


def new_block() -> Block:
    packed, missed = np.empty((2, BLOCK_WORDS + 1), np.uint64)
    id_ends, starts, ends = np.empty((3, BLOCK_WORDS + 1), np.int64)
    is_missing = np.zeros(BLOCK_WORDS + WINDOW, np.uint8)
    return Block(packed=packed, id_ends=id_ends, is_missing=is_missing, missed=missed, starts=starts, ends=ends)


def new_front() -> Array:
    front = np.zeros(int(_SPARE_ENTRY) + 2, np.uint64)
    front[0] = 1  # eight zero bytes are a word, and this is its place
    return front


@inline
def _key_of(text: Array, start: int, end: int) -> np.uint64:
    return load64(text, start) | _PADDING[np.uint64(min(end - start, KEY_BYTES + 1))]


@inline
def _entry_of(key: np.uint64) -> np.uint64:
    return key * MIX_A >> _SHIFT << ONE


@helper
def look_up_front(front: Array, block: Block, text: Array, bounds: Array) -> np.uint64:
    """Give the words between `bounds` their ids if the table has them, and list the rest. Returns their number."""
    loadable = count = len(bounds) - 1
    while loadable and bounds[loadable - 1] + KEY_BYTES > len(text):
        loadable -= 1
        block.is_missing[loadable] = True
    start = bounds[0]
    for word in range(np.uint64(loadable)):
        end = bounds[word + ONE]
        key = _key_of(text, start, end)
        entry = _entry_of(key)
        block.packed[word] = front[entry + ONE]
        block.is_missing[word] = front[entry] != key
        start = end
    missed = ZERO
    for first in range(0, count, WINDOW):
        missing = equal(block.is_missing, first, 1) & below(count - first)
        while missing:
            word = np.uint64(first + first_bit(missing))
            missing &= missing - ONE
            block.missed[missed] = word
            block.starts[missed] = bounds[word]
            block.ends[missed] = bounds[word + ONE]
            missed += ONE
    return missed


@inline
def remember(front: Array, text: Array, start: int, end: int, packed: np.uint64) -> None:
    key = _key_of(text, start, end) if start + KEY_BYTES <= len(text) else NO_KEY
    entry = choose((key != NO_KEY) & (packed >> TOP_BYTE <= KEY_BYTES), _entry_of(key), _SPARE_ENTRY)
    front[entry] = key
    front[entry + ONE] = packed
