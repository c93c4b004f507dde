"""Learn BPE merges from word counts, by the reference's rules.

The highest count wins, and a tie goes to the smallest (left id, right id). "aaa" counts (a, a) twice and
is replaced from the left. Each merge takes the next id: the reference would reuse the id of a token with
the same text, but a span that no merge has crossed is always cut the same way, so no text is built twice.

A merge touches only the positions of its pair, so a word is never scanned again, however long it is.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .intrinsics import ONE, ZERO, prefetch
from .jit import helper, inline, kernel
from .pair_index import (
    COUNT,
    EMPTY,
    HEAP_SIZE,
    KEY,
    PAIRS,
    POSITIONS,
    RIGHT_MASK,
    SIZE,
    START,
    PairIndex,
    Words,
    band_of,
    find_pair,
    heap_pop,
    heap_push,
    home_row,
    index_byte_pairs,
    index_pairs,
    pair_key,
    prune,
)
from .ragged import Array

BYTE_TOKENS = 256
PAUSED, FULL, EXHAUSTED = range(3)  # why the loop returned
MERGES_PER_CALL = 256  # between progress reports
# Pairs kept for each merge still to learn. Too few costs a second reading of the words, never exactness.
# With 2, random identifiers needed that reading, which took twice the time and nearly three times the memory.
PAIRS_PER_MERGE = 4

LEFT, RIGHT = range(2)
WEIGHT, TIMES, PLACE, STEP = range(4)  # columns of `Neighbours.seen`
BLOCK_POSITIONS = 256  # are fetched while the block before them is merged


class Neighbours(NamedTuple):
    """This holds the tokens beside the pair being merged, summed so that the table is updated once for each."""

    # [side, id] -> WEIGHT, TIMES, and the next PLACE in `positions` for its pair with the new token. A pair that is
    # not listed has a STEP of 0 and writes to a spare place, which saves a branch.
    seen: Array
    ids: Array  # [side] -> the ids with TIMES > 0
    sizes: Array  # [side] -> how many there are
    beside: Array  # [replacement, side] -> id


def learn_merges(
    words: Words,
    min_count: int,
    max_token_bytes: int,
    report: Callable[[int], object] = lambda learned: None,
    *,
    first_id: int = BYTE_TOKENS,
    approve: Callable[[int, int, int], bool] | None = None,
    threads: int = 1,
) -> Array:
    """Merge until every id of `words.token_bytes` is used, or no pair reaches `min_count`.

    Returns rows of (left id, right id); row i makes `first_id + i`. `report` is told of the start and each batch.
    `approve(left, right, new id)` may pass over a pair. The `threads` share the first indexing of byte pairs.
    """
    max_tokens = len(words.token_bytes)
    merges = np.empty((max_tokens, 2), np.int64)
    neighbours = Neighbours(
        seen=np.zeros((2, max_tokens + 1, 4), np.int64),
        ids=np.empty((2, max_tokens + 2), np.uint32),
        sizes=np.zeros(2, np.uint64),
        beside=np.empty((len(words.cells) // 2, 2), words.cells.dtype),
    )
    min_count = max(min_count, 1)
    spare_pairs = 4 * max_tokens
    tokens = first_id
    if tokens >= max_tokens:
        return merges[:0]
    if first_id == BYTE_TOKENS and max_token_bytes >= 2:
        index = index_byte_pairs(words, min_count, spare_pairs, threads)
    else:
        index = index_pairs(words, min_count, max_token_bytes, spare_pairs)
    report(0)
    while tokens < max_tokens:
        before = tokens
        pause_at = min(tokens + (1 if approve else MERGES_PER_CALL), max_tokens)
        best = _best_row(index) if approve else EMPTY
        if approve and best != EMPTY:
            key = int(index.table[best, KEY])
            if not approve(key >> 32, key & RIGHT_MASK, tokens):
                index.table[best, COUNT] = 0
                continue
        tokens, status = merge_pairs(words, index, neighbours, merges, tokens, pause_at, max_token_bytes)
        report(tokens - before)
        if status == FULL:
            index = prune(index, PAIRS_PER_MERGE * (max_tokens - tokens), spare_pairs)
        elif status == EXHAUSTED:
            if index.floor == min_count:
                break
            del index  # before its successor is built
            index = index_pairs(words, min_count, max_token_bytes, spare_pairs)
    return merges[first_id:tokens]


@inline
def _note(neighbours: Neighbours, side: int, token: np.uint64, weight: int) -> None:
    neighbours.ids[side, neighbours.sizes[side]] = token
    neighbours.sizes[side] += np.uint64(neighbours.seen[side, token, TIMES] == 0)
    neighbours.seen[side, token, WEIGHT] += weight
    neighbours.seen[side, token, TIMES] += 1


@helper
def _replace(words: Words, positions: Array, neighbours: Neighbours, left: int, right: int, new: int) -> int:
    """Write `new` over the pair. Moves the positions where it stood to the front, and returns their number.

    About half of the positions are out of date, so a pass with no branch drops those from each block first.
    """
    cells = words.cells
    left_bytes = np.uint64(words.token_bytes[left])
    new_bytes = np.uint64(words.token_bytes[new])
    replaced = ZERO
    band = 0
    for at in positions[:BLOCK_POSITIONS]:
        prefetch(cells, np.int64(at))
    for first in range(0, len(positions), BLOCK_POSITIONS):
        kept = replaced
        for i in range(first, min(first + BLOCK_POSITIONS, len(positions))):
            prefetch(cells, np.int64(positions[np.uint64(min(i + BLOCK_POSITIONS, len(positions) - 1))]))
            at = positions[kept] = np.uint64(positions[np.uint64(i)])
            kept += np.uint64((cells[at] == left) & (cells[at + left_bytes] == right))
        for candidate in range(replaced, kept):
            at = np.uint64(positions[candidate])
            if cells[at] != left:  # in "aaa", the first pair has taken half of the second
                continue
            band = band_of(words, np.int64(at), band)
            before = neighbours.beside[replaced, LEFT] = cells[at - ONE]
            after = neighbours.beside[replaced, RIGHT] = cells[at + new_bytes]
            if before == new:  # the pair (new, new) is listed once, by its right half
                neighbours.beside[replaced - ONE, RIGHT] = len(words.token_bytes)
            _note(neighbours, LEFT, before, words.band_counts[band])
            _note(neighbours, RIGHT, after, words.band_counts[band])
            cells[at] = cells[at + left_bytes] = cells[at + new_bytes - ONE] = new
            positions[replaced] = at
            replaced += ONE
    return np.int64(replaced)


@inline
def _side_key(side: int, neighbour: int, token: int) -> int:
    return pair_key(neighbour, token) if side == LEFT else pair_key(token, neighbour)


@helper
def _recount(
    words: Words, index: PairIndex, neighbours: Neighbours, left: int, right: int, new: int, max_token_bytes: int
) -> None:
    """Move each neighbour's weight from its pair with the old token to its pair with the new one."""
    table = index.table
    used = index.used
    for side in range(2):
        old = left if side == LEFT else right
        for neighbour in neighbours.ids[side, : neighbours.sizes[side]]:
            prefetch(table, np.int64(home_row(table, _side_key(side, neighbour, old))))
        for neighbour in neighbours.ids[side, : neighbours.sizes[side]]:
            weight = neighbours.seen[side, neighbour, WEIGHT]
            times = neighbours.seen[side, neighbour, TIMES]
            key = _side_key(side, neighbour, old)
            row = find_pair(table, key)
            if table[row, KEY] == key:
                table[row, COUNT] -= weight
            if side == RIGHT and neighbour == left:
                # In "abab", the first "ab" saw "a" on its right, and the second took that "a" away.
                weight -= neighbours.seen[LEFT, new, WEIGHT]
                times -= neighbours.seen[LEFT, new, TIMES]
            neighbours.seen[side, neighbour, PLACE] = len(index.positions) - 1
            neighbours.seen[side, neighbour, STEP] = 0
            if neighbour == len(words.token_bytes):
                continue
            if weight >= index.floor and words.token_bytes[neighbour] + words.token_bytes[new] <= max_token_bytes:
                key = _side_key(side, neighbour, new)
                row = find_pair(table, key)
                table[row, KEY] = key
                table[row, COUNT] = weight
                table[row, START] = neighbours.seen[side, neighbour, PLACE] = used[POSITIONS]
                table[row, SIZE] = times
                neighbours.seen[side, neighbour, STEP] = 1
                used[POSITIONS] += times
                used[PAIRS] += 1
                used[HEAP_SIZE] = heap_push(index.heap, used[HEAP_SIZE], -weight, key)


