"""Parquet and Arrow files. Only the columns that are needed are read."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import TokenmillError
from .. import records
from ..files import InputFile
from ..filesystem import open_file
from ..filters import Condition
from ..records import LineCount, Record, RuledOut
from ..spec import Reading
from .tables import MAX_BATCH_ROWS, TableReader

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


def part_sizes(file: InputFile, reading: Reading) -> list[int]:
    """The size of each part that can be read alone: row groups, or record batches. An Arrow stream has none."""
    with _opened(file) as stream:
        if file.kind == "parquet":
            parquet = pq.ParquetFile(stream)
            table = TableReader(parquet.schema_arrow, reading, file.path)
            return [group.size for group in _row_groups(parquet, table, range(parquet.num_row_groups))]
        count = pa.ipc.open_file(stream).num_record_batches if _is_arrow_file(stream) else 0
        return [file.size // count for _ in range(count)]


class RowGroup(NamedTuple):
    rows: int
    size: int  # of its text
    is_ruled_out: bool  # its statistics show that `filters` keep none of its rows


class StoredGroup(NamedTuple):
    group: RowGroup
    first_row: int
    stored: range  # its bytes in the file
    needed: list[range]  # of those, what reading it takes


class ParquetLayout(NamedTuple):
    groups: list[StoredGroup]
    columns: list[str]  # the top-level ones that are needed
    footer_bytes: int


def layout_of(file: InputFile, reading: Reading) -> ParquetLayout:
    """For a Parquet file whose bytes must be fetched, or that something else will read."""
    with _opened(file) as stream:
        parquet = pq.ParquetFile(stream)
        _refuse_joined_parquet(file, stream, parquet.metadata)
        table = TableReader(parquet.schema_arrow, reading, file.path)
        prefixes = tuple(".".join(path) + "." for path in table.paths.values())
        leaves = [place for place, leaf in enumerate(parquet.schema) if f"{leaf.path}.".startswith(prefixes)]
        groups = []
        row = 0
        start = 0
        for number, group in enumerate(_row_groups(parquet, table, range(parquet.num_row_groups))):
            chunks = list(
                map(_stored_range, map(parquet.metadata.row_group(number).column, range(len(parquet.schema))))
            )
            start = max(min(chunk.start for chunk in chunks), start)  # an empty group may claim to be anywhere
            needed = [chunks[leaf] for leaf in leaves] if group.rows and not group.is_ruled_out else []
            groups.append(StoredGroup(group, row, range(start, max(chunk.stop for chunk in chunks)), needed))
            row += group.rows
        return ParquetLayout(groups, table.column_names, parquet.metadata.serialized_size)


def _stored_range(chunk: pq.ColumnChunkMetaData) -> range:
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return range(start, start + chunk.total_compressed_size)


def _row_groups(parquet: pq.ParquetFile, table: TableReader, numbers: range) -> Iterator[RowGroup]:
    places = {parquet.schema.column(place).path: place for place in range(len(parquet.schema))}
    leaves = {field: places.get(".".join(path)) for field, path in table.paths.items()}
    prefixes = tuple(".".join([*table.paths[field], ""]) for field in table.content_fields)
    content = [place for path, place in places.items() if f"{path}.".startswith(prefixes)]
    filters = table.extractor.filters
    for group in map(parquet.metadata.row_group, numbers):
        size = sum(group.column(leaf).total_uncompressed_size for leaf in content)
        may_pass = [all(_may_hold(each, group, leaves[each.field]) for each in conditions) for conditions in filters]
        is_ruled_out = bool(filters) and not any(may_pass)
        yield RowGroup(group.num_rows, 0 if is_ruled_out else size, is_ruled_out)


def _may_hold(condition: Condition, group: pq.RowGroupMetaData, leaf: int | None) -> bool:
    statistics = None if leaf is None else group.column(leaf).statistics
    if statistics is None or not statistics.has_min_max:
        return True
    try:
        return condition.may_hold_between(statistics.min, statistics.max)
    except ValueError:  # a bound of text may be cut inside a character
        return True


def read_parquet(file: InputFile, reading: Reading, start: int, end: int | None) -> Iterator[Record]:
    """The records of the row groups from `start` to `end`."""
    with _opened(file) as stream:
        parquet = pq.ParquetFile(
            stream, buffer_size=records.BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        if start == 0:
            _refuse_joined_parquet(file, stream, parquet.metadata)
        table = TableReader(parquet.schema_arrow, reading, file.path)
        columns = list(dict.fromkeys(".".join(path) for path in table.paths.values()))
        row = sum(parquet.metadata.row_group(number).num_rows for number in range(start))
        numbers = range(parquet.num_row_groups)[start:end]
        for number, group in zip(numbers, _row_groups(parquet, table, numbers), strict=True):
            if group.is_ruled_out:
                yield RuledOut(group.rows)
            else:
                yield from table.records(_batches(parquet, number, group, columns), row)
            row += group.rows


def _batches(parquet: pq.ParquetFile, number: int, group: RowGroup, columns: list[str]) -> Iterator[pa.RecordBatch]:
    batch_rows = min(max(records.BATCH_BYTES * group.rows // max(group.size, 1), 1), MAX_BATCH_ROWS)
    rows = 0
    for batch in parquet.iter_batches(batch_rows, row_groups=[number], columns=columns, use_threads=False):
        rows += len(batch)
        yield batch
    if rows != group.rows:
        raise pa.ArrowInvalid(f"row group {number + 1} does not hold the number of rows that it states")


def _refuse_joined_parquet(file: InputFile, stream: IO[bytes], metadata: pq.FileMetaData) -> None:
    footer_start = stream.seek(0, io.SEEK_END) - metadata.serialized_size
    _refuse_joined(file, stream, b"PAR1", _data_end(metadata), footer_start)


def _data_end(metadata: pq.FileMetaData) -> int:
    """Where the last row group ends, by the footer."""
    if not metadata.num_row_groups:
        return 0
    group = metadata.row_group(metadata.num_row_groups - 1)
    chunks = map(group.column, range(group.num_columns))
    return max((_stored_range(chunk).stop for chunk in chunks), default=0)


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
            yield from _read_arrow_file(file, stream, reading, start, end)
        else:
            yield from _read_arrow_streams(file, stream, reading)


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


def _only_needed(schema: pa.Schema, table: TableReader) -> pa.ipc.IpcReadOptions:
    places = sorted(schema.names.index(name) for name in table.column_names)
    return pa.ipc.IpcReadOptions(included_fields=places, use_threads=False)


def _read_arrow_file(
    file: InputFile, stream: IO[bytes], reading: Reading, start: int, end: int | None
) -> Iterator[Record]:
    schema = pa.ipc.open_file(stream).schema
    table = TableReader(schema, reading, f"{file.path}, from batch {start + 1:,}" if start else file.path)
    reader = pa.ipc.open_file(stream, options=_only_needed(schema, table))
    row = 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)[start:end]):
        yield from table.records([batch], row)
        row += len(batch)
    if end is not None:
        yield LineCount(row)
    if end in (None, reader.num_record_batches):
        data_end = stream.tell()
        _refuse_joined(file, stream, b"ARROW1", data_end, stream.seek(0, io.SEEK_END))


def _read_arrow_streams(file: InputFile, stream: IO[bytes], reading: Reading) -> Iterator[Record]:
    """Every stream in the file. pyarrow takes a file that is cut off between two batches for a whole one."""
    start = 0
    row = 0
    while first_bytes := stream.read(len(_MESSAGE_MARK)):
        end_mark = _END_MARK if first_bytes == _MESSAGE_MARK else bytes(4)
        stream.seek(start)
        schema = pa.ipc.open_stream(stream).schema
        table = TableReader(schema, reading, file.path)
        stream.seek(start)
        reader = pa.ipc.open_stream(stream, options=_only_needed(schema, table))
        batch_end = stream.tell()
        for batch in reader:
            batch_end = stream.tell()
            yield from table.records([batch], row)
            row += len(batch)
        start = stream.tell()
        stream.seek(max(start - len(end_mark), batch_end))
        if stream.read(start - stream.tell()) != end_mark:
            raise pa.ArrowInvalid("the stream has no end mark")
