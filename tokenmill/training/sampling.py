"""Choose the documents that training sees: not held out, capped in length, and in the sample if there is one.

For a sample of `max_train_bytes`, one pass notes the length of every document. The sample is then drawn by the
documents' numbers, in short runs from all over the source, so it does not depend on how they are stored. Counting reads
only the chunks that it touches. A stream or a large download is too costly for that pass, so an *excerpt* takes its
place: the starts of some of its chunks, fetched once.
"""

import bisect
import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk
from ..corpus.conversations import as_plain_text
from ..corpus.hashing import hash_documents, held_out, random_keys, seeded_order
from ..corpus.inputs import SourcePlan
from ..corpus.python_data import SpooledChunk
from ..corpus.source import Reading
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array, Ragged
from ..progress import Progress
from ..storage.store import Store, unique_name
from . import TrainingText, TrainSpec

RUNS_PER_SAMPLE = 4096  # so the sample comes from this many places, and a second pass reads at most as many chunks
SPARE_RUNS = 8  # times as many are drawn, in case those runs have short documents
MAX_MISFITS = 256  # runs that do not fit whole, after which the sample counts as full
MAX_DOWNLOADED_BUDGETS = 2  # a dataset up to this many times the budget is downloaded whole
MIN_PLACES = 4  # that even a small excerpt comes from
MAX_PLACE_BYTES = 12 << 20  # more than a usual chunk has, so what this cuts short is a compressed file
LENGTH = np.dtype("<u4")


class TrainingChunk(NamedTuple):
    """This is a chunk, and what of it is trained on. Its *candidates* are the documents that are not held out."""

    chunk: Chunk
    text: TrainingText
    chosen: Array | None = None  # the numbers of the sampled documents among the candidates; None for all

    def read(self, advance: Advance) -> Iterator[Batch]:
        """Yield the `text` to train on. The batches' tallies count it."""
        seen = 0
        for batch in _read_candidates(self.chunk, self.text, advance):
            if self.chosen is not None:
                first, stop = self.chosen.searchsorted([seen, seen + len(batch)])
                is_chosen = np.isin(np.arange(seen, seen + len(batch)), self.chosen[first:stop])
                seen += len(batch)
                batch = batch.drop(~is_chosen, "not_sampled")
            texts = batch["text"]
            tally = batch.tally
            tally.shortened = int(np.count_nonzero(batch["bytes"] < texts.lengths))
            if tally.shortened:
                texts = Ragged.from_ranges(texts.values, texts.offsets[:-1], batch["bytes"])
            tally.trained_documents = len(texts)
            tally.trained_bytes = len(texts.values)
            tally.batches_with_newline = int(ord("\n") in texts.values[:4096] or ord("\n") in texts.values)
            yield Batch({"text": texts}, tally)


class SourceFigures(msgspec.Struct):
    """This is what a source turned out to give. Stored word counts hold these names."""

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

    def figures(self, tallies: Iterable[Tally]) -> SourceFigures:
        """Return what the source gave, from its chunks' tallies. Stop if it gave nothing, or they do not add up."""
        tally = Tally.total(tallies) + self.left_out
        self.plan.require_documents(tally)
        tally.require_balance(self.name, kept=tally.trained_documents + tally.held_out)
        return SourceFigures(tally, self.budget, self.is_short)


def sample(
    plans: list[SourcePlan], spec: TrainSpec, budget: int | None, scratch: Store, executor: Executor
) -> list[Sample]:
    """Return each source's share of `budget` bytes; with no budget, all of each."""
    if budget is None:
        return [Sample(plan, [TrainingChunk(each, spec.text_of(plan)) for each in plan.train.chunks]) for plan in plans]
    with executor.progress("Sampling") as progress:
        samplers = [_Sampler(plan, spec, budget, scratch, executor, progress) for plan in plans]
        if len(samplers) == 1:
            return [samplers[0].draw(budget)]
        weights = [Fraction(each.plan.source.weight or each.estimate_bytes()) for each in samplers]
        shares = [int(budget * weight / (sum(weights) or 1)) for weight in weights]
        return [each.draw(share) for each, share in zip(samplers, shares, strict=True)]


def text_bytes(samples: Iterable[Sample]) -> int | None:
    """Return about how much there is to read, where that can be told."""
    chunks = [each.chunk for sample in samples for each in sample.chunks]
    return sum(chunk.size for chunk in chunks) if all(chunk.size_is_of_text for chunk in chunks) else None


