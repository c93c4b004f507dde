"""Shuffle each split in bounded memory: give each document a seeded key, and sort by it.

Workers first sort one memory's worth of documents at a time into a run: a file with a batch for each bucket,
by the keys' leading bits. Then they gather each bucket from all runs, and sort it. A bucket too large for memory
goes through the same two steps by the next bits. The order depends on the seed and the number of documents alone.
"""

import functools
import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..corpus.batch import Batch
from ..corpus.split import random_keys
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array
from ..storage.manifests import SPLITS
from .spill import ids_bytes, load, map_batches, read_spilled, write_batches

MEMORY_BYTES = 1 << 25  # sorting holds about three times this
BUCKET_BITS = 7  # so that a bucket's share of a run is about 256 KB
BYTES_PER_DOCUMENT = 48  # its key, its offset and the sort's scratch
BATCH_TOKENS = 1 << 20  # of the shuffled batches


class Load(NamedTuple):
    """Consecutive documents of one split, as many as fit in memory."""

    split: str
    first_document: int
    batches: list[Batch]


def shuffle(batches: Iterable[Batch], seed: int, scratch: Path, executor: Executor) -> Iterator[Batch]:
    """The same documents, each split's in a new order. Nothing comes out until all have gone in."""
    runs = {split: Path(tempfile.mkdtemp(dir=scratch)) for split in SPLITS}
    sizes = {split: np.zeros(1 << BUCKET_BITS, np.int64) for split in SPLITS}
    shuffled = []
    with executor.progress("Shuffling") as progress:
        for done, added in executor.map(functools.partial(_write_load, seed, runs), _loads(batches), progress, lead=2):
            sizes[done.split] += added
        for split in SPLITS:
            sort = functools.partial(_write_sorted, runs[split], scratch)
            for _, (path, count) in executor.map(sort, _bucket_ranges(sizes[split]), progress):
                shuffled.append((split, path, count))
            shutil.rmtree(runs[split])
    for split, path, count in shuffled:
        for number in range(count):
            yield replace(read_spilled(path, number), split=split)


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
    """Neighbouring buckets that fit in memory together, or else one alone. Empty ones may be left out."""
    start = 0
    for stop in range(1, len(sizes) + 1):
        if stop == len(sizes) or sizes[start : stop + 1].sum() > MEMORY_BYTES // 2:
            if sizes[start:stop].any():
                yield range(start, stop)
            start = stop


def _write_load(seed: int, runs: dict[str, Path], full: Load, advance: Advance) -> Array:
    """Returns the memory that the load adds to each bucket."""
    documents = Batch.join([load(batch) for batch in full.batches])
    documents = documents.with_columns(key=random_keys(seed, full.split, full.first_document, len(documents)))
    advance(ids_bytes(documents))
    return _write_run(_sort(documents), runs[full.split] / f"{full.first_document}.run", used_bits=0)


def _sort(documents: Batch) -> Batch:
    return documents.take(np.argsort(documents["key"]))


def _write_run(documents: Batch, path: Path, used_bits: int) -> Array:
    """The documents are sorted, and their keys share the first `used_bits`."""
    numbers = documents["key"] << np.uint64(used_bits) >> np.uint64(64 - BUCKET_BITS)
    firsts = numbers.searchsorted(np.arange((1 << BUCKET_BITS) + 1, dtype=np.uint64)).tolist()
    buckets = [documents.slice(start, stop) for start, stop in itertools.pairwise(firsts)]
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        write_batches(file, buckets)
    Path(file.name).replace(path)
    return np.array([_memory_needed(bucket) for bucket in buckets])


def _write_sorted(runs: Path, scratch: Path, buckets: range, advance: Advance) -> tuple[Path, int]:
    """Returns the file of the buckets' documents in order, and the number of its batches."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    count = 0

    def batches() -> Iterator[Batch]:
        nonlocal count
        for documents in _in_key_order(runs, buckets, BUCKET_BITS, folder):
            edges = np.flatnonzero(np.diff(documents["ids"].offsets[:-1] // BATCH_TOKENS)) + 1
            for start, stop in itertools.pairwise([0, *edges.tolist(), len(documents)]):
                count += 1
                yield documents.without("key").slice(start, stop)
            advance(ids_bytes(documents))

    with (folder / "sorted").open("wb") as file:
        write_batches(file, batches())
    return folder / "sorted", count


def _in_key_order(runs: Path, buckets: range, used_bits: int, scratch: Path) -> Iterator[Batch]:
    stored = (batch for path in runs.glob("*.run") for batch in map_batches(path, buckets) if len(batch))
    loads = _loads(stored)
    first_two = list(itertools.islice(loads, 2))
    if len(first_two) == 1:
        yield _sort(Batch.join(first_two.pop().batches))
        return
    inner = Path(tempfile.mkdtemp(dir=scratch))
    sizes = np.zeros(1 << BUCKET_BITS, np.int64)
    for full in itertools.chain(first_two, loads):
        sizes += _write_run(_sort(Batch.join(full.batches)), inner / f"{full.first_document}.run", used_bits)
    del first_two
    for some in _bucket_ranges(sizes):
        yield from _in_key_order(inner, some, used_bits + BUCKET_BITS, scratch)
    shutil.rmtree(inner)
