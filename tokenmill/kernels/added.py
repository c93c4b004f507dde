"""Find added tokens in text as the reference does: the leftmost match, and the longest of those."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .chars import SPACE, byte_at, char_classes, previous_char, read_char, skip
from .jit import kernel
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


def new_trie(tokens: Sequence[AddedToken]) -> Trie:
    edges: dict[tuple[int, int], int] = {}
    ends = []
    for token in tokens:
        node = 0
        for byte in token.text:
            node = edges.setdefault((node, byte), len(edges) + 1)
        ends.append(node)
    trie = Trie(np.zeros((len(edges) + 1, 256), np.int32), np.full((len(edges) + 1, 3), NONE, np.int64))
    for edge, child in edges.items():
        trie.children[edge] = child
    trie.tokens[ends] = [token[1:] for token in tokens]
    return trie


def cut_out_tokens(texts: Ragged, trie: Trie) -> tuple[Ragged, Array, Array]:
    """The pieces between the matches, the id after each piece, and the index of each text's first piece.

    ["a<s>b", "c"] -> ["a", "b", "c"], [id of <s>, NONE, NONE], [0, 2, 3]
    """
    starts, lengths, ids = np.empty((3, len(texts.values) + len(texts)), np.int64)
    first_pieces = np.zeros(len(texts) + 1, np.int64)
    _cut(texts.values, texts.offsets, trie, char_classes(), starts, lengths, ids, first_pieces)
    count = first_pieces[-1]
    pieces = texts if count == len(texts) else Ragged.from_ranges(texts.values, starts[:count], lengths[:count])
    return pieces, ids[:count], first_pieces


@kernel
def _cut(
    text: Array, offsets: Array, trie: Trie, classes: Array, starts: Array, lengths: Array, ids: Array, firsts: Array
) -> None:
    count = 0
    for row in range(len(offsets) - 1):
        piece = at = offsets[row]
        end = offsets[row + 1]
        while at < end:
            node = match = 0
            stop = at + 1
            for reach in range(at, end):
                node = trie.children[np.uint64(node), byte_at(text, reach)]
                if node == 0:
                    break
                if trie.tokens[node, ID] != NONE:
                    match, stop = node, reach + 1
            if trie.tokens[match, ID] >= 0:
                if trie.tokens[match, STRIP_LEFT]:
                    while at > piece and read_char(text, previous_char(text, at), classes)[0] & SPACE:
                        at = previous_char(text, at)
                starts[count], lengths[count], ids[count] = piece, at - piece, trie.tokens[match, ID]
                count += 1
                piece = skip(text, stop, end, classes, SPACE) if trie.tokens[match, STRIP_RIGHT] else stop
            at = stop
        starts[count], lengths[count], ids[count] = piece, end - piece, NONE
        count += 1
        firsts[row + 1] = count
