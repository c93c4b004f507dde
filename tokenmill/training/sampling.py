"""Choose a seeded sample of each source that fits its share of `max_train_bytes`.

Units are surveyed in a seeded order until they hold enough text. Within them, documents are chosen by
lot, so that even a single archive is sampled from end to end. Counting then reads those units again.
"""

import contextlib
from dataclasses import replace

import numpy as np

from ..arguments.scripts import TrainArguments
from ..corpus.split import seeded_order
from ..corpus.units import Unit
from ..executors.threads import Advance, map_units
from ..kernels.ragged import Array
from ..progress import Progress
from .documents import LOTS, Feed, TrainingTally

UNITS_PER_SAMPLE = 256  # where a file can be read from the middle, the sample comes from this many places
MIN_SAMPLE_UNIT_BYTES = 1 << 14
MIN_SURVEYED_UNITS = 8  # where it cannot, from at least this many files


def sample_unit_bytes(budget: int, sources: int) -> int:
    return max(budget // (UNITS_PER_SAMPLE * sources), MIN_SAMPLE_UNIT_BYTES)


def sample(feeds: list[Feed], arguments: TrainArguments, workers: int) -> list[Feed]:
    assert arguments.max_train_bytes
    with Progress("Sampling", shown=arguments.show_progress) as progress:
        surveys = [_Survey(feed, workers, progress) for feed in feeds]
        weights = [survey.feed.plan.source.weight or survey.estimate_bytes() for survey in surveys]
        total = sum(weights) or 1
        budgets = [int(arguments.max_train_bytes * (weight / total)) for weight in weights]
        return [survey.choose(budget) for survey, budget in zip(surveys, budgets, strict=True)]


class _Survey:
    def __init__(self, feed: Feed, workers: int, progress: Progress) -> None:
        self.feed, self._workers, self._progress = feed, workers, progress
        self._order = [feed.units[i] for i in seeded_order(feed.arguments.seed, len(feed.units))]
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
        return replace(self.feed, units=units, lots=lots, budget=budget, is_short=self._bytes < budget)

    def _survey(self, wanted: int) -> None:
        results = map_units(self._measure, self._order[len(self._surveyed) :], self._workers, self._progress, lead=1)
        with contextlib.closing(results):
            while self._bytes < wanted or len(self._surveyed) < MIN_SURVEYED_UNITS:
                if (result := next(results, None)) is None:
                    return
                self._surveyed.append(result[0])
                self._bytes_by_lot += result[1]
                self._bytes += int(result[1].sum())

    def _measure(self, unit: Unit, advance: Advance) -> Array:
        bytes_by_lot, seen = np.zeros(LOTS, np.int64), 0
        for documents, lengths in self.feed.candidates(unit, TrainingTally(), advance):
            np.add.at(bytes_by_lot, self.feed.draw_lots(unit, seen, len(documents)), lengths)
            seen += len(documents)
        return bytes_by_lot
