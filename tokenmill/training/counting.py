"""Count words in two rounds: each unit's on its own, and then all units' for each group of words.

A word's group follows from its hash, so groups add up side by side, and their sums share no word.
"""

import contextlib
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ..corpus.units import Unit
from ..executors.base import Advance, Executor, Task
from ..kernels.count import WordCounter, WordCounts
from ..kernels.ragged import Array, Ragged, offsets_of
from ..progress import Progress
from ..storage.work import WorkFolder
from ..tokenizer.steps import PreTokenizer
from .documents import Feed, Selection, TrainingTally
from .memory import require_memory

TEXT_BYTES_PER_GROUP, MAX_GROUPS = 1 << 26, 256
CHECK_MEMORY_EVERY = 1 << 26  # bytes of one unit, which only an archive has so many of


class Shelf(NamedTuple):
    """Where one source's unit counts go."""

    selection: Selection
    work: WorkFolder
    groups: int


def _file_parts(counted: WordCounts, firsts: Array) -> tuple[Array, ...]:
    """A file of counts: where each group starts, in words and in bytes; then counts, lengths and bytes."""
    words = counted.words
    return firsts, words.offsets[firsts], counted.counts, words.lengths.astype(np.uint32), words.values


def _read_group(file: IO[bytes], group: int, groups: int) -> WordCounts:
    def read(dtype: type, count: int, skipped_bytes: int) -> Array:
        file.seek(skipped_bytes, os.SEEK_CUR)
        return np.frombuffer(file.read(count * np.dtype(dtype).itemsize), dtype)

    firsts, places = read(np.int64, 2 * (groups + 1), 0).reshape(2, -1).tolist()
    start, stop, total = firsts[group], firsts[group + 1], firsts[-1]
    counts = read(np.int64, stop - start, 8 * start)
    lengths = read(np.uint32, stop - start, 8 * (total - stop) + 4 * start)
    text = read(np.uint8, places[group + 1] - places[group], 4 * (total - stop) + places[group])
    return WordCounts(Ragged(text, offsets_of(lengths)), counts)


@dataclass(frozen=True)
class CountUnit(Task):
    pre_tokenizer: PreTokenizer
    shelves: dict[str, Shelf]

    def __call__(self, unit: Unit, advance: Advance) -> TrainingTally:
        selection, work, groups = self.shelves[unit.source.name]
        number = unit.number - selection.first_unit
        if figures := work.figures(number, ["words"]):
            return TrainingTally(**figures)
        counter, tally = WordCounter(min(max(unit.size // 32, 1).bit_length(), 19)), TrainingTally()
        next_check = CHECK_MEMORY_EVERY
        for documents in selection.read(unit, tally, advance):
            counter.add(self.pre_tokenizer.words(documents))
            if tally.trained_bytes > next_check:
                require_memory(len(counter), counter.long_word_bytes)
                next_check += CHECK_MEMORY_EVERY
        with work.writing(number, ["words"]) as files:
            for array in _file_parts(*counter.export_groups(groups)):
                files.append("words", array)
            files.figures = asdict(tally)
        return tally


class Sum(NamedTuple):
    path: Path
    words: int
    word_bytes: int


@dataclass(frozen=True)
class AddUpGroup(Task):
    shelves: dict[str, Shelf]
    units: dict[str, list[int]]
    scratch: Path

    def __call__(self, source_and_group: tuple[str, int], advance: Advance) -> Sum:
        (name, group), counter = source_and_group, WordCounter()
        for number in self.units[name]:
            with self.shelves[name].work.path(number, "words").open("rb") as file:
                counter.update(_read_group(file, group, self.shelves[name].groups))
            advance(0)
        counted, firsts = counter.export_groups(1)
        with tempfile.NamedTemporaryFile(dir=self.scratch, delete=False) as total:
            for array in _file_parts(counted, firsts):
                total.write(array.data)
        return Sum(Path(total.name), len(counted.words), len(counted.words.values))


def count_words(
    feeds: list[tuple[Feed, WorkFolder]],
    pre_tokenizer: PreTokenizer,
    executor: Executor,
    scratch: Path,
    *,
    show_progress: bool,
) -> list[tuple[WordCounts, TrainingTally]]:
    shelves, numbers = {}, {}
    for feed, work in feeds:
        groups = 1 << (sum(unit.size for unit in feed.units) // TEXT_BYTES_PER_GROUP).bit_length()
        shelves[feed.plan.source.name] = Shelf(feed.selection, work, min(groups, MAX_GROUPS))
        numbers[feed.plan.source.name] = [unit.number - feed.selection.first_unit for unit in feed.units]
    units = [unit for feed, _ in feeds for unit in feed.units]
    tallies: dict[str, list[TrainingTally]] = {name: [] for name in shelves}
    sums: dict[str, list[Sum]] = {name: [] for name in shelves}
    with Progress("Counting words", units, shown=show_progress) as progress:
        for unit, tally in executor.map(CountUnit(pre_tokenizer, shelves), units, progress):
            tallies[unit.source.name].append(tally)
    groups_to_add = [(name, group) for name, shelf in shelves.items() for group in range(shelf.groups)]
    results = executor.map(AddUpGroup(shelves, numbers, scratch), groups_to_add, Progress("", shown=False))
    with contextlib.closing(results):
        for (name, _), total in results:
            sums[name].append(total)
            require_memory(sum(each.words for each in sums[name]), sum(each.word_bytes for each in sums[name]))
    return [(_join(sums[name]), TrainingTally.total(tallies[name])) for name in shelves]


def _join(sums: list[Sum]) -> WordCounts:
    groups = []
    for total in sums:
        with total.path.open("rb") as file:
            groups.append(_read_group(file, 0, 1))
        total.path.unlink()
    return WordCounts(Ragged.join([words for words, _ in groups]), np.concatenate([counts for _, counts in groups]))
