"""The steps before the model are plain data. Each takes `Pieces` of text and returns `Pieces`."""

import re
import unicodedata
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from tokenizers import Regex, normalizers, pre_tokenizers

from ..kernels.added import NONE, AddedToken, Trie, cut_out_tokens, new_trie
from ..kernels.automaton import GAP, MATCH, Automaton, split_matches
from ..kernels.chars import MAX_REPLACEMENT_BYTES, translate, translation_table
from ..kernels.jit import is_small_work
from ..kernels.ragged import Array, Ragged, copy_ranges, offsets_of
from ..kernels.split import CL100K, CL100K_PHRASES, GPT2, GPT2_PHRASES, O200K, Splitter, find_words, split_words
from .files import SYMBOLS
from .patterns import (
    DIGIT_GROUPS,
    GPT2_PATTERN,
    GPT2_PHRASE_PATTERN,
    cl100k_pattern,
    cl100k_phrase_pattern,
    o200k_pattern,
)
from .regex_automaton import Pattern, automaton_of


class Pieces(NamedTuple):
    """This is a batch on its way to the model. Added tokens cut a document into spans, and splits cut those.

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
        """Cut piece i into `texts[firsts[i] : firsts[i + 1]]`. `starts` says where those lay, if some text is gone."""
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
        """Return the ids of each document, given those of each span."""
        if self.first_spans is None or self.ids_after is None:
            return ids
        has_token = self.ids_after != NONE
        values = np.insert(ids.values, ids.offsets[1:][has_token], self.ids_after[has_token])
        return Ragged(values, (ids.offsets + offsets_of(has_token))[self.first_spans])


def visible_bytes(texts: Ragged) -> int:
    """Count the bytes that are not ASCII whitespace."""
    return len(texts.values.tobytes().translate(None, b" \t\n\v\f\r"))


def first_char_bytes(texts: Ragged) -> Array:
    """Return the size of each text's first character: ["語a", "", "b"] -> [3, 0, 1]."""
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


Behavior = Literal["Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"]
# The kinds of neighbour that a split's behaviour keeps in one piece.
_JOINED = {
    "Contiguous": [(GAP, GAP), (MATCH, MATCH)],
    "MergedWithPrevious": [(GAP, MATCH)],
    "MergedWithNext": [(MATCH, GAP)],
}
STRETCH_BYTES = 1 << 21
SEARCHED_BYTES = 1 << 14  # for a place to cut a long document
_WORD_END = re.compile(rb"[a-z][ \n]")
_EVERY_CUT = np.ones((2, 2), np.bool_)


class Step(msgspec.Struct, frozen=True, tag=True, dict=True):
    """A step is one normalizer or pre-tokenizer. Its fields, with its class's name, key the cached word counts."""

    @property
    def lossless(self) -> bool:
        """Return whether the text that went in can be told from what comes out."""
        return not self.drops_text

    @property
    def drops_text(self) -> bool:
        """Return whether it can add to `Pieces.dropped_bytes`."""
        return False

    def apply(self, pieces: Pieces) -> Pieces:
        raise NotImplementedError


class AddedTokens(Step, frozen=True):
    """This step takes out the tokens that are matched as they stand, such as "<|im_start|>"."""

    tokens: tuple[AddedToken, ...]

    @property
    def lossless(self) -> bool:
        return not any(token.id >= 0 and (token.strip_left or token.strip_right) for token in self.tokens)

    @cached_property
    def _trie(self) -> Trie:
        return new_trie(self.tokens)

    def apply(self, pieces: Pieces) -> Pieces:
        texts, starts, ids_after, firsts = cut_out_tokens(pieces.texts, self._trie)
        if len(texts) == len(pieces.texts):
            return pieces
        first_spans = firsts
        if pieces.first_spans is not None:
            ids_after[firsts[1:] - 1] = pieces.ids_after
            first_spans = firsts[pieces.first_spans]
        cut = pieces.cut(texts, firsts, starts)
        return cut._replace(first_pieces=np.arange(len(texts) + 1), first_spans=first_spans, ids_after=ids_after)


class Normalize(Step, frozen=True):
    """This step normalizes Unicode. The reference does it, but only for the lines that may change.

    Python's tables are newer than the reference's, and text that is normal under a newer Unicode version
    is normal under an older one. No character combines across a newline.
    """

    form: str  # NFC, NFKC, NFD or NFKD
    lossless = False

    def apply(self, pieces: Pieces) -> Pieces:
        texts = pieces.texts
        rows = np.flatnonzero(texts.lengths)
        highest_bytes = np.maximum.reduceat(texts.values, texts.offsets[rows])
        changed = {}
        for row in rows[highest_bytes >= (0xCC if self.form == "NFC" else 0x80)].tolist():  # NFC begins at U+0300
            text = str(texts[row].data, "utf-8")
            normal = self._normalize(text)
            if normal != text:
                changed[row] = normal.encode()
        if not changed:
            return pieces
        order = np.arange(len(texts))
        order[list(changed)] = len(texts) + np.arange(len(changed))
        texts = Ragged.join([texts, Ragged.from_bytes(list(changed.values()))]).take(order)
        heads = None if pieces.heads is None else first_char_bytes(texts) * (pieces.heads > 0)
        return pieces._replace(texts=texts, heads=heads)

    def _normalize(self, text: str) -> str:
        if unicodedata.is_normalized(self.form, text):  # type: ignore[arg-type]
            return text
        if "\n" in text:
            return "\n".join(map(self._normalize, text.split("\n")))
        return str(getattr(normalizers, self.form)().normalize_str(text))


