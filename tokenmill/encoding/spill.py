"""Batches on disk, as Arrow files in a folder that all workers see.

Whoever reads one back gets its small columns at once, and its ids only by `load`. So the driver can select
documents and cut shards for a corpus whose ids it never reads.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..corpus.batch import Batch
from ..kernels.ragged import Array, Ragged


@dataclass(frozen=True)
class Spilled:
    """Stands in a batch for a `Ragged` column that is still on disk. It is small, and can go to another machine."""

    path: Path
    batch_number: int
    stored_rows: Array  # ascending
    lengths: Array
    itemsize: int

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, rows: Array | slice) -> "Spilled":
        return replace(self, stored_rows=self.stored_rows[rows], lengths=self.lengths[rows])

    def rows(self, start: int, stop: int) -> "Spilled":
        return self.take(slice(start, stop))


def write_batches(file: IO[bytes], batches: Iterable[Batch]) -> None:
    import pyarrow as pa

    writer = None
    for batch in batches:
        table = batch.to_arrow()
        writer = writer or pa.ipc.new_file(file, table.schema)
        writer.write_batch(table)
    if writer:
        writer.close()


def map_batches(path: Path, numbers: Iterable[int]) -> Iterator[Batch]:
    """Some of a file's batches, memory-mapped."""
    import pyarrow as pa

    with pa.memory_map(str(path)) as file:
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        for number in numbers:
            yield Batch.from_arrow(reader.get_batch(number))


def read_spilled(path: Path, number: int) -> Batch:
    """One of a file's batches, with its ragged columns left on disk."""

    def detached(column: Array | Ragged) -> Array | Spilled:
        if not isinstance(column, Ragged):
            return column.copy()
        rows = np.arange(len(column), dtype=np.uint32)
        return Spilled(path, number, rows, column.lengths, column.values.itemsize)

    (batch,) = map_batches(path, [number])
    return Batch({name: detached(column) for name, column in batch.columns.items()})


def load(batch: Batch) -> Batch:
    """The batch with every column in memory."""
    return batch.with_columns(**{name: _load(name, column) for name, column in batch.columns.items()})


def _load(name: str, column: Any) -> Array | Ragged:
    if not isinstance(column, Spilled):
        return column
    (stored,) = map_batches(column.path, [column.batch_number])
    rows = column.stored_rows
    if len(rows) and rows[-1] - rows[0] + 1 == len(rows):
        return stored[name].rows(int(rows[0]), int(rows[-1]) + 1)
    return stored[name].take(rows)


def ids_bytes(batch: Batch) -> int:
    """The size of a batch's ids, whether they are in memory or not."""
    ids = batch["ids"]
    return int(ids.lengths.sum()) * ids.itemsize if isinstance(ids, Spilled) else ids.values.nbytes
