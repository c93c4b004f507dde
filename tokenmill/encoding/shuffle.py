"""Shuffle documents in bounded memory: give each a seeded key, and sort by it.

Workers first deal the documents into buckets by the keys' leading bits, one file for each memory's worth.
Each bucket is then sorted; one too large for memory is dealt again by the next bits. The order depends on
the seed and the number of documents alone.
"""

import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..corpus.split import random_keys
from ..executors.base import Advance, Executor, Task
from ..kernels.ragged import Array, Ragged, copy_ranges, offsets_of
from ..progress import Progress
from .stretches import ROW, Spans, Stretch, cut_into

MEMORY_BYTES = 1 << 25  # sorting holds about twice this
MAX_BUCKET_BITS = 7  # so that a bucket's share of a file is about 256 KB
BYTES_PER_DOCUMENT = 48  # its key, its offset and the sort's scratch
Keyed = tuple[Array, Spans]


class Hand(NamedTuple):
    first_document: int  # in the whole split
    stretches: list[Stretch]


@dataclass(frozen=True)
class Buckets:
    """A file has a table of where each bucket's documents start, then all keys, offsets and ids."""

    folder: Path
    dtype: str
    bits: int
    used_bits: int = 0  # the leading bits that all these keys share

    def write(self, name: int, keys: Array, documents: Ragged) -> None:
        numbers = keys << np.uint64(self.used_bits) >> np.uint64(1) >> np.uint64(63 - self.bits)
        firsts = numbers.searchsorted(np.arange((1 << self.bits) + 1, dtype=np.uint64)).astype(np.int64)
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            for array in (firsts, keys, documents.offsets, documents.values):
                file.write(array.data)
        Path(file.name).replace(self.folder / f"{name}.dealt")

    def read(self, bucket: int) -> Iterator[Keyed]:
        for path in self.folder.glob("*.dealt"):
            with path.open("rb") as file:
                firsts = np.fromfile(file, np.int64, (1 << self.bits) + 1)
                start, stop, total = (int(firsts[i]) for i in (bucket, bucket + 1, -1))
                if start < stop:
                    keys = np.fromfile(file, np.uint64, stop - start, offset=8 * start)
                    bounds = np.fromfile(file, np.int64, stop - start + 1, offset=8 * (total - stop + start))
                    skipped = 8 * (total - stop) + int(bounds[0]) * np.dtype(self.dtype).itemsize
                    ids = np.fromfile(file, self.dtype, bounds[-1] - bounds[0], offset=skipped)
                    yield keys, Spans(ids, bounds[:-1] - bounds[0], np.diff(bounds))


def _memory_loads(batches: Iterable[Keyed]) -> Iterator[tuple[Array, Ragged, bool]]:
    """Sorted keys with their documents, as many as fit in memory at a time, and whether more follow."""
    held: list[Keyed] = []
    size = 0
    for keys, spans in batches:
        if size > MEMORY_BYTES:
            yield *_sort(held), True
            held, size = [], 0
        held.append((keys, spans))
        size += spans.ids.nbytes + BYTES_PER_DOCUMENT * len(keys)
    if held:
        yield *_sort(held), False


def _sort(held: list[Keyed]) -> tuple[Array, Ragged]:
    keys = np.concatenate([keys for keys, _ in held])
    order, places = np.argsort(keys), np.empty(len(keys), np.int64)
    offsets = offsets_of(np.concatenate([spans.lengths for _, spans in held])[order])
    places[order] = offsets[:-1]
    ids, first = np.empty(offsets[-1], held[0][1].ids.dtype), 0
    for _, spans in held:
        copy_ranges(*spans, ids, places[first : first + len(spans.starts)])
        first += len(spans.starts)
    return keys[order], Ragged(ids, offsets)


def _in_order(buckets: Buckets, bucket: int, scratch: Path) -> Iterator[Ragged]:
    used_bits = buckets.used_bits + buckets.bits
    inner = replace(buckets, folder=scratch / str(used_bits), bits=MAX_BUCKET_BITS, used_bits=used_bits)
    for number, (keys, documents, has_more) in enumerate(_memory_loads(buckets.read(bucket))):
        if number == 0 and not has_more:
            yield documents
            return
        inner.folder.mkdir(exist_ok=True)
        inner.write(number, keys, documents)
    if inner.folder.exists():
        for number in range(1 << inner.bits):
            yield from _in_order(inner, number, scratch)
        shutil.rmtree(inner.folder)


@dataclass(frozen=True)
class Deal(Task):
    buckets: Buckets
    seed: int
    split: str

    def __call__(self, hand: Hand, advance: Advance) -> None:
        def keyed() -> Iterator[Keyed]:
            first = hand.first_document
            for spans in itertools.chain.from_iterable(stretch.read() for stretch in hand.stretches):
                if 2 * spans.lengths.sum() < len(spans.ids):  # let go of a mapping that holds little of ours
                    own = Ragged.from_ranges(*spans)
                    spans = Spans(own.values, own.offsets[:-1], own.lengths)
                yield random_keys(self.seed, self.split, first, len(spans.starts)), spans
                first += len(spans.starts)

        name = hand.first_document
        for keys, documents, _ in _memory_loads(keyed()):
            self.buckets.write(name, keys, documents)
            name += len(keys)
            advance(documents.values.nbytes)


@dataclass(frozen=True)
class SortBucket(Task):
    buckets: Buckets
    scratch: Path

    def __call__(self, bucket: int, advance: Advance) -> Stretch:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        count = size = 0
        with (folder / "ids").open("wb") as ids, (folder / "rows").open("wb") as rows_file:
            for documents in _in_order(self.buckets, bucket, folder):
                rows = np.zeros(len(documents), ROW)
                rows["tokens"] = documents.lengths
                ids.write(documents.values.data)
                rows_file.write(rows.tobytes())
                count, size = count + len(documents), size + len(documents.values)
                advance(documents.values.nbytes)
        return Stretch(folder / "ids", folder / "rows", self.buckets.dtype, stop=count, documents=count, ids=size)


def shuffle(
    stretches: list[Stretch], split: str, seed: int, scratch: Path, executor: Executor, *, show_progress: bool
) -> list[Stretch]:
    if not stretches:
        return []
    dtype = np.dtype(stretches[0].dtype)
    overhead = BYTES_PER_DOCUMENT // dtype.itemsize  # of a document, counted in ids
    size = sum(stretch.tokens(overhead) for stretch in stretches) * dtype.itemsize
    bits = min((2 * size // MEMORY_BYTES).bit_length(), MAX_BUCKET_BITS)
    buckets = Buckets(scratch / f"{split}-buckets", dtype.str, bits)
    buckets.folder.mkdir()
    groups = cut_into(stretches, MEMORY_BYTES // dtype.itemsize, overhead)
    firsts = itertools.accumulate((sum(stretch.documents for stretch in group) for group in groups), initial=0)
    moved = 2 * sum(stretch.ids for stretch in stretches) * dtype.itemsize
    with Progress(f"Shuffling {split}", shown=show_progress, total=moved) as progress:
        list(executor.map(Deal(buckets, seed, split), map(Hand, firsts, groups), progress))
        shuffled = [stretch for _, stretch in executor.map(SortBucket(buckets, scratch), range(1 << bits), progress)]
    shutil.rmtree(buckets.folder)
    return shuffled
