"""Parquet and Arrow files. No column but the text is read."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import TokenmillError
from ...kernels.ragged import Ragged
from .. import records
from ..files import InputFile, inspect_file
from ..filesystem import open_file
from ..records import Record
from ..spec import Reading
from .columns import checked_records, column_texts, find_column

MAX_BATCH_ROWS = 16384
_MESSAGE_MARK = b"\xff" * 4  # streams from before Arrow 0.15 have none
_END_MARK = _MESSAGE_MARK + bytes(4)
_SCAN_BYTES = 1 << 20


@contextlib.contextmanager
def _opened(file: InputFile) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(file.open())
        if file.compression:  # both formats are read from the end
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            unpacked.seek(0)
            stream = unpacked
        try:
            yield stream
        except pa.ArrowNotImplementedError as error:
            raise TokenmillError(f"{file.path} uses what pyarrow cannot read ({error}). Write it again.") from None
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise TokenmillError(
                f"{file.path} is cut off, damaged or not {file.kind} ({cause}). Fetch it again."
            ) from None


def part_sizes(file: InputFile, column: str) -> list[int]:
    """The size of each part that can be read alone: row groups, or record batches. An Arrow stream has none."""
    with _opened(file) as stream:
        if file.kind == "parquet":
            parquet = pq.ParquetFile(stream)
            return _text_bytes(parquet, find_column(parquet.schema_arrow, column, file.path))
        count = pa.ipc.open_file(stream).num_record_batches if _is_arrow_file(stream) else 0
        return [file.size // count for _ in range(count)]


class RowGroup(NamedTuple):
    rows: int
    size: int  # of its text column


def row_groups_of(path: str, column: str) -> list[RowGroup]:
    """For a Parquet file that something else will read."""
    file = inspect_file(path, Reading(file_type="parquet"))
    with _opened(file) as stream:
        parquet = pq.ParquetFile(stream)
        _refuse_joined_parquet(file, stream, parquet.metadata)
        sizes = _text_bytes(parquet, find_column(parquet.schema_arrow, column, path))
        return [RowGroup(parquet.metadata.row_group(group).num_rows, size) for group, size in enumerate(sizes)]


def _text_bytes(parquet: pq.ParquetFile, path: list[str]) -> list[int]:
    """The size of the text column in each row group."""
    leaf = [parquet.schema.column(i).path for i in range(len(parquet.schema))].index(".".join(path))
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    return [group.column(leaf).total_uncompressed_size for group in groups]


def read_parquet(file: InputFile, reading: Reading, start: int, end: int | None) -> Iterator[Record]:
    """The records of the row groups from `start` to `end`."""
    with _opened(file) as stream:
        parquet = pq.ParquetFile(
            stream, buffer_size=records.BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        if start == 0:
            _refuse_joined_parquet(file, stream, parquet.metadata)
        path = find_column(parquet.schema_arrow, reading.text_column, file.path)
        first_row = sum(parquet.metadata.row_group(group).num_rows for group in range(start))
        texts = _row_groups(parquet, path, start, end)
        yield from checked_records(texts, file.path, first_row, reading.encoding_errors)


def _row_groups(parquet: pq.ParquetFile, path: list[str], start: int, end: int | None) -> Iterator[Ragged]:
    sizes = _text_bytes(parquet, path)
    for group in range(len(sizes))[start:end]:
        rows_left = parquet.metadata.row_group(group).num_rows
        batch_rows = min(max(records.BATCH_BYTES * rows_left // max(sizes[group], 1), 1), MAX_BATCH_ROWS)
        batches = parquet.iter_batches(batch_rows, row_groups=[group], columns=[".".join(path)], use_threads=False)
        for texts in column_texts(batches, path):
            rows_left -= len(texts)
            yield texts
        if rows_left:
            raise pa.ArrowInvalid(f"row group {group + 1} does not hold the number of rows that it states")


def _refuse_joined_parquet(file: InputFile, stream: IO[bytes], metadata: pq.FileMetaData) -> None:
    footer_start = stream.seek(0, io.SEEK_END) - metadata.serialized_size
    _refuse_joined(file, stream, b"PAR1", _data_end(metadata), footer_start)


def _data_end(metadata: pq.FileMetaData) -> int:
    """Where the last row group ends, by the footer."""
    if not metadata.num_row_groups:
        return 0
    group = metadata.row_group(metadata.num_row_groups - 1)
    chunks = map(group.column, range(group.num_columns))
    return max(
        ((chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size for chunk in chunks),
        default=0,
    )


def _refuse_joined(file: InputFile, stream: IO[bytes], magic: bytes, start: int, end: int) -> None:
    """Of files joined by `cat`, pyarrow reads the first by the last one's footer. The seam lies after what it reads."""
    for at in range(start, end, _SCAN_BYTES):
        stream.seek(at)
        if magic + magic in stream.read(min(_SCAN_BYTES + 2 * len(magic), end - at)):
            raise TokenmillError(f"{file.path} is several {file.kind} files joined end to end. Pass them apart.")


