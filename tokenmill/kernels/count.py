"""Count words, in 64 bits."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from .intrinsics import ONE, ZERO, copy, store64
from .jit import inline, is_small_work, kernel
from .ragged import Array, Ragged, offsets_of, read_only
from .words import (
    ARENA_BYTES,
    BLOCK_WORDS,
    HALF,
    HIGH,
    LONG,
    LOW,
    LOW_HALF,
    ODD,
    SLOT_SIZE,
    SLOTS,
    TOP_BYTE,
    UNPLACED,
    VALUE,
    WORDS,
    WordTable,
    claim_slot,
    digest_of,
    find_slot,
    has_room,
    look_up_block,
    new_table,
)

ONCE_EACH = np.empty(0, np.int64)


class WordCounts(NamedTuple):
    """This holds distinct words in no particular order, and how often each occurs."""

    words: Ragged
    counts: Array


class WordCounter:
    """This counts byte strings, as `collections.Counter` would."""

    def __init__(self, slot_bits: int = 16) -> None:
        self._table = new_table(slot_bits, arena_bytes=1 << slot_bits)
        self._few: Counter[bytes] = Counter()  # the counts, for as long as the work is too small for the kernel

    def __len__(self) -> int:
        return len(self._few) + int(self._table.used[WORDS])

    @property
    def long_word_bytes(self) -> int:
        return int(self._table.used[ARENA_BYTES])

    def add(self, words: Ragged) -> None:
        self._add(words, ONCE_EACH)

    def update(self, other: WordCounts) -> None:
        self._add(*other)

    def export(self) -> WordCounts:
        return self.export_groups(1)[0]

    def export_groups(self, groups: int) -> tuple[WordCounts, Array]:
        """Return the words sorted into groups by their hash, and where each group starts.

        `groups` is a power of two.
        """
        if groups == 1 and not self._table.used[WORDS]:
            return self._export_few(), np.array([0, len(self)])
        self._move_few_to_table()
        sizes = np.zeros((2, groups), np.int64)
        _measure_groups(self._table, sizes)
        firsts, places = map(offsets_of, sizes)
        text = np.empty(places[-1] + 16, np.uint8)
        offsets = np.zeros(len(self) + 1, np.int64)
        counts = np.empty(len(self), np.int64)
        _export(self._table, firsts[:-1].copy(), places, text, offsets, counts)
        return WordCounts(Ragged(text[: offsets[-1]], offsets), counts), firsts

    def _export_few(self) -> WordCounts:
        return WordCounts(Ragged.from_bytes(list(self._few)), np.fromiter(self._few.values(), np.int64))

    def _move_few_to_table(self) -> None:
        if self._few:
            held = self._export_few()
            self._few.clear()
            self._insert(*held)

    def _add(self, words: Ragged, counts: Array) -> None:
        if is_small_work(count_words, len(words.values)):
            listed = words.to_bytes()
            self._few.update(dict(zip(listed, counts.tolist(), strict=True)) if len(counts) else listed)
        else:
            self._move_few_to_table()
            self._reserve(len(counts))  # counted words arrive in the order of their hashes, and would pile up
            self._insert(words, counts)

    def _insert(self, words: Ragged, counts: Array) -> None:
        done = 0
        while True:
            done = count_words(self._table, words.values, words.offsets, read_only(counts), done)
            if done == len(words):
                return
            self._reserve(1)
            used = self._table.used[ARENA_BYTES]
            needed = used + len(words[done])
            if needed > len(self._table.arena):
                arena = np.empty(2 * needed, np.uint8)
                arena[:used] = self._table.arena[:used]
                self._table = self._table._replace(arena=arena)

    def _reserve(self, more_words: int) -> None:
        slots = (len(self) + more_words) * 4 // 3 + 1
        if slots > len(self._table.slots) // int(SLOT_SIZE):
            held = self.export()
            self._table = new_table(slots.bit_length(), arena_bytes=len(self._table.arena))
            self._insert(*held)


@kernel
def count_words(table: WordTable, text: Array, all_bounds: Array, counts: Array, first: int) -> int:
    """Add words from number `first` on. Returns the first that found no room, or the number of words."""
    while first < len(all_bounds) - 1:
        bounds = all_bounds[first : first + BLOCK_WORDS + 1]
        placed = len(bounds) - 1
        for i in range(look_up_block(table, text, bounds[:-1], bounds[1:])):
            word = table.block[ODD + i]
            start = bounds[word]
            length = bounds[word + ONE] - bounds[word]
            slot = table.block[SLOTS + word] = find_slot(table, word, text, start)
            if table.slots[slot + HIGH] == ZERO:
                if not has_room(table, length):
                    placed = np.int64(word)
                    break
                claim_slot(table, slot, word, text, start, length)
        for word in range(np.uint64(placed)):
            count = np.uint64(counts[np.uint64(first) + word]) if len(counts) else ONE
            table.slots[table.block[SLOTS + word] + VALUE] += count
        first += placed
        if placed < len(bounds) - 1:
            break
    return first


@inline
def _group_and_length(low: np.uint64, high: np.uint64, groups: int) -> tuple[np.uint64, int]:
    """Return a word's group and length. The group takes other bits of the hash than the slot, to fill evenly."""
    is_long = high >= LONG
    group = digest_of(low, UNPLACED if is_long else high) >> HALF - np.uint64(8) & np.uint64(groups - 1)
    return group, np.int64(low & LOW_HALF if is_long else high >> TOP_BYTE)


@kernel
def _measure_groups(table: WordTable, sizes: Array) -> None:
    """Add up each group's words, and their bytes."""
    for slot in range(ZERO, np.uint64(len(table.slots)), SLOT_SIZE):
        group, length = _group_and_length(table.slots[slot + LOW], table.slots[slot + HIGH], sizes.shape[1])
        sizes[0, group] += length > 0
        sizes[1, group] += length


@kernel
def _export(table: WordTable, words: Array, places: Array, text: Array, offsets: Array, counts: Array) -> None:
    """Copy the words out. `words` and `places` say where each group's next one goes in `counts` and `text`."""
    for slot in range(ZERO, np.uint64(len(table.slots)), SLOT_SIZE):
        low = table.slots[slot + LOW]
        high = table.slots[slot + HIGH]
        if high == ZERO:
            continue
        group, length = _group_and_length(low, high, len(words))
        if high >= LONG:
            copy(text, places[group], table.arena, np.int64(high - LONG), length)
        else:
            store64(text, len(text) - 16, low)  # spelled out past the end, since a neighbour may lie behind it
            store64(text, len(text) - 8, high)
            copy(text, places[group], text, len(text) - 16, length)
        counts[words[group]] = table.slots[slot + VALUE]
        words[group] += 1
        places[group] += length
        offsets[words[group]] = places[group]
