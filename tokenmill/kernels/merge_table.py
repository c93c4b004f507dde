"""A tokenizer's merges, found by their pair with no branch: a perfect hash table.

A pair's hash picks a bucket. Each bucket has a salt, chosen so that its pairs land on rows of their own.
A row is `left << 43 | right << 22 | rank`. The table of a 32k vocabulary takes 512 KB, and so stays in cache.
"""

from typing import NamedTuple

import numpy as np

from .jit import inline, kernel
from .ragged import Array, offsets_of
from .words import MIX_A, MIX_B

ID_BITS = 21
RANK_BITS = 22
EDGE = (1 << ID_BITS) - 1  # stands before and after a word, and merges with nothing
NO_RANK = np.uint64((1 << RANK_BITS) - 1)
MAX_IDS = EDGE
MAX_MERGES = int(NO_RANK)
NO_TOKEN = -1
WHOLE_PIECE = 0xFF  # no byte of UTF-8; it may lead a word of characters, and is then not spelled
_FREE = ~np.uint64(0)
_BUCKET_BITS = 3  # a bucket for every eight rows


class Characters(NamedTuple):
    """How a model spells a word if it starts from characters. For one with no id, it tries `Model.byte_ids`."""

    ids: Array  # by code point
    unknown: int  # the id of a character that cannot be spelled; with NO_TOKEN, the reference drops it
    fuse_unknowns: bool


class Model(NamedTuple):
    characters: Characters | None  # None where it starts from bytes
    byte_ids: Array  # NO_TOKEN for a byte that the vocabulary lacks: the reference drops those
    new_ids: Array  # by rank
    rows: Array
    salts: Array
    shift: np.uint64  # turns a hash into a row number


def new_model(byte_ids: Array, merges: Array, characters: Characters | None = None) -> Model:
    """`merges` has a row of (left id, right id, new id) for each rank. Of two for one pair, the later stands."""
    pairs, from_end = np.unique((merges[::-1, 0] << ID_BITS | merges[::-1, 1]).astype(np.uint64), return_index=True)
    ranks = (len(merges) - 1 - from_end).astype(np.uint64)
    bits = max((len(pairs) * 5 // 4).bit_length(), _BUCKET_BITS + 1)
    model = Model(
        characters=None,
        byte_ids=byte_ids.astype(np.int32),
        new_ids=merges[:, 2].astype(np.uint32),
        rows=np.full(1 << bits, _FREE),
        salts=np.zeros(1 << bits - _BUCKET_BITS, np.uint32),
        shift=np.uint64(64 - bits),
    )
    buckets = (pairs * MIX_A >> model.shift >> np.uint64(_BUCKET_BITS)).astype(np.int64)
    sizes = np.bincount(buckets, minlength=len(model.salts))
    entries = (pairs << np.uint64(RANK_BITS) | ranks)[np.argsort(buckets)]
    _place(model, entries, offsets_of(sizes), np.argsort(-sizes))  # the fullest go first, while there is most room
    return model._replace(characters=characters)


@inline
def pair_of(left: int, right: int) -> np.uint64:
    return np.uint64(left) << ID_BITS | np.uint64(right)


@inline
def bucket_of(model: Model, pair: np.uint64) -> np.uint64:
    return pair * MIX_A >> model.shift >> _BUCKET_BITS


@inline
def row_of(model: Model, pair: np.uint64) -> np.uint64:
    salt = np.uint64(model.salts[bucket_of(model, pair)])
    return (pair * MIX_A ^ salt << 24) * MIX_B >> model.shift


@inline
def rank_in(model: Model, row: np.uint64, pair: np.uint64) -> np.uint64:
    """NO_RANK if the row is another pair's."""
    return min(model.rows[row] ^ pair << RANK_BITS, NO_RANK)


@inline
def rank_of(model: Model, left: int, right: int) -> np.uint64:
    pair = pair_of(left, right)
    return rank_in(model, row_of(model, pair), pair)


@kernel
def _place(model: Model, entries: Array, starts: Array, order: Array) -> None:
    for bucket in order:
        placed = starts[bucket]
        while placed < starts[bucket + 1]:
            row = row_of(model, entries[placed] >> RANK_BITS)
            if model.rows[row] == _FREE:
                model.rows[row] = entries[placed]
                placed += 1
                continue
            while placed > starts[bucket]:
                placed -= 1
                model.rows[row_of(model, entries[placed] >> RANK_BITS)] = _FREE
            model.salts[bucket] += 1
