"""Count what a tokenizer does to text without a word: the reference drops characters and makes unknowns silently."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property

import msgspec
import numpy as np
import tokenizers

from ..kernels.added import AddedToken, Trie, count_matches, count_tokens, new_trie
from ..kernels.jit import is_small_work
from ..kernels.ragged import Ragged
from .files import FALLBACK_TOKENS, Json, flatten, is_byte_level, missing_bytes
from .reference import HIDDEN, load_model
from .steps import Normalize, Prepend, PreTokenizer, Replace, SpellBytes, visible_bytes

logger = logging.getLogger(__name__)
# Normalizers that turn no character into nothing.
_KEEPING = ("NFC", "NFKC", "NFD", "NFKD", "Lowercase", "Prepend", "ByteLevel")
# The warning for each count, by its name in meta.json. Whitespace that a step drops by design is not counted as lost.
SURPRISES = {
    "bytes_without_token": "{:,} byte(s) have no token in this vocabulary, and are lost as they are in the "
    "tokenizers library.",
    "unknown_tokens": "{:,} unknown token(s) stand for text that this vocabulary cannot spell.",
    "special_tokens_as_text": "the text of a special token occurs {:,} time(s), and is encoded as ordinary text. "
    "If it marks structure, as in rendered chats, pass --parse_special_tokens.",
}


def warn_about(surprises: Mapping[str, int], source: str) -> None:
    """Log each of the `SURPRISES` that a source's documents had."""
    for name, count in surprises.items():
        if count:
            logger.warning("%s: %s", source, SURPRISES[name].format(count))


class SurpriseCounter:
    """This counts in one vector scan. Only a tokenizer that can drop text must read it a second time."""

    def __init__(self, config: Json, reference: tokenizers.Tokenizer, pre_tokenizer: PreTokenizer | None) -> None:
        self._config = config
        self._reference = reference
        self._pre_tokenizer = pre_tokenizer
        model = config["model"]
        special = [token["content"].encode() for token in config["added_tokens"] if token["special"]]
        self._special = _trie_of(special) if special and reference.encode_special_tokens else None
        self._special_pattern = b"|".join(map(re.escape, sorted(special, key=len, reverse=True)))
        is_bpe = model["type"] == "BPE"
        has_affixes = is_bpe and (model["continuing_subword_prefix"] or model["end_of_word_suffix"])
        spells_all = is_bpe and not has_affixes and not missing_bytes(config)
        self._model_drops = is_bpe and not spells_all and model["unk_token"] is None
        unknown_id = model["unk_id"] if model["type"] == "Unigram" else model["vocab"].get(model["unk_token"])
        self._unknown_id = None if spells_all else unknown_id

    def count(self, documents: Ragged, ids: Ragged) -> dict[str, int]:
        """Return each of the `SURPRISES` of documents that became these ids."""
        steps = self._pre_tokenizer
        lost = self._lost_natively(documents, steps) if steps else self._lost_by_reference(documents)
        unknown = 0 if self._unknown_id is None else int(np.count_nonzero(ids.values == self._unknown_id))
        return dict(zip(SURPRISES, (lost, unknown, self._special_as_text(documents)), strict=True))

    def _special_as_text(self, documents: Ragged) -> int:
        if self._special is None:
            return 0
        if is_small_work(count_matches, len(documents.values)):
            return sum(len(re.findall(self._special_pattern, text)) for text in documents.to_bytes())
        return count_tokens(documents, self._special)

    def _lost_natively(self, documents: Ragged, pre_tokenizer: PreTokenizer) -> int:
        steps = pre_tokenizer.steps
        changes_text = any(isinstance(step, Normalize | Prepend | Replace | SpellBytes) for step in steps)
        texts = documents
        lost = 0
        if any(step.drops_text for step in steps) or (self._model_drops and changes_text):
            pieces = pre_tokenizer.apply(documents)
            texts = pieces.texts
            lost = pieces.dropped_bytes
        if not self._model_drops:
            return lost
        if pre_tokenizer.yields_bytes:
            return lost + count_tokens(texts, self._missing_bytes)
        codes = np.frombuffer(texts.values.tobytes().decode().encode("utf-32-le"), "<u4")
        occurrences = np.bincount(codes)
        return lost + sum(int(occurrences[code]) * self._lost_of(chr(code)) for code in np.flatnonzero(occurrences))

    @cached_property
    def _missing_bytes(self) -> Trie:
        return _trie_of([bytes([byte]) for byte in missing_bytes(self._config)])

    def _lost_of(self, char: str) -> int:
        """Return the bytes that are lost each time that a model with no unknown token meets a character."""
        model = self._config["model"]
        has_bytes = model["byte_fallback"] and all(FALLBACK_TOKENS[byte] in model["vocab"] for byte in char.encode())
        if has_bytes or char in model["vocab"]:
            return 0
        return 1 if is_byte_level(self._config) else len(char.encode())

    def _lost_by_reference(self, documents: Ragged) -> int:
        normalizers = flatten(self._config["normalizer"])
        splits = flatten(self._config["pre_tokenizer"])
        lost = 0
        if any(step["type"] not in _KEEPING and not step.get("content") for step in normalizers):
            lost += self._dropped_by_normalizer(documents.values.tobytes().decode())
        if any(step["type"] == "CharDelimiterSplit" or step.get("behavior") == "Removed" for step in splits):
            lost += sum(map(self._dropped_by_splits, documents.to_strings()))
        if self._model_drops:
            lost += self._dropped_by_model(documents.to_strings())
        return lost

    def _dropped_by_normalizer(self, text: str) -> int:
        normalize = self._reference.normalizer.normalize_str
        counts = Counter(text)
        dropped = [char for char in counts if not char.isspace() and not normalize(char)]
        return sum(counts[char] * len(char.encode()) for char in dropped)

    def _dropped_by_splits(self, text: str) -> int:
        if self._reference.normalizer:
            text = self._reference.normalizer.normalize_str(text)
        gaps = []
        reached = 0
        for _, (start, end) in self._reference.pre_tokenizer.pre_tokenize_str(text):
            gaps.append(text[reached:start])
            reached = end
        gaps.append(text[reached:])
        return visible_bytes(Ragged.from_bytes(["".join(gaps).encode()]))

    def _dropped_by_model(self, texts: list[str]) -> int:
        marking, marker = self._marking_reference
        encodings = marking.encode_batch(texts, add_special_tokens=False)
        if is_byte_level(self._config):
            return sum(encoding.ids.count(marker) for encoding in encodings)
        return sum(
            len(text[start:end].encode())
            for text, encoding in zip(texts, encodings, strict=True)
            for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if token_id == marker
        )

    @cached_property
    def _marking_reference(self) -> tuple[tokenizers.Tokenizer, int]:
        """Return the same tokenizer with an unknown token to mark each character that ours drops, and its id."""
        model = self._config["model"]
        marker = max(self._reference.get_vocab().values(), default=0) + 1
        marking = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(self._config))
        marking.encode_special_tokens = self._reference.encode_special_tokens
        vocab = model["vocab"] | {HIDDEN: marker}
        marking.model = load_model(model | {"vocab": vocab, "merges": [], "unk_token": HIDDEN, "fuse_unk": False})
        return marking, marker


def _trie_of(texts: list[bytes]) -> Trie:
    return new_trie([AddedToken(text, 0, strip_left=False, strip_right=False) for text in texts])
