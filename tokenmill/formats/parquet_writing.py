"""Write a Parquet shard a row group at a time, on all cores, in a file that a later run can take up."""

import io
import json
import struct
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..cores import usable_cores
from ..storage.manifests import ListedShard
from .parquet_reading import SIZES_KEY, schema_of
from .shard import IGNORED, INDEX_DTYPE, Columns, Shard
from .writing import Position, ShardWriter

ROW_GROUP_TOKENS = 1 << 18  # which take a few milliseconds to decode
MAGIC = b"PAR1"  # which a file starts and ends with
PADDING_BYTES = 1 << 28  # of memory that is never touched
STAND_IN_PLACE = 1 << 35  # where a row group is encoded to be, before its real place is known
_GROUP_HEAD = struct.Struct("<4q")  # a row group's tokens, documents and rows, and the size of its footer


class ParquetShardWriter(ShardWriter):
    """This writer appends each row group once it is full, so no id is on the disk twice.

    Groups are encoded on all cores. Each one's own footer waits in a second file, until `finish` joins them.
    """

    def __init__(self, shard: Shard, start: Position) -> None:
        self._footers_name = f"{shard.name}.footers"
        dtypes: tuple[Any, ...] = (shard.dtype, np.uint8, INDEX_DTYPE, INDEX_DTYPE)
        self._waiting = Columns(*map(np.frombuffer, start.waiting or [b""] * len(dtypes), dtypes))
        self._threads = usable_cores()
        self._encoders = ThreadPoolExecutor(self._threads)
        self._encoding: deque[tuple[tuple[int, int, int], Future[tuple[bytes, bytes]]]] = deque()
        super().__init__(shard, start)

    def close(self) -> None:
        self._encoders.shutdown(cancel_futures=True)
        super().close()

    def _sizes(self, start: Position) -> dict[str, int]:
        return {name: start.files.get(name, (0, ""))[0] for name in (self._shard.name, self._footers_name)}

    def _write(self, columns: Columns) -> None:
        new = columns._replace(mask=columns.mask.view(np.uint8))
        self._waiting = Columns(*map(np.concatenate, zip(self._waiting, new, strict=True)))
        while len(self._waiting.ids) >= ROW_GROUP_TOKENS:
            start = self._shard.num_tokens - len(self._waiting.ids)
            self._start_row_group(int(self._waiting.row_ends.searchsorted(start + ROW_GROUP_TOKENS)) + 1)

    def _start_row_group(self, rows: int) -> None:
        ids, mask, ends, row_ends = self._waiting
        start = self._shard.num_tokens - len(ids)
        tokens = int(row_ends[rows - 1]) - start
        documents = rows if self._shard.num_rows is None else int(ends.searchsorted(start + tokens, "right"))
        group = Columns(ids[:tokens], mask[:tokens], ends[:documents] - start, row_ends[:rows] - start)
        self._encoding.append(((tokens, documents, rows), self._encoders.submit(encode_row_group, self._shard, group)))
        self._waiting = Columns(ids[tokens:], mask[tokens:], ends[documents:], row_ends[rows:])
        self._append_row_groups(2 * self._threads)

    def _append_row_groups(self, left: int) -> None:
        """Wait for the row groups that are being encoded, but for the last `left`, and append them."""
        file = self.files[self._shard.name]
        while len(self._encoding) > left:
            sizes, encoding = self._encoding.popleft()
            data, footer = encoding.result()
            if not file.size:
                file.append(memoryview(MAGIC))
            footer = moved_footer(footer, file.size)
            file.append(memoryview(data))
            self.files[self._footers_name].append(memoryview(_GROUP_HEAD.pack(*sizes, len(footer)) + footer))

    def position(self) -> Position:
        self._append_row_groups(0)
        waiting = tuple(column.tobytes() for column in self._waiting)
        return msgspec.structs.replace(super().position(), waiting=waiting)

    def finish(self, tokenizer_name: str) -> ListedShard:
        if rows := len(self._waiting.row_ends):
            self._start_row_group(rows)
        self.position()
        groups = []
        with self._shard.folder.open(self._footers_name) as file:
            while head := file.read(_GROUP_HEAD.size):
                *sizes, footer_bytes = _GROUP_HEAD.unpack(head)
                groups.append((sizes, file.read(footer_bytes)))
        self.files[self._shard.name].append(memoryview(join_footers(self._shard, groups)))
        return super().finish(tokenizer_name)


