"""Compare the documents that should be in a split with those that are, by a 128-bit hash of their ids.

Each side is a file of records, in the order of its documents, so memory does not grow with the corpus.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..corpus.hashing import wide_hashes
from ..kernels.ragged import Array, Ragged

BLOCK_RECORDS = 1 << 20
FOUND = np.dtype([("high", "<u8"), ("low", "<u8"), ("mask_hash", "<u8")])
EXPECTED = np.dtype([*FOUND.descr, ("file", "<i4"), ("line", "<i8"), ("id_hash", "<u8"), ("findings", "<u2")])


class Records:
    """This holds one record for each document of a split, in a local scratch file."""

    def __init__(self, path: Path, dtype: np.dtype[Any]) -> None:
        self._path = path
        self._dtype = dtype
        self._count = 0
        path.write_bytes(b"")

    def __len__(self) -> int:
        return self._count

    def append(self, columns: Mapping[str, Array]) -> None:
        records = np.empty(len(columns["high"]), self._dtype)
        for name in self._dtype.names or ():
            records[name] = columns[name]
        with self._path.open("ab") as file:
            file.write(records.tobytes())
        self._count += len(records)

    def read(self, start: int, count: int) -> Array:
        return np.fromfile(self._path, self._dtype, count, offset=start * self._dtype.itemsize)

    def blocks(self) -> Iterator[tuple[int, Array]]:
        """Yield all records, many at a time, each block with the number of its first."""
        return ((start, self.read(start, BLOCK_RECORDS)) for start in range(0, len(self), BLOCK_RECORDS))

    def find(self, test: Callable[[Array], Array]) -> tuple[int, int]:
        """Return how many records pass a test, and the number of the first."""
        count = 0
        first = 0
        for start, block in self.blocks():
            rows = np.flatnonzero(test(block))
            first = start + int(rows[0]) if len(rows) and not count else first
            count += len(rows)
        return count, first


def hash_masks(masks: Ragged | None, count: int) -> Array:
    """Return the `mask_hash` of that many documents."""
    return np.zeros(count, np.uint64) if masks is None else wide_hashes(masks)[0]


def first_mismatch(found: Records, expected: Records, fields: Sequence[str]) -> int | None:
    """Return the number of the first document at which the two sides differ in those fields."""
    for (start, ours), (_, theirs) in zip(found.blocks(), expected.blocks(), strict=False):
        size = min(len(ours), len(theirs))
        differs = np.logical_or.reduce([ours[name][:size] != theirs[name][:size] for name in fields])
        if differs.any():
            return start + int(differs.argmax())
    return None if len(found) == len(expected) else min(len(found), len(expected))


def surplus(ours: Records, theirs: Records, *, with_masks: bool = False) -> tuple[int, int, tuple[int, int]]:
    """Count the documents that `ours` has more often than `theirs`, in any order. This makes a pass for each block.

    Also return the number of one such document in `ours`, and how often each side has it.
    """

    def keys(block: Array) -> Array:
        return block["high"] ^ block["mask_hash"] * with_masks

    def counted(records: Records, share: int) -> Counter[int]:
        blocks = (keys(block)[block["low"] % np.uint64(passes) == share] for _, block in records.blocks())
        return Counter(key for block in blocks for key in block.tolist())

    passes = max(len(ours), len(theirs)) // BLOCK_RECORDS + 1
    count, first, times = 0, 0, (0, 0)
    for share in range(passes):
        here, there = counted(ours, share), counted(theirs, share)
        excess = here - there
        if excess and not count:
            key = next(iter(excess))
            _, first = ours.find(lambda block, key=key: keys(block) == key)  # type: ignore[misc]
            times = (here[key], there[key])
        count += excess.total()
    return count, first, times


def among(known: Array) -> Callable[[Array], Array]:
    """Return a test for the records whose documents are among the `known` records."""
    known = known[np.argsort(known["high"])]
    high, low = known["high"].copy(), known["low"].copy()

    def test(records: Array) -> Array:
        if not len(known):
            return np.zeros(len(records), np.bool_)
        places = high.searchsorted(records["high"]) % len(known)
        return (high[places] == records["high"]) & (low[places] == records["low"])

    return test
