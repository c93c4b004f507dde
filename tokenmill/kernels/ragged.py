"""Documents, words and token ids all travel as rows of different lengths in one array."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .intrinsics import copy
from .jit import is_small_work, kernel

Array = NDArray[Any]
LONG_ROW_BYTES = 1 << 10


def offsets_of(lengths: Array) -> Array:
    """Return where rows of these lengths start, and the last ends: [2, 0, 3] -> [0, 2, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def read_only(array: Array) -> Array:
    """Return a read-only view. Text is always passed so, or numba would compile each kernel twice."""
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row i is `values[offsets[i] : offsets[i + 1]]`, as in an Arrow string array.

    `offsets` is int64, starts at 0 and ends at `len(values)`.
    """

    values: Array
    offsets: Array

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", read_only(self.values))

    @classmethod
    def from_bytes(cls, rows: Sequence[bytes]) -> "Ragged":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.frombuffer(b"".join(rows), np.uint8), offsets_of(lengths))

    @classmethod
    def from_ranges(cls, values: Array, starts: Array, lengths: Array) -> "Ragged":
        """Copy each `values[starts[i] : starts[i] + lengths[i]]` into row i."""
        offsets = offsets_of(lengths)
        gathered = np.empty(offsets[-1], values.dtype)
        copy_ranges(values, starts, lengths, gathered, offsets[:-1])
        return cls(gathered, offsets)

    @classmethod
    def join(cls, parts: Sequence["Ragged"]) -> "Ragged":
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.values for part in parts]), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Array:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def rows(self, start: int, stop: int) -> "Ragged":
        """Return consecutive rows, without a copy."""
        offsets = self.offsets[start : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def batches(self, size: int) -> Iterator["Ragged"]:
        """Yield consecutive rows, at most `size` values at a time; a longer row comes alone."""
        start = 0
        while start < len(self):
            stop = max(int(self.offsets.searchsorted(self.offsets[start] + size, "right")) - 1, start + 1)
            yield self.rows(start, stop)
            start = stop

    def take(self, rows: Array) -> "Ragged":
        """Return the rows that an array of indices, or a boolean mask, selects."""
        if rows.dtype == bool and rows.all():
            return self
        starts = self.offsets[:-1][rows]
        return Ragged.from_ranges(self.values, starts, self.offsets[1:][rows] - starts)

    def to_bytes(self) -> list[bytes]:
        data = self.values.tobytes()
        return [data[start:end] for start, end in pairwise((self.offsets * self.values.itemsize).tolist())]

    def buffers(self) -> Sequence[bytes | memoryview]:
        """Return each row's bytes, to be read at once. Long rows are not copied; for short ones, that costs less."""
        if self.values.nbytes < LONG_ROW_BYTES * len(self):
            return self.to_bytes()
        data = self.values.view(np.uint8).data
        return [data[start:end] for start, end in pairwise((self.offsets * self.values.itemsize).tolist())]

    def to_strings(self) -> list[str]:
        return [row.decode() for row in self.to_bytes()]


def copy_ranges(source: Array, starts: Array, lengths: Array, target: Array, places: Array) -> None:
    """For each i, copy `lengths[i]` items from `source[starts[i]:]` to `target[places[i]:]`."""
    if is_small_work(_copy_ranges, 4 * len(starts)):
        for start, length, place in zip(starts.tolist(), lengths.tolist(), places.tolist(), strict=False):
            target[place : place + length] = source[start : start + length]
        return
    in_bytes = [np.multiply(counts, source.itemsize, dtype=np.int64) for counts in (starts, lengths, places)]
    _copy_ranges(read_only(source.view(np.uint8)), target.view(np.uint8), *in_bytes)


@kernel
def _copy_ranges(source: Array, target: Array, starts: Array, lengths: Array, places: Array) -> None:
    for i in range(len(starts)):
        if lengths[i]:
            copy(target, places[i], source, starts[i], lengths[i])
