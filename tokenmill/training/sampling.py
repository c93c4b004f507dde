"""Choose a seeded sample of each source that fits its share of `max_train_bytes`.

One pass notes the length of every document. The sample is then drawn by the documents' numbers, in short runs
from all over the source, so it does not depend on how they are stored. Counting reads only the chunks that it touches.
A stream or a large download is too costly for that pass, so an excerpt of it takes its place.
"""

import bisect
import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import msgspec
import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk
from ..corpus.hashing import random_keys, seeded_order
from ..corpus.inputs import SourcePlan
from ..corpus.python_data import SpooledChunk
from ..corpus.source import Reading
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array
from ..progress import Progress
from ..storage.store import Store, unique_name
from .documents import Sample, TrainingChunk, read_candidates
from .spec import TrainingText, TrainSpec

RUNS_PER_SAMPLE = 4096  # so the sample comes from this many places, and a second pass reads at most as many chunks
SPARE_RUNS = 8  # times as many are drawn, in case those runs have short documents
MAX_MISFITS = 256  # runs that do not fit whole, after which the sample counts as full
MAX_DOWNLOADED_BUDGETS = 2  # a dataset up to this many times the budget is downloaded whole
LENGTH = np.dtype("<u4")


class Measured(NamedTuple):
    """These are a chunk's candidates."""

    lengths_file: str  # in the scratch folder
    documents: int
    bytes: int
    tally: Tally


def sample(
    plans: list[SourcePlan], spec: TrainSpec, budget: int | None, scratch: Store, executor: Executor
) -> list[Sample]:
    """Return each source's share of `budget` bytes; with no budget, all of each."""
    if budget is None:
        return [Sample.whole(plan, spec.text_of(plan)) for plan in plans]
    with executor.progress("Sampling") as progress:
        sources = [_MeasuredSource(plan, spec, budget, scratch, executor, progress) for plan in plans]
        if len(sources) == 1:
            return [sources[0].draw(budget)]
        weights = [Fraction(source.plan.source.weight or source.estimate_bytes()) for source in sources]
        shares = [int(budget * weight / (sum(weights) or 1)) for weight in weights]
        return [source.draw(share) for source, share in zip(sources, shares, strict=True)]


def _measure_chunk(text: TrainingText, scratch: Store, chunk: Chunk, advance: Advance) -> Measured:
    documents = 0
    size = 0
    tally = Tally()
    name = unique_name()
    with scratch.writing(name) as file:
        for batch in read_candidates(chunk, text, advance):
            file.write(batch["bytes"].astype(LENGTH).data)
            documents += len(batch)
            size += int(batch["bytes"].sum())
            tally += batch.tally
    return Measured(name, documents, size, tally)


class _MeasuredSource:
    def __init__(
        self, plan: SourcePlan, spec: TrainSpec, budget: int, scratch: Store, executor: Executor, progress: Progress
    ) -> None:
        """`budget` is that of all sources."""
        self.plan = plan
        self._text = spec.text_of(plan)
        self._seed = spec.sample_seed
        self._scratch = scratch
        self._executor = executor
        self._progress = progress
        self._chunks = list(plan.train.chunks)
        is_large = plan.train.is_stream or plan.train.size > MAX_DOWNLOADED_BUDGETS * budget
        self._needs_excerpt = plan.train.needs_download and is_large and plan.source.reading.max_documents is None
        self._measured: list[Measured] = []
        self._firsts = [0]  # the number of each measured chunk's first document
        self._bytes = 0

    def estimate_bytes(self) -> int:
        """Return the text in the whole source, which is its natural weight.

        It is exact, unless only an excerpt is read.
        """
        if self._needs_excerpt:
            return self.plan.train.estimate_text_bytes(lambda first: self._measure([first])[0].bytes)
        self._measure_all()
        return self._bytes

    def draw(self, budget: int) -> Sample:
        left_out = self._keep_to_excerpt(budget) if self._needs_excerpt else Tally()
        self._measure_all()
        if self._bytes <= budget:
            chunks = [TrainingChunk(chunk, self._text) for chunk in self._chunks]
            return Sample(self.plan, chunks, budget, is_short=self._bytes < budget, left_out=left_out)
        chosen = self._choose(budget)
        chunks = [TrainingChunk(self._chunks[number], self._text, rows) for number, rows in sorted(chosen.items())]
        left_out += Tally.total(
            each.tally + Tally(left_out={"not_sampled": each.documents})
            for number, each in enumerate(self._measured)
            if number not in chosen
        )
        return Sample(self.plan, chunks, budget, left_out=left_out)

    def _keep_to_excerpt(self, budget: int) -> Tally:
        """Returns what was read beside it."""
        excerpt = take_excerpt(
            self._chunks,
            self._text,
            wanted_bytes=max(budget, 1),
            seed=self._seed,
            scratch=self._scratch,
            executor=self._executor,
            progress=self._progress,
        )
        self._chunks = excerpt.chunks
        self._text = msgspec.structs.replace(self._text, val_fraction=0)
        return excerpt.left_out

    def _measure(self, chunks: list[Chunk]) -> list[Measured]:
        task = functools.partial(_measure_chunk, self._text, self._scratch)
        return [measured for _, measured in self._executor.map(task, chunks, self._progress)]

    def _measure_all(self) -> None:
        self._measured = self._measured or self._measure(self._chunks)
        self._firsts = [0, *itertools.accumulate(each.documents for each in self._measured)]
        self._bytes = sum(each.bytes for each in self._measured)

    def _choose(self, budget: int) -> dict[int, Array]:
        """By chunk, the documents of one run after another that still fit."""
        chosen: dict[int, list[Array]] = defaultdict(list)
        room = budget
        misfits = 0
        runs = _seeded_runs(self._firsts[-1], budget / self._bytes, self._seed, self.plan.source.name)
        for run in self._scratch.overlapped(lambda run: list(self._lengths(run)), runs):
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

    def _lengths(self, run: range) -> Iterator[tuple[int, int, Array]]:
        """Return for each chunk that the run touches its number, where the run starts in it, and the documents'
        lengths.
        """
        while run:
            number = bisect.bisect_right(self._firsts, run.start) - 1
            start = run.start - self._firsts[number]
            count = min(run.stop, self._firsts[number + 1]) - run.start
            name = self._measured[number].lengths_file
            stored = self._scratch.read_range(name, start * LENGTH.itemsize, (start + count) * LENGTH.itemsize)
            yield number, start, np.frombuffer(stored, LENGTH).astype(np.int64)
            run = run[count:]


