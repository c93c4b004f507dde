"""The steps that come before the model, as plain data. Each takes pieces of text and returns pieces of text."""

import unicodedata
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
from tokenizers import normalizers

from ..kernels.added import NONE, AddedToken, Trie, cut_out_tokens, new_trie
from ..kernels.chars import BLANK
from ..kernels.patterns import Splitter
from ..kernels.ragged import Array, Ragged, offsets_of
from ..kernels.split import split_words


class Pieces(NamedTuple):
    """A batch of documents on its way to the model. Added tokens cut a document into spans, and splits cut those.

    ["a b<s>c", "d"] ends as: texts ["a", " b", "c", "d"], first_pieces [0, 2, 3, 4], first_spans [0, 2, 3]
    and ids_after [the id of <s>, NONE, NONE].
    """

    texts: Ragged
    first_pieces: Array  # of each span, closed by the number of pieces
    first_spans: Array | None = None  # of each document, likewise; None while each document is one span
    ids_after: Array | None = None  # the added token that follows each span

    @classmethod
    def whole(cls, documents: Ragged) -> "Pieces":
        return cls(documents, np.arange(len(documents) + 1))

    def cut(self, texts: Ragged, firsts: Array) -> "Pieces":
        """`texts` in place of the present pieces, of which number i has become `texts[firsts[i] : firsts[i + 1]]`."""
        return Pieces(texts, firsts[self.first_pieces], self.first_spans, self.ids_after)

    def join(self, ids: Ragged) -> Ragged:
        """The ids of each document, given those of each span."""
        if self.first_spans is None or self.ids_after is None:
            return ids
        has_token = self.ids_after != NONE
        values = np.insert(ids.values, ids.offsets[1:][has_token], self.ids_after[has_token])
        return Ragged(values, (ids.offsets + offsets_of(has_token))[self.first_spans])


class Step(msgspec.Struct, frozen=True, tag=True, dict=True):
    @property
    def lossless(self) -> bool:
        """Whether the text that went in can be told from what comes out."""
        return True

    def apply(self, pieces: Pieces) -> Pieces:
        raise NotImplementedError


class AddedTokens(Step, frozen=True):
    """Takes out the tokens that are matched as they stand, such as "<|im_start|>"."""

    tokens: tuple[AddedToken, ...]

    @property
    def lossless(self) -> bool:
        return not any(token.id >= 0 and (token.strip_left or token.strip_right) for token in self.tokens)

    @cached_property
    def _trie(self) -> Trie:
        return new_trie(self.tokens)

    def apply(self, pieces: Pieces) -> Pieces:
        texts, ids_after, firsts = cut_out_tokens(pieces.texts, self._trie)
        if len(texts) == len(pieces.texts):
            return pieces
        first_spans = firsts
        if pieces.first_spans is not None:
            ids_after[firsts[1:] - 1] = pieces.ids_after
            first_spans = firsts[pieces.first_spans]
        return Pieces(texts, np.arange(len(texts) + 1), first_spans, ids_after)


class Normalize(Step, frozen=True):
    """Unicode normalization. The reference does it, but only for the lines that may change.

    Python's tables are newer than the reference's, and text that is normal under a newer Unicode version
    is normal under an older one. No character combines across a newline.
    """

    form: str  # NFC, NFKC, NFD or NFKD

    @property
    def lossless(self) -> bool:
        return False

    def apply(self, pieces: Pieces) -> Pieces:
        if pieces.texts.values.max(initial=0) < 0x80:
            return pieces
        rows = [row if row.isascii() else self._normalize(row.decode()).encode() for row in pieces.texts.to_bytes()]
        return pieces._replace(texts=Ragged.from_bytes(rows))

    def _normalize(self, text: str) -> str:
        if unicodedata.is_normalized(self.form, text):  # type: ignore[arg-type]
            return text
        if "\n" in text:
            return "\n".join(map(self._normalize, text.split("\n")))
        return str(getattr(normalizers, self.form)().normalize_str(text))


class PrefixSpace(Step, frozen=True):
    """Puts a space before each piece that has none."""

    @property
    def lossless(self) -> bool:
        return False

    def apply(self, pieces: Pieces) -> Pieces:
        texts = pieces.texts
        lacking = texts.lengths > 0
        lacking[lacking] = texts.values[texts.offsets[:-1][lacking]] != BLANK
        spaced = np.insert(texts.values, texts.offsets[:-1][lacking], BLANK)
        return pieces._replace(texts=Ragged(spaced, texts.offsets + offsets_of(lacking)))


class Scan(Step, frozen=True):
    """Splits by one of the common patterns, which have scanners of their own."""

    splitter: Splitter

    def apply(self, pieces: Pieces) -> Pieces:
        return pieces.cut(*split_words(pieces.texts, self.splitter))


class PreTokenizer(msgspec.Struct, frozen=True):
    """All that comes before the model: added tokens, normalizers and splits, in the order in which they run."""

    steps: tuple[Step, ...]

    def apply(self, documents: Ragged) -> Pieces:
        pieces = Pieces.whole(documents)
        for step in self.steps:
            pieces = step.apply(pieces)
        return pieces

    def words(self, documents: Ragged) -> Ragged:
        """The pieces that reach the model, which added tokens do not: ["a cat<s>"] -> ["a", " cat"]."""
        return self.apply(documents).texts
