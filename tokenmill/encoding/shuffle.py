"""Shuffle documents in bounded memory: give each a seeded key, and sort by it.

What does not fit in memory is dealt into buckets by the keys' leading bits, and each bucket is then sorted
in the same way. The order depends on the seed and the number of documents alone.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..corpus.split import random_keys
from ..kernels.ragged import Array, Ragged, offsets_of

MEMORY_BYTES = 1 << 25  # sorting holds about three times this
BUCKET_BITS = 7  # so each write to a bucket is about 256 KB
BYTES_PER_DOCUMENT = 48  # its key, its offset and the sort's scratch


class Shuffler:
    def __init__(self, folder: Path, seed: int, stream: str) -> None:
        self._seed, self._stream, self._count = seed, stream, 0
        self._sorter = _Sorter(folder / stream, 64 - BUCKET_BITS)

    def write(self, documents: Ragged) -> None:
        self._sorter.add(random_keys(self._seed, self._stream, self._count, len(documents)), documents)
        self._count += len(documents)

    def shuffled(self) -> Iterator[Ragged]:
        return self._sorter.in_order()


class _Sorter:
    """Sorts documents whose keys agree above bit `shift + BUCKET_BITS`."""

    def __init__(self, folder: Path, shift: int) -> None:
        self._folder, self._shift = folder, shift
        self._held: list[tuple[Array, Ragged]] = []
        self._held_bytes = 0
        self._dtype: np.dtype | None = None  # set once there are buckets

    def add(self, keys: Array, documents: Ragged) -> None:
        if self._held_bytes > MEMORY_BYTES and self._shift >= 0:
            self._deal()
        self._held.append((keys, documents))
        self._held_bytes += documents.values.nbytes + BYTES_PER_DOCUMENT * len(documents)

    def in_order(self) -> Iterator[Ragged]:
        if self._dtype is None:
            if self._held:
                yield self._take_sorted()[1]
            return
        self._deal()
        for bucket in sorted(self._folder.iterdir()):
            inner = _Sorter(bucket.with_suffix(".inner"), self._shift - BUCKET_BITS)
            with bucket.open("rb") as file:
                while len(count := np.fromfile(file, np.int64, 1)):
                    keys, lengths = np.fromfile(file, np.uint64, count[0]), np.fromfile(file, np.int64, count[0])
                    inner.add(keys, Ragged(np.fromfile(file, self._dtype, lengths.sum()), offsets_of(lengths)))
            bucket.unlink()
            yield from inner.in_order()

    def _take_sorted(self) -> tuple[Array, Ragged]:
        keys = np.concatenate([keys for keys, _ in self._held])
        order = np.argsort(keys)
        documents = Ragged.interleave([documents for _, documents in self._held], order)
        self._held, self._held_bytes = [], 0
        return keys[order], documents

    def _deal(self) -> None:
        keys, documents = self._take_sorted()
        self._dtype = documents.values.dtype
        self._folder.mkdir(exist_ok=True)
        buckets, starts = np.unique(keys >> np.uint64(self._shift) & np.uint64(2**BUCKET_BITS - 1), return_index=True)
        for bucket, start, stop in zip(buckets, starts, [*starts[1:], len(keys)], strict=True):
            rows = documents.rows(start, stop)
            with (self._folder / f"{bucket:03d}").open("ab") as file:
                for array in (np.array([len(rows)], np.int64), keys[start:stop], rows.lengths, rows.values):
                    file.write(array.data)
