"""Run byte-pair encoding, the last step, on the kernels, through caches that threads borrow."""

import itertools
import os
import queue
from typing import TypeVar, cast

import numpy as np

from ..cores import usable_cores
from ..kernels.added import new_trie
from ..kernels.bpe import NO_TOKEN, WHOLE_PIECE, Characters, Model, new_model
from ..kernels.chars import MAX_REPLACEMENT_BYTES, translation_table
from ..kernels.encode import WordEncoder
from ..kernels.ragged import Array, Ragged, offsets_of
from ..kernels.safe_cuts import cut_safely, cut_table
from ..kernels.single_calls import Cuts, Rewrite, TextEncoder, text_encoder
from .files import BYTE_OF, FALLBACK_TOKENS, NEVER_IN_UTF8, SPACE_MARK, SYMBOLS, Json
from .regex_automaton import Pattern
from .steps import AddedTokens, Normalize, Prepend, PreTokenizer, Replace, Scan, Split, Step, with_prefix

JOB_SLOT_BITS = 20  # of each thread's cache of words: 32 MB. Twice that makes a job's kernel only 4% faster
BATCH_SLOT_BITS = 21  # for `encode_batch`, whose callers come back to the same text
SINGLE_CALL_SLOT_BITS = 19  # 16 MB, for some 400,000 words
_MARK_SPACES = Replace(Pattern("string", " "), SPACE_MARK)
# transformers converts a SentencePiece model to these steps, which come to one mark before the text.
_CONVERTED_STEPS = [
    *(_MARK_SPACES, Replace(Pattern("regex", rf"\A{SPACE_MARK}"), 2 * SPACE_MARK)),
    *(_MARK_SPACES, Prepend(SPACE_MARK, unless_present=True)),
]
StepKind = TypeVar("StepKind", bound=Step)
WholeWords = tuple[Ragged, Array]  # words that are one token each, whatever the merges would make, and their ids


def _spelled_bytes(tokens: list[str]) -> tuple[Ragged, Array]:
    """Return the bytes of those byte-level tokens that spell some, and which tokens those are."""
    no_byte = 256
    byte_of_code = np.full(max(map(ord, BYTE_OF)) + 2, no_byte, np.uint16)
    byte_of_code[list(map(ord, BYTE_OF))] = list(BYTE_OF.values())
    values = byte_of_code.take(np.frombuffer("".join(tokens).encode("utf-32-le"), "<u4"), mode="clip")
    spelled = Ragged(values.astype(np.uint8), offsets_of(np.fromiter(map(len, tokens), np.int64, len(tokens))))
    is_spelled = spelled.lengths > 0
    is_spelled[spelled.offsets.searchsorted(np.flatnonzero(values == no_byte), "right") - 1] = False
    return spelled.take(is_spelled), is_spelled


def _merge_ids(model: Json) -> Array:
    """Return a row of (left id, right id, new id) for each merge."""
    id_of, merges = model["vocab"].__getitem__, model["merges"]
    halves = np.fromiter(map(id_of, itertools.chain.from_iterable(merges)), np.int64, 2 * len(merges))
    return np.column_stack((halves.reshape(-1, 2), np.fromiter(map(id_of, map("".join, merges)), np.int64)))