class _Candidates(NamedTuple):
    """This describes the candidates that a worker has read of one chunk."""

    stored: Any  # in the scratch folder: the name of a file of their lengths, or for an excerpt, chunks of their text
    documents: int
    bytes: int
    tally: Tally  # of all that was read; for an excerpt, of what was read beside it


class _Sampler:
    """This draws one source's sample. `budget` is that of all sources."""

    def __init__(
        self, plan: SourcePlan, spec: TrainSpec, budget: int, scratch: Store, executor: Executor, progress: Progress
    ) -> None:
        self.plan = plan
        self._text = spec.text_of(plan)
        self._seed = spec.sample_seed
        self._scratch = scratch
        self._map = functools.partial(executor.map, progress=progress)
        self._chunks = list(plan.train.chunks)
        is_large = plan.train.is_stream or plan.train.size > MAX_DOWNLOADED_BUDGETS * budget
        self._needs_excerpt = plan.train.needs_download and is_large and plan.source.reading.max_documents is None

    def estimate_bytes(self) -> int:
        """Return the text in the whole source, which is its natural weight. It is exact, but for an excerpt."""
        if self._needs_excerpt:
            return self.plan.train.estimate_text_bytes(lambda first: self._measure([first])[0].bytes)
        return sum(each.bytes for each in self._measured)

    def draw(self, budget: int) -> Sample:
        """Return a sample of at most `budget` bytes."""
        left_out = Tally()
        if self._needs_excerpt:
            excerpts = self._take_excerpts(max(budget, 1))
            left_out = Tally.total(each.tally for each in excerpts)
            self._chunks = [chunk for each in excerpts for chunk in each.stored]
            self._text = msgspec.structs.replace(self._text, val_fraction=0)
        size = sum(each.bytes for each in self._measured)
        chosen = self._choose(budget, size) if size > budget else dict.fromkeys(range(len(self._chunks)))
        for number, each in enumerate(self._measured):
            if number not in chosen:
                left_out += each.tally + Tally(left_out={"not_sampled": each.documents})
        chunks = [TrainingChunk(self._chunks[number], self._text, chosen[number]) for number in sorted(chosen)]
        return Sample(self.plan, chunks, budget, size < budget, left_out)

    @functools.cached_property
    def _measured(self) -> list[_Candidates]:
        return self._measure(self._chunks)

    def _measure(self, chunks: list[Chunk]) -> list[_Candidates]:
        return [each for _, each in self._map(functools.partial(_store_lengths, self._text, self._scratch), chunks)]

    def _choose(self, budget: int, size: int) -> dict[int, Array]:
        """Return by chunk the documents of one run after another that still fit the budget."""
        firsts = [0, *itertools.accumulate(each.documents for each in self._measured)]

        def read_lengths(run: range) -> list[tuple[int, int, Array]]:
            """Return for each chunk that the run touches its number, where the run starts in it, and the lengths."""
            parts = []
            while run:
                number = bisect.bisect_right(firsts, run.start) - 1
                start = run.start - firsts[number]
                stop = min(run.stop, firsts[number + 1]) - firsts[number]
                name = self._measured[number].stored
                stored = self._scratch.read_range(name, start * LENGTH.itemsize, stop * LENGTH.itemsize)
                parts.append((number, start, np.frombuffer(stored, LENGTH).astype(np.int64)))
                run = run[stop - start :]
            return parts

        chosen: dict[int, list[Array]] = defaultdict(list)
        room = budget
        misfits = 0
        runs = _seeded_runs(firsts[-1], budget / size, self._seed, self.plan.source.name)
        for run in self._scratch.overlapped(read_lengths, runs):
            is_whole = True
            for number, start, lengths in run:
                rows = _fitting(lengths, room)
                room -= int(lengths[rows].sum())
                is_whole &= len(rows) == len(lengths)
                if len(rows):
                    chosen[number].append(start + rows)
            misfits += not is_whole
            if misfits > MAX_MISFITS and room < budget:
                break
        return {number: np.sort(np.concatenate(rows)) for number, rows in chosen.items()}

    def _take_excerpts(self, wanted: int) -> list[_Candidates]:
        """Fetch the starts of chunks, in a seeded order, until they hold `wanted` bytes or the source has no more."""
        chunks = self._chunks
        order = [int(number) for number in seeded_order(self._seed, len(chunks))]
        place_bytes = max(min(wanted // MIN_PLACES, MAX_PLACE_BYTES), 2 * wanted // max(len(chunks), 1), 1)
        taken: dict[int, _Candidates] = {}
        while (total := sum(each.bytes for each in taken.values())) < wanted:
            waiting = [number for number in order if number not in taken]
            if not waiting:  # so read further into the chunks that were cut short
                taken = {number: each for number, each in taken.items() if each.bytes < place_bytes}
                if len(taken) == len(chunks):
                    break
                place_bytes *= 4
                continue
            expected_bytes = total / len(taken) if total else min(place_bytes, chunks[waiting[0]].size)
            some = waiting[: math.ceil((wanted - total) / max(expected_bytes, 1))]
            task = functools.partial(_store_excerpt, self._text, place_bytes, self._scratch)
            with contextlib.closing(self._map(task, [chunks[number] for number in some], lead=1)) as results:
                for number, (_, excerpt) in zip(some, results, strict=True):
                    taken[number] = excerpt
                    total += excerpt.bytes
                    if total >= wanted:
                        break
        return [taken[number] for number in sorted(taken)]


def _read_candidates(chunk: Chunk, text: TrainingText, advance: Advance) -> Iterator[Batch]:
    """Yield the documents that are not held out. The column `bytes` has each one's length under max_document_chars."""
    for batch in chunk.read():
        advance(batch.tally.bytes)
        if text.val_fraction:
            is_held_out = held_out(hash_documents(batch["text"], text.split_seed), text.val_fraction)
            batch.tally.held_out = int(is_held_out.sum())
            batch = batch.take(~is_held_out)
        if chunk.reading.is_conversations:
            batch = as_plain_text(batch)
        lengths = batch["text"].lengths
        if max_chars := text.max_document_chars:
            for row in np.flatnonzero(lengths > max_chars).tolist():
                start = batch["text"][row][: 4 * max_chars].tobytes().decode(errors="ignore")
                lengths[row] = len(start[:max_chars].encode())
        yield batch.with_columns(bytes=lengths)


def _store_lengths(text: TrainingText, scratch: Store, chunk: Chunk, advance: Advance) -> _Candidates:
    """Store the length of each of a chunk's candidates."""
    documents = size = 0
    tally = Tally()
    name = unique_name()
    with scratch.writing(name) as file:
        for batch in _read_candidates(chunk, text, advance):
            file.write(batch["bytes"].astype(LENGTH).data)
            documents += len(batch)
            size += int(batch["bytes"].sum())
            tally += batch.tally
    return _Candidates(name, documents, size, tally)


def _store_excerpt(
    text: TrainingText, enough_bytes: int, scratch: Store, chunk: Chunk, advance: Advance
) -> _Candidates:
    """Store a chunk's candidates, up to the one that brings them to `enough_bytes`."""
    chunks: list[Chunk] = []
    documents = size = 0
    tally = Tally()
    for batch in _read_candidates(chunk, text, advance):
        sizes = size + np.cumsum(batch["bytes"])
        kept = batch.slice(0, min(int(sizes.searchsorted(enough_bytes)) + 1, len(batch)))
        documents += len(kept)
        size += int(kept["bytes"].sum())
        tally += msgspec.structs.replace(batch.tally, documents=batch.tally.documents - len(batch), bytes=0)
        texts = Batch({"text": kept["text"]}, Tally(documents=len(kept), bytes=len(kept["text"].values)))
        chunks.append(replace(SpooledChunk.of([texts], Reading(), scratch), source=chunk.source))
        if size >= enough_bytes:
            break
    return _Candidates(chunks, documents, size, tally)


def _seeded_runs(documents: int, share: float, seed: int, stream: str) -> list[range]:
    """Return runs of consecutive documents in a seeded order, spread evenly over the source with no overlap."""
    length = max(int(documents * share / RUNS_PER_SAMPLE), 1)
    places = -(-documents // length)
    count = min(places, RUNS_PER_SAMPLE * SPARE_RUNS)
    edges = np.arange(count + 1) * places // count
    offsets = random_keys(seed, f"{stream} places", 0, count) % np.diff(edges).astype(np.uint64)
    starts = (edges[:-1] + offsets.astype(np.int64)) * length
    order = np.argsort(random_keys(seed, f"{stream} order", 0, count))
    return [range(start, min(start + length, documents)) for start in starts[order].tolist()]


def _fitting(lengths: Array, room: int) -> Array:
    """Return the rows that are taken in turn if they still fit: [4, 9, 3, 2], 8 -> [0, 2]."""
    if lengths.sum() <= room:
        return np.arange(len(lengths))
    rows = []
    for row, length in enumerate(lengths.tolist()):
        if length <= room:
            rows.append(row)
            room -= length
    return np.array(rows, np.int64)
