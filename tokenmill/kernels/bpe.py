"""Apply merges to words: the lowest rank first, and the leftmost of equals.

Words lie side by side in `Chains`, each a linked list of tokens between two EDGE cells:

    " cats" as [" c", "at", "s"]:   EDGE  " c"  .  "at"  .  "s"  EDGE

A short word finds its next merge by a vector minimum over its keys. A merge must wait for the one before, and
for three reads that miss the processor's cache. So many words take turns, in passes that each prefetch what the next
will read. A long word keeps its minima in a tree.

Merges are found by their pair with no branch, in a perfect hash table.
A pair's hash picks a bucket. Each bucket has a salt, chosen so that its pairs land on rows of their own.
A row is `left << 43 | right << 22 | rank`. The table of a 32k vocabulary takes 512 KB, and so stays in cache.
"""

from typing import NamedTuple

import numpy as np

from .chars import read_code
from .intrinsics import LANES, ONE, ZERO, lowest, prefetch
from .jit import helper, inline, kernel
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
    """A model that starts from characters spells words by these. For one with no id, it tries `Model.byte_ids`."""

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
    """Build the table from a row of (left id, right id, new id) for each rank.

    Of two for one pair, the later stands.
    """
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
    """Return the pair's rank, or NO_RANK if the row is another pair's."""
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


class Turns(NamedTuple):
    """This holds the short words that are being merged together."""

    firsts: Array  # a word has the cells from here
    ends: Array  # to here
    keys: Array  # of its next merge
    cells: Array  # two entries for each word: where the merge made a new pair,
    pairs: Array  # which pair that is,
    rows: Array  # and where to look for it in the model


def new_turns(words: int) -> Turns:
    return Turns(*np.empty((6, 2 * words + LANES), np.uint64))


def new_chains(cells: int) -> Chains:
    return Chains(*np.empty((4, cells + 2 * LANES), np.uint32))


@inline
def _set_key(model: Model, chains: Chains, first: np.uint64, cell: np.uint64, left: int, right: int) -> None:
    chains.keys[cell] = rank_of(model, left, right) << PLACE_BITS | cell - first & PLACE_MASK


@inline
def _append(model: Model, chains: Chains, first: np.uint64, cell: np.uint64, token: int) -> np.uint64:
    """Put a token after the one in `cell`. Returns its own cell."""
    _set_key(model, chains, first, cell, chains.ids[cell], token)
    chains.following[cell] = cell + ONE
    chains.previous[cell + ONE] = cell
    chains.ids[cell + ONE] = token
    return cell + ONE


@inline
def _append_bytes(model: Model, chains: Chains, first: np.uint64, cell: np.uint64, text: Array) -> np.uint64:
    for byte in text:
        if model.byte_ids[byte] != NO_TOKEN:
            cell = _append(model, chains, first, cell, model.byte_ids[byte])
    return cell


@inline
def _append_characters(
    model: Model, characters: Characters, chains: Chains, first: np.uint64, word: Array
) -> np.uint64:
    """Spell a word by its characters. As in the reference, bytes can overtake an unknown token."""
    cell = first
    at = np.int64(len(word) > 0 and word[0] == WHOLE_PIECE)
    unknown_waits = False
    while at < len(word):
        code, after = read_code(word, at)
        token = characters.ids[code]
        has_bytes = token == NO_TOKEN
        for i in range(at, after if has_bytes else at):
            has_bytes &= model.byte_ids[word[i]] != NO_TOKEN
        if has_bytes:
            cell = _append_bytes(model, chains, first, cell, word[at:after])
        else:
            if unknown_waits and (token != NO_TOKEN or not characters.fuse_unknowns):
                cell = _append(model, chains, first, cell, characters.unknown)
            if token != NO_TOKEN:
                cell = _append(model, chains, first, cell, token)
            unknown_waits = token == NO_TOKEN and characters.unknown != NO_TOKEN
        at = after
    return _append(model, chains, first, cell, characters.unknown) if unknown_waits else cell


