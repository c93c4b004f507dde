"""Encode a Parquet shard a row group at a time, and read one as if it were the other formats' flat arrays.

Row groups are small, and the footer says how many tokens and documents each has, so any token is one short read away.
"""

import functools
import io
import json
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .bin import IGNORED, INDEX_DTYPE, DamagedFileError, Shard

ROW_GROUP_TOKENS = 1 << 18  # which take a few milliseconds to decode
MAGIC = b"PAR1"  # which a file starts and ends with
PADDING_BYTES = 1 << 28  # of memory that is never touched
STAND_IN_PLACE = 1 << 35  # where a row group is encoded to be, before its real place is known
CACHED_ROW_GROUPS = 4
CACHED_FILES = 8
SIZES_KEY = "tokenmill.row_groups"  # in the footer: [tokens, documents, rows] of each row group
TOKENS, DOCUMENTS, ROWS = range(3)


def _schema(shard: Shard) -> pa.Schema:
    types = {"input_ids": pa.int32()}
    if shard.has_mask and shard.num_rows is None:
        types["attention_mask"] = pa.int8()  # all ones: axolotl knows a tokenized dataset by it
    if shard.has_mask:
        types["labels"] = pa.int32()
    if shard.num_rows is not None:
        types["seq_lengths"] = pa.int32()
    return pa.schema({name: pa.list_(kind) for name, kind in types.items()})


def encode_row_group(
    shard: Shard, ids: np.ndarray, mask: np.ndarray, ends: np.ndarray, row_ends: np.ndarray
) -> tuple[bytes, bytes]:
    """Return a row group and the footer of a file that has it alone, for `moved_footer`.

    `ends` and `row_ends` count from the group's first token. Without packing they are the same.
    """
    offsets = np.concatenate(([0], row_ends))
    columns = {"input_ids": _lists(ids, offsets)}
    if shard.has_mask:
        columns["attention_mask"] = _lists(np.ones(len(ids), np.int8), offsets)
        columns["labels"] = _lists(np.where(mask, ids, np.int32(IGNORED)), offsets)
    if shard.num_rows is not None:
        lengths = np.diff(ends, prepend=0).astype(np.int32)
        columns["seq_lengths"] = _lists(lengths, ends.searchsorted(offsets, "right"))
    schema = _schema(shard)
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
    return pq.ParquetWriter(stream, _schema(shard), **options)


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


