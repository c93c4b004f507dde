"""Count words, in 64 bits."""

from typing import NamedTuple

import numpy as np

from .intrinsics import copy
from .jit import kernel
from .ragged import Array, Ragged
from .words import (
    ARENA_BYTES,
    BLOCK_WORDS,
    HIGH,
    INLINE_BYTES,
    LONG,
    LOW,
    LOW_HALF,
    ONE,
    TOP_BYTE,
    VALUE,
    WORDS,
    ZERO,
    WordTable,
    claim_slot,
    find_slot,
    has_room,
    new_table,
    prepare_block,
)

ONCE_EACH = np.empty(0, np.int64)


class WordCounts(NamedTuple):
    """Distinct words in no particular order, and how often each occurs."""

    words: Ragged
    counts: Array


class WordCounter:
    """`collections.Counter` for byte strings."""

    def __init__(self, slot_bits: int = 16) -> None:
        self._table = new_table(slot_bits, values=1, arena_bytes=1 << slot_bits)

    def __len__(self) -> int:
        return int(self._table.used[WORDS])

    def add(self, words: Ragged) -> None:
        self._insert(words, ONCE_EACH)

    def update(self, other: WordCounts) -> None:
        # Words arrive in the order of their hashes. Without room for all, they would pile up at one end.
        self._reserve(len(other.words))
        self._insert(other.words, other.counts)

    def export(self) -> WordCounts:
        text = np.empty(len(self) * INLINE_BYTES + self._table.used[ARENA_BYTES], np.uint8)
        offsets, counts = np.zeros(len(self) + 1, np.int64), np.empty(len(self), np.int64)
        _export(self._table, text, offsets, counts)
        return WordCounts(Ragged(text[: offsets[-1]], offsets), counts)

    def _insert(self, words: Ragged, counts: Array) -> None:
        done = 0
        while (done := _count(self._table, words.values, words.offsets, counts, done)) < len(words):
            self._reserve(1)
            used = self._table.used[ARENA_BYTES]
            if (needed := used + len(words[done])) > len(self._table.arena):
                arena = np.empty(2 * needed, np.uint8)
                arena[:used] = self._table.arena[:used]
                self._table = self._table._replace(arena=arena)

    def _reserve(self, more_words: int) -> None:
        slots = (len(self) + more_words) * 4 // 3 + 1
        if slots > len(self._table.slots):
            held = self.export()
            self._table = new_table(slots.bit_length(), values=1, arena_bytes=len(self._table.arena))
            self._insert(*held)


@kernel
def _count(table: WordTable, text: Array, bounds: Array, counts: Array, first: int) -> int:
    """Add words from number `first` on. Returns the first that found no room, or the number of words."""
    total = len(bounds) - 1
    for block in range(first, total, BLOCK_WORDS):
        last = min(block + BLOCK_WORDS, total)
        prepare_block(table, text, bounds, block, last)
        for word in range(block, last):
            key, start = np.uint64(word - block), bounds[np.uint64(word)]
            slot = find_slot(table, key, text, start)
            if table.slots[slot, HIGH] == ZERO:
                length = bounds[word + 1] - start
                if not has_room(table, length):
                    return word
                claim_slot(table, slot, key, text, start, length)
            table.slots[slot, VALUE] += np.uint64(counts[word]) if len(counts) else ONE
    return total


@kernel
def _export(table: WordTable, text: Array, offsets: Array, counts: Array) -> None:
    word = at = 0
    for slot in range(len(table.slots)):
        low, high = table.slots[slot, LOW], table.slots[slot, HIGH]
        if high == ZERO:
            continue
        if high >= LONG:
            length = np.int64(low & LOW_HALF)
            copy(text, at, table.arena, np.int64(high - LONG), length)
        else:
            length = np.int64(high >> TOP_BYTE)
            for i in range(length):
                text[at + i] = (low if i < 8 else high) >> np.uint64(8 * (i & 7))
        counts[word] = table.slots[slot, VALUE]
        word, at = word + 1, at + length
        offsets[word] = at