@helper
def _list_new_pairs(words: Words, index: PairIndex, neighbours: Neighbours, replaced: Array, new: int) -> None:
    seen = neighbours.seen
    seen[RIGHT, len(words.token_bytes), PLACE] = len(index.positions) - 1  # `_replace` may list a gap that it never saw
    for i in range(np.uint64(len(replaced))):
        before = neighbours.beside[i, LEFT]
        after = neighbours.beside[i, RIGHT]
        back = words.token_bytes[np.uint64(min(before, new))]  # the gap has no length, and any will do
        index.positions[np.uint64(seen[LEFT, before, PLACE])] = replaced[i] - back
        seen[LEFT, before, PLACE] += seen[LEFT, before, STEP]
        index.positions[np.uint64(seen[RIGHT, after, PLACE])] = replaced[i]
        seen[RIGHT, after, PLACE] += seen[RIGHT, after, STEP]
    for side in range(2):
        for neighbour in neighbours.ids[side, : neighbours.sizes[side]]:
            neighbours.seen[side, neighbour, WEIGHT] = neighbours.seen[side, neighbour, TIMES] = 0
        neighbours.sizes[side] = 0


@kernel
def _best_row(index: PairIndex) -> int:
    """Bring the top of the heap up to date. Returns its pair's row, or EMPTY if no pair is left."""
    table = index.table
    heap = index.heap
    used = index.used
    while used[HEAP_SIZE]:
        key = heap[0, 1]
        row = find_pair(table, key)
        if table[row, COUNT] == -heap[0, 0]:
            return np.int64(row)
        used[HEAP_SIZE] = heap_pop(heap, used[HEAP_SIZE])
        if table[row, COUNT] >= index.floor:
            used[HEAP_SIZE] = heap_push(heap, used[HEAP_SIZE], -table[row, COUNT], key)
    return EMPTY


