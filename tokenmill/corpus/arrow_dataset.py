"""A `datasets.Dataset` that was passed as `dataset=`: read in ranges of rows, where it lies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import xxhash
from datasets.table import MemoryMappedTable

from ..kernels.ragged import Ragged
from .filesystem import Stamp, stamp_file
from .pieces import Piece
from .python_data import NAME
from .readers.columns import TextsPiece, checked_records, column_texts, find_column
from .records import Record
from .spec import Reading

BATCH_ROWS = 1000


def row_ranges(rows: int, size: int, piece_bytes: int) -> list[range]:
    """Cut `rows` rows of `size` bytes in all into ranges of about `piece_bytes`."""
    step = max(rows * piece_bytes // max(size, 1), 1)
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def texts_in(dataset: Any, path: list[str], rows: range) -> Iterator[Ragged]:
    """The texts in some rows of a dataset that has the Arrow format."""
    for start in rows[::BATCH_ROWS]:
        table = dataset[start : min(start + BATCH_ROWS, rows.stop)]
        if table.column(0).num_chunks > 2:  # a filter or a shuffle gives a chunk for each row
            table = table.combine_chunks()
        yield from column_texts([table], path)


@dataclass(frozen=True)
class RowsPiece:
    dataset: Any
    path: list[str]
    rows: range
    size: int
    size_is_of_text: bool = True

    def read(self, reading: Reading) -> Iterator[Record]:
        texts = texts_in(self.dataset, self.path, self.rows)
        return checked_records(texts, NAME, self.rows.start, reading.encoding_errors)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets these rows' texts alone. It needs neither the dataset nor its files."""
        texts = tuple(texts_in(self.dataset, self.path, self.rows))
        return TextsPiece, (texts, NAME, self.rows.start, self.size)


class GivenDataset:
    """The text column of a user's dataset, with its filter, selection or shuffle, and without its format."""

    def __init__(self, dataset: Any, reading: Reading) -> None:
        self._path = find_column(dataset.data.schema, reading.text_column, NAME)
        self._dataset = dataset.with_format("arrow").select_columns(self._path[0])
        stored = self._dataset.data
        self.size = stored.nbytes * len(dataset) // max(stored.num_rows, 1)
        self.stamps: list[Stamp] = []
        # The library's own fingerprint is not enough: a `map` that is run again keeps it, whatever comes out.
        if _is_on_disk(dataset.data):
            self.stamps = [stamp_file(path)[0] for path in dict.fromkeys(_files_of(dataset.data))]
            contents = dataset._fingerprint
        else:
            contents = _hash_texts(column_texts([stored.table], self._path))
        self.identity = [NAME, contents, _hash_indices(dataset._indices)]

    def cut(self, piece_bytes: int) -> list[Piece]:
        total = len(self._dataset)
        ranges = row_ranges(total, self.size, piece_bytes)
        return [RowsPiece(self._dataset, self._path, rows, self.size * len(rows) // total) for rows in ranges]


def _blocks(table: Any) -> list[Any]:
    """A concatenated table is a grid of others."""
    return [block for row in getattr(table, "blocks", [[table]]) for block in row]


def _is_on_disk(table: Any) -> bool:
    return all(isinstance(block, MemoryMappedTable) for block in _blocks(table))


def _files_of(table: Any) -> list[str]:
    return [block.path for block in _blocks(table)]


def _hash_texts(parts: Iterator[Ragged]) -> str:
    values = xxhash.xxh3_128()
    lengths = xxhash.xxh3_128()
    for texts in parts:
        values.update(texts.values.data)
        lengths.update(texts.lengths.data)
    return values.hexdigest() + lengths.hexdigest()


def _hash_indices(indices: Any) -> str | None:
    """Of the rows that a filter, a selection or a shuffle has chosen."""
    if indices is None:
        return None
    digest = xxhash.xxh3_128()
    for chunk in indices.column(0).chunks:
        digest.update(chunk.cast(pa.int64()).to_numpy().data)
    return digest.hexdigest()
