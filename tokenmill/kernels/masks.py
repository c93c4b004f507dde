"""Turn stretches of a text into a mask of its tokens, by following the tokens' spellings through the text."""

import numpy as np

from .jit import kernel
from .ragged import Array, Ragged

STRIPS_LEFT = 1
STRIPS_RIGHT = 2
SPACE = 32


class Aligner:
    def __init__(self, spellings: list[bytes], *, strips_left: list[int], strips_right: list[int]) -> None:
        """`spellings` has each id's bytes. The other two list the ids that swallow the white space beside them."""
        self._spellings = Ragged.from_bytes(spellings)
        self._strips = np.zeros(len(spellings), np.uint8)
        self._strips[strips_left] |= STRIPS_LEFT
        self._strips[strips_right] |= STRIPS_RIGHT

    def mask(self, ids: Ragged, texts: Ragged, edges: Ragged) -> tuple[Ragged, Array]:
        """Mark each token that overlaps a stretch. A row's `edges` are their starts and ends, in characters.

        The second result says which rows' tokens spell their text, but for a space that the tokenizer put first.
        The masks of the others mean nothing.
        """
        mask = np.zeros(len(ids.values), np.uint8)
        is_aligned = np.empty(len(ids), np.bool_)
        in_bytes = np.empty(len(edges.values), np.int64)
        _to_bytes(texts.values, texts.offsets, edges.values, edges.offsets, in_bytes)
        tokens = (self._spellings.values, self._spellings.offsets, self._strips)
        _align(*tokens, ids.values, ids.offsets, texts.values, texts.offsets, in_bytes, edges.offsets, mask, is_aligned)
        return Ragged(mask, ids.offsets), is_aligned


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


@kernel
def _spells(spellings: Array, start: int, stop: int, text: Array, at: int, end: int) -> bool:
    if at + stop - start > end:
        return False
    difference = 0
    for i in range(stop - start):
        difference |= spellings[np.uint64(start + i)] ^ text[np.uint64(at + i)]
    return difference == 0


@kernel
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
