"""Choose a seeded sample of each source that fits its share of `max_train_bytes`.

One pass notes the length of every document. The sample is then drawn by the documents' numbers, in short runs
from all over the source, so it does not depend on how they are stored. Counting reads only the units that it touches.
A streamed dataset is too large for that pass, so its shards are measured in a seeded order until they hold enough.
"""

import bisect
import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ..corpus.batch import Tally
from ..corpus.plan import SourcePlan
from ..corpus.split import random_keys, seeded_order
from ..corpus.units import Unit
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array
from ..progress import Progress
from ..storage.folder import Folder, unique_name
from .documents import Sample, TrainingUnit, read_candidates
from .spec import TrainingText, TrainSpec

RUNS_PER_SAMPLE = 4096  # so the sample comes from this many places, and a second pass reads at most as many units
SPARE_RUNS = 8  # times as many are drawn, in case those runs have short documents
MAX_MISFITS = 256  # runs that do not fit whole, after which the sample counts as full
MIN_STREAMED_SHARDS = 8
LENGTH = np.dtype("<u4")


class Measured(NamedTuple):
    """A unit's candidates."""

    lengths_file: str  # in the scratch folder
    documents: int
    bytes: int
    tally: Tally


def sample(
    plans: list[SourcePlan], spec: TrainSpec, budget: int | None, scratch: Folder, executor: Executor
) -> list[Sample]:
    """Each source's share of `budget` bytes; with no budget, all of each."""
    if budget is None:
        return [Sample.whole(plan, spec.text_of(plan.source)) for plan in plans]
    with executor.progress("Sampling") as progress:
        sources = [_MeasuredSource(plan, spec, scratch, executor, progress) for plan in plans]
        weights = [Fraction(source.plan.source.weight or source.estimate_bytes()) for source in sources]
        shares = [int(budget * weight / (sum(weights) or 1)) for weight in weights]
        return [source.draw(share) for source, share in zip(sources, shares, strict=True)]


def _measure_unit(text: TrainingText, scratch: Folder, unit: Unit, advance: Advance) -> Measured:
    documents = 0
    size = 0
    tally = Tally()
    name = unique_name()
    with scratch.writing(name) as file:
        for batch in read_candidates(unit, text, advance):
            file.write(batch["bytes"].astype(LENGTH).data)
            documents += len(batch)
            size += int(batch["bytes"].sum())
            tally += batch.tally
    return Measured(name, documents, size, tally)


class _MeasuredSource:
    def __init__(
        self, plan: SourcePlan, spec: TrainSpec, scratch: Folder, executor: Executor, progress: Progress
    ) -> None:
        self.plan = plan
        self._scratch = scratch
        self._text = spec.text_of(plan.source)
        self._seed = spec.sample_seed
        self._map = functools.partial(
            executor.map, functools.partial(_measure_unit, self._text, scratch), progress=progress
        )
        self._units = list(plan.train.units)
        if plan.train.is_stream:
            self._units = [self._units[number] for number in seeded_order(self._seed, len(self._units))]
        self._measured: list[Measured] = []
        self._firsts = [0]  # the number of each measured unit's first document
        self._bytes = 0

    def estimate_bytes(self) -> float:
        """The text in the whole source, which is its natural weight. It is exact but for a stream."""
        self._measure(1)
        return self._bytes * len(self._units) / max(len(self._measured), 1)

    def draw(self, budget: int) -> Sample:
        self._measure(budget)
        if self._bytes <= budget:
            units = [TrainingUnit(unit, self._text) for unit in self._units[: len(self._measured)]]
            return Sample(self.plan, units, budget, is_short=self._bytes < budget)
        chosen = self._choose(budget)
        units = [TrainingUnit(self._units[number], self._text, rows) for number, rows in sorted(chosen.items())]
        left_out = Tally.total(each.tally for number, each in enumerate(self._measured) if number not in chosen)
        return Sample(self.plan, units, budget, left_out=left_out)

    def _measure(self, wanted_bytes: int) -> None:
        def has_enough() -> bool:
            return (
                self.plan.train.is_stream and self._bytes >= wanted_bytes and len(self._measured) >= MIN_STREAMED_SHARDS
            )

        if has_enough():
            return
        results = self._map(self._units[len(self._measured) :], lead=1 if self.plan.train.is_stream else 4)
        with contextlib.closing(results):
            for _, measured in results:
                self._measured.append(measured)
                self._firsts.append(self._firsts[-1] + measured.documents)
                self._bytes += measured.bytes
                if has_enough():
                    break

    def _choose(self, budget: int) -> dict[int, Array]:
        """By unit, the documents of one run after another that still fit."""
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
        """For each unit that the run touches: its number, where the run starts in it, and the documents' lengths."""
        while run:
            number = bisect.bisect_right(self._firsts, run.start) - 1
            start = run.start - self._firsts[number]
            count = min(run.stop, self._firsts[number + 1]) - run.start
            name = self._measured[number].lengths_file
            stored = self._scratch.read_range(name, start * LENGTH.itemsize, (start + count) * LENGTH.itemsize)
            yield number, start, np.frombuffer(stored, LENGTH).astype(np.int64)
            run = run[count:]


def _seeded_runs(documents: int, share: float, seed: int, stream: str) -> Sequence[range]:
    """Runs of consecutive documents in a seeded order, which never overlap and are spread evenly over the source."""
    length = max(int(documents * share / RUNS_PER_SAMPLE), 1)
    places = -(-documents // length)
    count = min(places, RUNS_PER_SAMPLE * SPARE_RUNS)
    edges = np.arange(count + 1) * places // count
    offsets = random_keys(seed, f"{stream} places", 0, count) % np.diff(edges).astype(np.uint64)
    starts = (edges[:-1] + offsets.astype(np.int64)) * length
    order = np.argsort(random_keys(seed, f"{stream} order", 0, count))
    return [range(start, min(start + length, documents)) for start in starts[order].tolist()]


def _fitting(lengths: Array, room: int) -> Array:
    """The rows that are taken in turn if they still fit: [4, 9, 3, 2], 8 -> [0, 2]."""
    if lengths.sum() <= room:
        return np.arange(len(lengths))
    rows = []
    for row, length in enumerate(lengths.tolist()):
        if length <= room:
            rows.append(row)
            room -= length
    return np.array(rows, np.int64)
