"""Count words in two rounds: each chunk's on its own, and then all chunks' for each group of words.

A word's group follows from its hash, so groups add up side by side, and their sums share no word.
"""

import contextlib
import functools
from typing import IO, NamedTuple

import numpy as np

from ..corpus.batch import Tally
from ..executors.base import Advance, Executor
from ..kernels.count import WordCounter, WordCounts
from ..kernels.ragged import Array, Ragged, offsets_of
from ..storage.store import Store
from ..storage.work import WorkFile
from ..tokenizer.steps import PreTokenizer
from .documents import Sample, SourceFigures, TrainingChunk, read_training_text, text_bytes
from .memory import require_memory

TEXT_BYTES_PER_GROUP = 1 << 26
MAX_GROUPS = 256
CHECK_MEMORY_EVERY = 1 << 26  # bytes of one chunk, which only an archive has so many of


class CountFiles(NamedTuple):
    """Where one source's chunks keep their counts."""

    folder: Store
    chunks: int
    groups: int


def count_words(
    samples: list[Sample], folders: list[Store], pre_tokenizer: PreTokenizer, executor: Executor
) -> list[tuple[WordCounts, SourceFigures]]:
    """Each sample's words. `folders` has a work folder for each."""
    files = [
        CountFiles(folder, len(each.chunks), _groups_for(each)) for each, folder in zip(samples, folders, strict=True)
    ]
    items = (
        (item.fetching() if executor.shares_memory else item, WorkFile(own.folder, number), own.groups)
        for each, own in zip(samples, files, strict=True)
        for number, item in enumerate(each.chunks)
    )
    tallies: dict[Store, list[Tally]] = {folder: [] for folder in folders}
    with executor.progress("Counting words", text_bytes(samples)) as progress:
        for (item, file, _), tally in executor.map(functools.partial(_count_chunk, pre_tokenizer), items, progress):
            progress.correct(expected=item.chunk.size, found=tally.bytes)
            tallies[file.folder].append(tally)
    figures = [each.figures(tallies[folder]) for each, folder in zip(samples, folders, strict=True)]
    return list(zip(_add_up(files, executor), figures, strict=True))


def _groups_for(sample: Sample) -> int:
    size = sum(each.chunk.size for each in sample.chunks)
    return min(1 << (min(size, sample.budget or size) // TEXT_BYTES_PER_GROUP).bit_length(), MAX_GROUPS)


def _count_chunk(pre_tokenizer: PreTokenizer, item: tuple[TrainingChunk, WorkFile, int], advance: Advance) -> Tally:
    training_chunk, file, groups = item
    if stored := file.load(Tally):
        advance(stored.bytes)
        return stored
    expected_words = training_chunk.chunk.size // 32 if training_chunk.chosen is None else 1 << 12
    counter = WordCounter(slot_bits=min(max(expected_words, 1).bit_length(), 19))
    tally = Tally()
    next_check = CHECK_MEMORY_EVERY
    for batch in read_training_text(training_chunk, advance):
        counter.add(pre_tokenizer.words(batch["text"]))
        tally += batch.tally
        if tally.trained_bytes > next_check:
            require_memory(len(counter), counter.long_word_bytes)
            next_check += CHECK_MEMORY_EVERY

    def write(data: IO[bytes]) -> Tally:
        _write_groups(data, *counter.export_groups(groups))
        return tally

    return file.store(write)


def _add_up(files: list[CountFiles], executor: Executor) -> list[WordCounts]:
    totals: dict[CountFiles, list[WordCounts]] = {own: [] for own in files}
    groups = [(own, group) for own in files for group in range(own.groups)]
    with contextlib.closing(executor.map(_add_up_group, groups, lead=2)) as results:
        for (own, _), total in results:
            totals[own].append(total)
            words = [each.words for each in totals[own]]
            require_memory(sum(map(len, words)), sum(len(each.values) for each in words))
    return [_join(totals.pop(own)) for own in files]


def _join(groups: list[WordCounts]) -> WordCounts:
    return WordCounts(Ragged.join([words for words, _ in groups]), np.concatenate([counts for _, counts in groups]))


def _add_up_group(item: tuple[CountFiles, int], advance: Advance) -> WordCounts:
    files, group = item
    counter = WordCounter(slot_bits=19 if files.groups > 1 else 16)
    names = (WorkFile(files.folder, number).name for number in range(files.chunks))
    for counted in files.folder.overlapped(lambda name: _read_group(files.folder, name, group, files.groups), names):
        counter.update(counted)
        advance(0)  # a chance to be stopped
    return counter.export()


def _write_groups(file: IO[bytes], counted: WordCounts, firsts: Array) -> None:
    """A file of counts has where each group starts, in words and in bytes; then all counts, lengths and bytes."""
    words = counted.words
    for array in (firsts, words.offsets[firsts], counted.counts, words.lengths.astype(np.uint32), words.values):
        file.write(array.data)


def _read_group(folder: Store, name: str, group: int, groups: int) -> WordCounts:
    end = 0

    def read(dtype: type, count: int, *, skipped_bytes: int) -> Array:
        nonlocal end
        start = end + skipped_bytes
        end = start + count * np.dtype(dtype).itemsize
        return np.frombuffer(folder.read_range(name, start, end), dtype)

    firsts, places = read(np.int64, 2 * (groups + 1), skipped_bytes=0).reshape(2, -1).tolist()
    before = firsts[group]
    count = firsts[group + 1] - before
    after = firsts[-1] - before - count
    counts = read(np.int64, count, skipped_bytes=8 * before)
    lengths = read(np.uint32, count, skipped_bytes=8 * after + 4 * before)
    text = read(np.uint8, places[group + 1] - places[group], skipped_bytes=4 * after + places[group])
    return WordCounts(Ragged(text, offsets_of(lengths)), counts)
