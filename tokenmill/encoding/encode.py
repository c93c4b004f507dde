"""Read and encode: units become batches of ids, as they will stand in the token files."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.split import hash_documents
from ..corpus.units import Unit
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array, Ragged, copy_ranges, offsets_of
from ..progress import Progress
from ..tokenizer.tokenizer import Tokenizer
from .duplicates import read_kept
from .spec import Encoding

UNIT_BYTES = 1 << 23  # a few units' ids wait in memory for each worker
MAX_HELD_BYTES = 2 * UNIT_BYTES  # of text in one unit, which only one that cannot be cut has more of
# The reference is some hundred times slower, so checking this much adds a few percent.
CHECKED_BYTES = 1 << 11
CHECK_EVERY_BATCHES = 8
Numbered = tuple[int, Batch]  # a batch of text, and its place in its unit


@dataclass(frozen=True)
class Encoder:
    """Turns a batch's `text` into `ids` with their delimiters, their number as `tokens`, and the text's `bytes`.

    Where the spec has a seed, the text's `hash` comes too.
    """

    tokenizer: Tokenizer
    spec: Encoding

    def encode(self, unit: Unit, numbered: Numbered, advance: Advance) -> Batch:
        number, batch = numbered
        texts = batch["text"]
        ids = self.tokenizer.encode_documents(texts)
        columns = {**batch.without("text").columns, **self.columns(unit, number, texts, ids)}
        columns["tokens"] = ids.lengths + self.spec.delimiters.count
        columns["bytes"] = texts.lengths
        if self.spec.hash_seed is not None:
            columns["hash"] = hash_documents(texts, self.spec.hash_seed)
        surprises = Tally(**msgspec.structs.asdict(self.tokenizer.count_surprises(texts, ids)))
        advance(len(texts.values))
        return Batch(columns, batch.tally + surprises, unit.source, split_of(unit))

    def columns(self, unit: Unit, number: int, texts: Ragged, ids: Ragged) -> dict[str, Array | Ragged]:
        """What is kept of the ids of a unit's batch, once they are checked."""
        if number % CHECK_EVERY_BATCHES == 0:
            hashes = hash_documents(texts, 0)
            self.tokenizer.cross_check(texts, ids, hashes, max_bytes=CHECKED_BYTES, where=f"Source {unit.source}")
        return {"ids": self.with_delimiters(ids)}

    def with_delimiters(self, ids: Ragged) -> Ragged:
        """The documents as they stand in a token file."""
        delimiters = self.spec.delimiters
        offsets = offsets_of(ids.lengths + delimiters.count)
        starts = offsets[:-1]
        values = np.empty(offsets[-1], ids.values.dtype)
        copy_ranges(ids.values, ids.offsets[:-1], ids.lengths, values, starts + (delimiters.before is not None))
        if delimiters.before is not None:
            values[starts] = delimiters.before
        if delimiters.after is not None:
            values[offsets[1:] - 1] = delimiters.after
        return Ragged(values.astype(self.spec.dtype, copy=False), offsets)


def split_of(unit: Unit) -> str:
    """Before the hash split has had its say."""
    return "val" if unit.is_validation else "train"


def encode_in_memory(
    units: Iterable[Unit],
    encoder: Encoder,
    executor: Executor,
    progress: Progress,
    *,
    after_unit: Callable[[], None] = lambda: None,
) -> Generator[Batch, None, None]:
    """The units' batches in order, from workers that are threads.

    `after_unit` is called once the consumer has dealt with a unit's last batch, and asks for the next.
    """
    started = executor.map(functools.partial(_start_unit, encoder), units, progress, lead=2)
    with contextlib.closing(started):
        for unit, (batches, unread) in started:
            progress.correct(expected=unit.size, found=sum(batch.tally.bytes for batch in batches))
            yield from batches
            # What is left of a large archive is read by this thread, and encoded by all the others.
            rest = executor.map(functools.partial(encoder.encode, unit), unread, progress)
            with contextlib.closing(rest):
                yield from (batch for _, batch in rest)
            after_unit()


def _start_unit(encoder: Encoder, unit: Unit, advance: Advance) -> tuple[list[Batch], Iterator[Numbered]]:
    """As much of a unit as may wait in memory, encoded; and the rest, unread."""
    unread = enumerate(read_kept(unit))
    batches = []
    held_bytes = 0
    for numbered in unread:
        batches.append(encoder.encode(unit, numbered, advance))
        held_bytes += batches[-1].tally.bytes
        if held_bytes > MAX_HELD_BYTES:
            break
    return batches, unread
