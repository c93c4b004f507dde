"""Choose a seeded sample of each source that fits its share of `max_train_bytes`.

Units are surveyed in a seeded order until they hold enough text. Within them, documents are chosen by
lot, so that even a single archive is sampled from end to end. Counting then reads those units again.
"""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from ..corpus.split import seeded_order
from ..corpus.units import Unit
from ..executors.base import Advance, Executor, Task
from ..progress import Progress
from .documents import LOTS, Feed, Selection, TrainingTally

UNITS_PER_SAMPLE = 256  # where a file can be read from the middle, the sample comes from this many places
MIN_SAMPLE_UNIT_BYTES = 1 << 14
MIN_SURVEYED_UNITS = 8  # where it cannot, from at least this many files


def sample_unit_bytes(budget: int, sources: int) -> int:
    return max(budget // (UNITS_PER_SAMPLE * sources), MIN_SAMPLE_UNIT_BYTES)


def sample(feeds: list[Feed], budget: int, executor: Executor, *, show_progress: bool) -> list[Feed]:
    with Progress("Sampling", shown=show_progress) as progress:
        surveys = [_Survey(feed, executor, progress) for feed in feeds]
        weights = [survey.feed.plan.source.weight or survey.estimate_bytes() for survey in surveys]
        total = sum(weights) or 1
        shares = [int(budget * (weight / total)) for weight in weights]
        return [survey.choose(share) for survey, share in zip(surveys, shares, strict=True)]


@dataclass(frozen=True)
class MeasureUnit(Task):
    selection: Selection

    def __call__(self, unit: Unit, advance: Advance) -> tuple[list[int], list[int]]:
        """The lots that the unit's documents drew, and the bytes under each."""
        bytes_by_lot, seen = np.zeros(LOTS, np.int64), 0
        for documents, lengths in self.selection.candidates(unit, TrainingTally(), advance):
            np.add.at(bytes_by_lot, self.selection.draw_lots(unit, seen, len(documents)), lengths)
            seen += len(documents)
        drawn = np.flatnonzero(bytes_by_lot)
        return drawn.tolist(), bytes_by_lot[drawn].tolist()


class _Survey:
    def __init__(self, feed: Feed, executor: Executor, progress: Progress) -> None:
        self.feed, self._executor, self._progress = feed, executor, progress
        self._order = [feed.units[i] for i in seeded_order(feed.selection.seed, len(feed.units))]
        self._surveyed: list[Unit] = []
        self._bytes_by_lot = np.zeros(LOTS, np.int64)
        self._bytes = 0

    def estimate_bytes(self) -> float:
        """The text in the whole source, which is its natural weight."""
        self._survey(1)
        stored = sum(unit.size for unit in self._surveyed)
        return self._bytes * sum(unit.size for unit in self._order) / max(stored, 1)

    def choose(self, budget: int) -> Feed:
        self._survey(budget)
        lots, room = np.zeros(LOTS, np.bool_), budget
        for lot in np.flatnonzero(self._bytes_by_lot):
            if self._bytes_by_lot[lot] <= room:
                lots[lot] = True
                room -= self._bytes_by_lot[lot]
        units = sorted(self._surveyed, key=lambda unit: unit.number)
        selection = replace(self.feed.selection, lots=np.packbits(lots).tobytes())
        return replace(self.feed, units=units, selection=selection, budget=budget, is_short=self._bytes < budget)

    def _survey(self, wanted: int) -> None:
        task, rest = MeasureUnit(self.feed.selection), self._order[len(self._surveyed) :]
        results = self._executor.map(task, rest, self._progress, lead=1)
        with contextlib.closing(results):
            while self._bytes < wanted or len(self._surveyed) < MIN_SURVEYED_UNITS:
                if (result := next(results, None)) is None:
                    return
                unit, (lots, sizes) = result
                self._surveyed.append(unit)
                self._bytes_by_lot[lots] += np.array(sizes, np.int64)
                self._bytes += sum(sizes)