def read_arrow(file: InputFile, reading: Reading, start: int, end: int | None) -> Iterator[Record]:
    """The records of an Arrow stream, or of an Arrow file's batches from `start` to `end`."""
    with _opened(file) as stream:
        if _is_arrow_file(stream):
            texts = _file_batches(file, stream, reading.text_column, start, end)
        else:
            texts = _stream_batches(file, stream, reading.text_column)
        where = f"{file.path}, from batch {start + 1:,}" if start else file.path
        yield from checked_records(texts, where, 0, reading.encoding_errors)


def require_end_mark(path: str, head: bytes, size: int) -> None:
    """For a file that something else will read, and that may be an Arrow stream."""
    if head.startswith(_MESSAGE_MARK):
        with open_file(path) as file:
            file.seek(max(size - len(_END_MARK), 0))
            if file.read() != _END_MARK:
                raise TokenmillError(f"{path} is cut off (the stream has no end mark). Fetch or save it again.")


def _is_arrow_file(stream: IO[bytes]) -> bool:
    magic = stream.read(6)
    stream.seek(0)
    return magic == b"ARROW1"


def _only(schema: pa.Schema, path: list[str]) -> pa.ipc.IpcReadOptions:
    return pa.ipc.IpcReadOptions(included_fields=[schema.names.index(path[0])], use_threads=False)


def _file_batches(file: InputFile, stream: IO[bytes], column: str, start: int, end: int | None) -> Iterator[Ragged]:
    schema = pa.ipc.open_file(stream).schema
    path = find_column(schema, column, file.path)
    reader = pa.ipc.open_file(stream, options=_only(schema, path))
    yield from column_texts(map(reader.get_batch, range(reader.num_record_batches)[start:end]), path)
    if end in (None, reader.num_record_batches):
        data_end = stream.tell()
        _refuse_joined(file, stream, b"ARROW1", data_end, stream.seek(0, io.SEEK_END))


def _stream_batches(file: InputFile, stream: IO[bytes], column: str) -> Iterator[Ragged]:
    """Every stream in the file. pyarrow takes a file that is cut off between two batches for a whole one."""
    start = 0
    while first_bytes := stream.read(len(_MESSAGE_MARK)):
        end_mark = _END_MARK if first_bytes == _MESSAGE_MARK else bytes(4)
        stream.seek(start)
        schema = pa.ipc.open_stream(stream).schema
        path = find_column(schema, column, file.path)
        stream.seek(start)
        reader = pa.ipc.open_stream(stream, options=_only(schema, path))
        batch_end = stream.tell()
        for batch in reader:
            batch_end = stream.tell()
            yield from column_texts([batch], path)
        start = stream.tell()
        stream.seek(max(start - len(end_mark), batch_end))
        if stream.read(start - stream.tell()) != end_mark:
            raise pa.ArrowInvalid("the stream has no end mark")