@helper
def spell(model: Model, characters: Characters | None, chains: Chains, first: np.uint64, word: Array) -> np.uint64:
    """Lay out a word's first tokens from cell `first` on. Returns the next free cell, a multiple of LANES further.

    `characters` is the model's own. As an argument, it lets numba compile only the branch that applies.
    """
    chains.ids[first] = EDGE
    if characters is None:
        cell = _append_bytes(model, chains, first, first, word)
    else:
        cell = _append_characters(model, characters, chains, first, word)
    chains.following[cell] = cell + ONE
    chains.ids[cell + ONE] = EDGE
    for i in range(np.uint64(LANES + 1)):
        chains.keys[cell + i] = NO_MERGE
    return first + np.uint64((np.int64(cell - first) + 1) // LANES * LANES + LANES)


@inline
def _relink(chains: Chains, cell: np.uint64, new: int) -> tuple[np.uint64, np.uint64]:
    """Put token `new` in place of that in `cell` and the next. Returns the cells before and after it."""
    absorbed = chains.following[cell]
    after = chains.following[absorbed]
    chains.ids[cell] = new
    chains.following[cell] = after
    chains.previous[after] = cell
    chains.keys[absorbed] = NO_MERGE
    return np.uint64(chains.previous[cell]), np.uint64(after)


@inline
def _merge_at(model: Model, chains: Chains, first: np.uint64, cell: np.uint64, rank: np.uint64) -> None:
    new = model.new_ids[rank]
    before, after = _relink(chains, cell, new)
    _set_key(model, chains, first, before, chains.ids[before], new)
    _set_key(model, chains, first, cell, new, chains.ids[after])


@inline
def _choose_merges(model: Model, chains: Chains, turns: Turns, count: np.uint64) -> np.uint64:
    """Find each word's next merge, and drop the words that have none. Returns how many are left."""
    left = ZERO
    for word in range(count):
        first = turns.firsts[word]
        end = turns.ends[word]
        key = lowest(chains.keys, first, end - first)
        prefetch(model.new_ids, np.int64(key >> PLACE_BITS))
        turns.firsts[left] = first
        turns.ends[left] = end
        turns.keys[left] = key
        left += np.uint64(key < NO_MERGE)
    return left


@inline
def _note_pair(model: Model, turns: Turns, number: np.uint64, cell: np.uint64, pair: np.uint64) -> None:
    turns.cells[number] = cell
    turns.pairs[number] = pair
    prefetch(model.salts, np.int64(bucket_of(model, pair)))


@helper
def merge_short_words(model: Model, chains: Chains, turns: Turns, count: np.uint64) -> None:
    """Merge the first `count` words of `turns` to the end. In each round, every unfinished word makes one merge."""
    while count:
        count = _choose_merges(model, chains, turns, count)
        for word in range(count):
            cell = turns.firsts[word] + (turns.keys[word] & PLACE_MASK)
            new = model.new_ids[turns.keys[word] >> PLACE_BITS]
            before, after = _relink(chains, cell, new)
            _note_pair(model, turns, word + word, before, pair_of(chains.ids[before], new))
            _note_pair(model, turns, word + word + ONE, cell, pair_of(new, chains.ids[after]))
        for number in range(count + count):
            turns.rows[number] = row_of(model, turns.pairs[number])
            prefetch(model.rows, np.int64(turns.rows[number]))
        for number in range(count + count):
            rank = rank_in(model, turns.rows[number], turns.pairs[number])
            chains.keys[turns.cells[number]] = rank << PLACE_BITS | turns.cells[number] - turns.firsts[number >> ONE]


def new_tree(cells: int) -> Array:
    """Allocate the tree of minima. Node n has the least `rank << 32 | cell` of its LANES children or cells."""
    blocks = cells // LANES + 2
    first_leaf = 1
    while first_leaf < blocks:
        first_leaf *= LANES
    return np.empty(first_leaf + blocks + LANES, np.uint64)


@inline
def _set_leaf(chains: Chains, tree: Array, first_leaf: np.uint64, block: np.uint64) -> None:
    key = lowest(chains.keys, block * FAN_OUT, FAN_OUT)
    tree[first_leaf + block] = key >> PLACE_BITS << 32 | block * FAN_OUT + (key & PLACE_MASK) % FAN_OUT


@helper
def merge_long_word(model: Model, chains: Chains, tree: Array, end: np.uint64) -> None:
    """Merge the word in the cells from 0 to `end`, in time n log n."""
    level = ONE
    size = end // FAN_OUT
    while level < size:
        level *= FAN_OUT
    first_leaf = level
    for block in range(size):
        _set_leaf(chains, tree, first_leaf, block)
    while level > ONE:
        for node in range(level + size, level + size + FAN_OUT):
            tree[node] = ~ZERO
        level = level // FAN_OUT
        size = (size + FAN_OUT - ONE) // FAN_OUT
        for node in range(level, level + size):
            tree[node] = lowest(tree, node * FAN_OUT, FAN_OUT)
    while tree[1] >> 32 < NO_RANK:
        key = tree[1]
        rank = key >> 32
        middle = (key & CELL_MASK) // FAN_OUT
        left = right = middle
        # A run such as "aaaa" has its next merge in the same block, so the rest of the tree can wait.
        while left == right and key >> 32 <= rank:
            cell = key & CELL_MASK
            left = np.uint64(chains.previous[cell]) // FAN_OUT
            right = np.uint64(chains.following[cell]) // FAN_OUT
            _merge_at(model, chains, ZERO, cell, key >> 32)
            _set_leaf(chains, tree, first_leaf, middle)
            key = tree[first_leaf + middle]
        for block in (left, right):
            _set_leaf(chains, tree, first_leaf, block)
        left = left + first_leaf
        middle = middle + first_leaf
        right = right + first_leaf
        while left > ONE:
            left = left // FAN_OUT
            middle = middle // FAN_OUT
            right = right // FAN_OUT
            tree[left] = lowest(tree, left * FAN_OUT, FAN_OUT)
            if right != left:
                tree[middle] = lowest(tree, middle * FAN_OUT, FAN_OUT)
                tree[right] = lowest(tree, right * FAN_OUT, FAN_OUT)
