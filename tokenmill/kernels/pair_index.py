"""Lay out all distinct words in one array for the merge loop, and index where each pair occurs in it.

`Words.cells` has a cell for each byte, with a gap around every word. A token's id stands in its first and
its last cell, so both neighbours of a token are one read away and nothing ever moves:

    " cats" as [" c", "at", "s"]:   gap  " c"  " c"  "at"  "at"  "s"  gap

The gap is the id after the last, so that cells take 16 bits up to 65,535 tokens.
Words are sorted by count, so a position's weight follows from which band of equal counts it lies in.

The pair table is int64 rows with open addressing: column KEY holds `left << 32 | right` or EMPTY, and the
other columns are the caller's. The heap is int64 rows of (priority, tie-breaker), smallest first.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from .count import WordCounts
from .intrinsics import ONE, copy, prefetch
from .jit import helper, inline, kernel
from .ragged import Array, offsets_of
from .words import HALF, MIX_A

KEY = 0
EMPTY = -1
RIGHT_MASK = 0xFFFFFFFF


def new_pair_table(rows: Array, capacity: int) -> Array:
    """Return a table of the given rows, at most half full with `capacity` of them."""
    table = np.zeros((1 << (2 * capacity).bit_length(), rows.shape[1]), np.int64)
    table[:, KEY] = EMPTY
    _insert_rows(table, np.ascontiguousarray(rows, np.int64))
    return table


@inline
def pair_key(left: int, right: int) -> int:
    """Return a key that sorts as (left, right) does, which is the reference's tie-break."""
    return np.int64(left) << 32 | np.int64(right)


@inline
def home_row(table: Array, key: int) -> np.uint64:
    mixed = np.uint64(key) * MIX_A
    return (mixed ^ mixed >> HALF) * MIX_A >> HALF & np.uint64(len(table) - 1)


@inline
def find_pair(table: Array, key: int) -> np.uint64:
    """Return the row that holds `key`, or the empty one where it belongs."""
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
    """Add an entry to the heap, and return its new size."""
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


PREFETCH_DISTANCE = 16
_BYTE_GAP = 256  # stands for the gap in a table of byte pairs
_BYTE_CELLS = 257
_SPARE_STRIDE = 32  # positions between the threads' spare places, so that no two share a cache line
COUNT, START, SIZE = range(1, 4)  # columns of the pair table, after KEY
PAIRS, HEAP_SIZE, POSITIONS = range(3)  # entries of `PairIndex.used`


class Words(NamedTuple):
    cells: Array
    band_ends: Array
    band_counts: Array
    token_bytes: Array  # each id's length in cells. The gap is `len(token_bytes)`


class PairIndex(NamedTuple):
    """This holds every pair whose count is at least `floor`, and perhaps some that have since fallen below.

    A pair's positions are `positions[START : START + SIZE]`, ascending. Some may be out of date, as may
    the counts in the heap of (-count, key); both are checked on use.
    """

    table: Array
    heap: Array
    positions: Array
    used: Array
    floor: int
    position_limit: int  # past this many positions, it is time to drop those of dead pairs


def lay_out(counted: WordCounts, byte_ids: Array, max_tokens: int, threads: int = 1) -> Words:
    """Spell each word in the ids of its bytes. Words of tokens, with each id standing for itself, do as well."""
    order = _by_count(counted.counts)
    counts = counted.counts[order]
    starts = offsets_of(counted.words.lengths[order] + 1) + 1
    cells = np.empty(starts[-1], np.uint16 if max_tokens < 1 << 16 else np.uint32)
    cells[0] = max_tokens
    text, offsets, ids = counted.words.values, counted.words.offsets, byte_ids.astype(cells.dtype)
    _in_shares(
        len(order), threads, lambda _, a, b: _spell(text, offsets, order[a:b], ids, max_tokens, cells[starts[a] :])
    )
    last_of_band = np.flatnonzero(np.diff(counts, append=-1))
    return Words(cells, starts[last_of_band + 1], counts[last_of_band], np.ones(max_tokens, np.int64))


