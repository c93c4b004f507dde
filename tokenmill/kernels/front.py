"""A small table of the ids of short, recent words, which stays in the processor's cache and is asked first.

A word has one place, and the latest word takes it. An entry is two uint64: the word's bytes, padded with 0xFF,
which UTF-8 never holds; and up to seven bytes of ids, with their number in the top byte. Two 32-bit ids fit too,
since the top byte of the second is zero.
"""

from typing import NamedTuple

import numpy as np

from .intrinsics import load64, prefetch
from .jit import inline
from .ragged import Array
from .vectors import ONE, ZERO
from .words import BLOCK_WORDS, MIX_A, TOP_BYTE

PLACE_BITS = 14  # 256 KB. It holds some 85% of the words of code, and a larger one was slower
KEY_BYTES = 8
NO_KEY = ~ZERO  # of a word that is too long
_SHIFT = np.uint64(64 - PLACE_BITS)
_SPARE_ENTRY = np.uint64(2 << PLACE_BITS)  # takes what does not fit, which spares a branch
_ID_BYTES = (ONE << TOP_BYTE) - ONE
_PADDING = np.array([(1 << 64) - (1 << 8 * size) for size in range(KEY_BYTES + 1)] + [int(NO_KEY)], np.uint64)


class Block(NamedTuple):
    """The words that are being encoded together."""

    heads: Array  # the first eight bytes of each word's ids
    tails: Array  # the next seven, and the number of bytes
    id_ends: Array  # where each word's ids end in the output, after an entry for where the first word's begin
    keys: Array  # each word's key in the front table
    missed: Array  # the numbers of the words that it lacks,
    starts: Array  # and where those are in the text
    ends: Array


def new_block() -> Block:
    heads, tails, missed, keys = np.empty((4, BLOCK_WORDS + 1), np.uint64)
    id_ends, starts, ends = np.empty((3, BLOCK_WORDS + 1), np.int64)
    return Block(heads=heads, tails=tails, id_ends=id_ends, missed=missed, keys=keys, starts=starts, ends=ends)


def new_front() -> Array:
    front = np.zeros(int(_SPARE_ENTRY) + 2, np.uint64)
    front[0] = 1  # eight zero bytes are a word, and this is its place
    return front


@inline
def _entry_of(key: np.uint64) -> np.uint64:
    return key * MIX_A >> _SHIFT << ONE


@inline
def look_up_front(front: Array, block: Block, text: Array, bounds: Array) -> np.uint64:
    """Give the words between `bounds` their ids if the table has them, and list the rest. Returns their number."""
    loadable = count = len(bounds) - 1
    while loadable and bounds[loadable - 1] + KEY_BYTES > len(text):
        loadable -= 1
    for word in range(np.uint64(loadable)):
        size = min(bounds[word + ONE] - bounds[word], KEY_BYTES + 1)
        key = block.keys[word] = load64(text, bounds[word]) | _PADDING[np.uint64(size)]
        prefetch(front, np.int64(_entry_of(key)))
    for word in range(np.uint64(loadable), np.uint64(count)):
        block.keys[word] = NO_KEY
    missed = ZERO
    for word in range(np.uint64(count)):
        key = block.keys[word]
        entry = _entry_of(key)
        is_missing = front[entry] != key
        ids = front[entry + ONE]
        block.heads[word] = ids & _ID_BYTES
        block.tails[word] = ids
        block.missed[missed] = word
        missed += np.uint64(is_missing)
    for miss in range(missed):
        block.starts[miss] = bounds[block.missed[miss]]
        block.ends[miss] = bounds[block.missed[miss] + ONE]
    return missed


@inline
def remember(front: Array, key: np.uint64, head: np.uint64, tail: np.uint64) -> None:
    fits = (key != NO_KEY) & (tail >> TOP_BYTE <= KEY_BYTES) & (head <= _ID_BYTES)
    entry = _entry_of(key) if fits else _SPARE_ENTRY
    front[entry] = key
    front[entry + ONE] = head | tail & ~_ID_BYTES
