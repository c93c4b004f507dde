"""Turn words into ids, through a cache of fixed size. When any part of the cache is full, it is emptied.

Ids are handled as the bytes that they will be in the output, two or four each. A slot's two values hold
up to 15 such bytes, with their number in the last byte; or SPILLED there, and a range of `Cache.pool`.
"""

from typing import Any, NamedTuple

import numpy as np

from .bpe import SHORT_BYTES, Chains, merge_long_word, merge_short_words, new_chains, new_tree, spell
from .intrinsics import copy, load64, store64
from .jit import helper, inline, kernel
from .merge_table import EDGE, Model
from .ragged import Array, Ragged
from .vectors import LANES, ONE, ZERO
from .words import (
    BLOCK_WORDS,
    HALF,
    HIGH,
    INLINE_BYTES,
    LOW_HALF,
    ODD,
    SLOTS,
    TOP_BYTE,
    VALUE,
    VALUE_2,
    WordTable,
    claim_slot,
    find_slot,
    has_room,
    look_up_block,
    new_table,
)

SPILLED = np.uint64(0xFF)
UNCACHED = ~ZERO  # as a slot: a long word, which seldom comes again
SLACK = 16  # a value is written whole, and the next word's ids overwrite what was too much
NEW_SLOTS, FIRSTS, OPEN_FIRSTS, OPEN_ENDS, ID_ENDS = range(5)  # rows of `Cache.block`


class Cache(NamedTuple):
    table: WordTable
    pool: Array
    pool_used: Array
    id_bytes: int
    chains: Chains  # scratch for a block's new words
    block: Array


class LongScratch(NamedTuple):
    chains: Chains
    tree: Array
    word_bytes: int


def _long_scratch(word_bytes: int) -> LongScratch:
    return LongScratch(new_chains(word_bytes), new_tree(word_bytes), word_bytes)


