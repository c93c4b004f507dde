"""Batches are spilled to a file that all workers see, laid out so that a store can serve them in few requests.

First come the ids and masks of all batches, and then their *heads*, which hold all other columns. Whoever reads a
batch back gets its head at once, and its ids only by `load`. So the driver can select documents and cut shards for
a corpus whose ids it never reads.
"""

import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import msgspec
import numpy as np

from ..corpus.batch import Batch
from ..kernels.ragged import Array, Ragged, offsets_of
from ..storage.store import Store

LARGE_COLUMNS = ("ids", "mask")
HEADS_AT_ONCE = 32
HELD_HEAD_BYTES = 1 << 24
ALIGNMENT = 8
Edges = Sequence[int]  # where each head starts in the file, and where the last one ends


class _Column(msgspec.Struct, array_like=True):
    dtype: str
    values: bytes | int  # or where they start in the file
    lengths: bytes | None = None  # of a ragged column's rows, as uint32


@dataclass(frozen=True)
class Spilled:
    """This stands for a `Ragged` column that is still in its file. It is small, and can go to another machine."""

    folder: Store
    name: str
    dtype: np.dtype[Any]
    starts: Array  # of the rows in the file, in bytes; ascending
    lengths: Array

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, rows: Array | slice) -> "Spilled":
        return replace(self, starts=self.starts[rows], lengths=self.lengths[rows])

    def rows(self, start: int, stop: int) -> "Spilled":
        return self.take(slice(start, stop))

    @property
    def span(self) -> range:
        """The span is the file's bytes from the first row to the last."""
        if not len(self):
            return range(0)
        return range(self.starts[0], self.starts[-1] + self.lengths[-1] * self.dtype.itemsize)

    def within(self, data: memoryview) -> Ragged:
        """Return the column, from the `data` that the file holds at `span`."""
        values = np.frombuffer(data, self.dtype)
        offsets = offsets_of(self.lengths)
        if offsets[-1] == len(values):
            return Ragged(values, offsets)
        return Ragged.from_ranges(values, (self.starts - self.starts[0]) // self.dtype.itemsize, self.lengths)


def write_batches(file: IO[bytes], batches: Iterable[Batch]) -> list[int]:
    """Write the batches, and return the `Edges` by which `read_spilled` finds them."""
    sizes = []
    with tempfile.SpooledTemporaryFile(HELD_HEAD_BYTES) as heads:
        for batch in batches:
            head = {name: _write_column(file, name, column) for name, column in batch.columns.items()}
            sizes.append(heads.write(msgspec.msgpack.encode(head)))
        edges = list(itertools.accumulate(sizes, initial=file.tell()))
        heads.seek(0)
        shutil.copyfileobj(heads, file)
    return edges


def _write_column(file: IO[bytes], name: str, column: Array | Ragged) -> _Column:
    if not isinstance(column, Ragged):
        return _Column(column.dtype.str, column.tobytes())
    lengths = column.lengths.astype(np.uint32).tobytes()
    if name not in LARGE_COLUMNS:
        return _Column(column.values.dtype.str, column.values.tobytes(), lengths)
    start = file.tell()
    values = column.values
    file.write(values.data)
    file.write(bytes(-values.nbytes % ALIGNMENT))
    return _Column(values.dtype.str, start, lengths)


def read_spilled(folder: Store, name: str, edges: Edges) -> Iterator[Batch]:
    """Yield the batches whose heads lie between those edges, with their large columns left in the file."""
    for first in range(0, len(edges) - 1, HEADS_AT_ONCE):
        some = edges[first : first + HEADS_AT_ONCE + 1]
        heads = memoryview(folder.read_range(name, some[0], some[-1]))
        for start, end in itertools.pairwise(some):
            head = msgspec.msgpack.decode(heads[start - some[0] : end - some[0]], type=dict[str, _Column])
            yield Batch({key: _read_column(folder, name, column) for key, column in head.items()})


def _read_column(folder: Store, name: str, column: _Column) -> Array | Ragged | Spilled:
    dtype = np.dtype(column.dtype)
    lengths = np.frombuffer(column.lengths or b"", np.uint32).astype(np.int64)
    if isinstance(column.values, int):
        starts = column.values + dtype.itemsize * offsets_of(lengths)[:-1]
        return Spilled(folder, name, dtype, starts, lengths)
    values = np.frombuffer(column.values, dtype)
    return values.copy() if column.lengths is None else Ragged(values, offsets_of(lengths))


def load(batch: Batch) -> Batch:
    """Return the batch with every column in memory."""
    (loaded,) = load_neighbours([batch])
    return loaded


def load_neighbours(batches: list[Batch]) -> list[Batch]:
    """Load batches that lie side by side in one file, with one read."""
    spilled = [column for batch in batches for column in batch.columns.values() if isinstance(column, Spilled)]
    if not spilled:
        return batches
    spans = [column.span for column in spilled if len(column)] or [range(0)]
    start = min(span.start for span in spans)
    data = memoryview(spilled[0].folder.read_range(spilled[0].name, start, max(span.stop for span in spans)))

    def in_memory(column: Any) -> Array | Ragged:
        if not isinstance(column, Spilled):
            return column
        return column.within(data[column.span.start - start :][: len(column.span)])

    return [replace(batch, columns={key: in_memory(each) for key, each in batch.columns.items()}) for batch in batches]


def ids_bytes(batch: Batch) -> int:
    """Return the size of a batch's ids once they are in memory."""
    ids = batch["ids"]
    return int(ids.lengths.sum()) * ids.dtype.itemsize if isinstance(ids, Spilled) else ids.values.nbytes
