"""Count each source's words once, and cache the counts, so that the next tokenizer reads none of the text.

Counting takes two rounds: each chunk's words on their own, and then all chunks' for each group of words. A word's group
follows from its hash, so groups add up in parallel, and their sums share no word.

The cache holds Parquet files with the columns `word` (binary) and `count` (int64). One is named
`counts-PLACE-KEY.parquet`: KEY covers all that affects the counts, and PLACE all but the inputs' contents, so that
newer counts can replace stale ones.
"""

import contextlib
import functools
import json
import logging
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import IO, Any

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from ..corpus.batch import Tally
from ..corpus.inputs import SourcePlan
from ..executors.base import Advance, Executor
from ..kernels.count import WordCounter, WordCounts
from ..kernels.ragged import Ragged, offsets_of
from ..storage.fingerprints import fingerprint
from ..storage.job import Job
from ..storage.locations import cache_home, local_path
from ..storage.manifests import COUNTS_FILE, COUNTS_FOLDER
from ..storage.store import Store, unique_name
from ..storage.work import WorkFile, open_work
from ..tokenizer.steps import PreTokenizer
from . import TrainSpec
from .merging import require_memory
from .sampling import Sample, SourceFigures, TrainingChunk, sample, text_bytes

logger = logging.getLogger(__name__)
TEXT_BYTES_PER_GROUP = 1 << 26
MAX_GROUPS = 256
CHECK_MEMORY_EVERY = 1 << 26  # bytes of one chunk, which only an archive has so many of
FORMAT_VERSION = 1
MAX_CACHE_BYTES = 4 << 30  # the counts of 400 MB of text take about 25 MB
_ABOUT = b"tokenmill"  # the key of our metadata

Counted = tuple[WordCounts, SourceFigures]
CountsKey = tuple[str, str]  # PLACE and KEY, in full
Group = list[tuple[WorkFile, int, int, int]]  # for each chunk: its file, the group's words there, their start and end


def count_corpus(
    plans: list[SourcePlan],
    spec: TrainSpec,
    executor: Executor,
    job: Job,
    background: ThreadPoolExecutor,
    stage: str,
    pre_tokenizer: PreTokenizer,
    budget: int | None,
) -> list[Counted]:
    """Return the words of each source, or of its share of a sample of `budget` bytes. `stage` names a work folder.

    New counts go to the cache in the `background`, while merging keeps one core busy.
    """
    keys = {plan.source.name: _key_of(plan, plans, spec, pre_tokenizer, budget) for plan in plans}
    caches = {plan.source.name: _cache_of(plan) for plan in plans if plan.train.is_repeatable}
    found = {name: counted for name, cache in caches.items() if (counted := _load(cache, keys[name]))}
    if found:
        logger.info("Reusing the stored word counts of %s.", ", ".join(found))
    if len(found) < len(plans):
        wanted = [plan for plan in plans if budget or plan.source.name not in found]  # shares depend on all sources
        samples = [each for each in sample(wanted, spec, budget, job.scratch, executor) if each.name not in found]
        work_keys = [[keys[each.name], each.name, [item.chunk.size for item in each.chunks]] for each in samples]
        folders = open_work(job.work / stage, work_keys)
        results = _count(samples, folders, pre_tokenizer, executor)
        for each, folder, counted in zip(samples, folders, results, strict=True):
            found[each.name] = counted
            if each.name in caches:
                background.submit(_save, caches[each.name], keys[each.name], *counted, folder)
    return [found[name] for name in keys]


class ChunkCounts(Struct):
    """This describes a chunk's work file. For each group in turn, that has the words' counts, lengths and bytes."""

    tally: Tally
    words: list[int]  # in each group
    edges: list[int]  # where each group starts in the file, and the last ends


