"""Records that do not fit in memory are sorted into files, of which each one does."""

import errno
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..kernels.ragged import Array
from .store import Store

BUCKET_RECORDS = 1 << 20  # what a file should come to
HELD_RECORDS = 1 << 20
MAX_BUCKET_BITS = 14


class Buckets:
    """Records keep their order within a bucket. Read one with `read_blocks` once `finish` has returned its name."""

    def __init__(self, folder: Store) -> None:
        self.folder = folder
        self._local = folder.local_scratch()  # where files can grow
        self._records: list[Array] = []
        self._numbers: list[Array] = []
        self._held = 0
        self._sizes: Counter[str] = Counter()  # of the files, in bytes

    def add(self, records: Array, bucket_numbers: Array) -> None:
        self._records.append(records)
        self._numbers.append(bucket_numbers)
        self._held += len(records)
        if self._held >= HELD_RECORDS:
            self._flush()

    def finish(self) -> list[str]:
        """Return the names of the buckets that have any record. Each is a file in the folder, named for its number."""
        self._flush()
        names = sorted(self._sizes)
        for name in names:
            if self._local.size(name) != self._sizes[name]:
                raise OSError(errno.EIO, "Records were removed from it during the run", str(self._local / name))
        list(self.folder.overlapped(lambda name: self._local.move(name, self.folder), names))
        self._local.clear()
        return names

    def _flush(self) -> None:
        if self._held:
            numbers = np.concatenate(self._numbers)
            order = np.argsort(numbers, kind="stable")
            records = np.concatenate(self._records)[order]
            distinct, firsts = np.unique(numbers[order], return_index=True)
            for number, some in zip(distinct.tolist(), np.split(records, firsts[1:]), strict=True):
                with (self._local.path / str(number)).open("ab") as file:
                    self._sizes[str(number)] += file.write(some.tobytes())
        self._records = []
        self._numbers = []
        self._held = 0


def read_blocks(folder: Store, name: str, dtype: np.dtype[Any]) -> Iterator[Array]:
    """Yield a file's records. A bucket is one block, unless a great many equal records have swollen it."""
    with folder.open(name) as file:
        while data := file.read(2 * BUCKET_RECORDS * dtype.itemsize):
            yield np.frombuffer(data, dtype)


def bucket_by_hash(hashes: Array, expected_records: int) -> Array:
    """Return bucket numbers from the leading bits of uint64 hashes, for that many records in all."""
    bits = min((expected_records // BUCKET_RECORDS).bit_length(), MAX_BUCKET_BITS)
    return (hashes >> np.uint64(48)).astype(np.uint16) >> np.uint16(16 - bits)


def group_equal(records: Array) -> tuple[Array, Array]:
    """Sort records by `high` and `low`, equal ones in their old order. Return them and each one's group, from 0."""
    records = records[np.lexsort((records["low"], records["high"]))]
    is_new = (records["high"][1:] != records["high"][:-1]) | (records["low"][1:] != records["low"][:-1])
    return records, np.concatenate(([0], np.cumsum(is_new)))