def _seeded_runs(documents: int, share: float, seed: int, stream: str) -> Sequence[range]:
    """Return runs of consecutive documents in a seeded order, which never overlap and are spread evenly over the
    source.
    """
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


# Fetch a sample's worth of a source that is too costly to read whole: from its chunks in a seeded order, once.


MIN_PLACES = 4  # that even a small sample comes from
MAX_PLACE_BYTES = 12 << 20  # more than a usual chunk has, so what this cuts short is a compressed file


class Excerpt(NamedTuple):
    """These are candidates in scratch files. None of them is held out."""

    chunks: list[Chunk]
    bytes: int
    left_out: Tally  # what was read beside them
    is_whole: bool  # nothing was left unread


def take_excerpt(
    chunks: list[Chunk],
    text: TrainingText,
    *,
    wanted_bytes: int,
    seed: int,
    scratch: Store,
    executor: Executor,
    progress: Progress,
) -> Excerpt:
    """At least `wanted_bytes` of text, if there is so much."""
    order = [int(number) for number in seeded_order(seed, len(chunks))]
    place_bytes = max(min(wanted_bytes // MIN_PLACES, MAX_PLACE_BYTES), 2 * wanted_bytes // max(len(chunks), 1), 1)
    taken: dict[int, Excerpt] = {}
    total = 0
    while total < wanted_bytes:
        waiting = [number for number in order if number not in taken]
        if not waiting:
            if all(each.is_whole for each in taken.values()):
                break
            taken = {number: each for number, each in taken.items() if each.is_whole}
            total = sum(each.bytes for each in taken.values())
            place_bytes *= 4
            continue
        expected_bytes = total / len(taken) if total else min(place_bytes, chunks[waiting[0]].size)
        some = waiting[: math.ceil((wanted_bytes - total) / max(expected_bytes, 1))]
        task = functools.partial(_spool_start, text, place_bytes, scratch)
        with contextlib.closing(executor.map(task, [chunks[number] for number in some], progress, lead=1)) as results:
            for number, (_, excerpt) in zip(some, results, strict=True):
                taken[number] = excerpt
                total += excerpt.bytes
                if total >= wanted_bytes:
                    break
    excerpts = [excerpt for _, excerpt in sorted(taken.items())]
    return Excerpt(
        chunks=[chunk for each in excerpts for chunk in each.chunks],
        bytes=total,
        left_out=Tally.total(each.left_out for each in excerpts),
        is_whole=len(taken) == len(chunks) and all(each.is_whole for each in excerpts),
    )


def _spool_start(text: TrainingText, enough_bytes: int, scratch: Store, chunk: Chunk, advance: Advance) -> Excerpt:
    """Spool a chunk's candidates, up to the one that brings them to `enough_bytes`."""
    chunks: list[Chunk] = []
    size = 0
    tally = Tally()
    for batch in read_candidates(chunk, text, advance):
        sizes = size + np.cumsum(batch["bytes"])
        kept = batch.slice(0, min(int(sizes.searchsorted(enough_bytes)) + 1, len(batch)))
        size += int(kept["bytes"].sum())
        tally += msgspec.structs.replace(batch.tally, documents=batch.tally.documents - len(batch), bytes=0)
        texts = Batch({"text": kept["text"]}, Tally(documents=len(kept), bytes=len(kept["text"].values)))
        chunks.append(replace(SpooledChunk.of([texts], Reading(), scratch), source=chunk.source))
        if size >= enough_bytes:
            break
    return Excerpt(chunks, size, tally, is_whole=size < enough_bytes)
