"""A hash table keyed by words. Training counts in one, and encoding caches ids in one.

Open addressing with linear probing. A slot is a row of uint64: two for the key, then the caller's values.

    up to 15 bytes:  LOW = bytes 0-7              HIGH = bytes 8-14, and the length in the top byte
    longer:          LOW = hash << 32 | length    HIGH = LONG | the word's place in `arena`

An empty slot has HIGH 0. Long words are compared byte for byte, since hashes alone collide on real text.
"""

from typing import NamedTuple

import numpy as np

from .intrinsics import copy, load64, prefetch
from .jit import helper, inline
from .ragged import Array

LOW, HIGH, VALUE = range(3)  # columns of a slot
WORDS, ARENA_BYTES = range(2)  # entries of `used`
INLINE_BYTES = 15
BLOCK_WORDS = 256  # slots are prefetched for this many words before the first is probed

ZERO, ONE = np.uint64(0), np.uint64(1)
LONG = np.uint64(1 << 63)
HALF, TOP_BYTE = np.uint64(32), np.uint64(56)
LOW_HALF = np.uint64(0xFFFFFFFF)
MIX_A, MIX_B = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)  # odd, with well-spread bits
LOW_MASKS = np.array([(1 << 8 * min(n, 8)) - 1 for n in range(INLINE_BYTES + 1)], np.uint64)
HIGH_MASKS = np.array([(1 << 8 * max(n - 8, 0)) - 1 for n in range(INLINE_BYTES + 1)], np.uint64)


class WordTable(NamedTuple):
    slots: Array
    arena: Array
    used: Array
    keys: Array  # scratch: LOW, HIGH and home slot of each word in the current block
    shift: np.uint64  # turns a hash into a slot number


def new_table(slot_bits: int, values: int, arena_bytes: int) -> WordTable:
    return WordTable(
        slots=np.zeros((1 << slot_bits, VALUE + values), np.uint64),
        arena=np.empty(arena_bytes, np.uint8),
        used=np.zeros(2, np.int64),
        keys=np.empty((BLOCK_WORDS, 3), np.uint64),
        shift=np.uint64(64 - slot_bits),
    )


@helper
def _careful_key(text: Array, start: int, length: int) -> tuple[np.uint64, np.uint64]:
    """The key of a long word, or of one too near the end of the text for a 16-byte load."""
    if length > INLINE_BYTES:
        digest = load64(text, start + length - 8) * MIX_A
        for at in range(start, start + length - 8, 8):
            digest = (digest ^ digest >> HALF ^ load64(text, at)) * MIX_B
        return digest & ~LOW_HALF | np.uint64(length), LONG
    low, high = ZERO, np.uint64(length) << TOP_BYTE
    for i in range(length):
        shifted = np.uint64(text[start + i]) << np.uint64(8 * (i & 7))
        if i < 8:
            low |= shifted
        else:
            high |= shifted
    return low, high


@inline
def prepare_block(table: WordTable, text: Array, bounds: Array, first: int, last: int) -> None:
    """Fill `table.keys` for words `first` to `last`, and start fetching their slots."""
    for i in range(np.uint64(last - first)):
        word = np.uint64(first + np.int64(i))
        start = bounds[word]
        length = bounds[word + ONE] - start
        if length <= INLINE_BYTES and start + 16 <= len(text):
            size = np.uint64(length)
            low = load64(text, start) & LOW_MASKS[size]
            high = load64(text, start + 8) & HIGH_MASKS[size] | size << TOP_BYTE
        else:
            low, high = _careful_key(text, start, length)
        digest = low * MIX_A ^ high
        home = (digest ^ digest >> HALF) * MIX_B >> table.shift
        prefetch(table.slots, np.int64(home))
        table.keys[i, LOW], table.keys[i, HIGH], table.keys[i, VALUE] = low, high, home


@helper
def _same_long_word(arena: Array, place: int, text: Array, start: int, length: int) -> bool:
    difference = load64(arena, place + length - 8) ^ load64(text, start + length - 8)
    for i in range(0, length - 8, 8):
        difference |= load64(arena, place + i) ^ load64(text, start + i)
    return bool(difference == ZERO)


@inline
def find_slot(table: WordTable, key: np.uint64, text: Array, start: int) -> np.uint64:
    """The slot that holds the block's word number `key`, or the empty one where it belongs."""
    low, high, slot = table.keys[key, LOW], table.keys[key, HIGH], table.keys[key, VALUE]
    while True:
        stored = table.slots[slot, HIGH]
        if table.slots[slot, LOW] == low:
            if high != LONG:
                if stored == high:
                    return slot
            elif stored >= LONG and _same_long_word(
                table.arena, np.int64(stored - LONG), text, start, np.int64(low & LOW_HALF)
            ):
                return slot
        if stored == ZERO:
            return slot
        slot = slot + ONE & np.uint64(len(table.slots) - 1)


@inline
def has_room(table: WordTable, length: int) -> bool:
    """Whether one more word fits. Probes get long past three quarters full."""
    arena_fits = length <= INLINE_BYTES or table.used[ARENA_BYTES] + length <= len(table.arena)
    return bool(arena_fits and table.used[WORDS] < len(table.slots) // 4 * 3)


@inline
def claim_slot(table: WordTable, slot: np.uint64, key: np.uint64, text: Array, start: int, length: int) -> None:
    table.slots[slot, LOW], table.slots[slot, HIGH] = table.keys[key, LOW], table.keys[key, HIGH]
    table.used[WORDS] += 1
    if length > INLINE_BYTES:
        place = table.used[ARENA_BYTES]
        copy(table.arena, place, text, start, length)
        table.slots[slot, HIGH] = LONG | np.uint64(place)
        table.used[ARENA_BYTES] += length