def encode_row_group(shard: Shard, group: Columns) -> tuple[bytes, bytes]:
    """Return a row group and the footer of a file that has it alone, for `moved_footer`.

    `ends` and `row_ends` count from the group's first token. Without packing they are the same.
    """
    ids, mask, ends, row_ends = group
    offsets = np.concatenate(([0], row_ends))
    columns = {"input_ids": _lists(ids, offsets)}
    if shard.has_mask:
        columns["attention_mask"] = _lists(np.ones(len(ids), np.int8), offsets)
        columns["labels"] = _lists(np.where(mask, ids, np.int32(IGNORED)), offsets)
    if shard.num_rows is not None:
        lengths = np.diff(ends, prepend=0).astype(np.int32)
        columns["seq_lengths"] = _lists(lengths, ends.searchsorted(offsets, "right"))
    schema = schema_of(shard)
    sink = _Sink()
    with pa.PythonFile(sink, "w") as stream, _writer(stream, shard) as writer:
        # A footer holds places in the file, which pyarrow takes from its stream, so the stream is moved on.
        padding = np.empty(PADDING_BYTES, np.uint8)
        while stream.tell() < STAND_IN_PLACE:
            stream.write(padding[: STAND_IN_PLACE - stream.tell()])
        sink.parts = []
        batch = pa.RecordBatch.from_arrays([columns[name] for name in schema.names], schema=schema)
        writer.write_batch(batch, row_group_size=len(batch))
    data = b"".join(sink.parts)
    footer_start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[:footer_start], data[footer_start:]


def moved_footer(footer: bytes, place: int) -> bytes:
    """Return the footer of a row group from `encode_row_group`, once that is to stand at byte `place`.

    pyarrow cannot change a footer. Its places are Thrift integers, far larger than any other number in it.
    """
    group = pq.read_metadata(pa.BufferReader(MAGIC + footer)).row_group(0)
    body = footer[:-8]
    for column in map(group.column, range(group.num_columns)):
        for old in (column.file_offset, column.dictionary_page_offset, column.data_page_offset):
            if old:
                body = body.replace(_thrift_integer(old), _thrift_integer(old - STAND_IN_PLACE + place))
    return body + len(body).to_bytes(4, "little") + MAGIC


def _thrift_integer(value: int) -> bytes:
    """Spell a positive number in Thrift's compact protocol: doubled, then seven bits a byte. 200 -> 90 03."""
    *low, top = (2 * value >> shift & 0x7F for shift in range(0, (2 * value).bit_length(), 7))
    return bytes([*(bits | 0x80 for bits in low), top])


def join_footers(shard: Shard, groups: list[tuple[list[int], bytes]]) -> bytes:
    """Return a shard's footer, from each row group's tokens, documents and rows, and its own footer."""
    empty = pa.BufferOutputStream()
    with _writer(empty, shard) as writer:
        writer.add_key_value_metadata({SIZES_KEY: json.dumps([sizes for sizes, _ in groups], separators=(",", ":"))})
    metadata = pq.read_metadata(pa.BufferReader(empty.getvalue()))
    for _, footer in groups:
        metadata.append_row_groups(pq.read_metadata(pa.BufferReader(MAGIC + footer)))
    joined = pa.BufferOutputStream()
    metadata.write_metadata_file(joined)
    return joined.getvalue().to_pybytes().removeprefix(MAGIC)


def _writer(stream: Any, shard: Shard) -> Any:
    options = {"compression": "zstd", "write_statistics": False, "write_page_checksum": True}
    return pq.ParquetWriter(stream, schema_of(shard), **options)


class _Sink(io.RawIOBase):
    """A sink drops what is written to it until it is given a list of `parts`."""

    parts: Any = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self.parts is not None:
            self.parts.append(bytes(data))
        return len(data)


def _lists(values: np.ndarray, offsets: np.ndarray) -> pa.Array:
    """Make a column of lists by buffers, because pyarrow's own conversion from NumPy imports pandas."""
    kind = pa.from_numpy_dtype(values.dtype)
    items = pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])
    buffers = [None, pa.py_buffer(offsets.astype(np.int32))]
    return pa.Array.from_buffers(pa.list_(kind), len(offsets) - 1, buffers, children=[items])
