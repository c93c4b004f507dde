"""Read a Parquet shard as if it were the other formats' flat arrays.

Row groups are small, and the footer says how many tokens and documents each has, so any token is one short read away.
"""

import functools
import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .shard import IGNORED, INDEX_DTYPE, Columns, DamagedFileError, Shard

CACHED_ROW_GROUPS = 4
CACHED_FILES = 8
SIZES_KEY = "tokenmill.row_groups"  # in the footer: [tokens, documents, rows] of each row group
TOKENS, DOCUMENTS, ROWS = range(3)


def schema_of(shard: Shard) -> pa.Schema:
    types = {"input_ids": pa.int32()}
    if shard.has_mask and shard.num_rows is None:
        types["attention_mask"] = pa.int8()  # all ones: axolotl knows a tokenized dataset by it
    if shard.has_mask:
        types["labels"] = pa.int32()
    if shard.num_rows is not None:
        types["seq_lengths"] = pa.int32()
    return pa.schema({name: pa.list_(kind) for name, kind in types.items()})


class _File:
    """This reads a shard's row groups, whose ends count from the shard's start. No file stays open."""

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
        if not is_whole or not schema.equals(schema_of(shard)):
            raise self._damaged("does not have the columns, rows and tokens that meta.json implies")
        self.group = functools.lru_cache(CACHED_ROW_GROUPS)(self._read_group)

    def _damaged(self, problem: str) -> DamagedFileError:
        return DamagedFileError(self._shard.folder, self._shard.name, problem)

    def _read_group(self, number: int) -> Columns:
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

    def _flatten(self, table: pa.Table, number: int) -> Columns:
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
        return Columns(ids, mask, ends + first[TOKENS], offsets[1:] + first[TOKENS])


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

    def __init__(self, file: _File, field: str, counted: int, dtype: Any) -> None:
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
def open_parquet(shard: Shard, version: object) -> Columns:
    """Open a shard. `version` is the file's, so that a replaced file is opened anew."""
    file = _File(shard, version)
    kinds = zip((TOKENS, TOKENS, DOCUMENTS, ROWS), (shard.dtype, np.bool_, INDEX_DTYPE, INDEX_DTYPE), strict=True)
    return Columns(*(_Column(file, field, *kind) for field, kind in zip(Columns._fields, kinds, strict=True)))