class WordEncoder:
    """One thread's encoder. `fixed` gives words that are one token each, whatever the merges would make."""

    def __init__(
        self, model: Model, dtype: np.dtype[Any], fixed: tuple[Ragged, Array] | None = None, slot_bits: int = 21
    ) -> None:
        self._model, self._dtype = model, dtype
        self._fixed = words, _ = fixed or (Ragged.from_bytes([]), np.empty(0))
        slot_bits = max(slot_bits, (4 * len(words)).bit_length())
        self._cache = Cache(
            table=new_table(slot_bits, arena_bytes=(16 << slot_bits) + len(words.values) + SHORT_BYTES),
            pool=np.empty((8 << slot_bits) + 4 * SHORT_BYTES + SLACK, np.uint8),
            pool_used=np.zeros(1, np.int64),
            id_bytes=dtype.itemsize,
            chains=new_chains(BLOCK_WORDS * (SHORT_BYTES + LANES)),
            block=np.zeros((5, BLOCK_WORDS + 1), np.uint64),
        )
        self._add_fixed_words()

    def encode(self, words: Ragged, first_words: Array) -> Ragged:
        """The ids of each text, given what `split_words` returns."""
        width, cache = self._dtype.itemsize, self._cache
        output, ends = np.empty(len(words.values) * width + SLACK, np.uint8), np.zeros(len(first_words), np.int64)
        state, scratch = (0, 0, 0), _long_scratch(1 << 12)
        while True:
            state = _encode(self._model, cache, scratch, words.values, words.offsets, first_words, output, ends, state)
            if state[0] == len(words):
                # A copy, so that the room for the worst case goes back to the allocator while it is still warm.
                return Ragged(output[: ends[-1]].view(self._dtype).copy(), ends // width)
            if len(words[state[0]]) > SHORT_BYTES:
                scratch = _long_scratch(int(words.lengths.max()))
            else:
                cache.table.slots[:] = cache.table.used[:] = cache.pool_used[:] = 0
                self._add_fixed_words()

    def _add_fixed_words(self) -> None:
        words, ids = self._fixed
        if len(words):
            _add_single_tokens(self._cache, words.values, words.offsets, ids.astype(np.uint64))


@kernel
def _add_single_tokens(cache: Cache, text: Array, bounds: Array, ids: Array) -> None:
    table = cache.table
    for word in range(len(ids)):
        look_up_block(table, text, bounds[word : word + 2])
        slot = find_slot(table, ZERO, text, bounds[word])
        claim_slot(table, slot, ZERO, text, bounds[word], bounds[word + 1] - bounds[word])
        table.slots[slot + VALUE], table.slots[slot + VALUE_2] = ids[word], np.uint64(cache.id_bytes) << TOP_BYTE


@helper
def _find_slots(model: Model, cache: Cache, text: Array, bounds: Array, longest: int) -> tuple[int, int]:
    """Give each word of a block its slot, and spell out the new ones.

    Returns how many words there was room for, and how many of those are new.
    """
    table, block, new, cell = cache.table, cache.block, 0, ZERO
    pool_left = len(cache.pool) - SLACK - cache.pool_used[0]
    for i in range(look_up_block(table, text, bounds)):
        key = table.block[ODD + i]
        start = bounds[key]
        slot = find_slot(table, key, text, start)
        if table.slots[slot + HIGH] == ZERO:
            length = bounds[key + ONE] - start
            if SHORT_BYTES < length <= longest:
                table.block[SLOTS + key] = UNCACHED
                continue
            pool_left -= length * cache.id_bytes
            if length > SHORT_BYTES or pool_left < 0 or not has_room(table, length):
                return np.int64(key), new
            claim_slot(table, slot, key, text, start, length)
            block[NEW_SLOTS, new] = slot
            block[FIRSTS, new] = block[OPEN_FIRSTS, new] = cell
            block[OPEN_ENDS, new] = cell = spell(
                model, model.characters, cache.chains, cell, text[start : start + length]
            )
            new += 1
        table.block[SLOTS + key] = slot
    return len(bounds) - 1, new


@inline
def _write_chain(chains: Chains, first: np.uint64, output: Array, out: int, id_bytes: int) -> int:
    cell = chains.following[first]
    while chains.ids[cell] != EDGE:
        store64(output, out, np.uint64(chains.ids[cell]))
        cell, out = chains.following[cell], out + id_bytes
    return out


@helper
def _fill_slots(model: Model, cache: Cache, new: int) -> None:
    block, slots = cache.block, cache.table.slots
    merge_short_words(model, cache.chains, block[OPEN_FIRSTS, :new], block[OPEN_ENDS, :new])
    for i in range(new):
        slot, start = block[NEW_SLOTS, i], cache.pool_used[0]
        size = _write_chain(cache.chains, block[FIRSTS, i], cache.pool, start, cache.id_bytes) - start
        if size <= INLINE_BYTES:
            slots[slot + VALUE] = load64(cache.pool, start)
            slots[slot + VALUE_2] = load64(cache.pool, start + 8) << 8 >> 8 | np.uint64(size) << TOP_BYTE
        else:
            slots[slot + VALUE] = np.uint64(start) << HALF | np.uint64(size)
            slots[slot + VALUE_2] = SPILLED << TOP_BYTE
            cache.pool_used[0] += size


@helper
def _write_cached(cache: Cache, first: int, count: int, output: Array) -> int:
    """Write the ids of a block's words from number `first` on. Returns the first that is uncached, or `count`."""
    out = np.int64(cache.block[ID_ENDS, first])
    for key in range(np.uint64(first), np.uint64(count)):
        slot = cache.table.block[SLOTS + key]
        if slot == UNCACHED:
            return np.int64(key)
        head, tail = cache.table.slots[slot + VALUE], cache.table.slots[slot + VALUE_2]
        if tail >> TOP_BYTE != SPILLED:
            store64(output, out, head)
            store64(output, out + 8, tail)
            out += np.int64(tail >> TOP_BYTE)
        else:
            copy(output, out, cache.pool, np.int64(head >> HALF), np.int64(head & LOW_HALF))
            out += np.int64(head & LOW_HALF)
        cache.block[ID_ENDS, key + ONE] = out
    return count


@kernel
def _encode(
    model: Model,
    cache: Cache,
    scratch: LongScratch,
    text: Array,
    bounds: Array,
    first_words: Array,
    output: Array,
    ends: Array,
    state: tuple[int, int, int],
) -> tuple[int, int, int]:
    """Go on from `state`: the next word, the next entry of `ends`, and the bytes in `output`.

    Returns the state at the end, or at the first word with no room in the cache or the scratch.
    """
    (word, row, out), id_ends = state, cache.block[ID_ENDS]
    while word < len(bounds) - 1:
        block = bounds[word : word + BLOCK_WORDS + 1]
        count, new = _find_slots(model, cache, text, block, scratch.word_bytes)
        _fill_slots(model, cache, new)
        id_ends[0] = out
        key = _write_cached(cache, np.int64(0), count, output)
        while key < count:
            end = spell(model, model.characters, scratch.chains, ZERO, text[block[key] : block[key + 1]])
            merge_long_word(model, scratch.chains, scratch.tree, end)
            id_ends[key + 1] = _write_chain(scratch.chains, ZERO, output, np.int64(id_ends[key]), cache.id_bytes)
            key = _write_cached(cache, key + 1, count, output)
        while row < len(ends) and first_words[row] <= word + count:
            ends[row] = id_ends[first_words[row] - word]
            row += 1
        word, out = word + count, np.int64(id_ends[count])
        if count < len(block) - 1:
            break
    return word, row, out
