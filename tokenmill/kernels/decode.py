"""Spell ids out as bytes, from the vocabulary alone. This shares nothing with the kernels that encode."""

import numpy as np

from .intrinsics import copy
from .jit import inline, kernel
from .ragged import Array, Ragged

SHORT_BYTES = 16  # are copied for any token, and the next one overwrites what was too much


class Spellings:
    """This holds the bytes of each id."""

    def __init__(self, tokens: list[bytes]) -> None:
        padded = Ragged.from_bytes([*tokens, bytes(SHORT_BYTES)])
        self._spellings = padded.values
        self._starts = padded.offsets[:-1]

    def spell(self, ids: Ragged, texts: Ragged) -> Array:
        """Return for each row whether `b"".join(tokens[i] for i in ids[row]) == texts[row]`."""
        same = np.empty(len(texts), np.bool_)
        spelled = np.empty(len(texts.values) + SHORT_BYTES, np.uint8)
        _spell(self._spellings, self._starts, ids.values, ids.offsets, texts.values, texts.offsets, spelled, same)
        return same

    def decode(self, ids: Ragged) -> Ragged:
        """Return the bytes of each row of ids, which must all be in the vocabulary."""
        offsets = np.zeros(len(ids) + 1, np.int64)
        text = np.empty(int(np.diff(self._starts).take(ids.values).sum()) + SHORT_BYTES, np.uint8)
        _decode(self._spellings, self._starts, ids.values, ids.offsets, text, offsets)
        return Ragged(text[: offsets[-1]], offsets)


@inline
def _put(text: Array, at: int, spellings: Array, start: int, length: int) -> None:
    """Copy one token's bytes to `text[at:]`, which must have room for `SHORT_BYTES` at least."""
    copy(text, at, spellings, start, SHORT_BYTES)
    if length > SHORT_BYTES:
        copy(text, at, spellings, start, length)


@kernel
def _decode(spellings: Array, starts: Array, ids: Array, id_ends: Array, text: Array, text_ends: Array) -> None:
    at = 0
    for row in range(len(id_ends) - 1):
        for place in range(np.uint64(id_ends[row]), np.uint64(id_ends[row + 1])):
            start = starts[np.uint64(ids[place])]
            length = starts[np.uint64(ids[place]) + np.uint64(1)] - start
            _put(text, at, spellings, start, length)
            at += length
        text_ends[row + 1] = at


@kernel
def _spell(
    spellings: Array,
    starts: Array,
    ids: Array,
    id_ends: Array,
    text: Array,
    text_ends: Array,
    spelled: Array,
    same: Array,
) -> None:
    for row in range(len(same)):
        at = text_ends[row]
        end = text_ends[row + 1]
        fits = True
        for place in range(np.uint64(id_ends[row]), np.uint64(id_ends[row + 1])):
            token = np.uint64(ids[place])
            if token >= np.uint64(len(starts) - 1):
                fits = False
                break
            start = starts[token]
            length = starts[token + np.uint64(1)] - start
            if at + length > end:
                fits = False
                break
            _put(spelled, at, spellings, start, length)
            at += length
        difference = np.uint8(0)
        for place in range(np.uint64(text_ends[row]), np.uint64(at)):
            difference = np.uint8(difference | spelled[place] ^ text[place])
        same[row] = fits and at == end and difference == 0


@kernel
def mark_ids(ids: Array, is_used: Array) -> None:
    """Do `is_used[ids] = True`, without first widening the ids. They must all be in range."""
    for token in ids:
        is_used[np.uint64(token)] = True
