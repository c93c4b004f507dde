"""Check that ids spell a text, from the vocabulary alone. It shares nothing with the kernels that encode."""

import numpy as np

from .intrinsics import load64
from .jit import kernel
from .ragged import Array, Ragged

_MASKS = np.array([(1 << 8 * length) - 1 for length in range(9)], np.uint64)


class Spellings:
    """The bytes of each id."""

    def __init__(self, tokens: list[bytes]) -> None:
        self._tokens = Ragged.from_bytes(tokens)
        self._heads = np.array([int.from_bytes(token[:8], "little") for token in tokens], np.uint64)

    def spell(self, ids: Ragged, texts: Ragged) -> Array:
        """For each row, `b"".join(tokens[i] for i in ids[row]) == texts[row]`."""
        same = np.empty(len(texts), np.bool_)
        tokens = self._tokens
        _spell(tokens.values, tokens.offsets, self._heads, ids.values, ids.offsets, texts.values, texts.offsets, same)
        return same


@kernel
def _spell(
    spellings: Array,
    starts: Array,
    heads: Array,
    ids: Array,
    id_ends: Array,
    text: Array,
    text_ends: Array,
    same: Array,
) -> None:
    for row in range(len(same)):
        at = text_ends[row]
        end = text_ends[row + 1]
        difference = np.uint64(0)
        for place in range(np.uint64(id_ends[row]), np.uint64(id_ends[row + 1])):
            token = np.uint64(ids[place])
            if token >= len(heads):
                difference = np.uint64(1)
                break
            start = starts[token]
            length = starts[token + np.uint64(1)] - start
            if length <= 8 and at + 8 <= end:
                difference |= load64(text, at) & _MASKS[np.uint64(length)] ^ heads[token]
            elif at + length <= end:
                for i in range(length):
                    difference |= np.uint64(text[np.uint64(at + i)] ^ spellings[np.uint64(start + i)])
            at += length
        same[row] = difference == 0 and at == end
