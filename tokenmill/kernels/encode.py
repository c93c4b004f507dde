"""Turn words into ids: from the front table, else from a large cache, else by merging. A full cache is emptied.

Ids are handled as the bytes that they will be in the output, two or four each. A slot's two values hold
up to 15 such bytes, with their number in the last byte; or SPILLED there, and a range of `Cache.pool`.

The front table has the ids of short, recent words. It stays in the processor's cache and is asked first.
A word has one place, and the latest word takes it. An entry is two uint64: the word's bytes, padded with 0xFF,
which UTF-8 never holds; and its ids, *packed*: up to seven bytes of them, with their number in the top byte. Two 32-bit
ids fit too, since the top byte of the second is zero.
"""

from typing import Any, NamedTuple

import numpy as np

from .bpe import (
    EDGE,
    SHORT_BYTES,
    Chains,
    Model,
    Turns,
    merge_long_word,
    merge_short_words,
    new_chains,
    new_tree,
    new_turns,
    spell,
)
from .intrinsics import LANES, ONE, WINDOW, ZERO, below, choose, copy, equal, first_bit, load64, store64
from .jit import helper, inline, kernel
from .ragged import Array, Ragged
from .words import (
    BLOCK_WORDS,
    HALF,
    HIGH,
    INLINE_BYTES,
    LOW_HALF,
    MIX_A,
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

PLACE_BITS = 14  # 256 KB. It holds some 85% of the words of code, and a larger one was slower
KEY_BYTES = 8
NO_KEY = ~ZERO  # of a word that is too long
ID_BYTES = (ONE << TOP_BYTE) - ONE  # of packed ids
_SHIFT = np.uint64(64 - PLACE_BITS)
_SPARE_ENTRY = np.uint64(2 << PLACE_BITS)  # takes what does not fit, which spares a branch
_PADDING = np.array([(1 << 64) - (1 << 8 * size) for size in range(KEY_BYTES + 1)] + [int(NO_KEY)], np.uint64)


class Block(NamedTuple):
    """This holds the words that are being encoded together."""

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


SPILLED = np.uint64(0xFF)
UNCACHED = np.uint64(0xFE)  # in place of a slot: a long word, which seldom comes again
IN_SLOT = np.uint64(0xFF) << TOP_BYTE  # plus its slot, in place of the ids of a word that has too many to be packed
SLACK = 16  # a value is written whole, and the next word's ids overwrite what was too much
WORD, ROW, OUT = range(3)  # entries of `progress`: the next word, the next row, and the bytes written


class Cache(NamedTuple):
    front: Array
    table: WordTable
    pool: Array
    pool_used: Array
    id_bytes: int
    block: Block
    chains: Chains  # of a block's new words
    turns: Turns
    new_slots: Array
    new_firsts: Array  # the first cell of each


class LongScratch(NamedTuple):
    chains: Chains
    tree: Array
    word_bytes: int


def long_scratch(word_bytes: int) -> LongScratch:
    return LongScratch(new_chains(word_bytes), new_tree(word_bytes), word_bytes)


class WordEncoder:
    """This encodes words for one thread. `fixed` gives words that are one token, whatever the merges would make."""

    def __init__(
        self, model: Model, dtype: np.dtype[Any], fixed: tuple[Ragged, Array] | None = None, slot_bits: int = 20
    ) -> None:
        self.model = model
        self._dtype = dtype
        nothing: tuple[Ragged, Array] = (Ragged.from_bytes([]), np.empty(0))
        self._fixed_words, self._fixed_ids = fixed or nothing
        slot_bits = max(slot_bits, (4 * len(self._fixed_words)).bit_length())
        self._scratch = long_scratch(1 << 12)
        self.cache = Cache(
            front=new_front(),
            table=new_table(slot_bits, arena_bytes=(16 << slot_bits) + len(self._fixed_words.values) + SHORT_BYTES),
            pool=np.empty((8 << slot_bits) + 4 * SHORT_BYTES + SLACK, np.uint8),
            pool_used=np.zeros(1, np.int64),
            id_bytes=dtype.itemsize,
            block=new_block(),
            chains=new_chains(BLOCK_WORDS * (SHORT_BYTES + LANES)),
            turns=new_turns(BLOCK_WORDS),
            new_slots=np.empty(BLOCK_WORDS, np.uint64),
            new_firsts=np.empty(BLOCK_WORDS, np.uint64),
        )
        self._add_fixed_words()

    def encode(self, words: Ragged, first_words: Array) -> Ragged:
        """Return a row of ids for each `words[first_words[i] : first_words[i + 1]]`. No word may be empty."""
        width = self._dtype.itemsize
        output = np.empty(len(words.values) * width + SLACK, np.uint8)
        ends = np.zeros(len(first_words), np.int64)
        progress = np.zeros(3, np.int64)
        scratch = self._scratch
        while True:
            encode_words(
                self.model, self.cache, scratch, words.values, words.offsets, first_words, output, ends, progress
            )
            if progress[WORD] == len(words):
                # A copy, so that the room for the worst case goes back to the allocator while it is still warm.
                return Ragged(output[: ends[-1]].view(self._dtype).copy(), ends // width)
            if len(words[progress[WORD]]) > SHORT_BYTES:
                scratch = long_scratch(int(words.lengths.max()))
            else:
                self._empty_cache()

    def _empty_cache(self) -> None:
        for array in (self.cache.table.slots, self.cache.table.used, self.cache.pool_used):
            array[:] = 0
        self._add_fixed_words()

    def _add_fixed_words(self) -> None:
        words = self._fixed_words
        if len(words):
            size = np.uint64(self._dtype.itemsize) << TOP_BYTE
            _add_single_tokens(self.cache.table, words.values, words.offsets, self._fixed_ids.astype(np.uint64), size)


@kernel
def _add_single_tokens(table: WordTable, text: Array, bounds: Array, ids: Array, size: np.uint64) -> None:
    for first in range(0, len(ids), BLOCK_WORDS):
        block = bounds[first : first + BLOCK_WORDS + 1]
        look_up_block(table, text, block[:-1], block[1:])
        for word in range(np.uint64(len(block) - 1)):
            slot = find_slot(table, word, text, block[word])
            claim_slot(table, slot, word, text, block[word], block[word + ONE] - block[word])
            table.slots[slot + VALUE] = ids[np.uint64(first) + word]
            table.slots[slot + VALUE_2] = size


@inline
def _find_slots(model: Model, cache: Cache, text: Array, missed: np.uint64, longest: int) -> tuple[int, int]:
    """Give a slot to each word that the front table missed, and spell out the new ones.

    Returns how many words there was room for, and how many of those are new.
    """
    table = cache.table
    block = cache.block
    new = 0
    cell = ZERO
    pool_left = len(cache.pool) - SLACK - cache.pool_used[0]
    for i in range(look_up_block(table, text, block.starts[:missed], block.ends[:missed])):
        miss = table.block[ODD + i]
        start = block.starts[miss]
        slot = find_slot(table, miss, text, start)
        if table.slots[slot + HIGH] == ZERO:
            length = block.ends[miss] - start
            if SHORT_BYTES < length <= longest:
                table.block[SLOTS + miss] = UNCACHED
                continue
            pool_left -= length * cache.id_bytes
            if length > SHORT_BYTES or pool_left < 0 or not has_room(table, length):
                return np.int64(miss), new
            claim_slot(table, slot, miss, text, start, length)
            cache.new_slots[new] = slot
            cache.new_firsts[new] = cache.turns.firsts[new] = cell
            cell = spell(model, model.characters, cache.chains, cell, text[start : start + length])
            cache.turns.ends[new] = cell
            new += 1
        table.block[SLOTS + miss] = slot
    return np.int64(missed), new


@inline
def _write_chain(chains: Chains, first: np.uint64, output: Array, out: int, id_bytes: int) -> int:
    cell = chains.following[first]
    while chains.ids[cell] != EDGE:
        store64(output, out, np.uint64(chains.ids[cell]))
        cell = chains.following[cell]
        out += id_bytes
    return out


@inline
def _fill_slots(cache: Cache, new: int) -> None:
    """Store the ids of the new words, once they are merged."""
    slots = cache.table.slots
    for i in range(new):
        slot = cache.new_slots[i]
        start = cache.pool_used[0]
        size = _write_chain(cache.chains, cache.new_firsts[i], cache.pool, start, cache.id_bytes) - start
        if size <= INLINE_BYTES:
            slots[slot + VALUE] = load64(cache.pool, start)
            slots[slot + VALUE_2] = load64(cache.pool, start + 8) << 8 >> 8 | np.uint64(size) << TOP_BYTE
        else:
            slots[slot + VALUE] = np.uint64(start) << HALF | np.uint64(size)
            slots[slot + VALUE_2] = SPILLED << TOP_BYTE
            cache.pool_used[0] += size


@helper
def _read_slots(cache: Cache, text: Array, placed: int) -> None:
    """Hand the ids of the words that the front table missed to the block, and to that table."""
    block = cache.block
    for miss in range(np.uint64(placed)):
        slot = cache.table.block[SLOTS + miss]
        packed = IN_SLOT | slot
        if slot != UNCACHED:
            head = cache.table.slots[slot + VALUE]
            size = cache.table.slots[slot + VALUE_2] >> TOP_BYTE
            packed = choose((size <= KEY_BYTES) & (head <= ID_BYTES), head | size << TOP_BYTE, packed)
            remember(cache.front, text, block.starts[miss], block.ends[miss], packed)
        block.packed[block.missed[miss]] = packed


@inline
def _write_slot(cache: Cache, slot: np.uint64, output: Array, out: int) -> int:
    head = cache.table.slots[slot + VALUE]
    tail = cache.table.slots[slot + VALUE_2]
    if tail >> TOP_BYTE == SPILLED:
        copy(output, out, cache.pool, np.int64(head >> HALF), np.int64(head & LOW_HALF))
        return out + np.int64(head & LOW_HALF)
    store64(output, out, head)
    store64(output, out + 8, tail)
    return out + np.int64(tail >> TOP_BYTE)


@helper
def _write_cached(cache: Cache, first: int, count: int, output: Array) -> int:
    """Write the ids of a block's words from number `first` on. Returns the first that is uncached, or `count`."""
    block = cache.block
    out = block.id_ends[first]
    for word in range(np.uint64(first), np.uint64(count)):
        packed = block.packed[word]
        if packed < IN_SLOT:
            store64(output, out, packed & ID_BYTES)
            out += np.int64(packed >> TOP_BYTE)
        elif packed != IN_SLOT | UNCACHED:
            out = _write_slot(cache, packed - IN_SLOT, output, out)
        else:
            return np.int64(word)
        block.id_ends[word + ONE] = out
    return count


@kernel
def encode_words(
    model: Model,
    cache: Cache,
    scratch: LongScratch,
    text: Array,
    all_bounds: Array,
    first_words: Array,
    output: Array,
    ends: Array,
    progress: Array,
) -> None:
    """Go on from `progress` to the end, or to the first word with no room in the cache or the scratch."""
    id_ends = cache.block.id_ends
    while progress[WORD] < len(all_bounds) - 1:
        first = progress[WORD]
        bounds = all_bounds[first : first + BLOCK_WORDS + 1]
        missed = look_up_front(cache.front, cache.block, text, bounds)
        placed, new = _find_slots(model, cache, text, missed, scratch.word_bytes)
        merge_short_words(model, cache.chains, cache.turns, np.uint64(new))
        _fill_slots(cache, new)
        _read_slots(cache, text, placed)
        count = len(bounds) - 1 if placed == np.int64(missed) else np.int64(cache.block.missed[placed])
        id_ends[0] = progress[OUT]
        word = np.int64(0)
        while word < count:
            word = _write_cached(cache, word, count, output)
            if word < count:
                end = spell(model, model.characters, scratch.chains, ZERO, text[bounds[word] : bounds[word + 1]])
                merge_long_word(model, scratch.chains, scratch.tree, end)
                id_ends[word + 1] = _write_chain(scratch.chains, ZERO, output, id_ends[word], cache.id_bytes)
                word += 1
        row = progress[ROW]
        while row < len(ends) and first_words[row] <= first + count:
            ends[row] = id_ends[first_words[row] - first]
            row += 1
        progress[WORD] = first + count
        progress[ROW] = row
        progress[OUT] = id_ends[count]
        if count < len(bounds) - 1:
            return