class _RowGroup(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray
    ends: np.ndarray  # from the shard's start, like the next
    row_ends: np.ndarray


class ParquetShard:
    """`ids`, `mask`, `ends` and `row_ends` slice like arrays. No file stays open."""

    def __init__(self, shard: Shard, version: object) -> None:
        self._shard = shard
        self._version = version
        try:
            with shard.folder.open(shard.name) as file:
                self._footer = pq.read_metadata(file)
            sizes = np.array(json.loads(self._footer.metadata[SIZES_KEY.encode()]), np.int64).reshape(-1, 3)
            schema = self._footer.schema.to_arrow_schema()
        except (OSError, pa.ArrowException, KeyError, TypeError, ValueError):
            raise self._damaged("is cut off or damaged, or was written again by another tool") from None
        self.firsts = np.cumsum(np.vstack(([0, 0, 0], sizes)), axis=0).T.copy()  # of each group, by what is counted
        expected = [shard.num_tokens, shard.num_documents, shard.num_rows or shard.num_documents]
        is_whole = len(sizes) == self._footer.num_row_groups and self.firsts[:, -1].tolist() == expected
        if not is_whole or not schema.equals(_schema(shard)):
            raise self._damaged("does not have the columns, rows and tokens that meta.json implies")
        self.group = functools.lru_cache(CACHED_ROW_GROUPS)(self._read_group)
        self.ids = _Column(self, "ids", TOKENS, shard.dtype)
        self.mask = _Column(self, "mask", TOKENS, np.bool_)
        self.ends = _Column(self, "ends", DOCUMENTS, INDEX_DTYPE)
        self.row_ends = _Column(self, "row_ends", ROWS, INDEX_DTYPE)

    def _damaged(self, problem: str) -> DamagedFileError:
        return DamagedFileError(self._shard.folder, self._shard.name, problem)

    def _read_group(self, number: int) -> _RowGroup:
        shard = self._shard
        try:
            with shard.folder.open(shard.name) as file:
                parquet = pq.ParquetFile(file, metadata=self._footer, page_checksum_verification=True)
                table = parquet.read_row_group(number, use_threads=False)
            group = self._flatten(table, number)
        except (OSError, pa.ArrowException, ValueError) as error:
            group = None
            cause = str(error).strip().partition("\n")[0].rstrip(".")
        if shard.folder.version(shard.name) != self._version:
            raise self._damaged("has changed since it was opened")
        if group is None:
            raise self._damaged(f"is damaged in row group {number + 1:,} ({cause})")
        return group

    def _flatten(self, table: pa.Table, number: int) -> _RowGroup:
        ids, offsets = _arrays(table["input_ids"])
        ends = offsets[1:]
        mask = np.ones(len(ids), np.bool_)
        if "labels" in table.column_names:
            labels, label_offsets = _arrays(table["labels"])
            mask = labels != IGNORED
            if not np.array_equal(label_offsets, offsets) or (mask & (labels != ids)).any():
                raise ValueError(f"a label is neither its token's id nor {IGNORED}")
        if "attention_mask" in table.column_names:
            attended, attended_offsets = _arrays(table["attention_mask"])
            if not np.array_equal(attended_offsets, offsets) or (attended != 1).any():
                raise ValueError("attention_mask is not 1 for every token")
        if "seq_lengths" in table.column_names:
            lengths, firsts = _arrays(table["seq_lengths"])
            bounds = np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))
            ends = bounds[1:]
            if not np.array_equal(bounds[firsts], offsets):
                raise ValueError("seq_lengths do not add up to their row")
        first, following = self.firsts[:, number], self.firsts[:, number + 1]
        if (following - first).tolist() != [len(ids), len(ends), len(table)]:
            raise ValueError("it has other tokens or documents than the footer says")
        mask.flags.writeable = False
        return _RowGroup(ids, mask, ends + first[TOKENS], offsets[1:] + first[TOKENS])


def _arrays(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the offsets of a column of lists that was just read."""
    lists = column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
    if lists.null_count or lists.values.null_count:
        raise ValueError("it has a null")
    offsets = np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1).astype(np.int64)
    values = np.frombuffer(lists.buffers()[-1] or b"", str(lists.type.value_type), offsets[-1])
    values.flags.writeable = False
    return values, offsets


class _Column:
    """A column is one field of every row group, end to end."""

    def __init__(self, file: ParquetShard, field: str, counted: int, dtype: Any) -> None:
        self._file = file
        self._field = field
        self._firsts = file.firsts[counted]
        self._dtype = dtype

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, where: int | slice) -> Any:
        if not isinstance(where, slice):
            return self[where : where + 1][0]
        wanted = range(len(self))[where]
        pieces = []
        while wanted:
            number = int(self._firsts.searchsorted(wanted.start, "right")) - 1
            values = getattr(self._file.group(number), self._field)
            pieces.append(values[wanted.start - self._firsts[number] :: wanted.step][: len(wanted)])
            wanted = wanted[len(pieces[-1]) :]
        return np.concatenate([np.empty(0, self._dtype), *pieces])

    def searchsorted(self, token: int, /) -> int:
        """Count the ends in this column that lie before a token."""
        number = int(self._file.firsts[TOKENS][1:].searchsorted(token))
        if number == len(self._firsts) - 1:
            return len(self)
        return int(self._firsts[number] + getattr(self._file.group(number), self._field).searchsorted(token))


@functools.lru_cache(CACHED_FILES)
def open_parquet(shard: Shard, version: object) -> ParquetShard:
    """`version` is the file's, so that a replaced file is opened anew."""
    return ParquetShard(shard, version)
