"""Find added tokens in text as the reference does: the leftmost match, and the longest of those."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .chars import SPACE, byte_at, char_classes, previous_char, read_char, skip
from .intrinsics import WINDOW, first_bit, in_ranges
from .jit import inline, kernel
from .ragged import Array, Ragged

NONE = -1
PLAIN_TEXT = -2  # as an id: the match hides others that overlap it, but stays ordinary text
ID, STRIP_LEFT, STRIP_RIGHT = range(3)  # columns of `Trie.tokens`


class AddedToken(NamedTuple):
    text: bytes
    id: int
    strip_left: bool
    strip_right: bool


class Trie(NamedTuple):
    children: Array  # [node, byte] -> node, or 0 for none; node 0 is the root
    tokens: Array  # [node] -> the token that ends there, with ID NONE if there is none
    first_bytes: Array  # rows of (lowest, highest): the ranges of bytes that a token can start with


def new_trie(tokens: Sequence[AddedToken]) -> Trie:
    edges: dict[tuple[int, int], int] = {}
    ends = []
    for token in tokens:
        node = 0
        for byte in token.text:
            node = edges.setdefault((node, byte), len(edges) + 1)
        ends.append(node)
    starts_token = np.zeros(256, np.int64)
    starts_token[[token.text[0] for token in tokens if token.text]] = 1
    first_bytes = np.flatnonzero(np.diff(starts_token, prepend=0, append=0)).reshape(-1, 2) - [0, 1]
    trie = Trie(
        children=np.zeros((len(edges) + 1, 256), np.int32),
        tokens=np.full((len(edges) + 1, 3), NONE, np.int64),
        first_bytes=first_bytes,
    )
    for edge, child in edges.items():
        trie.children[edge] = child
    trie.tokens[ends] = np.reshape([token[1:] for token in tokens], (-1, 3))
    return trie


def cut_out_tokens(texts: Ragged, trie: Trie) -> tuple[Ragged, Array, Array, Array]:
    """Return the pieces between the matches, where each lay, the id after each, and the index of each text's first
    piece.

    ["a<s>b", "c"] -> ["a", "b", "c"], [0, 4, 5], [id of <s>, NONE, NONE], [0, 2, 3]
    """
    most_pieces = len(texts) + count_tokens(texts, trie)
    starts = np.empty(most_pieces, np.int64)
    lengths = np.empty(most_pieces, np.int64)
    ids = np.full(most_pieces, NONE, np.int64)
    if most_pieces == len(texts):
        return texts, texts.offsets[:-1], ids, np.arange(len(texts) + 1)
    first_pieces = np.zeros(len(texts) + 1, np.int64)
    find_spans(texts.values, texts.offsets, trie, char_classes(), starts, lengths, ids, first_pieces)
    count = first_pieces[-1]
    return Ragged.from_ranges(texts.values, starts[:count], lengths[:count]), starts[:count], ids[:count], first_pieces


def count_tokens(texts: Ragged, trie: Trie) -> int:
    """Return how many matches there are."""
    return count_matches(texts.values, texts.offsets, trie)


@inline
def _next_match(text: Array, at: int, end: int, trie: Trie) -> tuple[int, int, int]:
    """Return the start, end and node of the first match from `at` on. The node is 0 if there is none."""
    while at < end:
        if at + WINDOW <= len(text):
            candidates = in_ranges(text, at, trie.first_bytes)
            at += first_bit(candidates)
            if not candidates:
                continue
        node = match = stop = 0
        for reach in range(at, end):
            node = trie.children[np.uint64(node), byte_at(text, reach)]
            if node == 0:
                break
            if trie.tokens[node, ID] != NONE:
                match = node
                stop = reach + 1
        if match:
            return at, stop, match
        at += 1
    return end, end, 0


@kernel
def count_matches(text: Array, offsets: Array, trie: Trie) -> int:
    count = 0
    for row in range(len(offsets) - 1):
        at = offsets[row]
        while at < offsets[row + 1]:
            _, at, match = _next_match(text, at, offsets[row + 1], trie)
            count += match != 0
    return count


@kernel
def find_spans(
    text: Array, offsets: Array, trie: Trie, classes: Array, starts: Array, lengths: Array, ids: Array, firsts: Array
) -> None:
    """Fill in the arrays that `cut_out_tokens` describes."""
    count = 0
    for row in range(len(offsets) - 1):
        piece = at = offsets[row]
        end = offsets[row + 1]
        while at < end:
            start, at, match = _next_match(text, at, end, trie)
            if trie.tokens[match, ID] < 0:
                continue
            if trie.tokens[match, STRIP_LEFT]:
                while start > piece and read_char(text, previous_char(text, start), classes)[0] & SPACE:
                    start = previous_char(text, start)
            starts[count] = piece
            lengths[count] = start - piece
            ids[count] = trie.tokens[match, ID]
            count += 1
            piece = skip(text, at, end, classes, SPACE) if trie.tokens[match, STRIP_RIGHT] else at
        starts[count] = piece
        lengths[count] = end - piece
        count += 1
        firsts[row + 1] = count
