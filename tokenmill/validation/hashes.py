"""Compare the documents that should be in the token files with those that are, by a 128-bit hash of their ids.

The hashes go to bucket files by their leading bits, so equal documents meet in one file, and each file fits in
memory however large the corpus is.
"""

import functools
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ..corpus.split import wide_hashes
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array, Ragged
from ..storage.buckets import Buckets, bucket_by_hash, group_equal, read_blocks
from ..storage.manifests import SPLITS
from ..storage.store import Store

RECORD = np.dtype([("high", "<u8"), ("low", "<u8"), ("number", "<i8"), ("side", "u1")])
COUNTED = np.dtype([*RECORD.descr, ("times", "<i8")])  # the first of that many equal records on one side


class Side(IntEnum):
    CORPUS_TRAIN = 0
    CORPUS_VAL = 1
    FILES_TRAIN = 2
    FILES_VAL = 3
    CUT = 4  # once more, a piece of an overlong document: two that differ may well have one in common


class Example(NamedTuple):
    """One document, by its number among the corpus's or within its split, and how often it is on each side."""

    number: int
    times: tuple[int, ...]


class Difference(NamedTuple):
    documents: int = 0
    first: Example | None = None

    def plus(self, other: "Difference") -> "Difference":
        return Difference(self.documents + other.documents, min(filter(None, (self.first, other.first)), default=None))


class Differences(NamedTuple):
    missing: dict[str, Difference]  # by split: the corpus has them more often than the files do
    extra: dict[str, Difference]  # the reverse
    in_both_splits: Difference  # of the files' train documents


class HashBuckets:
    def __init__(self, folder: Store, expected_records: int) -> None:
        self._buckets = Buckets(folder)
        self._expected_records = expected_records

    def add(self, side: Side, numbers: Array, high: Array, low: Array) -> None:
        records = np.empty(len(numbers), RECORD)
        records["high"] = high
        records["low"] = low
        records["number"] = numbers
        records["side"] = side
        self._buckets.add(records, bucket_by_hash(high, self._expected_records))

    def compare(self, executor: Executor) -> Differences:
        results = executor.map(functools.partial(_compare_bucket, self._buckets.folder), self._buckets.finish(), lead=1)
        return functools.reduce(_sum, (differences for _, differences in results), _NONE)


class Hashes(NamedTuple):
    """Masks are compared apart, so that a wrong mask is not reported as a wrong document."""

    of_ids: HashBuckets
    with_masks: HashBuckets | None


def with_masks(of_ids: tuple[Array, Array], masks: Ragged) -> tuple[Array, Array]:
    """The hash of each document's ids and mask together."""
    high, low = wide_hashes(masks)
    return of_ids[0] ^ high, of_ids[1] ^ low


_NONE = Differences(dict.fromkeys(SPLITS, Difference()), dict.fromkeys(SPLITS, Difference()), Difference())


def _sum(ours: Differences, theirs: Differences) -> Differences:
    return Differences(
        missing={split: each.plus(theirs.missing[split]) for split, each in ours.missing.items()},
        extra={split: each.plus(theirs.extra[split]) for split, each in ours.extra.items()},
        in_both_splits=ours.in_both_splits.plus(theirs.in_both_splits),
    )


def _read_bucket(folder: Store, name: str) -> Array:
    """Its records as COUNTED, in memory that does not grow with how often a document is repeated."""
    records = np.empty(0, COUNTED)
    for chunk in read_blocks(folder, name, RECORD):
        counted = np.ones(len(chunk), COUNTED)
        counted[list(RECORD.names or ())] = chunk
        records = np.concatenate([_folded(records), counted]) if len(records) else counted
    return records


def _folded(records: Array) -> Array:
    """One record for each document and side."""
    records, groups = group_equal(records[np.argsort(records["number"])])
    _, firsts, places = np.unique(groups * len(Side) + records["side"], return_index=True, return_inverse=True)
    folded = records[firsts]
    folded["times"] = np.bincount(places, records["times"])
    return folded


def _compare_bucket(folder: Store, name: str, advance: Advance) -> Differences:
    records, groups = group_equal(_read_bucket(folder, name))
    times = np.zeros((groups[-1] + 1, len(Side)), np.int64)
    np.add.at(times.reshape(-1), groups * len(Side) + records["side"], records["times"])

    def difference(side: Side, excess: Array) -> Difference:
        """`excess` has a count for each group of equal documents."""
        rows = np.flatnonzero((excess[groups] > 0) & (records["side"] == side))
        if not len(rows):
            return Difference()
        first = rows[records["number"][rows].argmin()]
        example = Example(int(records["number"][first]), tuple(times[groups[first]].tolist()))
        return Difference(int(excess[excess > 0].sum()), example)

    sides = {"train": (Side.CORPUS_TRAIN, Side.FILES_TRAIN), "val": (Side.CORPUS_VAL, Side.FILES_VAL)}
    lacking = {split: times[:, corpus] - times[:, files] for split, (corpus, files) in sides.items()}
    is_leaked = (times[:, Side.FILES_VAL] > 0) & (times[:, Side.CUT] == 0)
    return Differences(
        missing={split: difference(corpus, lacking[split]) for split, (corpus, _) in sides.items()},
        extra={split: difference(files, -lacking[split]) for split, (_, files) in sides.items()},
        in_both_splits=difference(Side.FILES_TRAIN, times[:, Side.FILES_TRAIN] * is_leaked),
    )
