"""Apply merges to words: the lowest rank first, and the leftmost of equals.

Words lie side by side in `Chains`, each a linked list of tokens between two EDGE cells:

    " cats" as [" c", "at", "s"]:   EDGE  " c"  .  "at"  .  "s"  EDGE

A short word finds its next merge by a vector minimum over its keys. One merge must wait for the one before,
so many words take turns, and the processor overlaps their waits. A long word keeps those minima in a tree.
"""

from typing import NamedTuple

import numpy as np

from .jit import helper, inline
from .ragged import Array
from .ranks import EDGE, NO_RANK, NO_TOKEN, RANK_BITS, Model, rank_of
from .vectors import LANES, ONE, ZERO, lowest

PLACE_BITS = 32 - RANK_BITS
PLACE_MASK = np.uint64((1 << PLACE_BITS) - 1)
SHORT_BYTES = (1 << PLACE_BITS) - 2
NO_MERGE = NO_RANK << np.uint64(PLACE_BITS)  # a key is this or more if its cell starts no merge
FAN_OUT = np.uint64(LANES)
CELL_MASK = np.uint64(0xFFFFFFFF)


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
            key = lowest(chains.keys, first, end - first)
            if key < NO_MERGE:
                _merge_at(model, chains, first, first + (key & PLACE_MASK), key >> PLACE_BITS)
                firsts[unfinished], ends[unfinished] = first, end
                unfinished += ONE


def new_tree(cells: int) -> Array:
    """Node n has the least `rank << 32 | cell` of nodes LANES * n and up; a leaf, that of LANES cells."""
    blocks, first_leaf = cells // LANES + 2, 1
    while first_leaf < blocks:
        first_leaf *= LANES
    return np.empty(first_leaf + blocks + LANES, np.uint64)


@inline
def _set_leaf(chains: Chains, tree: Array, first_leaf: np.uint64, block: np.uint64) -> None:
    key = lowest(chains.keys, block * FAN_OUT, FAN_OUT)
    tree[first_leaf + block] = key >> PLACE_BITS << 32 | block * FAN_OUT + (key & PLACE_MASK) % FAN_OUT


@helper
def merge_long_word(model: Model, chains: Chains, tree: Array, end: np.uint64) -> None:
    """The word has the cells from 0 to `end`."""
    level, size = ONE, end // FAN_OUT
    while level < size:
        level *= FAN_OUT
    first_leaf = level
    for block in range(size):
        _set_leaf(chains, tree, first_leaf, block)
    while level > ONE:
        for node in range(level + size, level + size + FAN_OUT):
            tree[node] = ~ZERO
        level, size = level // FAN_OUT, (size + FAN_OUT - ONE) // FAN_OUT
        for node in range(level, level + size):
            tree[node] = lowest(tree, node * FAN_OUT, FAN_OUT)
    while tree[1] >> 32 < NO_RANK:
        key = tree[1]
        rank, middle = key >> 32, (key & CELL_MASK) // FAN_OUT
        left = right = middle
        # A run such as "aaaa" has its next merge in the same block, so the rest of the tree can wait.
        while left == right and key >> 32 <= rank:
            cell = key & CELL_MASK
            left, right = np.uint64(chains.previous[cell]) // FAN_OUT, np.uint64(chains.following[cell]) // FAN_OUT
            _merge_at(model, chains, ZERO, cell, key >> 32)
            _set_leaf(chains, tree, first_leaf, middle)
            key = tree[first_leaf + middle]
        for block in (left, right):
            _set_leaf(chains, tree, first_leaf, block)
        left, middle, right = left + first_leaf, middle + first_leaf, right + first_leaf
        while left > ONE:
            left, middle, right = left // FAN_OUT, middle // FAN_OUT, right // FAN_OUT
            tree[left] = lowest(tree, left * FAN_OUT, FAN_OUT)
            if right != left:
                tree[middle] = lowest(tree, middle * FAN_OUT, FAN_OUT)
                tree[right] = lowest(tree, right * FAN_OUT, FAN_OUT)
