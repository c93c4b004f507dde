"""A recognised tokenizer on the kernels, stage by stage in the reference's order."""

import threading
import unicodedata
from collections.abc import Callable

import numpy as np
from tokenizers import normalizers

from ..kernels.added import NONE, PLAIN_TEXT, AddedToken, Trie, cut_out_tokens, new_trie
from ..kernels.chars import BLANK
from ..kernels.encode import WordEncoder
from ..kernels.ragged import Array, Ragged, offsets_of
from ..kernels.ranks import NO_TOKEN, Model, new_model
from ..kernels.split import split_words
from .alphabet import SYMBOLS, to_bytes
from .recognise import Json, Pipeline


def id_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def normalize(texts: Ragged, form: str | None) -> Ragged:
    """Apply the reference's Unicode normalization, calling it only for the lines that may change.

    Python's tables are newer than the reference's, and text that is normal under a newer Unicode version
    is normal under an older one. No character combines across a newline.
    """
    if form is None or texts.values.max(initial=0) < 0x80:
        return texts
    reference = getattr(normalizers, form)()

    def normalized(text: str, split_lines: bool = True) -> str:
        if unicodedata.is_normalized(form, text):  # type: ignore[arg-type]
            return text
        if split_lines:
            return "\n".join(normalized(line, split_lines=False) for line in text.split("\n"))
        return str(reference.normalize_str(text))

    return Ragged.from_bytes([row if row.isascii() else normalized(row.decode()).encode() for row in texts.to_bytes()])


def pre_tokenize(texts: Ragged, pipeline: Pipeline) -> tuple[Ragged, Array]:
    """Normalized texts into words; see `split_words`."""
    if pipeline.add_prefix_space:
        lacking = texts.lengths > 0
        lacking[lacking] = texts.values[texts.offsets[:-1][lacking]] != BLANK
        spaced = np.insert(texts.values, texts.offsets[:-1][lacking], BLANK)
        texts = Ragged(spaced, texts.offsets + offsets_of(lacking))
    return split_words(texts, pipeline.splitter)


def word_model(model: Json) -> tuple[Model, tuple[Ragged, Array] | None]:
    """What a `WordEncoder` needs of a BPE model: its merges, and the words that skip them."""
    vocab = model["vocab"]
    ids = [vocab[token] for left, right in model["merges"] for token in (left, right, left + right)]
    byte_ids = np.array([vocab.get(symbol, NO_TOKEN) for symbol in SYMBOLS])
    merges = new_model(byte_ids, np.array(ids, np.int64).reshape(-1, 3))
    if not model["ignore_merges"]:
        return merges, None
    spelled = {text: token_id for token, token_id in vocab.items() if (text := to_bytes(token))}
    return merges, (Ragged.from_bytes(list(spelled)), np.array(list(spelled.values())))


class NativeEncoder:
    """Encodes batches of documents. Threads may share it: each gets a cache of its own."""

    def __init__(self, config: Json, pipeline: Pipeline, *, parse_special_tokens: bool) -> None:
        self._cutter = Cutter(pipeline, config["added_tokens"], parse_special_tokens=parse_special_tokens)
        self._model, self._whole_words = word_model(config["model"])
        ids = [*config["model"]["vocab"].values(), *(token["id"] for token in config["added_tokens"])]
        self._dtype = id_dtype(max(ids) + 1)
        self._local = threading.local()

    def encode(self, documents: Ragged) -> Ragged:
        return _encode_around(self._cutter.raw_tokens, documents, self._normalize_and_encode)

    def _normalize_and_encode(self, texts: Ragged) -> Ragged:
        normalized = normalize(texts, self._cutter.pipeline.normal_form)
        return _encode_around(self._cutter.normalized_tokens, normalized, self._encode_words)

    def _encode_words(self, texts: Ragged) -> Ragged:
        if not hasattr(self._local, "encoder"):
            self._local.encoder = WordEncoder(self._model, self._dtype, self._whole_words)
        encoder: WordEncoder = self._local.encoder
        return encoder.encode(*pre_tokenize(texts, self._cutter.pipeline))


class Cutter:
    """All that comes before the BPE model."""

    def __init__(self, pipeline: Pipeline, added_tokens: list[Json], *, parse_special_tokens: bool = False) -> None:
        self.pipeline = pipeline
        self.raw_tokens, self.normalized_tokens = (
            self._trie(added_tokens, normalized, parse_special_tokens) for normalized in (False, True)
        )

    def words(self, documents: Ragged) -> Ragged:
        """The words that reach the model, which added tokens do not."""
        texts = cut_out_tokens(documents, self.raw_tokens)[0] if self.raw_tokens else documents
        texts = normalize(texts, self.pipeline.normal_form)
        texts = cut_out_tokens(texts, self.normalized_tokens)[0] if self.normalized_tokens else texts
        return pre_tokenize(texts, self.pipeline)[0]

    def _trie(self, added_tokens: list[Json], normalized: bool, parse_special_tokens: bool) -> Trie | None:
        """The added tokens that are looked for before normalization, or those looked for after it."""
        chosen = [token for token in added_tokens if token["normalized"] == normalized]
        ids = [token["id"] if parse_special_tokens or not token["special"] else PLAIN_TEXT for token in chosen]
        if all(token_id == PLAIN_TEXT for token_id in ids):
            return None
        texts = Ragged.from_bytes([token["content"].encode() for token in chosen])
        texts = normalize(texts, self.pipeline.normal_form if normalized else None)
        return new_trie(
            [
                AddedToken(text, token_id, token["lstrip"], token["rstrip"])
                for text, token_id, token in zip(texts.to_bytes(), ids, chosen, strict=True)
            ]
        )


def _encode_around(tokens: Trie | None, texts: Ragged, encode: Callable[[Ragged], Ragged]) -> Ragged:
    """Encode the text between added tokens, and put the tokens' ids back in their places."""
    if tokens is None:
        return encode(texts)
    pieces, ids_after, first_pieces = cut_out_tokens(texts, tokens)
    encoded, matched = encode(pieces), ids_after != NONE
    if not matched.any():
        return encoded
    ids = np.insert(encoded.values, encoded.offsets[1:][matched], ids_after[matched])
    return Ragged(ids, (encoded.offsets + offsets_of(matched))[first_pieces])
