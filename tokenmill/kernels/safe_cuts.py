"""Cut text wherever no merge can cross, so that a tokenizer with no pre-tokenizer has words to cache.

A joint is a byte and the first three bytes of the character after it. The joints that some merge spans are kept
in a table by their hash. Two joints that share an entry only lose a cut, which changes no id.
"""

from collections.abc import Iterable

import numpy as np

from .bpe import NO_TOKEN, WHOLE_PIECE
from .chars import byte_at, previous_char, read_code
from .intrinsics import load64
from .jit import inline, kernel
from .ragged import Array, Ragged
from .words import MIX_A

TABLE_BITS = 20
_SHIFT = np.uint64(64 - TABLE_BITS)
# By a character's first byte, the bytes of its joint. Inside a character that leaves 0, which is never cut.
_JOINT_MASKS = np.repeat(np.array([0xFFFF, 0, 0xFFFFFF, 0xFFFFFFFF], np.uint64), [0x80, 0x40, 0x20, 0x20])


def cut_table(spanned: Iterable[str]) -> Array:
    """Return whether each joint may be cut, given the pairs of characters that merges span."""
    joints = [int.from_bytes(left.encode()[-1:] + right.encode()[:3], "little") for left, right in map(tuple, spanned)]
    may_cut = np.ones(1 << TABLE_BITS, np.bool_)
    may_cut[np.array([0, *joints], np.uint64) * MIX_A >> _SHIFT] = False
    return may_cut


def cut_safely(texts: Ragged, may_cut: Array, char_ids: Array, *, only_known: bool) -> tuple[Ragged, Array]:
    """Return the words of all texts, and the index of each text's first word.

    With `only_known`, cuts fall between characters that have ids, since the others fuse or vanish.
    """
    bounds = np.empty(len(texts.values) + 2, np.int64)
    firsts = np.empty(len(texts) + 1, np.int64)
    find_cuts(texts.values, texts.offsets, may_cut, char_ids, only_known, bounds, firsts)
    return Ragged(texts.values, bounds[: firsts[-1] + 1]), firsts


@inline
def _both_known(text: Array, at: int, char_ids: Array) -> bool:
    left = read_code(text, previous_char(text, at))[0]
    right = read_code(text, at)[0]
    return bool(char_ids[left] != NO_TOKEN and char_ids[right] != NO_TOKEN)


@kernel
def find_cuts(
    text: Array, offsets: Array, may_cut: Array, char_ids: Array, only_known: bool, bounds: Array, firsts: Array
) -> None:
    """Fill in the arrays that `cut_safely` describes."""
    count = bounds[0] = firsts[0] = 0
    for row in range(len(offsets) - 1):
        start = offsets[row]
        end = offsets[row + 1]
        if start < end and byte_at(text, start) != WHOLE_PIECE:
            for at in range(start + 1, min(end, len(text) - 7)):
                joint = load64(text, at - 1) & _JOINT_MASKS[np.uint64(byte_at(text, at))]
                is_cut = may_cut[joint * MIX_A >> _SHIFT]
                if only_known and is_cut:
                    is_cut = _both_known(text, at, char_ids)
                bounds[np.uint64(count + 1)] = at
                count += is_cut
        bounds[count + 1] = end
        count += start < end
        firsts[row + 1] = count
