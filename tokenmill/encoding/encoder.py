"""Read and encode: chunks become batches of ids, as they will stand in the token files."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..conversations import Chat
from ..corpus.batch import Batch
from ..corpus.chunks import Chunk
from ..corpus.hashing import hash_documents
from ..errors import TokenmillError
from ..executors.base import Advance
from ..kernels.ragged import Ragged, copy_ranges, offsets_of
from ..storage.manifests import TokenManifest
from ..tokenizer.backend import Backend
from ..tokenizer.reference import encode_by_reference
from .packing import fit

if TYPE_CHECKING:  # Jinja is slow to import, and text has no need of it
    from ..conversations.chat_encoder import ChatEncoder

Numbered = tuple[int, Batch]  # a batch of text, and its place in its chunk
# The reference encodes a sample again. It is some hundred times slower, so checking this much adds a few percent.
CHECKED_BYTES = 1 << 11
CHECK_EVERY_BATCHES = 8
MAX_CANDIDATES = 512  # of a batch's documents are hashed, since short ones come by the ten thousand


@dataclass(frozen=True)
class Encoder:
    """This turns a batch's `text` into `ids` with their delimiters, their number as `tokens`, and the text's `bytes`.

    Where the spec asks, the text's `hash` and the `mask` come too, and every document is made to fit a packed row.
    """

    tokenizer: Backend
    spec: TokenManifest
    chat: Chat | None = None  # None where no source is conversations

    @property
    def key(self) -> list[Any]:
        """Encoded chunks stay of use for as long as this stays the same."""
        spec = self.spec
        hash_seed = None if spec.val_fraction == 0 else spec.split_seed
        return [
            spec.tokenizer_sha256,
            spec.parse_special_tokens,
            spec.delimiters,
            spec.packing,
            hash_seed,
            self.chat,
        ]

    def encode(self, chunk: Chunk, numbered: Numbered, advance: Advance) -> Batch:
        number, batch = numbered
        texts = batch["text"]
        is_conversations = chunk.reading.is_conversations
        batch = batch.with_columns(bytes=texts.lengths)
        if self.spec.val_fraction != 0:
            batch = batch.with_columns(hash=hash_documents(texts, self.spec.split_seed))
        if is_conversations:
            batch = self._encode_conversations(chunk, number, batch)
        else:
            batch = self._encode_texts(chunk, number, batch)
        if packing := self.spec.packing:
            batch = fit(batch, packing.length, packing.on_overlong(is_conversations=is_conversations))
        advance(len(texts.values))
        return batch.with_columns(tokens=batch["ids"].lengths)

    def _encode_texts(self, chunk: Chunk, number: int, batch: Batch) -> Batch:
        batch = batch.with_columns(ids=self.tokenizer.encode_documents(batch["text"]))
        batch = batch.counting(**self.tokenizer.count_surprises(batch["text"], batch["ids"]))
        batch = self.check(chunk, number, batch, self.tokenizer)
        ids = self.with_delimiters(batch["ids"])
        batch = batch.without("text").with_columns(ids=ids)
        if self.spec.has_mask:
            return batch.with_columns(mask=Ragged(np.ones(len(ids.values), np.uint8), ids.offsets))
        return batch

    def _encode_conversations(self, chunk: Chunk, number: int, batch: Batch) -> Batch:
        """They get no delimiters but their template's."""
        from .conversations import encode_conversations, require_fit

        encoder = self.chat_encoder
        batch = encode_conversations(
            batch, encoder, chunk, None if self.spec.val_fraction == 0 else self.spec.split_seed
        )
        if self.spec.packing and self.spec.packing.overlong_conversations == "error":
            require_fit(batch, self.spec.packing.length, chunk)
        batch = batch.counting(**encoder.parser.count_surprises(batch["text"], batch["ids"]))
        batch = self.check(chunk, number, batch, encoder.parser)
        batch = batch.counting(special_tokens_as_text=int(batch["literals"].sum()))
        ids = Ragged(batch["ids"].values.astype(self.tokenizer.dtype, copy=False), batch["ids"].offsets)
        batch = batch.without("text", "literals").with_columns(ids=ids)
        return batch if self.spec.has_mask else batch.without("mask")

    @functools.cached_property
    def chat_encoder(self) -> "ChatEncoder":
        from ..conversations.chat_encoder import ChatEncoder

        assert self.chat
        return ChatEncoder(self.tokenizer, self.chat)

    def check(self, chunk: Chunk, number: int, batch: Batch, tokenizer: Backend) -> Batch:
        """Called while a chunk's batch has both its `text` and the bare `ids` that `tokenizer` made of it."""
        if number % CHECK_EVERY_BATCHES == 0:
            sample = batch.take(batch["literals"] == 0) if "literals" in batch.columns else batch
            cross_check(tokenizer, sample["text"], sample["ids"], source=chunk.source)
        return batch

    def with_delimiters(self, ids: Ragged) -> Ragged:
        """Return the documents with the delimiters around each."""
        delimiters = self.spec.delimiters
        offsets = offsets_of(ids.lengths + delimiters.count)
        starts = offsets[:-1]
        values = np.empty(offsets[-1], ids.values.dtype)
        copy_ranges(ids.values, ids.offsets[:-1], ids.lengths, values, starts + (delimiters.before is not None))
        if delimiters.before is not None:
            values[starts] = delimiters.before
        if delimiters.after is not None:
            values[offsets[1:] - 1] = delimiters.after
        return Ragged(values, offsets)


def cross_check(tokenizer: Backend, documents: Ragged, ids: Ragged, *, source: str) -> None:
    """Stop if the reference gives other ids for the documents with the lowest hashes.

    Where the first is longer than `CHECKED_BYTES`, its start stands in for it.
    """
    if tokenizer.pre_tokenizer is None or not len(documents):
        return
    candidates = np.arange(0, len(documents), len(documents) // MAX_CANDIDATES + 1)
    order = candidates[np.argsort(hash_documents(documents.take(candidates), 0))]
    chosen = order[np.cumsum(documents.lengths[order]) <= CHECKED_BYTES]
    if len(chosen):
        sample = documents.take(chosen)
        ours = ids.take(chosen)
    else:
        start = documents[order[0]][:CHECKED_BYTES].tobytes().decode(errors="ignore")
        sample = Ragged.from_bytes([start.encode()])
        ours = tokenizer.encode_documents(sample)
    expected = encode_by_reference(tokenizer.reference, sample, tokenizer.name)
    for row, text in enumerate(sample.to_strings()):
        if not np.array_equal(ours[row], expected[row]):
            raise TokenmillError(
                f"Source {source}: the native engine and the tokenizers library give different ids for the document "
                f"that starts {text[:60]!r}. No token file was written. Pass --engine tokenizers, and report this bug."
            )
