"""The two structures that learning merges needs: a table of id pairs, and a heap.

The table is int64 rows with open addressing: column KEY holds `left << 32 | right` or EMPTY, and the
other columns are the caller's. The heap is int64 rows of (priority, tie-breaker), smallest first.
"""

import numpy as np

from .jit import helper, inline, kernel
from .ragged import Array
from .vectors import ONE
from .words import HALF, MIX_A

KEY = 0
EMPTY = -1
RIGHT_MASK = 0xFFFFFFFF


def new_pair_table(rows: Array, capacity: int) -> Array:
    """A table of the given rows, at most half full with `capacity` of them."""
    table = np.zeros((1 << (2 * capacity).bit_length(), rows.shape[1]), np.int64)
    table[:, KEY] = EMPTY
    _insert_rows(table, np.ascontiguousarray(rows, np.int64))
    return table


@inline
def pair_key(left: int, right: int) -> int:
    """Keys sort as (left, right) does, which is the reference's tie-break."""
    return np.int64(left) << 32 | np.int64(right)


@inline
def home_row(table: Array, key: int) -> np.uint64:
    mixed = np.uint64(key) * MIX_A
    return (mixed ^ mixed >> HALF) * MIX_A >> HALF & np.uint64(len(table) - 1)


@inline
def find_pair(table: Array, key: int) -> np.uint64:
    """The row that holds `key`, or the empty one where it belongs."""
    row = home_row(table, key)
    while table[row, KEY] != key and table[row, KEY] != EMPTY:
        row = row + ONE & np.uint64(len(table) - 1)
    return row


@kernel
def _insert_rows(table: Array, rows: Array) -> None:
    for i in range(len(rows)):
        row = find_pair(table, rows[i, KEY])
        for column in range(rows.shape[1]):
            table[row, column] = rows[i, column]


@inline
def _precedes(heap: Array, at: int, priority: int, tie: int) -> bool:
    return bool(heap[at, 0] < priority or (heap[at, 0] == priority and heap[at, 1] < tie))


@helper
def heap_push(heap: Array, size: int, priority: int, tie: int) -> int:
    """Returns the new size."""
    at = size
    while at and not _precedes(heap, at - 1 >> 1, priority, tie):
        parent = at - 1 >> 1
        heap[at, 0], heap[at, 1] = heap[parent, 0], heap[parent, 1]
        at = parent
    heap[at, 0] = priority
    heap[at, 1] = tie
    return size + 1


@helper
def heap_pop(heap: Array, size: int) -> int:
    """Drop row 0. Returns the new size."""
    size -= 1
    priority = heap[size, 0]
    tie = heap[size, 1]
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _precedes(heap, child + 1, heap[child, 0], heap[child, 1]):
            child += 1
        if not _precedes(heap, child, priority, tie):
            break
        heap[at, 0], heap[at, 1] = heap[child, 0], heap[child, 1]
        at = child
    heap[at, 0] = priority
    heap[at, 1] = tie
    return size
