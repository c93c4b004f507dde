"""A `datasets.Dataset` that was passed as `dataset=`: read in ranges of rows, where it lies."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import xxhash
from datasets.table import MemoryMappedTable

from .filesystem import Stamp, stamp_file
from .pieces import Piece
from .python_data import FILE_NAME, NAME
from .readers.tables import TablePiece, TableReader, serialize
from .records import Record
from .spec import Reading

BATCH_ROWS = 1000


def row_ranges(rows: int, size: int, piece_bytes: int) -> list[range]:
    """Cut `rows` rows of `size` bytes in all into ranges of about `piece_bytes`."""
    step = max(rows * piece_bytes // max(size, 1), 1)
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def tables_in(dataset: Any, rows: range) -> Iterator[pa.Table]:
    """Some rows of a dataset that has the Arrow format."""
    for start in rows[::BATCH_ROWS]:
        table = dataset[start : min(start + BATCH_ROWS, rows.stop)]
        is_scattered = table.column(0).num_chunks > 2  # a filter or a shuffle gives a chunk for each row
        yield table.combine_chunks() if is_scattered else table


@dataclass(frozen=True)
class RowsPiece:
    dataset: Any
    rows: range
    size: int
    size_is_of_text = True
    file_number = 0
    counts_from_its_start = False

    def read(self, reading: Reading) -> Iterator[Record]:
        table = TableReader(self.dataset.data.schema, reading, NAME)
        return table.records(tables_in(self.dataset, self.rows), self.rows.start)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets these rows alone. It needs neither the dataset nor its files."""
        stream = io.BytesIO()
        serialize(tables_in(self.dataset, self.rows), self.dataset.data.schema, stream)
        return TablePiece, (stream.getvalue(), NAME, self.rows.start, self.size)


class GivenDataset:
    """The needed columns of a user's dataset, with its filter, selection or shuffle, and without its format."""

    def __init__(self, dataset: Any, reading: Reading) -> None:
        columns = TableReader(dataset.data.schema, reading, NAME).column_names
        self._dataset = dataset.with_format("arrow").select_columns(columns)
        stored = self._dataset.data
        self.size = stored.nbytes * len(dataset) // max(stored.num_rows, 1)
        self.file_names = [FILE_NAME]
        self.stamps: list[Stamp] = []
        # The library's own fingerprint is not enough: a `map` that is run again keeps it, whatever comes out.
        if _is_on_disk(dataset.data):
            self.stamps = [stamp_file(path)[0] for path in dict.fromkeys(_files_of(dataset.data))]
            contents = dataset._fingerprint
        else:
            contents = _hash_table(stored.table)
        self.identity = [NAME, contents, _hash_indices(dataset._indices)]

    def cut(self, piece_bytes: int) -> list[Piece]:
        total = len(self._dataset)
        ranges = row_ranges(total, self.size, piece_bytes)
        return [RowsPiece(self._dataset, rows, self.size * len(rows) // total) for rows in ranges]


def _blocks(table: Any) -> list[Any]:
    """A concatenated table is a grid of others."""
    return [block for row in getattr(table, "blocks", [[table]]) for block in row]


def _is_on_disk(table: Any) -> bool:
    return all(isinstance(block, MemoryMappedTable) for block in _blocks(table))


def _files_of(table: Any) -> list[str]:
    return [block.path for block in _blocks(table)]


class _HashingSink(io.RawIOBase):
    def __init__(self) -> None:
        self.digest = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return len(data)


def _hash_table(table: pa.Table) -> str:
    sink = _HashingSink()
    serialize([table], table.schema, sink)
    return sink.digest.hexdigest()


def _hash_indices(indices: Any) -> str | None:
    """Of the rows that a filter, a selection or a shuffle has chosen."""
    if indices is None:
        return None
    digest = xxhash.xxh3_128()
    for chunk in indices.column(0).chunks:
        digest.update(chunk.cast(pa.int64()).to_numpy().data)
    return digest.hexdigest()