def _in_shares(size: int, threads: int, work: Callable[[int, int, int], None]) -> None:
    """Call `work(share, start, stop)` for equal shares of `range(size)`, each on a thread of its own."""
    edges = [size * share // threads for share in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads), edges, edges[1:]))


def _by_count(counts: Array) -> Array:
    """Return a stable argsort. NumPy sorts 16-bit keys in linear time, and few counts need more."""
    cap = np.iinfo(np.uint16).max
    order = np.argsort(np.minimum(counts, cap).astype(np.uint16), kind="stable")
    commonest = order[np.count_nonzero(counts < cap) :]
    commonest[:] = commonest[np.argsort(counts[commonest], kind="stable")]
    return order


def index_byte_pairs(words: Words, floor: int, spare_pairs: int, threads: int = 1) -> PairIndex:
    """Do what `index_pairs` does for words that are still bytes, whose few pairs need no hashing.

    Each thread takes a share of the cells. Its positions of a pair follow those of the thread before it.
    """
    counts, sizes = np.zeros((2, threads, _BYTE_CELLS**2), np.int64)
    last = len(words.cells) - 1
    _in_shares(last, threads, lambda share, a, b: _count_byte_pairs(words, a, b, counts[share], sizes[share]))
    left, right = np.indices((_BYTE_CELLS, _BYTE_CELLS)).reshape(2, -1)
    is_kept = (counts.sum(0) >= floor) & (left != _BYTE_GAP) & (right != _BYTE_GAP)
    starts = offsets_of(sizes.sum(0) * is_kept)
    rows = np.column_stack((left << 32 | right, counts.sum(0), starts[:-1], sizes.sum(0)))[is_kept]
    positions = _new_positions(words, _SPARE_STRIDE * threads)
    spare = starts[-1] + _SPARE_STRIDE * np.arange(1, threads + 1)[:, None]
    places = np.where(is_kept, starts[:-1] + sizes.cumsum(0) - sizes, spare)
    _in_shares(
        last, threads, lambda share, a, b: _list_byte_positions(words.cells, a, b, places[share], is_kept, positions)
    )
    return _new_index(rows, positions, int(starts[-1]), floor, spare_pairs)


def index_pairs(words: Words, floor: int, max_token_bytes: int, spare_pairs: int) -> PairIndex:
    """Find all pairs by reading every word."""
    capacity = 1 << 16
    while True:
        table = new_pair_table(np.empty((0, 4)), capacity)
        if _count_pairs(words, table, capacity, max_token_bytes):
            break
        capacity *= 4
    rows = table[table[:, COUNT] >= floor]
    starts = offsets_of(rows[:, SIZE])
    rows[:, START] = starts[:-1]
    rows[:, SIZE] = 0
    index = _new_index(rows, _new_positions(words), int(starts[-1]), floor, spare_pairs)
    _list_positions(words, index)
    return index


def prune(index: PairIndex, keep: int, spare_pairs: int) -> PairIndex:
    """Raise the floor until about `keep` pairs are left, and free the positions of the rest."""
    counts = index.table[:, COUNT]
    live = counts[counts >= index.floor]
    floor = int(np.partition(live, -keep)[-keep]) if len(live) > keep else index.floor
    rows = index.table[counts >= floor]
    rows = rows[np.argsort(rows[:, START])]
    return _new_index(rows, index.positions, _close_gaps(rows, index.positions), floor, spare_pairs)


def _new_positions(words: Words, spare: int = 0) -> Array:
    """Allocate room for two new positions for each token that a merge removes. Unwritten pages cost nothing."""
    return np.empty(3 * len(words.cells) + spare, np.uint32 if len(words.cells) < 1 << 32 else np.int64)


def _new_index(rows: Array, positions: Array, num_positions: int, floor: int, spare_pairs: int) -> PairIndex:
    table = new_pair_table(rows, 2 * len(rows) + spare_pairs)
    heap = np.empty((len(table) // 2, 2), np.int64)
    order = np.lexsort((rows[:, KEY], -rows[:, COUNT]))  # a sorted array is a heap
    heap[: len(rows), 0] = -rows[order, COUNT]
    heap[: len(rows), 1] = rows[order, KEY]
    used = np.array([len(rows), len(rows), num_positions], np.int64)
    return PairIndex(table, heap, positions, used, floor, num_positions + len(positions) // 12)


@inline
def band_of(words: Words, position: int, low: int) -> int:
    """Return the band that holds `position`, which is band `low` or a later one."""
    if position < words.band_ends[low]:
        return low
    high = len(words.band_ends) - 1
    while low < high:
        middle = low + high >> 1
        if position < words.band_ends[middle]:
            high = middle
        else:
            low = middle + 1
    return low


@kernel
def _spell(text: Array, offsets: Array, order: Array, byte_ids: Array, gap: int, cells: Array) -> None:
    at = 0
    for number in range(len(order)):
        prefetch(offsets, order[min(number + 2 * PREFETCH_DISTANCE, len(order) - 1)])
        prefetch(text, offsets[order[min(number + PREFETCH_DISTANCE, len(order) - 1)]])
        word = order[number]
        for i in range(np.uint64(offsets[word]), np.uint64(offsets[word + 1])):
            cells[np.uint64(at)] = byte_ids[text[i]]
            at += 1
        cells[at] = gap
        at += 1


@inline
def _byte_pair_at(cells: Array, at: int) -> np.uint64:
    return np.uint64(min(cells[np.uint64(at)], _BYTE_GAP) * _BYTE_CELLS + min(cells[np.uint64(at + 1)], _BYTE_GAP))


@kernel
def _count_byte_pairs(words: Words, start: int, stop: int, counts: Array, sizes: Array) -> None:
    for band in range(len(words.band_ends)):
        end = min(words.band_ends[band] - 1, stop)
        weight = words.band_counts[band]
        for at in range(start, end):
            pair = _byte_pair_at(words.cells, at)
            counts[pair] += weight
            sizes[pair] += 1
        start = max(start, end)


@kernel
def _list_byte_positions(
    cells: Array, start: int, stop: int, next_places: Array, is_kept: Array, positions: Array
) -> None:
    """List each pair's positions. Those that are not kept write to one spare place, which saves a branch."""
    for at in range(start, stop):
        pair = _byte_pair_at(cells, at)
        positions[np.uint64(next_places[pair])] = at
        next_places[pair] += is_kept[pair]


@inline
def _pair_at(words: Words, at: int) -> tuple[int, int]:
    """Return the key of the pair that starts at `at`, or EMPTY, and where the next token starts."""
    gap = len(words.token_bytes)
    left = words.cells[at]
    if left == gap:
        return EMPTY, at + 1
    after = at + words.token_bytes[left]
    right = words.cells[after]
    return (EMPTY if right == gap else pair_key(left, right)), after


@kernel
def _count_pairs(words: Words, table: Array, capacity: int, max_token_bytes: int) -> bool:
    """Fill in COUNT and SIZE. Returns False if there are more than `capacity` pairs."""
    at = band = 0
    while at < len(words.cells):
        key, after = _pair_at(words, at)
        if key != EMPTY and after - at + words.token_bytes[words.cells[after]] <= max_token_bytes:
            row = find_pair(table, key)
            if table[row, KEY] == EMPTY:
                table[row, KEY] = key
                capacity -= 1
                if capacity < 0:
                    return False
            band = band_of(words, at, band)
            table[row, COUNT] += words.band_counts[band]
            table[row, SIZE] += 1
        at = after
    return True


@kernel
def _list_positions(words: Words, index: PairIndex) -> None:
    at = 0
    while at < len(words.cells):
        key, after = _pair_at(words, at)
        if key != EMPTY:
            row = find_pair(index.table, key)
            if index.table[row, KEY] == key:
                index.positions[index.table[row, START] + index.table[row, SIZE]] = at
                index.table[row, SIZE] += 1
        at = after


@kernel
def _close_gaps(rows: Array, positions: Array) -> int:
    """Move the rows' positions to the front, given rows in order of START. Returns how many there are."""
    to = 0
    for row in range(len(rows)):
        start = rows[row, START]
        size = rows[row, SIZE]
        if size:
            copy(positions, to, positions, start, size)
        rows[row, START] = to
        to += size
    return to
