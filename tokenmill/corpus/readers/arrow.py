"""Parquet and Arrow files, and the text column of any Arrow table. No other column is read."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import TokenmillError
from ...kernels.ragged import Ragged
from .. import records
from ..files import InputFile
from ..records import BadRecord, Record, match_path, no_such_field, only_utf8, too_large
from ..streams import open_bytes

MAX_BATCH_ROWS = 16384
_TEXT_TYPES = {"string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null"}


def find_column(schema: pa.Schema, wanted: str, where: str) -> list[str]:
    """The names that lead to the text column: ["meta", "body"]."""
    path, rest, fields = [], wanted, list(schema)
    while rest:
        step = match_path(rest, [field.name for field in fields])
        if step is None:
            names = [inner.name for field in schema for inner in field.flatten()]
            raise TokenmillError("{}: {}. {}.".format(where, *no_such_field(wanted, names, "column")))
        name, rest = step
        path.append(name)
        kind = next(field.type for field in fields if field.name == name)
        fields = list(kind) if pa.types.is_struct(kind) else []
    if str(kind.value_type if pa.types.is_dictionary(kind) else kind) not in _TEXT_TYPES:
        raise TokenmillError(
            f'{where}: "{wanted}" holds {str(kind)[:60]}, not text. Pass --text_column with a column of text. '
            "If load_dataset guessed this type for a JSON or CSV file, pass the file as --train_file."
        )
    return path


def column_records(batches: Iterable[Any], path: list[str], where: str, row: int = 0) -> Iterator[Record]:
    """The column at `path` of Arrow tables or record batches, the first of which starts at `row`."""
    for batch in batches:
        column = batch.column(path[0])
        for array in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            for name in path[1:]:
                array = array.flatten()[array.type.get_field_index(name)]
            texts = _as_ragged(array)
            if texts.lengths.max(initial=0) > records.MAX_DOCUMENT_BYTES:
                raise too_large(f"{where}, row {row + int(texts.lengths.argmax()) + 1:,}")

            def bad_row(index: int, first: int = row) -> BadRecord:
                return BadRecord(lambda: f"{where}, row {first + index + 1:,}", "not valid UTF-8")

            yield from only_utf8(texts, bad_row)
            row += len(texts)


def _as_ragged(array: pa.Array) -> Ragged:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if str(array.type) not in ("string", "large_string", "binary", "large_binary"):
        array = array.cast(pa.large_binary())
    if array.null_count:
        array = array.fill_null("")
    if not len(array):
        return Ragged.from_bytes([])
    _, offset_buffer, data = array.buffers()
    width = np.dtype(np.int64 if str(array.type).startswith("large") else np.int32)
    offsets = np.frombuffer(offset_buffer, width, len(array) + 1, array.offset * width.itemsize).astype(np.int64)
    values = np.frombuffer(data or b"", np.uint8)
    # Arrow trusts a file's offsets, and the kernels trust ours.
    if offsets[0] < 0 or offsets[-1] > len(values) or (np.diff(offsets) < 0).any():
        raise pa.ArrowInvalid("string offsets lie outside their buffer")
    return Ragged(values[offsets[0] : offsets[-1]], offsets - offsets[0])


@contextlib.contextmanager
def _opened(file: InputFile) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(open_bytes(file.path, file.compression))
        if file.compression:  # both formats are read from the end
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            unpacked.seek(0)
        try:
            yield unpacked if file.compression else stack.enter_context(pa.OSFile(file.path))
        except (pa.ArrowException, OSError) as error:
            cause = str(error).strip().splitlines()[0].rstrip(".")
            raise TokenmillError(
                f"{file.path} is cut off, damaged or not {file.kind} ({cause}). Fetch it again."
            ) from None


def _text_bytes(parquet: pq.ParquetFile, path: list[str]) -> list[int]:
    """The size of the text column in each row group."""
    leaf = [parquet.schema.column(i).path for i in range(len(parquet.schema))].index(".".join(path))
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    return [group.column(leaf).total_uncompressed_size for group in groups]


def part_sizes(file: InputFile, column: str) -> list[int]:
    """The size of each part that can be read alone: row groups, or record batches. An Arrow stream has none."""
    with _opened(file) as stream:
        if file.kind == "parquet":
            parquet = pq.ParquetFile(stream)
            return _text_bytes(parquet, find_column(parquet.schema_arrow, column, file.path))
        count = pa.ipc.open_file(stream).num_record_batches if _is_arrow_file(stream) else 0
        return [file.stamp.size // count for _ in range(count)]


def read_parquet(file: InputFile, column: str, start: int, end: int | None) -> Iterator[Record]:
    with _opened(file) as stream:
        parquet = pq.ParquetFile(stream, buffer_size=records.BATCH_BYTES, pre_buffer=False)
        path = find_column(parquet.schema_arrow, column, file.path)
        row = sum(parquet.metadata.row_group(group).num_rows for group in range(start))
        for group, size in list(enumerate(_text_bytes(parquet, path)))[start:end]:
            rows = parquet.metadata.row_group(group).num_rows
            batch_rows = min(max(records.BATCH_BYTES * rows // max(size, 1), 1), MAX_BATCH_ROWS)
            batches = parquet.iter_batches(batch_rows, [group], [".".join(path)], use_threads=False)
            yield from column_records(batches, path, file.path, row)
            row += rows


def read_arrow(file: InputFile, column: str, start: int, end: int | None) -> Iterator[Record]:
    with _opened(file) as stream:
        open_reader = pa.ipc.open_file if _is_arrow_file(stream) else pa.ipc.open_stream
        schema = open_reader(stream).schema
        path = find_column(schema, column, file.path)
        stream.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=[schema.names.index(path[0])], use_threads=False)
        batches = reader = open_reader(stream, options=options)
        if open_reader is pa.ipc.open_file:
            batches = map(reader.get_batch, range(reader.num_record_batches)[start:end])
        yield from column_records(batches, path, f"{file.path}, from batch {start + 1:,}" if start else file.path)


def _is_arrow_file(stream: Any) -> bool:
    magic = stream.read(6)
    stream.seek(0)
    return bool(magic == b"ARROW1")
