"""Turn words into ids, through a cache of fixed size.

A slot's two values hold four uint32: the number of ids, then either up to three ids, or where they start
in `Cache.pool`. When any part of the cache is full, it is emptied.
"""

from typing import NamedTuple

import numpy as np

from .bpe import Model, Scratch, encode_word, new_scratch
from .intrinsics import copy
from .jit import helper, kernel
from .ragged import Array, Ragged
from .words import (
    BLOCK_WORDS,
    HALF,
    HIGH,
    LOW_HALF,
    ONE,
    VALUE,
    ZERO,
    WordTable,
    claim_slot,
    find_slot,
    has_room,
    new_table,
    prepare_block,
)

INLINE_IDS = 3
CACHED_WORD_BYTES = 1024  # longer words seldom come again


class Cache(NamedTuple):
    table: WordTable
    pool: Array
    pool_used: Array
    max_word_bytes: int


class WordEncoder:
    """One thread's encoder. `fixed` gives words that are one token each, whatever the merges would make."""

    def __init__(self, model: Model, fixed: tuple[Ragged, Array] | None = None, slot_bits: int = 20) -> None:
        self._model = model
        self._fixed = words, _ = fixed or (Ragged.from_bytes([]), np.empty(0))
        slot_bits = max(slot_bits, (4 * len(words)).bit_length())
        longest = max(CACHED_WORD_BYTES, int(words.lengths.max(initial=0)))
        table = new_table(slot_bits, values=2, arena_bytes=(8 << slot_bits) + len(words.values) + longest)
        self._cache = Cache(table, np.empty((4 << slot_bits) + longest, np.uint32), np.zeros(1, np.int64), longest)
        self._add_fixed_words()

    def encode(self, words: Ragged, first_words: Array) -> Ragged:
        """The ids of each text, given what `split_words` returns."""
        ids = np.empty(len(words.values) + INLINE_IDS, np.uint32)
        ends = np.empty(len(words) + 1, np.int64)
        done = ends[0] = 0
        scratch = new_scratch(self._cache.max_word_bytes)
        while True:
            done = _encode(self._model, self._cache, scratch, words.values, words.offsets, done, ids, ends)
            if done == len(words):
                return Ragged(ids[: ends[-1]], ends[first_words])
            if len(words[done]) > len(scratch.ids):
                scratch = new_scratch(2 * len(words[done]))
            else:
                self._cache.table.slots[:] = self._cache.table.used[:] = self._cache.pool_used[:] = 0
                self._add_fixed_words()

    def _add_fixed_words(self) -> None:
        words, ids = self._fixed
        if len(words):
            _add_single_tokens(self._cache.table, words.values, words.offsets, ids.astype(np.uint64))


@kernel
def _add_single_tokens(table: WordTable, text: Array, bounds: Array, ids: Array) -> None:
    for word in range(len(ids)):
        prepare_block(table, text, bounds, word, word + 1)
        slot = find_slot(table, ZERO, text, bounds[word])
        claim_slot(table, slot, ZERO, text, bounds[word], bounds[word + 1] - bounds[word])
        table.slots[slot, VALUE] = ids[word] << HALF | ONE


@helper
def _remember(cache: Cache, slot: np.uint64, ids: Array, count: int) -> None:
    if count <= INLINE_IDS:
        first = np.uint64(np.uint32(ids[0]))
        cache.table.slots[slot, VALUE + 1] = np.uint64(np.uint32(ids[2])) << HALF | np.uint64(np.uint32(ids[1]))
    else:
        first = np.uint64(cache.pool_used[0])
        for i in range(count):
            cache.pool[cache.pool_used[0] + i] = ids[i]
        cache.pool_used[0] += count
    cache.table.slots[slot, VALUE] = first << HALF | np.uint64(count)


@kernel
def _encode(
    model: Model, cache: Cache, scratch: Scratch, text: Array, bounds: Array, first: int, ids: Array, ends: Array
) -> int:
    """Encode words from number `first` on; word w gets `ids[ends[w] : ends[w + 1]]`.

    Returns the first word with no room in the cache or the scratch, or else the number of words.
    """
    table, total, out = cache.table, len(bounds) - 1, ends[first]
    for block in range(first, total, BLOCK_WORDS):
        last = min(block + BLOCK_WORDS, total)
        prepare_block(table, text, bounds, block, last)
        for word in range(block, last):
            key, start = np.uint64(word - block), bounds[np.uint64(word)]
            slot = find_slot(table, key, text, start)
            if table.slots[slot, HIGH] == ZERO:
                length = bounds[word + 1] - start
                if length > cache.max_word_bytes:
                    if length > len(scratch.ids):
                        return word
                    for i in range(encode_word(model, scratch, text, start, start + length)):
                        ids[out] = scratch.ids[i]
                        out += 1
                    ends[word + 1] = out
                    continue
                if not has_room(table, length) or cache.pool_used[0] + length > len(cache.pool):
                    return word
                claim_slot(table, slot, key, text, start, length)
                _remember(cache, slot, scratch.ids, encode_word(model, scratch, text, start, start + length))
            head, tail = table.slots[slot, VALUE], table.slots[slot, VALUE + 1]
            count = np.int64(head & LOW_HALF)
            if count <= INLINE_IDS:
                # Writing all three is quicker than asking how many; the next word overwrites the spare ones.
                ids[np.uint64(out)], ids[np.uint64(out + 1)], ids[np.uint64(out + 2)] = head >> HALF, tail, tail >> HALF
            else:
                copy(ids, out, cache.pool, np.int64(head >> HALF), count)
            out += count
            ends[np.uint64(word + 1)] = out
    return total
