"""This hash table is keyed by words. Training counts in one, and encoding caches ids in one.

Open addressing with linear probing. A slot is four uint64: LOW and HIGH for the key, then two for the caller.

    up to 15 bytes:  LOW = bytes 0-7              HIGH = bytes 8-14, and the length in the top byte
    longer:          LOW = hash << 32 | length    HIGH = LONG | the word's place in `arena`

An empty slot has HIGH 0. Long words are compared byte for byte, since hashes alone collide on real text.

Words go through a block at a time, in short passes with no branch. Those find the short words that are in
their home slot, and list the few others for `find_slot`. Each pass prefetches what the next will read.
"""

from typing import NamedTuple

import numpy as np

from .intrinsics import ONE, ZERO, copy, load64, prefetch
from .jit import helper, inline
from .ragged import Array

LOW, HIGH, VALUE, VALUE_2, SLOT_SIZE = map(np.uint64, range(5))
WORDS, ARENA_BYTES = range(2)  # entries of `used`
INLINE_BYTES = 15
BLOCK_WORDS = 2040  # enough for many new words to merge together; no power of two, or the lists would share cache sets
CACHE_LINE = 64
# Where each list begins in `WordTable.block`: the words' keys, their slots, and the numbers of the odd ones.
LOWS, HIGHS, SLOTS, ODD = (np.uint64(row * BLOCK_WORDS) for row in range(4))

LONG = np.uint64(1 << 63)
UNPLACED = ~ZERO  # as HIGH: a long word whose place in the arena is not known
HALF = np.uint64(32)
TOP_BYTE = np.uint64(56)
LOW_HALF = np.uint64(0xFFFFFFFF)
MIX_A = np.uint64(0x9E3779B97F4A7C15)
MIX_B = np.uint64(0xD6E8FEB86659FD93)  # odd, with well-spread bits
# By length: what to keep of the first eight bytes, what of the next eight, and what to add to those.
_KEY_PARTS = np.array(
    [((1 << 8 * min(n, 8)) - 1, (1 << 8 * max(n - 8, 0)) - 1, n << 56, 0) for n in range(INLINE_BYTES + 1)]
    + [(0, 0, int(UNPLACED), 0)],
    np.uint64,
)


class WordTable(NamedTuple):
    slots: Array  # flat; a slot goes by the index of its first element
    arena: Array
    used: Array
    block: Array
    shift: np.uint64  # turns a hash into a slot number


