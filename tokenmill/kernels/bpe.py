"""Apply merges to one word: the lowest rank first, and the leftmost of equals."""

from typing import NamedTuple

import numpy as np

from .jit import helper, inline
from .pairs import KEY, find_pair, heap_pop, heap_push, new_pair_table, pair_key
from .ragged import Array

NO_TOKEN = -1
NO_MERGE = np.iinfo(np.int64).max
ID_MASK = 0xFFFFFFFF
SCAN_LIMIT = 48  # up to this many tokens, scanning for the best merge is quicker than a heap


class Model(NamedTuple):
    """A merge is `rank << 32 | new id`, so that the smaller one goes first."""

    byte_ids: Array  # NO_TOKEN for a byte that the vocabulary lacks: the reference drops those
    merges: Array  # a pair table with one value, the merge


class Scratch(NamedTuple):
    """Room for one word."""

    ids: Array
    merges: Array  # of each token with the next one
    previous: Array
    following: Array
    heap: Array  # (merge, position)


def new_model(byte_ids: Array, merges: Array) -> Model:
    """`merges` has a row of (left id, right id, new id) for each rank."""
    ranks = np.arange(len(merges), dtype=np.int64)
    rows = np.stack([merges[:, 0] << 32 | merges[:, 1], ranks << 32 | merges[:, 2]], axis=1)
    return Model(byte_ids.astype(np.int32), new_pair_table(rows, len(rows)))


def new_scratch(word_bytes: int) -> Scratch:
    ids, previous, following = np.empty((3, word_bytes), np.int32)
    # Each step takes one entry off the heap and adds at most two, so it never holds twice the word's length.
    return Scratch(ids, np.empty(word_bytes, np.int64), previous, following, np.empty((2 * word_bytes, 2), np.int64))


@inline
def _merge_of(model: Model, left: int, right: int) -> int:
    key = pair_key(left, right)
    row = find_pair(model.merges, key)
    return model.merges[row, 1] if model.merges[row, KEY] == key else NO_MERGE


@helper
def _merge_by_scanning(model: Model, scratch: Scratch, size: int) -> int:
    ids, merges = scratch.ids, scratch.merges
    while size > 1:
        best, at = NO_MERGE, 0
        for i in range(size - 1):
            if merges[i] < best:
                best, at = merges[i], i
        if best == NO_MERGE:
            break
        size -= 1
        ids[at] = best & ID_MASK
        for i in range(at + 1, size):
            ids[i], merges[i] = ids[i + 1], merges[i + 1]
        if at > 0:
            merges[at - 1] = _merge_of(model, ids[at - 1], ids[at])
        if at + 1 < size:
            merges[at] = _merge_of(model, ids[at], ids[at + 1])
    return size


@helper
def _merge_by_heap(model: Model, scratch: Scratch, size: int) -> int:
    ids, merges, previous, following, heap = scratch
    queued = 0
    for at in range(size):
        previous[at], following[at] = at - 1, at + 1
        if merges[at] != NO_MERGE:
            queued = heap_push(heap, queued, merges[at], at)
    while queued:
        merge, at = heap[0, 0], heap[0, 1]
        queued = heap_pop(heap, queued)
        if merges[at] != merge:
            continue
        absorbed = following[at]
        ids[at], following[at] = merge & ID_MASK, following[absorbed]
        merges[at] = merges[absorbed] = NO_MERGE
        if following[at] < size:
            previous[following[at]] = at
        for left in (np.int64(previous[at]), at):
            if left >= 0 and following[left] < size:
                merges[left] = _merge_of(model, ids[left], ids[following[left]])
                if merges[left] != NO_MERGE:
                    queued = heap_push(heap, queued, merges[left], left)
    at = count = 0
    while at < size:
        ids[count] = ids[at]
        at, count = following[at], count + 1
    return count


@helper
def encode_word(model: Model, scratch: Scratch, text: Array, start: int, end: int) -> int:
    """Leave the word's ids at the front of `scratch.ids`, and return their number."""
    size = 0
    for at in range(start, end):
        token = model.byte_ids[text[at]]
        if token != NO_TOKEN:
            scratch.ids[size], scratch.merges[size] = token, NO_MERGE
            if size:
                scratch.merges[size - 1] = _merge_of(model, scratch.ids[size - 1], token)
            size += 1
    if size <= SCAN_LIMIT:
        return _merge_by_scanning(model, scratch, size)
    return _merge_by_heap(model, scratch, size)
