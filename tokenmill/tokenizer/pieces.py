"""What the steps of a tokenizer hand to each other."""

from typing import NamedTuple

import numpy as np

from ..kernels.added import NONE
from ..kernels.ragged import Array, Ragged, copy_ranges, offsets_of


class Pieces(NamedTuple):
    """A batch of documents on its way to the model. Added tokens cut a document into spans, and splits cut those.

    ["a b<s>c", "d"] ends as: texts ["a", " b", "c", "d"], first_pieces [0, 2, 3, 4], first_spans [0, 2, 3]
    and ids_after [the id of <s>, NONE, NONE].
    """

    texts: Ragged
    first_pieces: Array  # of each span, closed by the number of pieces
    first_spans: Array | None = None  # of each document, likewise; None while each document is one span
    ids_after: Array | None = None  # the added token that follows each span
    # How many of each piece's bytes stem from its document's first character, if a later step must know.
    heads: Array | None = None
    dropped_bytes: int = 0  # that steps have removed, whitespace aside

    @classmethod
    def whole(cls, documents: Ragged) -> "Pieces":
        return cls(documents, np.arange(len(documents) + 1))

    def cut(self, texts: Ragged, firsts: Array, starts: Array | None = None) -> "Pieces":
        """Piece i becomes `texts[firsts[i] : firsts[i + 1]]`. `starts` says where those lay, if some text is gone."""
        heads = self.heads
        if heads is not None:
            head_ends = np.repeat(self.texts.offsets[:-1] + heads, np.diff(firsts))
            heads = np.clip(head_ends - (texts.offsets[:-1] if starts is None else starts), 0, texts.lengths)
        return self._replace(texts=texts, first_pieces=firsts[self.first_pieces], heads=heads)

    def without(self, unwanted: Array) -> "Pieces":
        if not unwanted.any():
            return self
        return self._replace(
            texts=self.texts.take(~unwanted),
            first_pieces=offsets_of(~unwanted)[self.first_pieces],
            heads=None if self.heads is None else self.heads[~unwanted],
            dropped_bytes=self.dropped_bytes + visible_bytes(self.texts.take(unwanted)),
        )

    def join(self, ids: Ragged) -> Ragged:
        """The ids of each document, given those of each span."""
        if self.first_spans is None or self.ids_after is None:
            return ids
        has_token = self.ids_after != NONE
        values = np.insert(ids.values, ids.offsets[1:][has_token], self.ids_after[has_token])
        return Ragged(values, (ids.offsets + offsets_of(has_token))[self.first_spans])


def visible_bytes(texts: Ragged) -> int:
    """All but those of ASCII whitespace."""
    return len(texts.values.tobytes().translate(None, b" \t\n\v\f\r"))


def first_char_bytes(texts: Ragged) -> Array:
    """["語a", "", "b"] -> [3, 0, 1]"""
    sizes = np.zeros(len(texts), np.int64)
    has_text = texts.lengths > 0
    sizes[has_text] = np.searchsorted([0, 0xC0, 0xE0, 0xF0], texts.values[texts.offsets[:-1][has_text]], "right")
    return sizes


def starts_with(texts: Ragged, prefix: bytes) -> Array:
    found = texts.lengths >= len(prefix)
    for place, byte in enumerate(prefix):
        found[found] = texts.values[texts.offsets[:-1][found] + place] == byte
    return found


def with_prefix(texts: Ragged, prefix: bytes, chosen: Array, *, replace: bool = False) -> Ragged:
    """Put `prefix` before each chosen row's text or, with `replace`, in its place."""
    kept = texts.lengths * ~chosen if replace else texts.lengths
    added = chosen * len(prefix)
    offsets = offsets_of(kept + added)
    values = np.empty(offsets[-1], np.uint8)
    copy_ranges(np.frombuffer(prefix, np.uint8), np.zeros_like(added), added, values, offsets[:-1])
    copy_ranges(texts.values, texts.offsets[:-1], kept, values, offsets[:-1] + added)
    return Ragged(values, offsets)