class Prepend(Step, frozen=True):
    """This step puts a prefix before each piece that is not empty."""

    prefix: str
    unless_present: bool = False
    only_first: bool = False  # only where a document starts

    @property
    def lossless(self) -> bool:
        return not self.unless_present

    def apply(self, pieces: Pieces) -> Pieces:
        prefix = self.prefix.encode()
        chosen = pieces.texts.lengths > 0
        if self.unless_present:
            chosen &= ~starts_with(pieces.texts, prefix)
        heads = pieces.heads
        if heads is not None:
            chosen &= (heads > 0) | (not self.only_first)
            heads = heads + len(prefix) * (chosen & (heads > 0))
        return pieces._replace(texts=with_prefix(pieces.texts, prefix, chosen), heads=heads)


class Replace(Step, frozen=True):
    """This step puts `content` in place of each match. The pattern matches no empty text."""

    pattern: Pattern
    content: str
    lossless = False

    @property
    def drops_text(self) -> bool:
        return not self.content

    @cached_property
    def table(self) -> Array | None:
        """Return a translation table if one byte has a short replacement, as a space has in SentencePiece."""
        old = self.pattern.text.encode()
        new = self.content.encode()
        is_simple = self.pattern.kind == "string" and len(old) == 1 and 0 < len(new) <= MAX_REPLACEMENT_BYTES
        return translation_table({old[0]: new}) if is_simple else None

    def apply(self, pieces: Pieces) -> Pieces:
        if self.table is not None:
            return _translated(pieces, self.table)
        content = self.content.encode()
        parts, firsts, is_gap = split_matches(pieces.texts, automaton_of(self.pattern), _EVERY_CUT)
        if is_gap.all():
            return pieces
        heads = pieces.cut(parts, firsts).heads
        if heads is not None:  # to the reference, a replacement stems from the last character that it replaces
            heads = np.where(is_gap, heads, len(content) * (heads == parts.lengths))
            heads = np.diff(offsets_of(heads)[firsts])
        replaced = with_prefix(parts, content, ~is_gap, replace=True)
        dropped = visible_bytes(parts.take(~is_gap)) if self.drops_text else 0
        texts = Ragged(replaced.values, replaced.offsets[firsts])
        return pieces._replace(texts=texts, heads=heads, dropped_bytes=pieces.dropped_bytes + dropped)


class SpellBytes(Step, frozen=True):
    """This step writes each byte as its printable symbol, as ByteLevel does. Most pipelines keep the bytes."""

    @cached_property
    def _table(self) -> Array:
        return translation_table({byte: symbol.encode() for byte, symbol in enumerate(SYMBOLS)})

    def apply(self, pieces: Pieces) -> Pieces:
        return _translated(pieces, self._table)


class Split(Step, frozen=True):
    """This step cuts at the matches of any pattern. With `invert`, the behaviour applies to the gaps."""

    pattern: Pattern
    behavior: Behavior = "Isolated"
    invert: bool = False

    @property
    def drops_text(self) -> bool:
        return self.behavior == "Removed" and not (self.invert and self.automaton.leaves_no_gaps)

    @cached_property
    def automaton(self) -> Automaton:
        return automaton_of(self.pattern)

    @cached_property
    def _cuts(self) -> Array:
        cuts = _EVERY_CUT.copy()
        for before, after in _JOINED.get(self.behavior, ()):
            cuts[before ^ self.invert, after ^ self.invert] = False
        return cuts

    def apply(self, pieces: Pieces) -> Pieces:
        texts, firsts, is_gap = split_matches(pieces.texts, self.automaton, self._cuts)
        cut = pieces.cut(texts, firsts)
        return cut.without(is_gap == self.invert) if self.drops_text else cut


def _scanners() -> dict[str, Splitter]:
    scanners = {GPT2_PATTERN: Splitter(GPT2), GPT2_PHRASE_PATTERN: Splitter(GPT2_PHRASES)}
    for digits, longest in DIGIT_GROUPS.items():
        scanners[cl100k_pattern(digits)] = Splitter(CL100K, longest)
        scanners[cl100k_phrase_pattern(digits)] = Splitter(CL100K_PHRASES, longest)
        scanners[o200k_pattern(digits)] = Splitter(O200K, longest)
        scanners[o200k_pattern(digits, contractions=False)] = Splitter(O200K, longest, contractions=False)
    return scanners