@kernel
def merge_pairs(
    words: Words, index: PairIndex, neighbours: Neighbours, merges: Array, new: int, pause_at: int, max_token_bytes: int
) -> tuple[int, int]:
    """Make tokens from id `new` on. Returns the next free id, and why it stopped."""
    table = index.table
    heap = index.heap
    used = index.used
    while new < pause_at:
        row = _best_row(index)
        if row == EMPTY:
            return new, EXHAUSTED
        if used[PAIRS] + 2 * (new + 1) > len(heap) or used[POSITIONS] > index.position_limit:
            return new, FULL
        used[HEAP_SIZE] = heap_pop(heap, used[HEAP_SIZE])
        left = table[row, KEY] >> 32
        right = table[row, KEY] & RIGHT_MASK
        merges[new, 0] = left
        merges[new, 1] = right
        words.token_bytes[new] = words.token_bytes[left] + words.token_bytes[right]
        positions = index.positions[table[row, START] : table[row, START] + table[row, SIZE]]
        replaced = _replace(words, positions, neighbours, left, right, new)
        _recount(words, index, neighbours, left, right, new, max_token_bytes)
        _list_new_pairs(words, index, neighbours, positions[:replaced], new)
        table[row, COUNT] = 0
        new += 1
    return new, PAUSED