def new_table(slot_bits: int, arena_bytes: int) -> WordTable:
    size = int(SLOT_SIZE) << slot_bits
    memory = np.zeros(size + CACHE_LINE // 8, np.uint64)
    return WordTable(
        slots=memory[-memory.ctypes.data % CACHE_LINE // 8 :][:size],  # or every second slot would span two lines
        arena=np.empty(arena_bytes, np.uint8),
        used=np.zeros(2, np.int64),
        block=np.empty(4 * BLOCK_WORDS, np.uint64),
        shift=np.uint64(64 - slot_bits),
    )


@inline
def digest_of(low: np.uint64, high: np.uint64) -> np.uint64:
    mixed = low * MIX_A ^ high
    return (mixed ^ mixed >> HALF) * MIX_B


@inline
def _careful_key(text: Array, start: int, length: int) -> tuple[np.uint64, np.uint64]:
    """Return the key of a long word, or of one too near the end of the text for a 16-byte load."""
    if length > INLINE_BYTES:
        last = start + length - 16
        digest = digest_of(load64(text, last), load64(text, last + 8))
        while start < last:
            digest = digest_of(digest ^ digest >> HALF ^ load64(text, start), load64(text, start + 8))
            start += 16
        return digest & ~LOW_HALF | np.uint64(length), UNPLACED
    low = ZERO
    high = np.uint64(length) << TOP_BYTE
    for i in range(length):
        shifted = np.uint64(text[start + i]) << np.uint64(8 * (i & 7))
        if i < 8:
            low |= shifted
        else:
            high |= shifted
    return low, high


@inline
def _make_keys(block: Array, text: Array, starts: Array, ends: Array) -> None:
    loadable = len(starts)
    odd = ODD
    while loadable and starts[loadable - 1] + 16 > len(text):
        loadable -= 1
        block[odd] = loadable
        odd += ONE
    for word in range(np.uint64(loadable)):
        start = starts[word]
        size = np.uint64(min(ends[word] - start, INLINE_BYTES + 1))
        block[LOWS + word] = load64(text, start) & _KEY_PARTS[size, 0]
        block[HIGHS + word] = load64(text, start + 8) & _KEY_PARTS[size, 1] | _KEY_PARTS[size, 2]
        block[odd] = word
        odd += size // np.uint64(INLINE_BYTES + 1)
    for i in range(ODD, odd):
        word = block[i]
        block[LOWS + word], block[HIGHS + word] = _careful_key(text, starts[word], ends[word] - starts[word])


@helper
def look_up_block(table: WordTable, text: Array, starts: Array, ends: Array) -> np.uint64:
    """Give each word its key and home slot. Lists those not found there, and returns their number."""
    block = table.block
    slots = table.slots
    count = np.uint64(len(starts))
    odd = ODD
    _make_keys(block, text, starts, ends)
    for word in range(count):
        block[SLOTS + word] = (digest_of(block[LOWS + word], block[HIGHS + word]) >> table.shift) * SLOT_SIZE
    for word in range(count):
        prefetch(slots, np.int64(block[SLOTS + word]))
    for word in range(count):
        slot = block[SLOTS + word]
        block[odd] = word
        odd += np.uint64(slots[slot + LOW] ^ block[LOWS + word] | slots[slot + HIGH] ^ block[HIGHS + word] != ZERO)
    for i in range(ODD, odd):
        slot = block[SLOTS + block[i]]
        place = np.int64(max(slots[slot + HIGH], LONG) - LONG)
        prefetch(slots, np.int64(slot + SLOT_SIZE))
        prefetch(table.arena, place)
        prefetch(table.arena, place + 24)
    return odd - ODD


@inline
def _same_long_word(arena: Array, place: int, text: Array, start: int, length: int) -> bool:
    difference = load64(arena, place + length - 8) ^ load64(text, start + length - 8)
    for i in range(0, length - 8, 8):
        difference |= load64(arena, place + i) ^ load64(text, start + i)
    return bool(difference == ZERO)


@inline
def find_slot(table: WordTable, word: np.uint64, text: Array, start: int) -> np.uint64:
    """Return the slot that holds a word of the block, or the empty one where it belongs."""
    low = table.block[LOWS + word]
    high = table.block[HIGHS + word]
    slot = table.block[SLOTS + word]
    while True:
        stored = table.slots[slot + HIGH]
        if stored == ZERO:
            return slot
        if table.slots[slot + LOW] == low:
            if stored == high:
                return slot
            if high & stored >= LONG and _same_long_word(
                table.arena, np.int64(stored - LONG), text, start, np.int64(low & LOW_HALF)
            ):
                return slot
        slot = slot + SLOT_SIZE & np.uint64(len(table.slots) - 1)


@inline
def has_room(table: WordTable, length: int) -> bool:
    """Return whether one more word fits. Probes get long past three quarters full."""
    arena_fits = length <= INLINE_BYTES or table.used[ARENA_BYTES] + length <= len(table.arena)
    return bool(arena_fits and table.used[WORDS] < len(table.slots) // np.int64(SLOT_SIZE) * 3 // 4)


@inline
def claim_slot(table: WordTable, slot: np.uint64, word: np.uint64, text: Array, start: int, length: int) -> None:
    table.slots[slot + LOW] = table.block[LOWS + word]
    table.slots[slot + HIGH] = table.block[HIGHS + word]
    table.used[WORDS] += 1
    if length > INLINE_BYTES:
        place = table.used[ARENA_BYTES]
        copy(table.arena, place, text, start, length)
        table.slots[slot + HIGH] = LONG | np.uint64(place)
        table.used[ARENA_BYTES] += length