class BPE:
    """This turns words into ids, from their bytes. Threads may share it, with at most one cache for each core."""

    def __init__(self, model: Json, dtype: np.dtype, slot_bits: int | None = None) -> None:
        self._slot_bits = slot_bits or JOB_SLOT_BITS
        self._merges, self._whole_words = self._tables(model)
        self._dtype = dtype
        self._likely_words = Ragged.from_bytes([]) if self._whole_words else self._as_words(list(model["vocab"]))
        self._renew_caches()

    def _tables(self, model: Json) -> tuple[Model, WholeWords | None]:
        """Return the merges as a `WordEncoder` takes them, and any words that skip them."""
        vocab = model["vocab"]
        merges = new_model(np.array([vocab.get(symbol, NO_TOKEN) for symbol in SYMBOLS]), _merge_ids(model))
        if not model["ignore_merges"]:
            return merges, None
        words, is_spelled = _spelled_bytes(list(vocab))
        return merges, (words, np.fromiter(vocab.values(), np.int64)[is_spelled])

    def _as_words(self, tokens: list[str]) -> Ragged:
        return _spelled_bytes(tokens)[0]

    def _new_encoder(self, slot_bits: int) -> WordEncoder:
        """Make an encoder whose cache starts with the vocabulary, since most words of a text are in that."""
        encoder = WordEncoder(self._merges, self._dtype, self._whole_words, slot_bits=slot_bits)
        if len(self._likely_words) < 1 << slot_bits - 2:
            encoder.encode(self._likely_words, np.array([0, len(self._likely_words)]))
        return encoder

    def _renew_caches(self) -> None:
        idle: queue.LifoQueue[WordEncoder | None] = queue.LifoQueue()  # the last one back is the warmest
        for _ in range(usable_cores()):
            idle.put(None)  # made when first needed
        self._idle = idle
        self._process = os.getpid()

    def encode(self, words: Ragged, first_words: Array) -> Ragged:
        """Return a row of ids for each `words[first_words[i] : first_words[i + 1]]`."""
        if self._process != os.getpid():  # a fork copies no threads, so what they borrowed would never come back
            self._renew_caches()
        idle = self._idle
        encoder = idle.get()
        returned = None  # an interrupted encoder may be half way through emptying its cache
        try:
            encoder = encoder or self._new_encoder(self._slot_bits)
            ids = encoder.encode(words, first_words)
            returned = encoder
        finally:
            idle.put(returned)
        return ids

    def text_encoder(self, pre_tokenizer: PreTokenizer, vocab_size: int) -> TextEncoder | None:
        """Return the short way into the kernels, or None for steps that it lacks. It takes normalized text."""
        steps = list(pre_tokenizer.steps)
        if steps[-4:] == _CONVERTED_STEPS:
            steps[-4:] = [Prepend(SPACE_MARK), _MARK_SPACES]
        added = _take(steps, AddedTokens)
        _take(steps, Normalize)
        added = added or _take(steps, AddedTokens)
        prepend = _take(steps, Prepend)
        replace = _take(steps, Replace)
        if replace and (
            replace.table is None or (prepend and (prepend.unless_present or replace.pattern.text in prepend.prefix))
        ):
            return None
        prepend = prepend or _take(steps, Prepend)
        if replace and replace.pattern.text not in replace.content:  # Gemma splits at spaces, of which none is left
            steps = [step for step in steps if step != Split(replace.pattern, "MergedWithPrevious")]
        prefix = prepend.prefix.encode() if prepend else b""
        cuts = self._cuts(steps)
        if cuts is None or len(prefix) > MAX_REPLACEMENT_BYTES:
            return None
        rewrite = None
        if prepend or replace:
            table = translation_table({ord(replace.pattern.text): replace.content.encode()} if replace else {})
            flags = (prepend.unless_present, prepend.only_first) if prepend else (False, False)
            rewrite = Rewrite(table, int.from_bytes(prefix, "little"), len(prefix), *flags)
        encoder = self._new_encoder(SINGLE_CALL_SLOT_BITS)
        return text_encoder(encoder, list(range(vocab_size)), new_trie(added.tokens if added else ()), rewrite, cuts)

    def _cuts(self, steps: list[Step]) -> Cuts | None:
        match steps:
            case [Scan(splitter)]:
                return splitter
            case [Split(behavior="Isolated") as split]:
                return split.automaton
        return None


def _take(steps: list[Step], kind: type[StepKind]) -> StepKind | None:
    """Remove and return the first step, if it is of this kind."""
    return cast(StepKind, steps.pop(0)) if steps and isinstance(steps[0], kind) else None


class CharacterBPE(BPE):
    """This is BPE over characters, as in SentencePiece. It first cuts a piece wherever that is safe."""

    def __init__(self, model: Json, dtype: np.dtype, slot_bits: int | None = None) -> None:
        super().__init__(model, dtype, slot_bits)
        byte_ids = self._merges.byte_ids
        self._spells_all = all(byte_ids[byte] != NO_TOKEN for byte in range(256) if byte not in NEVER_IN_UTF8)
        self._longest_word = int(self._whole_words[0].lengths.max(initial=0)) if self._whole_words else 0
        self._may_cut = cut_table({left[-1:] + right[:1] for left, right in model["merges"]})
        # These tokens do not spell the text that they stand for, so nothing tells where their merges reach.
        stand_ins = {model["unk_token"], *(FALLBACK_TOKENS if model["byte_fallback"] else ())}
        if not stand_ins.isdisjoint(itertools.chain.from_iterable(model["merges"])):
            self._may_cut[:] = False

    def _tables(self, model: Json) -> tuple[Model, WholeWords | None]:
        vocab = model["vocab"]
        singles = {ord(token): token_id for token, token_id in vocab.items() if len(token) == 1}
        self._char_ids = np.full(0x110000, NO_TOKEN, np.int32)
        self._char_ids[list(singles)] = list(singles.values())
        byte_ids = [vocab.get(token, NO_TOKEN) if model["byte_fallback"] else NO_TOKEN for token in FALLBACK_TOKENS]
        characters = Characters(self._char_ids, vocab.get(model["unk_token"], NO_TOKEN), model["fuse_unk"])
        merges = new_model(np.array(byte_ids), _merge_ids(model), characters)
        if not model["ignore_merges"]:
            return merges, None
        words = Ragged.from_bytes([bytes([WHOLE_PIECE]) + token.encode() for token in vocab])
        return merges, (words, np.fromiter(vocab.values(), np.int64))

    def encode(self, words: Ragged, first_words: Array) -> Ragged:
        if self._whole_words:  # only a whole piece skips the merges, never a part that we cut from one
            may_be_token = (words.lengths > 0) & (words.lengths < self._longest_word)
            words = with_prefix(words, bytes([WHOLE_PIECE]), may_be_token)
        parts, firsts = cut_safely(words, self._may_cut, self._char_ids, only_known=not self._spells_all)
        return super().encode(parts, firsts[first_words])

    def _cuts(self, steps: list[Step]) -> Cuts | None:
        return None if steps or self._whole_words else (self._may_cut, self._char_ids, not self._spells_all)

    def _as_words(self, tokens: list[str]) -> Ragged:
        return Ragged.from_bytes(list(map(str.encode, tokens)))