def _count(samples: list[Sample], folders: list[Store], cut: PreTokenizer, executor: Executor) -> list[Counted]:
    """Return each sample's words. `folders` has a work folder for each."""
    sources = dict(zip(folders, samples, strict=True))
    groups = {folder: _groups_for(each) for folder, each in sources.items()}

    def items() -> Iterator[tuple[TrainingChunk, WorkFile, int]]:
        for folder, each in sources.items():
            for number, item in enumerate(each.chunks):
                chunk = item.chunk.prefetched() if executor.shares_memory else item.chunk
                yield item._replace(chunk=chunk), WorkFile(folder, number), groups[folder]

    chunks: dict[Store, dict[WorkFile, ChunkCounts]] = {folder: {} for folder in folders}
    with executor.progress("Counting words", text_bytes(samples)) as progress:
        for (item, file, _), counts in executor.map(functools.partial(_count_chunk, cut), items(), progress):
            progress.correct(expected=item.chunk.size, found=counts.tally.bytes)
            chunks[file.folder][file] = counts
    figures = [sources[folder].figures(each.tally for each in own.values()) for folder, own in chunks.items()]
    totals = [_add_up(chunks[folder], groups[folder], executor) for folder in folders]
    return list(zip(totals, figures, strict=True))


def _groups_for(sample: Sample) -> int:
    size = sum(each.chunk.size for each in sample.chunks)
    return min(1 << (min(size, sample.budget or size) // TEXT_BYTES_PER_GROUP).bit_length(), MAX_GROUPS)


def _count_chunk(
    pre_tokenizer: PreTokenizer, item: tuple[TrainingChunk, WorkFile, int], advance: Advance
) -> ChunkCounts:
    """Count one chunk's words into its work file, sorted into that many groups, unless an earlier run has."""
    training_chunk, file, groups = item
    if stored := file.load(ChunkCounts):
        advance(stored.tally.bytes)
        return stored
    expected_words = training_chunk.chunk.size // 32 if training_chunk.chosen is None else 1 << 12
    counter = WordCounter(slot_bits=min(max(expected_words, 1).bit_length(), 19))
    tally = Tally()
    next_check = CHECK_MEMORY_EVERY
    for batch in training_chunk.read(advance):
        for texts in pre_tokenizer.stretches(batch["text"]):
            counter.add(pre_tokenizer.words(texts))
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


def _add_up(chunks: dict[WorkFile, ChunkCounts], groups: int, executor: Executor) -> WordCounts:
    """Return the sum of one source's work files."""
    items = (
        [(file, each.words[group], each.edges[group], each.edges[group + 1]) for file, each in chunks.items()]
        for group in range(groups)
    )
    words, counts = [], []
    with contextlib.closing(executor.map(_add_up_group, items, lead=2)) as results:
        for _, total in results:
            words.append(total.words)
            counts.append(total.counts)
            require_memory(sum(map(len, words)), sum(len(each.values) for each in words))
    return WordCounts(Ragged.join(words), np.concatenate(counts))


def _add_up_group(group: Group, advance: Advance) -> WordCounts:
    def read(place: tuple[WorkFile, int, int, int]) -> WordCounts:
        file, words, start, end = place
        data = np.frombuffer(file.folder.read_range(file.name, start, end), np.uint8)
        counts, lengths, text = np.split(data, [8 * words, 12 * words])
        return WordCounts(Ragged(text, offsets_of(lengths.view(np.uint32))), counts.view(np.int64))

    counter = WordCounter(slot_bits=min(sum(words for _, words, _, _ in group).bit_length() + 1, 19))
    for counted in group[0][0].folder.overlapped(read, group) if group else ():
        counter.update(counted)
        advance(0)  # a chance to be stopped
    return counter.export()


def _key_of(
    plan: SourcePlan, plans: list[SourcePlan], spec: TrainSpec, pre_tokenizer: PreTokenizer, budget: int | None
) -> CountsKey:
    """Return a source's key. Its share of a budget depends on every source; its whole counts on itself alone."""
    involved = plans if budget else [plan]
    place: list[object] = [pre_tokenizer]
    for each in involved:
        place.append([[stamp.path for stamp in each.train.key_stamps], each.train.remote, spec.text_of(each)])
    if budget:
        shares = [[each.source.name, each.source.weight, each.train.is_stream] for each in involved]
        place.append([budget, spec.sample_seed, plan.source.name, shares])
    return fingerprint(place), fingerprint([place, [each.train.identity for each in involved]])


def _cache_of(plan: SourcePlan) -> Store:
    given = plan.source.cache_dir
    return Store(local_path(given, "--cache_dir") if given else cache_home()) / COUNTS_FOLDER


def _file_name(key: CountsKey) -> str:
    return f"counts-{key[0][:12]}-{key[1][:20]}.parquet"


def _digest(counted: WordCounts, figures: Any, key: CountsKey) -> str:
    digest = xxhash.xxh3_128(json.dumps([key[1], figures]).encode())
    for array in (counted.words.values, counted.words.offsets, counted.counts):
        digest.update(array.data)
    return digest.hexdigest()


def _save(folder: Store, key: CountsKey, counted: WordCounts, figures: SourceFigures, work: Store) -> None:
    """Cache a source's counts, in place of any stale ones and of the `work` files that they came from."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(kind: Any, *arrays: np.ndarray) -> Any:
        return pa.Array.from_buffers(kind, len(counted.counts), [None, *map(pa.py_buffer, arrays)])

    plain = msgspec.to_builtins(figures)
    about = {"format_version": FORMAT_VERSION, "intake": plain, "digest": _digest(counted, plain, key)}
    words = column(pa.large_binary(), counted.words.offsets, counted.words.values)
    counts = column(pa.int64(), counted.counts)
    table = pa.Table.from_arrays([words, counts], ["word", "count"], metadata={_ABOUT: json.dumps(about)})
    own = _file_name(key)
    try:
        stale = [name for name in folder.names() if name != own and f"counts-{key[0][:12]}-" in name]
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # the words are as private as the corpus
        with folder.writing(own, partial_suffix=unique_name()) as file:  # other runs may share the folder
            pq.write_table(table, file, compression="lz4", use_dictionary=False, write_statistics=False)
        for name in stale:
            folder.remove(name)
        _evict(folder)
        work.clear()
    except FileNotFoundError:  # one of those has just stored these counts, and cleared up
        return
    except OSError as error:
        logger.info("The word counts cannot be kept in %s (%s), so another run counts again.", folder, error.strerror)


def _evict(folder: Store) -> None:
    """Remove the counts that have gone unused for longest, until the rest fit `MAX_CACHE_BYTES`. The newest stay."""
    files = [
        (info.modified or 0, info.size, name) for name, info in folder.entries().items() if COUNTS_FILE.search(name)
    ]
    total = 0
    for _, size, name in sorted(files, reverse=True):
        if total and total + size > MAX_CACHE_BYTES:
            folder.remove(name)
        total += size


def _load(folder: Store, key: CountsKey) -> Counted | None:
    """Return the cached counts, or None if there are none or their file is damaged."""
    name = _file_name(key)
    if not folder.is_file(name):
        return None
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with folder.open(name) as file:
            table = pq.ParquetFile(file).read(use_threads=False).combine_chunks()
        about = json.loads(table.schema.metadata[_ABOUT])
        counted = _copy_out(table)
        del table
        pa.default_memory_pool().release_unused()
        if about["digest"] == _digest(counted, about["intake"], key):
            with contextlib.suppress(OSError):
                os.utime(folder.path / name)
            return counted, msgspec.convert(about["intake"], SourceFigures)
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
        pass
    logger.info("%s is damaged, so its words are counted again.", folder / name)
    return None


def _copy_out(table: Any) -> WordCounts:
    if not len(table):
        return WordCounts(Ragged.from_bytes([]), np.empty(0, np.int64))
    _, offsets_buffer, text_buffer = table["word"].chunk(0).buffers()
    offsets = np.frombuffer(offsets_buffer, np.int64, len(table) + 1).copy()
    text = np.frombuffer(text_buffer, np.uint8, offsets[-1]).copy()
    counts = np.frombuffer(table["count"].chunk(0).buffers()[1], np.int64, len(table)).copy()
    return WordCounts(Ragged(text, offsets), counts)


def adopt_counts(output_dir: Store) -> None:
    """Move into the cache the counts that an earlier release kept beside its tokenizer, which people publish."""
    old = output_dir / COUNTS_FOLDER
    cache = Store(cache_home()) / COUNTS_FOLDER
    for name in filter(COUNTS_FILE.fullmatch, old.names() if old != cache else ()):
        with old.open(name) as stored, cache.writing(name) as copy:
            shutil.copyfileobj(stored, copy)
        old.remove(name)
    if not old.is_remote:
        with contextlib.suppress(OSError):  # there is none, or it holds other files
            old.path.rmdir()
