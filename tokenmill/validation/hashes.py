"""Compare the documents that should be in a split with those that are, by a 128-bit hash of their ids.

Each side is a file of records, in the order of its documents, so memory does not grow with the corpus.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..kernels.ragged import Array
from ..storage.work import group_equal

BLOCK_RECORDS = 1 << 20
FOUND = np.dtype([("high", "<u8"), ("low", "<u8"), ("mask_hash", "<u8")])
EXPECTED = np.dtype([*FOUND.descr, ("file", "<i4"), ("line", "<i8"), ("id_hash", "<u8"), ("findings", "<u2")])
_COUNTED = np.dtype([("high", "<u8"), ("low", "<u8"), ("number", "<i8"), ("found", "<i8"), ("expected", "<i8")])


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


class Difference(NamedTuple):
    """These are documents that one side has more often than the other."""

    documents: int = 0
    first: int = 0  # the number of one of them, on that side
    times: tuple[int, int] = (0, 0)  # that it is found, and expected


def first_mismatch(found: Records, expected: Records, fields: Sequence[str]) -> int | None:
    """Return the number of the first document at which the two sides differ in those fields."""
    for (start, ours), (_, theirs) in zip(found.blocks(), expected.blocks(), strict=False):
        size = min(len(ours), len(theirs))
        differs = np.logical_or.reduce([ours[name][:size] != theirs[name][:size] for name in fields])
        if differs.any():
            return start + int(differs.argmax())
    return None if len(found) == len(expected) else min(len(found), len(expected))


def differences(found: Records, expected: Records, *, with_masks: bool) -> tuple[Difference, Difference]:
    """Return the missing documents and the extra ones, whatever their order. This makes a pass for each block."""
    passes = max(len(found), len(expected)) // BLOCK_RECORDS + 1
    totals = {"expected": Difference(), "found": Difference()}
    for share in range(passes):
        sides = {
            name: _counted(records, name, share, passes, with_masks)
            for name, records in (("found", found), ("expected", expected))
        }
        both = _folded(np.concatenate(list(sides.values())))
        for name, other in (("expected", "found"), ("found", "expected")):
            excess = both[both[name] > both[other]]
            if len(excess):
                own = sides[name][np.isin(sides[name]["high"], excess["high"])]
                first = own[own["number"].argmin()]
                counts = excess[excess["high"] == first["high"]][0]
                example = Difference(0, int(first["number"]), (int(counts["found"]), int(counts["expected"])))
                example = min(example, totals[name]._replace(documents=0)) if totals[name].documents else example
                totals[name] = example._replace(
                    documents=totals[name].documents + int((excess[name] - excess[other]).sum())
                )
    return totals["expected"], totals["found"]


def _counted(records: Records, side: str, share: int, passes: int, with_masks: bool) -> Array:
    """Count each distinct document in one share of the hashes, in memory that does not grow with its repeats."""
    counted = np.empty(0, _COUNTED)
    for start, block in records.blocks():
        rows = np.flatnonzero(block["low"] % np.uint64(passes) == share)
        new = np.zeros(len(rows), _COUNTED)
        new["high"] = block["high"][rows] ^ (block["mask_hash"][rows] * with_masks)
        new["low"] = block["low"][rows]
        new["number"] = start + rows
        new[side] = 1
        counted = _folded(np.concatenate([counted, new]))
    return counted


def _folded(records: Array) -> Array:
    """Keep the first of equal records, with the counts of all."""
    if not len(records):
        return records
    records, groups = group_equal(records)
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    folded = records[firsts]
    for side in ("found", "expected"):
        folded[side] = np.add.reduceat(records[side], firsts)
    return folded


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
