"""A `datasets.Dataset`, read in ranges of rows, where it lies."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import xxhash
from datasets.table import MemoryMappedTable

from .filesystem import Stamp, stamp_file
from .pieces import Piece
from .plannable import Plannable
from .python_data import FILE_NAME, NAME
from .readers.tables import TablePiece, TableReader, serialize
from .records import Record
from .spec import Reading

BATCH_ROWS = 1000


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
    where: str
    size_is_of_text = True
    file_number = 0
    counts_from_its_start = False

    def read(self, reading: Reading) -> Iterator[Record]:
        table = TableReader(self.dataset.data.schema, reading, self.where)
        return table.records(tables_in(self.dataset, self.rows), self.rows.start)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets these rows alone. It needs neither the dataset nor its files."""
        stream = io.BytesIO()
        serialize(tables_in(self.dataset, self.rows), self.dataset.data.schema, stream)
        return TablePiece, (stream.getvalue(), self.where, self.rows.start, self.size)


def in_ranges(dataset: Any, reading: Reading, where: str, stamps: list[Stamp], identity: Any) -> Plannable:
    """`where` is for messages, and is its documents' origin."""
    dataset = _needed_columns(dataset, reading, where)
    total = len(dataset)
    size = dataset.data.nbytes * total // max(dataset.data.num_rows, 1)

    def cut(piece_bytes: int) -> list[Piece]:
        step = max(total * piece_bytes // max(size, 1), 1)
        ranges = (range(start, min(start + step, total)) for start in range(0, total, step))
        return [RowsPiece(dataset, rows, size * len(rows) // total, where) for rows in ranges]

    return Plannable(size=size, cut=cut, stamps=stamps, identity=identity, file_names=[where])


def given_dataset(dataset: Any, reading: Reading) -> Plannable:
    """A user's, with its filter, selection or shuffle, and without its format."""
    stamps = []
    # The library's own fingerprint is not enough: a `map` that is run again keeps it, whatever comes out.
    if _is_on_disk(dataset.data):
        stamps = [stamp_file(path)[0] for path in dict.fromkeys(_files_of(dataset.data))]
        contents = dataset._fingerprint
    else:
        contents = _hash_table(_needed_columns(dataset, reading, NAME).data.table)
    identity = [NAME, contents, _hash_indices(dataset._indices)]
    return replace(in_ranges(dataset, reading, NAME, stamps, identity), file_names=[FILE_NAME])


def _needed_columns(dataset: Any, reading: Reading, where: str) -> Any:
    return dataset.with_format("arrow").select_columns(TableReader(dataset.data.schema, reading, where).column_names)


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
