"""Choose the documents that training sees: not held out, capped in length, and in the sample if there is one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk
from ..corpus.conversations import as_plain_text
from ..corpus.hashing import hash_documents, held_out
from ..corpus.inputs import SourcePlan
from ..executors.base import Advance
from ..kernels.ragged import Array, Ragged
from .spec import TrainingText


class TrainingChunk(NamedTuple):
    chunk: Chunk
    text: TrainingText
    chosen: Array | None = None  # the numbers of the sampled documents among the chunk's candidates; None for all

    def fetching(self) -> "TrainingChunk":
        return self._replace(chunk=self.chunk.prefetched())


class SourceFigures(msgspec.Struct):
    """What a source turned out to give. Stored word counts hold these names."""

    tally: Tally
    budget: int | None = None  # its share of max_train_bytes
    is_short: bool = False  # it has less text than that


@dataclass(frozen=True)
class Sample:
    """This is the part of a source that is trained on, which may be all of it."""

    plan: SourcePlan
    chunks: list[TrainingChunk]
    budget: int | None = None
    is_short: bool = False
    left_out: Tally = field(default_factory=Tally)  # of the chunks that were measured, and have no sampled document

    @property
    def name(self) -> str:
        return self.plan.source.name

    @classmethod
    def whole(cls, plan: SourcePlan, text: TrainingText) -> "Sample":
        return cls(plan, [TrainingChunk(chunk, text) for chunk in plan.train.chunks])

    def figures(self, tallies: Iterable[Tally]) -> SourceFigures:
        """`tallies` are those of the chunks, once they are read."""
        tally = Tally.total(tallies) + self.left_out
        self.plan.require_documents(tally)
        tally.require_balance(self.name, kept=tally.trained_documents + tally.held_out)
        return SourceFigures(tally, self.budget, self.is_short)


def text_bytes(samples: Iterable[Sample]) -> int | None:
    """About how much there is to read, where that can be told."""
    chunks = [each.chunk for sample in samples for each in sample.chunks]
    return sum(chunk.size for chunk in chunks) if all(chunk.size_is_of_text for chunk in chunks) else None


def read_candidates(chunk: Chunk, text: TrainingText, advance: Advance) -> Iterator[Batch]:
    """Return the documents that are not held out. The column `bytes` has each one's length under max_document_chars."""
    for batch in chunk.read():
        advance(batch.tally.bytes)
        if text.val_fraction:
            is_held_out = held_out(hash_documents(batch["text"], text.split_seed), text.val_fraction)
            batch.tally.held_out = int(is_held_out.sum())
            batch = batch.take(~is_held_out)
        if chunk.reading.is_conversations:
            batch = as_plain_text(batch)
        yield batch.with_columns(bytes=_capped_lengths(batch["text"], text.max_document_chars))


def read_training_text(item: TrainingChunk, advance: Advance) -> Iterator[Batch]:
    """Return the `text` to train on. The batches' tallies count it."""
    seen = 0
    for batch in read_candidates(item.chunk, item.text, advance):
        if item.chosen is not None:
            first, stop = item.chosen.searchsorted([seen, seen + len(batch)])
            rows = item.chosen[first:stop] - seen
            seen += len(batch)
            batch = batch.drop(~np.isin(np.arange(len(batch)), rows), "not_sampled")
        texts = batch["text"]
        tally = batch.tally
        tally.shortened = int(np.count_nonzero(batch["bytes"] < texts.lengths))
        if tally.shortened:
            texts = Ragged.from_ranges(texts.values, texts.offsets[:-1], batch["bytes"])
        tally.trained_documents = len(texts)
        tally.trained_bytes = len(texts.values)
        tally.batches_with_newline = int(_has_newline(texts.values))
        yield Batch({"text": texts}, tally)


def _capped_lengths(documents: Ragged, max_chars: int | None) -> Array:
    lengths = documents.lengths
    if max_chars:
        for row in np.flatnonzero(lengths > max_chars).tolist():
            start = documents[row][: 4 * max_chars].tobytes().decode(errors="ignore")
            lengths[row] = len(start[:max_chars].encode())
    return lengths


def _has_newline(text: Array) -> bool:
    """Most text has one near its start."""
    return ord("\n") in text[:4096] or ord("\n") in text
