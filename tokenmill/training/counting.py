"""Count words in two rounds: each chunk's on its own, and then all chunks' for each group of words.

A word's group follows from its hash, so groups add up side by side, and their sums share no word.
"""

import contextlib
import functools
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np
from msgspec import Struct

from ..corpus.batch import Tally
from ..executors.base import Advance, Executor
from ..kernels.count import WordCounter, WordCounts
from ..kernels.ragged import Ragged, offsets_of
from ..storage.store import Store
from ..storage.work import WorkFile
from ..tokenizer.steps import PreTokenizer
from .documents import Sample, SourceFigures, TrainingChunk, read_training_text, text_bytes
from .merging import require_memory

TEXT_BYTES_PER_GROUP = 1 << 26
MAX_GROUPS = 256
CHECK_MEMORY_EVERY = 1 << 26  # bytes of one chunk, which only an archive has so many of


class ChunkCounts(Struct):
    """This describes a chunk's work file. For each group in turn, that has the words' counts, lengths and bytes."""

    tally: Tally
    words: list[int]  # in each group
    edges: list[int]  # where each group starts in the file, and the last ends


class Group(NamedTuple):
    """This is one group of one source's words."""

    folder: Store
    places: list[tuple[int, int, int]]  # for each chunk: its words, and their start and end in its work file


def count_words(
    samples: list[Sample], folders: list[Store], pre_tokenizer: PreTokenizer, executor: Executor
) -> list[tuple[WordCounts, SourceFigures]]:
    """Return each sample's words. `folders` has a work folder for each."""
    groups = dict(zip(folders, map(_groups_for, samples), strict=True))
    items = (
        (item.fetching() if executor.shares_memory else item, WorkFile(folder, number), groups[folder])
        for each, folder in zip(samples, folders, strict=True)
        for number, item in enumerate(each.chunks)
    )
    chunks: dict[Store, list[ChunkCounts]] = {folder: [] for folder in folders}
    with executor.progress("Counting words", text_bytes(samples)) as progress:
        for (item, file, _), counts in executor.map(functools.partial(_count_chunk, pre_tokenizer), items, progress):
            progress.correct(expected=item.chunk.size, found=counts.tally.bytes)
            chunks[file.folder].append(counts)
    figures = [
        each.figures([counts.tally for counts in chunks[folder]]) for each, folder in zip(samples, folders, strict=True)
    ]
    return list(zip(_add_up(chunks, groups, executor), figures, strict=True))


def _groups_for(sample: Sample) -> int:
    size = sum(each.chunk.size for each in sample.chunks)
    return min(1 << (min(size, sample.budget or size) // TEXT_BYTES_PER_GROUP).bit_length(), MAX_GROUPS)


def _count_chunk(
    pre_tokenizer: PreTokenizer, item: tuple[TrainingChunk, WorkFile, int], advance: Advance
) -> ChunkCounts:
    training_chunk, file, groups = item
    if stored := file.load(ChunkCounts):
        advance(stored.tally.bytes)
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

    def write(data: IO[bytes]) -> ChunkCounts:
        (words, counts), firsts = counter.export_groups(groups)
        lengths = words.lengths.astype(np.uint32)
        places = words.offsets[firsts]
        parts = []
        for (first, last), (start, end) in zip(pairwise(firsts), pairwise(places), strict=True):
            parts += [counts[first:last].data, lengths[first:last].data, words.values[start:end].data]
        data.write(b"".join(parts))
        return ChunkCounts(tally, np.diff(firsts).tolist(), (12 * firsts + places).tolist())

    return file.store(write)


def _add_up(chunks: dict[Store, list[ChunkCounts]], groups: dict[Store, int], executor: Executor) -> list[WordCounts]:
    items = (
        Group(folder, [(each.words[group], each.edges[group], each.edges[group + 1]) for each in own])
        for folder, own in chunks.items()
        for group in range(groups[folder])
    )
    totals: dict[Store, list[WordCounts]] = {folder: [] for folder in chunks}
    with contextlib.closing(executor.map(_add_up_group, items, lead=2)) as results:
        for group, total in results:
            totals[group.folder].append(total)
            words = [each.words for each in totals[group.folder]]
            require_memory(sum(map(len, words)), sum(len(each.values) for each in words))
    return [_join(totals.pop(folder)) for folder in chunks]


def _join(groups: list[WordCounts]) -> WordCounts:
    return WordCounts(Ragged.join([words for words, _ in groups]), np.concatenate([counts for _, counts in groups]))


def _add_up_group(group: Group, advance: Advance) -> WordCounts:
    def read(number: int) -> WordCounts:
        words, start, end = group.places[number]
        data = np.frombuffer(group.folder.read_range(WorkFile(group.folder, number).name, start, end), np.uint8)
        counts, lengths, text = np.split(data, [8 * words, 12 * words])
        return WordCounts(Ragged(text, offsets_of(lengths.view(np.uint32))), counts.view(np.int64))

    counter = WordCounter(slot_bits=min(sum(words for words, _, _ in group.places).bit_length() + 1, 19))
    for counted in group.folder.overlapped(read, range(len(group.places))):
        counter.update(counted)
        advance(0)  # a chance to be stopped
    return counter.export()
