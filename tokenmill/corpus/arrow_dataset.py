"""Plan a `datasets.Dataset`, which is read in ranges of rows where it lies."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import xxhash
from datasets.table import MemoryMappedTable

from .batch import Batch
from .builder import BatchBuilder
from .chunks import Chunk, ChunkBytes
from .input_file import Stamp, stamp_file
from .inputs import Input
from .readers.tables import TableReader
from .source import Reading

BATCH_ROWS = 1000


@dataclass(frozen=True, kw_only=True)
class RowsChunk(Chunk):
    """This is consecutive rows of a dataset."""

    data: Any  # the dataset, in the Arrow format; or in another process, these rows alone as an Arrow stream
    rows: range
    where: str  # for messages

    def fill(self, out: BatchBuilder) -> Iterator[Batch]:
        tables: Any = pa.ipc.open_stream(self.data) if isinstance(self.data, bytes) else _tables(self.data, self.rows)
        schema = tables.schema if isinstance(self.data, bytes) else self.data.data.schema
        return TableReader(schema, self.reading, self.where).read(tables, out, self.rows.start)

    def place(self, file: int, line: int) -> str:
        return f"{self.where}, row {line:,}"

    def __getstate__(self) -> dict[str, Any]:
        """Another process needs neither the dataset nor its files."""
        if isinstance(self.data, bytes):
            return vars(self)
        stream = io.BytesIO()
        _serialize(_tables(self.data, self.rows), self.data.data.schema, stream)
        return vars(self) | {"data": stream.getvalue()}


def _tables(dataset: Any, rows: range) -> Iterator[pa.Table]:
    """Yield some rows of a dataset that has the Arrow format."""
    for start in rows[::BATCH_ROWS]:
        table = dataset[start : min(start + BATCH_ROWS, rows.stop)]
        is_scattered = table.column(0).num_chunks > 2  # a filter or a shuffle gives a chunk for each row
        yield table.combine_chunks() if is_scattered else table


def _serialize(tables: Iterable[pa.Table], schema: pa.Schema, sink: Any) -> None:
    """Write tables as an Arrow stream. Of a slice, this writes only its own rows, where pickle would write all."""
    with pa.ipc.new_stream(sink, schema) as writer:
        for table in tables:
            writer.write_table(table)


def plan_rows(
    dataset: Any, reading: Reading, chunk_bytes: ChunkBytes, where: str, stamps: list[Stamp], identity: Any
) -> Input:
    """Cut a dataset into ranges of rows. `where` is for messages, and is its documents' origin."""
    dataset = _needed_columns(dataset, reading, where)
    total = len(dataset)
    size = dataset.data.nbytes * total // max(dataset.data.num_rows, 1)
    step = max(total * chunk_bytes(size) // max(size, 1), 1)
    ranges = (range(start, min(start + step, total)) for start in range(0, total, step))
    chunks = [
        RowsChunk(reading=reading, size=size * len(rows) // total, data=dataset, rows=rows, where=where)
        for rows in ranges
    ]
    return Input(chunks, size, stamps, remote=identity, file_names=[where])


def plan_given_dataset(dataset: Any, reading: Reading, chunk_bytes: ChunkBytes, where: str) -> Input:
    """Plan a user's dataset with its filter, selection or shuffle, and without its format."""
    stamps = []
    # The library's own fingerprint is not enough: a `map` that is run again keeps it, whatever comes out.
    blocks = [block for row in getattr(dataset.data, "blocks", [[dataset.data]]) for block in row]
    if all(isinstance(block, MemoryMappedTable) for block in blocks):
        stamps = [stamp_file(os.path.abspath(path))[0] for path in dict.fromkeys(block.path for block in blocks)]
        contents = dataset._fingerprint
    else:
        contents = _hash_table(_needed_columns(dataset, reading, where).data.table)
    return plan_rows(dataset, reading, chunk_bytes, where, stamps, [where, contents, _hash_indices(dataset._indices)])


def _needed_columns(dataset: Any, reading: Reading, where: str) -> Any:
    return dataset.with_format("arrow").select_columns(TableReader(dataset.data.schema, reading, where).column_names)


class _HashingSink(io.RawIOBase):
    """Hashes what is written to it."""

    def __init__(self) -> None:
        self.digest = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return len(data)


def _hash_table(table: pa.Table) -> str:
    sink = _HashingSink()
    _serialize([table], table.schema, sink)
    return sink.digest.hexdigest()


def _hash_indices(indices: Any) -> str | None:
    """Hash the rows that a filter, a selection or a shuffle has chosen."""
    if indices is None:
        return None
    digest = xxhash.xxh3_128()
    for chunk in indices.column(0).chunks:
        digest.update(chunk.cast(pa.int64()).to_numpy().data)
    return digest.hexdigest()
