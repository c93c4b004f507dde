"""Shuffle each split in bounded memory: give each document a seeded key, and sort by it.

Workers first sort one memory's worth of documents at a time into a run: a file with a batch for each bucket,
by the keys' leading bits. Then they gather each bucket from all runs, and sort it. A bucket too large for memory
goes through the same two steps by the next bits. The order depends on the seed and the number of documents alone.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..corpus.batch import Batch
from ..corpus.hashing import random_keys
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array
from ..storage.manifests import SPLITS
from ..storage.network import prefetch_first
from ..storage.store import Store, unique_name
from .spill import ids_bytes, load, load_neighbours, read_spilled, write_batches

MEMORY_BYTES = 1 << 25  # sorting holds about three times this
BUCKET_BITS = 7  # so that a bucket's share of a run is about 256 KB
BYTES_PER_DOCUMENT = 48  # its key, its offset and the sort's scratch
BATCH_TOKENS = 1 << 20  # of the shuffled batches
EDGE = np.dtype("<i8")  # a run starts with the edges of its buckets


class Load(NamedTuple):
    """A load is consecutive documents of one split, as many as fit in memory."""

    split: str
    first_document: int
    batches: list[Batch]

    @property
    def run_name(self) -> str:
        return f"{self.first_document}.run"


class Runs(NamedTuple):
    """Runs are read by the names that were written and never by a listing, so one that has gone is an error."""

    folder: Store
    names: list[str]


def shuffle(batches: Iterable[Batch], seed: int, scratch: Store, executor: Executor) -> Iterator[Batch]:
    """Yield the same documents, each split's in a new order. Nothing comes out until all have gone in.

    The ids come in memory from workers that are threads, and spilled from any others.
    """
    folder = scratch / "runs"
    names: dict[str, list[str]] = {split: [] for split in SPLITS}
    sizes = {split: np.zeros(1 << BUCKET_BITS, np.int64) for split in SPLITS}
    write = functools.partial(_write_load, seed, folder)
    with executor.progress("Shuffling") as progress:
        for done, added in executor.map(write, _loads(batches), progress, lead=2):
            names[done.split].append(done.run_name)
            sizes[done.split] += added
        for split in SPLITS:
            runs = Runs(folder / split, names[split])
            gather = functools.partial(_gather, runs, scratch, executor.shares_memory)
            lead = 1 if executor.shares_memory else 4
            for _, result in executor.map(gather, _bucket_ranges(sizes[split]), progress, lead=lead):
                for batch in result if executor.shares_memory else read_spilled(scratch, *result):
                    yield replace(batch, split=split)
            runs.folder.clear()


def _memory_needed(batch: Batch) -> int:
    return ids_bytes(batch) + BYTES_PER_DOCUMENT * len(batch)


def _loads(batches: Iterable[Batch]) -> Iterator[Load]:
    held: dict[str, list[Batch]] = {}
    held_bytes: Counter[str] = Counter()
    numbered: Counter[str] = Counter()

    def release(split: str) -> Load:
        full = Load(split, numbered[split], held.pop(split))
        numbered[split] += sum(map(len, full.batches))
        del held_bytes[split]
        return full

    for batch in batches:
        held.setdefault(batch.split, []).append(batch)
        held_bytes[batch.split] += _memory_needed(batch)
        if held_bytes[batch.split] >= MEMORY_BYTES:
            yield release(batch.split)
    yield from map(release, list(held))


def _bucket_ranges(sizes: Array) -> Iterator[range]:
    """Yield neighbouring buckets that fit in memory together, or else one alone. Empty ones may be left out."""
    start = 0
    for stop in range(1, len(sizes) + 1):
        if stop == len(sizes) or sizes[start : stop + 1].sum() > MEMORY_BYTES // 2:
            if sizes[start:stop].any():
                yield range(start, stop)
            start = stop


def _write_load(seed: int, runs: Store, full: Load, advance: Advance) -> Array:
    """Sort a load into a run, and return the memory that the load adds to each bucket."""
    documents = Batch.join(list(runs.overlapped(load, full.batches)))
    documents = documents.with_columns(key=random_keys(seed, full.split, full.first_document, len(documents)))
    advance(ids_bytes(documents))
    return _write_run(_sort(documents), runs / full.split, full.run_name, used_bits=0)


def _sort(documents: Batch) -> Batch:
    return documents.take(np.argsort(documents["key"]))


def _write_run(documents: Batch, runs: Store, name: str, used_bits: int) -> Array:
    """Write sorted documents whose keys share the first `used_bits`. Return the memory that each bucket needs."""
    numbers = documents["key"] << np.uint64(used_bits) >> np.uint64(64 - BUCKET_BITS)
    firsts = numbers.searchsorted(np.arange((1 << BUCKET_BITS) + 1, dtype=np.uint64)).tolist()
    buckets = [documents.slice(start, stop) for start, stop in itertools.pairwise(firsts)]
    with runs.writing(name, partial_suffix=unique_name()) as file:
        file.seek(len(firsts) * EDGE.itemsize)
        edges = write_batches(file, buckets)
        file.seek(0)
        file.write(np.array(edges, EDGE).data)
    return np.array([_memory_needed(bucket) for bucket in buckets])


def _read_run(runs: Store, buckets: range, name: str) -> list[Batch]:
    stored = runs.read_range(name, buckets.start * EDGE.itemsize, (buckets.stop + 1) * EDGE.itemsize)
    batches = read_spilled(runs, name, np.frombuffer(stored, EDGE).tolist())
    return load_neighbours(list(filter(len, batches)))


def _gather(runs: Runs, scratch: Store, in_memory: bool, buckets: range, advance: Advance) -> Any:
    """Return the buckets' documents in order: as batches, or as the name and the edges of a file."""
    batches = _sorted_batches(runs, buckets, scratch, advance)
    if in_memory:
        return prefetch_first(batches)
    name = unique_name()
    with scratch.writing(name) as file:
        return name, write_batches(file, batches)


def _sorted_batches(runs: Runs, buckets: range, scratch: Store, advance: Advance) -> Iterator[Batch]:
    for documents in _in_key_order(runs, buckets, BUCKET_BITS, scratch):
        advance(ids_bytes(documents))
        edges = np.flatnonzero(np.diff(documents["ids"].offsets[:-1] // BATCH_TOKENS)) + 1
        for start, stop in itertools.pairwise([0, *edges.tolist(), len(documents)]):
            yield documents.without("key").slice(start, stop)


def _in_key_order(runs: Runs, buckets: range, used_bits: int, scratch: Store) -> Iterator[Batch]:
    stored = runs.folder.overlapped(functools.partial(_read_run, runs.folder, buckets), runs.names)
    loads = _loads(itertools.chain.from_iterable(stored))
    first_two = list(itertools.islice(loads, 2))
    if len(first_two) == 1:
        yield _sort(Batch.join(first_two.pop().batches))
        return
    inner = Runs(scratch.local_scratch(), [])
    try:
        sizes = np.zeros(1 << BUCKET_BITS, np.int64)
        for full in itertools.chain(first_two, loads):
            sizes += _write_run(_sort(Batch.join(full.batches)), inner.folder, full.run_name, used_bits)
            inner.names.append(full.run_name)
        del first_two
        for some in _bucket_ranges(sizes):
            yield from _in_key_order(inner, some, used_bits + BUCKET_BITS, scratch)
    finally:
        inner.folder.clear()
