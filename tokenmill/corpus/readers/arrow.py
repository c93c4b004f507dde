"""Read Arrow files and streams, and only the needed columns. The Parquet reader opens its files here too."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from ...errors import TokenmillError
from ..batch import Batch
from ..builder import BatchBuilder
from ..input_file import InputFile
from ..source import Reading
from . import Part
from .tables import TableReader
from .text import equal_ranges

_MESSAGE_MARK = b"\xff" * 4  # streams from before Arrow 0.15 have none
_END_MARK = _MESSAGE_MARK + bytes(4)
_SCAN_BYTES = 1 << 20


@contextlib.contextmanager
def opened(file: InputFile) -> Iterator[IO[bytes]]:
    """Open a file for pyarrow, and turn whatever that raises into a message."""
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


def cut(file: InputFile, reading: Reading, size: int) -> list[Part]:
    """Cut an Arrow file into equal ranges, each of which stands for that share of its batches. A stream stays whole."""
    with opened(file) as stream:
        count = pa.ipc.open_file(stream).num_record_batches if _is_arrow_file(stream) else 0
    return equal_ranges(file.size, max(size, -(-file.size // count))) if count else []


def read(file: InputFile, out: BatchBuilder, part: range | None = None) -> Iterator[Batch]:
    """Read the rows of an Arrow stream or file, or of a file's batches in a part of it."""
    with opened(file) as stream:
        yield from _read_file(file, stream, out, part) if _is_arrow_file(stream) else _read_streams(file, stream, out)


def _read_file(file: InputFile, stream: IO[bytes], out: BatchBuilder, part: range | None) -> Iterator[Batch]:
    reader = pa.ipc.open_file(stream)
    count = reader.num_record_batches
    numbers = range(count * part.start // file.size, count * part.stop // file.size) if part else range(count)
    where = f"{file.path}, from batch {numbers.start + 1:,}" if numbers.start else file.path
    table = TableReader(reader.schema, out.reading, where)
    reader = pa.ipc.open_file(stream, options=_only_needed(reader.schema, table))
    rows = yield from table.read(map(reader.get_batch, numbers), out)
    if numbers.stop == count:
        data_end = stream.tell()
        refuse_joined(file, stream, b"ARROW1", data_end, stream.seek(0, io.SEEK_END))
    if part:
        out.tally.lines = rows


def _read_streams(file: InputFile, stream: IO[bytes], out: BatchBuilder) -> Iterator[Batch]:
    """Read every stream in the file. pyarrow takes a file that is cut off between two batches for a whole one."""
    start = 0
    row = 0
    while first_bytes := stream.read(len(_MESSAGE_MARK)):
        end_mark = _END_MARK if first_bytes == _MESSAGE_MARK else bytes(4)
        stream.seek(start)
        schema = pa.ipc.open_stream(stream).schema
        table = TableReader(schema, out.reading, file.path)
        stream.seek(start)
        reader = pa.ipc.open_stream(stream, options=_only_needed(schema, table))
        batch_end = stream.tell()
        for batch in reader:
            batch_end = stream.tell()
            row = yield from table.read([batch], out, row)
        start = stream.tell()
        stream.seek(max(start - len(end_mark), batch_end))
        if stream.read(start - stream.tell()) != end_mark:
            raise pa.ArrowInvalid("the stream has no end mark")


def _is_arrow_file(stream: IO[bytes]) -> bool:
    magic = stream.read(6)
    stream.seek(0)
    return magic == b"ARROW1"


def _only_needed(schema: pa.Schema, table: TableReader) -> pa.ipc.IpcReadOptions:
    places = sorted(schema.names.index(name) for name in table.column_names)
    return pa.ipc.IpcReadOptions(included_fields=places, use_threads=False)


def refuse_joined(file: InputFile, stream: IO[bytes], magic: bytes, start: int, end: int) -> None:
    """Of files joined by `cat`, pyarrow reads the first by the last one's footer. The seam lies after what it reads."""
    for at in range(start, end, _SCAN_BYTES):
        stream.seek(at)
        if magic + magic in stream.read(min(_SCAN_BYTES + 2 * len(magic), end - at)):
            raise TokenmillError(f"{file.path} is several {file.kind} files joined end to end. Pass them apart.")


def require_end_mark(path: str, head: bytes, size: int) -> None:
    """Refuse an Arrow stream that is cut off, where `datasets` would read what is left of it."""
    if head.startswith(_MESSAGE_MARK):
        with open(path, "rb") as file:
            file.seek(max(size - len(_END_MARK), 0))
            if file.read() != _END_MARK:
                raise TokenmillError(f"{path} is cut off (the stream has no end mark). Fetch or save it again.")
