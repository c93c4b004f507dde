"""Spell ids out as bytes, to decode them or to follow them through a text. This shares nothing with encoding."""

import numpy as np

from .intrinsics import copy
from .jit import inline, kernel
from .ragged import Array, Ragged

SHORT_BYTES = 16  # are copied for any token, and the next one overwrites what was too much
STRIPS_LEFT, STRIPS_RIGHT = 1, 2  # flags of an id that swallows the white space beside it
SPACE = 32


class Spellings:
    """This holds the bytes of each id."""

    def __init__(self, tokens: list[bytes]) -> None:
        padded = Ragged.from_bytes([*tokens, bytes(SHORT_BYTES)])
        self._spellings = padded.values
        self._starts = padded.offsets[:-1]
        self.lengths = np.diff(self._starts)

    def spell(self, ids: Ragged, texts: Ragged) -> Array:
        """Return for each row whether `b"".join(tokens[i] for i in ids[row]) == texts[row]`."""
        same = np.empty(len(texts), np.bool_)
        spelled = np.empty(len(texts.values) + SHORT_BYTES, np.uint8)
        _spell(self._spellings, self._starts, ids.values, ids.offsets, texts.values, texts.offsets, spelled, same)
        return same

    def decode(self, ids: Ragged) -> Ragged:
        """Return the bytes of each row of ids, which must all be in the vocabulary."""
        offsets = np.zeros(len(ids) + 1, np.int64)
        text = np.empty(int(self.lengths.take(ids.values).sum()) + SHORT_BYTES, np.uint8)
        _decode(self._spellings, self._starts, ids.values, ids.offsets, text, offsets)
        return Ragged(text[: offsets[-1]], offsets)

    def mask(self, ids: Ragged, texts: Ragged, edges: Ragged, strips: Array) -> tuple[Ragged, Array]:
        """Mark each token that overlaps a stretch of its text. `edges` are their starts and ends, in characters.

        `strips` has each id's flags. The second result says which rows' tokens spell their text, but for a space that
        the tokenizer put first. The masks of the others mean nothing.
        """
        mask = np.zeros(len(ids.values), np.uint8)
        is_aligned = np.empty(len(ids), np.bool_)
        in_bytes = np.empty(len(edges.values), np.int64)
        _to_bytes(texts.values, texts.offsets, edges.values, edges.offsets, in_bytes)
        tokens = (self._spellings, self._starts, strips)
        _align(*tokens, ids.values, ids.offsets, texts.values, texts.offsets, in_bytes, edges.offsets, mask, is_aligned)
        return Ragged(mask, ids.offsets), is_aligned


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


@kernel
def _to_bytes(text: Array, text_ends: Array, edges: Array, edge_ends: Array, in_bytes: Array) -> None:
    """Turn places in characters into places in bytes, counted from the start of all texts."""
    for row in range(len(text_ends) - 1):
        at = text_ends[row]
        end = text_ends[row + 1]
        characters = 0
        for edge in range(edge_ends[row], edge_ends[row + 1]):
            while at < end and (characters < edges[edge] or text[at] & 0xC0 == 0x80):
                characters += text[at] & 0xC0 != 0x80
                at += 1
            in_bytes[edge] = at


@inline
def _spells(spellings: Array, start: int, stop: int, text: Array, at: int, end: int) -> bool:
    if at + stop - start > end:
        return False
    difference = 0
    for i in range(stop - start):
        difference |= spellings[np.uint64(start + i)] ^ text[np.uint64(at + i)]
    return difference == 0


@inline
def _past_space(text: Array, at: int, end: int) -> int:
    while at < end and (text[at] == SPACE or 9 <= text[at] <= 13):
        at += 1
    return at


@kernel
def _align(
    spellings: Array,
    starts: Array,
    strips: Array,
    ids: Array,
    id_ends: Array,
    text: Array,
    text_ends: Array,
    edges: Array,
    edge_ends: Array,
    mask: Array,
    is_aligned: Array,
) -> None:
    for row in range(len(is_aligned)):
        at = text_ends[row]
        end = text_ends[row + 1]
        edge = edge_ends[row]
        last_edge = edge_ends[row + 1]
        is_aligned[row] = True
        for place in range(id_ends[row], id_ends[row + 1]):
            token = np.int64(ids[place])
            start = starts[token]
            stop = starts[token + 1]
            if strips[token] & STRIPS_LEFT:
                at = _past_space(text, at, end)
            if not _spells(spellings, start, stop, text, at, end):
                if spellings[start] != SPACE or not _spells(spellings, start + 1, stop, text, at, end):
                    is_aligned[row] = False
                    break
                start += 1
            while edge < last_edge and (edges[edge + 1] <= at or edges[edge] == edges[edge + 1]):
                edge += 2
            mask[place] = edge < last_edge and edges[edge] < at + max(stop - start, 1)
            at += stop - start
            if strips[token] & STRIPS_RIGHT:
                at = _past_space(text, at, end)
        if at != end:
            is_aligned[row] = False
