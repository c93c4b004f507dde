"""Find the documents whose text has come before, in one pass that only reads, and leave them out when encoding.

Each document gets a number, through all inputs, and a 128-bit hash. Equal hashes meet in a bucket on disk, where
all but the lowest number are duplicates. Held-out data that is named outright is numbered first, so its copy stays.
"""

import functools
import itertools
import logging
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from ..conversations import Chat
from ..corpus.batch import Batch
from ..corpus.chunks import Chunk
from ..corpus.hashing import wide_hashes
from ..corpus.inputs import SourcePlan
from ..corpus.plan import Compared
from ..corpus.source import Reading
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array, Ragged
from ..storage.fingerprints import fingerprint
from ..storage.network import prefetch_first
from ..storage.store import Store, unique_name
from ..storage.work import Buckets, bucket_by_hash, group_equal, read_blocks

logger = logging.getLogger(__name__)
HASHED = np.dtype([("high", "<u8"), ("low", "<u8"), ("number", "<i8")])
HASHES_FILE = ".document-hashes"  # kept with the token files, for `append`
HASH = np.dtype([("high", "<u8"), ("low", "<u8")])
NUMBER = np.dtype("<i8")
NUMBERS_PER_FILE = 1 << 20  # of the files that list the duplicates


def compared_texts(chat: Chat | None, reading: Reading, texts: Ragged) -> Ragged:
    """Return the texts by which two documents count as the same. For conversations, those are what is rendered."""
    if chat is None or chat.verbatim or not reading.is_conversations:
        return texts
    from ..conversations.rendering import rendered_texts  # Jinja is slow to import

    return rendered_texts(chat, texts)


def _without_duplicates(
    folder: Store, listed: Collection[str], number: int, batches: Iterator[Batch]
) -> Iterator[Batch]:
    """Leave out the documents whose numbers are in the `listed` files. The first document has that `number`."""

    @functools.lru_cache(maxsize=2)
    def flags_of(file: int) -> Array:
        flags = np.zeros(NUMBERS_PER_FILE, np.bool_)
        if str(file) in listed:
            flags[np.frombuffer(folder.read_bytes(str(file)), NUMBER) % NUMBERS_PER_FILE] = True
        return flags

    for batch in batches:
        first_file, start = divmod(number, NUMBERS_PER_FILE)
        number += len(batch)
        files = list(map(flags_of, range(first_file, number // NUMBERS_PER_FILE + 1)))
        yield batch.drop(
            (files[0] if len(files) == 1 else np.concatenate(files))[start : start + len(batch)], "duplicates"
        )


def deduplicate(
    plans: list[SourcePlan], scratch: Store, executor: Executor, seen: Store, compared: Compared
) -> list[SourcePlan]:
    """Return the same plans, with chunks that leave out their duplicates as they are read.

    `seen` is a local folder, whose `HASHES_FILE` has the documents that came before these. Theirs are added to it.
    """
    (seen.path / HASHES_FILE).touch()
    before = seen.sha256(HASHES_FILE)
    for plan in plans:
        if (plan.train.is_stream or not plan.train.is_repeatable) and plan.source.reading.max_documents is None:
            logger.info(
                "%s: --deduplicate first reads this stream to its end, or to --max_documents.", plan.source.name
            )
    inputs = [plan.validation for plan in plans] + [plan.train for plan in plans]
    chunks = [list(each.chunks) for each in inputs]
    with executor.progress("Finding duplicates") as progress:
        results = executor.map(functools.partial(_hash_chunk, scratch, compared), itertools.chain(*chunks), progress)
        names, counts = zip(*(result for _, result in results), ("", 0), strict=True)
    *firsts, documents = [0, *itertools.accumulate(counts[:-1])]

    duplicates = Buckets(scratch / f"duplicates-{unique_name()}")
    by_hash = _sort_into_buckets(list(zip(names, firsts, strict=False)), documents, scratch, seen)
    for _, found in executor.map(functools.partial(_find_in_bucket, by_hash.folder), by_hash.finish(), lead=1):
        for numbers in read_blocks(by_hash.folder, found, NUMBER):
            duplicates.add(numbers, numbers // NUMBERS_PER_FILE)
    step = functools.partial(_without_duplicates, duplicates.folder, frozenset(duplicates.finish()))
    by_hash.folder.clear()

    # What is kept of one input now depends on all the others, and so must any stored work.
    corpus = fingerprint([[plan.source.reading, plan.train.identity, plan.validation.identity] for plan in plans])
    steps = (functools.partial(step, first) for first in firsts)
    kept = [
        replace(
            each, chunks=[chunk.with_step(next(steps)) for chunk in own], depends_on=[*each.depends_on, corpus, before]
        )
        for each, own in zip(inputs, chunks, strict=True)
    ]
    return [
        replace(plan, validation=validation, train=train)
        for plan, validation, train in zip(plans, kept[: len(plans)], kept[len(plans) :], strict=True)
    ]


def _hash_chunk(scratch: Store, compared: Compared, chunk: Chunk, advance: Advance) -> tuple[str, int]:
    """Return a file of the chunk's records, numbered from 0, and how many they are."""
    count = 0
    name = unique_name()
    with scratch.writing(name) as file:
        for batch in chunk.read():
            records = np.empty(len(batch), HASHED)
            records["high"], records["low"] = wide_hashes(compared(chunk.reading, batch["text"]))
            records["number"] = np.arange(count, count + len(batch))
            file.write(records.tobytes())
            count += len(batch)
            advance(batch.tally.bytes)
    return name, count


def _sort_into_buckets(hashed: list[tuple[str, int]], documents: int, scratch: Store, seen: Store) -> Buckets:
    buckets = Buckets(scratch / "text-hashes")
    documents += (seen.path / HASHES_FILE).stat().st_size // HASH.itemsize
    for block in read_blocks(seen, HASHES_FILE, HASH):
        records = np.full(len(block), np.array((0, 0, -1), HASHED))
        records[["high", "low"]] = block
        buckets.add(records, bucket_by_hash(records["high"], documents))
    files = scratch.overlapped(lambda each: prefetch_first(read_blocks(scratch, each[0], HASHED)), hashed)
    with (seen.path / HASHES_FILE).open("ab") as file:
        for (name, first_number), blocks in zip(hashed, files, strict=True):
            for block in blocks:
                file.write(block[["high", "low"]].astype(HASH).tobytes())
                records = block.copy()
                records["number"] += first_number
                buckets.add(records, bucket_by_hash(records["high"], documents))
            if not scratch.is_remote:  # where space is dearer than a request
                scratch.remove(name)
    return buckets


def _find_in_bucket(folder: Store, name: str, advance: Advance) -> str:
    """Return a file of the duplicates' numbers. A bucket's records are in the order of those.

    Only the first of each text stays in memory, however often it comes.
    """
    found = unique_name()
    firsts = np.empty(0, HASHED)
    with folder.writing(found) as file:
        for block in read_blocks(folder, name, HASHED):
            records, groups = group_equal(np.concatenate([firsts, block]))
            is_first = np.diff(groups, prepend=-1) > 0
            file.write(records["number"][~is_first & (records["number"] >= 0)].tobytes())
            firsts = records[is_first]
    return found
