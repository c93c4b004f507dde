"""Find the documents whose text has come before, in one pass that only reads, and leave them out when encoding.

Each document gets a number, through all inputs, and a 128-bit hash. Equal hashes meet in a bucket on disk, where
all but the lowest number are duplicates. Held-out data that is named outright is numbered first, so its copy stays.
"""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..corpus.batch import Batch
from ..corpus.chunks import Chunk, read_chunk
from ..corpus.inputs import Input, SourcePlan
from ..corpus.split import wide_hashes
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array
from ..storage.buckets import Buckets, bucket_by_hash, group_equal, read_blocks
from ..storage.spec import fingerprint
from ..storage.store import Store, unique_name
from ..storage.threads import prefetch_first

logger = logging.getLogger(__name__)
HASHED = np.dtype([("high", "<u8"), ("low", "<u8"), ("number", "<i8")])
NUMBER = np.dtype("<i8")
NUMBERS_PER_FILE = 1 << 20  # of the files that list the duplicates


@dataclass(frozen=True, kw_only=True)
class DeduplicatedChunk(Chunk):
    first_number: int
    duplicates: Store  # of files that list their numbers


def read_kept(chunk: Chunk) -> Iterator[Batch]:
    """`read_chunk`, without the documents that `deduplicate` has marked. They are counted."""
    if not isinstance(chunk, DeduplicatedChunk):
        yield from read_chunk(chunk)
        return
    flags_of = functools.lru_cache(maxsize=2)(functools.partial(_flags, chunk.duplicates))
    number = chunk.first_number
    for batch in read_chunk(chunk):
        first_file, start = divmod(number, NUMBERS_PER_FILE)
        number += len(batch)
        files = list(map(flags_of, range(first_file, number // NUMBERS_PER_FILE + 1)))
        is_duplicate = (files[0] if len(files) == 1 else np.concatenate(files))[start : start + len(batch)]
        batch.tally.duplicates = int(is_duplicate.sum())
        yield batch.take(~is_duplicate)


def _flags(folder: Store, file: int) -> Array:
    flags = np.zeros(NUMBERS_PER_FILE, np.bool_)
    if folder.is_file(str(file)):
        flags[np.frombuffer(folder.read_bytes(str(file)), NUMBER) % NUMBERS_PER_FILE] = True
    return flags


def deduplicate(plans: list[SourcePlan], scratch: Store, executor: Executor) -> list[SourcePlan]:
    """The same plans, with chunks that know their duplicates."""
    for plan in plans:
        may_be_endless = plan.train.is_stream or not plan.train.is_repeatable
        if may_be_endless and plan.source.reading.max_documents is None:
            message = "%s: --deduplicate first reads this stream to its end, even under a budget. %s"
            logger.warning(message, plan.source.name, "If it is too long for that, pass --max_documents.")
    inputs = [plan.validation for plan in plans] + [plan.train for plan in plans]
    chunks = [(place, chunk) for place, each in enumerate(inputs) for chunk in each.chunks]
    folder = scratch / "duplicates"
    marked: list[list[Chunk]] = [[] for _ in inputs]
    hashed: list[tuple[str, int]] = []
    documents = 0
    with executor.progress("Finding duplicates") as progress:
        results = executor.map(functools.partial(_hash_chunk, scratch), (chunk for _, chunk in chunks), progress)
        for (place, chunk), (_, (name, count)) in zip(chunks, results, strict=True):
            marked[place].append(DeduplicatedChunk(**vars(chunk), first_number=documents, duplicates=folder))
            hashed.append((name, documents))
            documents += count
    duplicates = Buckets(folder)
    by_hash = _sort_into_buckets(hashed, documents, scratch)
    for _, found in executor.map(functools.partial(_find_in_bucket, by_hash.folder), by_hash.finish(), lead=1):
        for numbers in read_blocks(by_hash.folder, found, NUMBER):
            duplicates.add(numbers, numbers // NUMBERS_PER_FILE)
    duplicates.finish()
    by_hash.folder.clear()
    # What is kept of one input now depends on all the others, and so must any stored work.
    corpus = fingerprint([[plan.source.reading, plan.train.identity, plan.validation.identity] for plan in plans])
    kept = [_with_chunks(each, own, corpus) for each, own in zip(inputs, marked, strict=True)]
    return [
        replace(plan, validation=validation, train=train)
        for plan, validation, train in zip(plans, kept[: len(plans)], kept[len(plans) :], strict=True)
    ]


def _with_chunks(data: Input, chunks: list[Chunk], corpus: str) -> Input:
    kept = replace(data, remote=[data.remote, corpus])
    kept.chunks = chunks
    return kept


def _hash_chunk(scratch: Store, chunk: Chunk, advance: Advance) -> tuple[str, int]:
    """A file of the chunk's records, numbered from 0, and how many they are."""
    count = 0
    name = unique_name()
    with scratch.writing(name) as file:
        for batch in read_chunk(chunk):
            records = np.empty(len(batch), HASHED)
            records["high"], records["low"] = wide_hashes(batch["text"])
            records["number"] = np.arange(count, count + len(batch))
            file.write(records.tobytes())
            count += len(batch)
            advance(batch.tally.bytes)
    return name, count


def _sort_into_buckets(hashed: list[tuple[str, int]], documents: int, scratch: Store) -> Buckets:
    buckets = Buckets(scratch / "text-hashes")
    files = scratch.overlapped(lambda each: prefetch_first(read_blocks(scratch, each[0], HASHED)), hashed)
    for (name, first_number), blocks in zip(hashed, files, strict=True):
        for block in blocks:
            records = block.copy()
            records["number"] += first_number
            buckets.add(records, bucket_by_hash(records["high"], documents))
        if not scratch.is_remote:  # where space is dearer than a request
            scratch.remove(name)
    return buckets


def _find_in_bucket(folder: Store, name: str, advance: Advance) -> str:
    """A file of the duplicates' numbers. A bucket's records are in the order of those.

    Only the first of each text stays in memory, however often it comes.
    """
    found = unique_name()
    firsts = np.empty(0, HASHED)
    with folder.writing(found) as file:
        for block in read_blocks(folder, name, HASHED):
            records, groups = group_equal(np.concatenate([firsts, block]))
            is_first = np.diff(groups, prepend=-1) > 0
            file.write(records["number"][~is_first].tobytes())
            firsts = records[is_first]
    return found
