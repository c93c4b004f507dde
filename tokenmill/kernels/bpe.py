"""Apply merges to words: the lowest rank first, and the leftmost of equals.

Words lie side by side in `Chains`, each a linked list of tokens between two EDGE cells:

    " cats" as [" c", "at", "s"]:   EDGE  " c"  .  "at"  .  "s"  EDGE

A short word finds its next merge by a vector minimum over its keys. One merge must wait for the one before,
so many words take turns, and the processor overlaps their waits. A long word uses a heap.
"""

from typing import NamedTuple

import numpy as np

from .jit import helper, inline
from .pairs import heap_pop, heap_push
from .ragged import Array
from .ranks import EDGE, NO_RANK, NO_TOKEN, RANK_BITS, Model, rank_of
from .vectors import LANES, ONE, lowest

PLACE_BITS = 32 - RANK_BITS
PLACE_MASK = np.uint64((1 << PLACE_BITS) - 1)
SHORT_BYTES = (1 << PLACE_BITS) - 2
NO_MERGE = NO_RANK << np.uint64(PLACE_BITS)  # a key is this or more if its cell starts no merge


class Chains(NamedTuple):
    ids: Array
    keys: Array  # `rank << PLACE_BITS | place in the word`, for the merge of each token with the next
    previous: Array
    following: Array


def new_chains(cells: int) -> Chains:
    return Chains(*np.empty((4, cells + 2 * LANES), np.uint32))


@inline
def _set_key(model: Model, chains: Chains, first: np.uint64, cell: np.uint64, left: int, right: int) -> None:
    chains.keys[cell] = rank_of(model, left, right) << PLACE_BITS | cell - first & PLACE_MASK


@helper
def spell(model: Model, chains: Chains, first: np.uint64, word: Array) -> np.uint64:
    """Lay out a word's bytes from cell `first` on. Returns the next free cell, a multiple of LANES further."""
    cell, left = first, EDGE
    chains.ids[first] = EDGE
    for byte in word:
        token = model.byte_ids[byte]
        if token != NO_TOKEN:
            _set_key(model, chains, first, cell, left, token)
            chains.following[cell], chains.previous[cell + ONE], chains.ids[cell + ONE] = cell + ONE, cell, token
            cell, left = cell + ONE, token
    chains.following[cell], chains.ids[cell + ONE] = cell + ONE, EDGE
    for i in range(np.uint64(LANES + 1)):
        chains.keys[cell + i] = NO_MERGE
    return first + np.uint64((np.int64(cell - first) + 1) // LANES * LANES + LANES)


@inline
def _merge_at(model: Model, chains: Chains, first: np.uint64, cell: np.uint64, rank: np.uint64) -> None:
    absorbed, new = chains.following[cell], model.new_ids[rank]
    before, after = np.uint64(chains.previous[cell]), chains.following[absorbed]
    chains.ids[cell], chains.following[cell], chains.previous[after] = new, after, cell
    chains.keys[absorbed] = NO_MERGE
    _set_key(model, chains, first, before, chains.ids[before], new)
    _set_key(model, chains, first, cell, new, chains.ids[after])


@helper
def merge_short_words(model: Model, chains: Chains, firsts: Array, ends: Array) -> None:
    """Word i has the cells from `firsts[i]` to `ends[i]`. Both arrays are overwritten."""
    unfinished = np.uint64(len(firsts))
    while unfinished:
        count, unfinished = unfinished, np.uint64(0)
        for i in range(count):
            first, end = firsts[i], ends[i]
            key, at = lowest(chains.keys, np.int64(first)), np.int64(first) + LANES
            while at < np.int64(end):
                key, at = min(key, lowest(chains.keys, at)), at + LANES
            if key < NO_MERGE:
                _merge_at(model, chains, first, first + (key & PLACE_MASK), key >> PLACE_BITS)
                firsts[unfinished], ends[unfinished] = first, end
                unfinished += ONE


@helper
def merge_long_word(model: Model, chains: Chains, heap: Array) -> None:
    """The word starts at cell 0. Each step takes one entry off the heap and adds at most two."""
    first, cell, queued = np.uint64(0), 1, 0
    while chains.ids[cell] != EDGE:
        if chains.keys[cell] < NO_MERGE:
            queued = heap_push(heap, queued, np.int64(chains.keys[cell] >> PLACE_BITS), cell)
        cell += 1
    while queued:
        rank, cell = heap[0, 0], heap[0, 1]
        queued = heap_pop(heap, queued)
        if np.int64(chains.keys[cell] >> PLACE_BITS) == rank:
            _merge_at(model, chains, first, np.uint64(cell), np.uint64(rank))
            for changed in (np.int64(chains.previous[cell]), cell):
                if chains.keys[changed] < NO_MERGE:
                    queued = heap_push(heap, queued, np.int64(chains.keys[changed] >> PLACE_BITS), changed)