SCANNERS = _scanners()  # by the pattern that each stands for


class Scan(Step, frozen=True):
    """This step splits by one of the common patterns, which have faster scanners of their own."""

    splitter: Splitter

    def apply(self, pieces: Pieces) -> Pieces:
        pattern = next((pattern for pattern, splitter in SCANNERS.items() if splitter == self.splitter), None)
        if pattern and is_small_work(find_words, len(pieces.texts.values)):
            cut = pre_tokenizers.Split(Regex(pattern), "isolated").pre_tokenize_str
            rows = [[word.encode() for word, _ in cut(text)] for text in pieces.texts.to_strings()]
            words = Ragged.from_bytes([word for row in rows for word in row])
            return pieces.cut(words, offsets_of(np.fromiter(map(len, rows), np.int64)))
        return pieces.cut(*split_words(pieces.texts, self.splitter))


class GroupDigits(Step, frozen=True):
    """This step isolates digits in threes from the right, as no automaton can: "a1234" -> "a", "1", "234"."""

    def apply(self, pieces: Pieces) -> Pieces:
        parts, firsts, is_gap = split_matches(pieces.texts, automaton_of(Pattern("regex", r"\p{N}")), _EVERY_CUT)
        # Each digit is a part by now. A stretch is a gap, or a run of digits within one piece.
        starts_stretch = np.append(is_gap, True)
        starts_stretch[1:] |= is_gap
        starts_stretch[firsts] = True
        stretches = np.flatnonzero(starts_stretch)
        parts_left = np.repeat(stretches[1:], np.diff(stretches)) - np.arange(len(parts))
        is_cut = starts_stretch | np.append(parts_left % 3 == 0, True)
        return pieces.cut(Ragged(parts.values, parts.offsets[is_cut]), offsets_of(is_cut)[firsts])


class PreTokenizer(msgspec.Struct, frozen=True, dict=True):
    """This runs all that comes before the model: added tokens, normalizers and splits, in their order."""

    steps: tuple[Step, ...]
    yields_bytes: bool = True  # the model spells its words byte by byte, not character by character

    @cached_property
    def _steps_with_heads(self) -> int:
        """Return how many of the first steps must keep track of `Pieces.heads`."""
        users = [number for number, step in enumerate(self.steps, 1) if isinstance(step, Prepend) and step.only_first]
        return max(users, default=0)

    def apply(self, documents: Ragged) -> Pieces:
        pieces = Pieces.whole(documents)
        if self._steps_with_heads:
            pieces = pieces._replace(heads=first_char_bytes(documents))
        for number, step in enumerate(self.steps, 1):
            pieces = step.apply(pieces)
            if number == self._steps_with_heads:
                pieces = pieces._replace(heads=None)
        if self.steps and isinstance(self.steps[-1], Scan | Split):  # which leave no piece empty
            return pieces
        return pieces.without(pieces.texts.lengths == 0)

    @cached_property
    def _can_cut_long(self) -> bool:
        """Return whether no step sees across the place between a letter and the white space after it."""
        tokens = [token for step in self.steps if isinstance(step, AddedTokens) for token in step.tokens]
        others = [step for step in self.steps if not isinstance(step, AddedTokens | Normalize)]
        has_words = len(others) == 1 and isinstance(others[0], Scan) and others[0].splitter.family <= O200K
        return has_words and not any(each.strip_right or _WORD_END.search(each.text) for each in tokens)

    def stretches(self, documents: Ragged) -> list[Ragged]:
        """Return the text in parts of a few megabytes, with long documents cut where that changes no word.

        The bounds of a text's words take several times its own memory.
        """
        if len(documents.values) <= 2 * STRETCH_BYTES or not self._can_cut_long:
            return [documents]
        places = range(STRETCH_BYTES, len(documents.values), STRETCH_BYTES)
        found = (_WORD_END.search(documents.values.data, place, place + SEARCHED_BYTES) for place in places)
        cuts = np.array([match.start() + 1 for match in found if match], np.int64)
        return list(Ragged(documents.values, np.union1d(documents.offsets, cuts)).batches(2 * STRETCH_BYTES))

    def words(self, documents: Ragged) -> Ragged:
        """Return the pieces that reach the model, which added tokens do not: ["a cat<s>"] -> ["a", " cat"]."""
        return self.apply(documents).texts


def _translated(pieces: Pieces, table: Array) -> Pieces:
    heads = pieces.heads
    if heads is not None:
        heads = translate(Ragged.from_ranges(pieces.texts.values, pieces.texts.offsets[:-1], heads), table).lengths
    return pieces._replace(texts=translate(pieces.texts, table), heads=heads)
