"""Read Parquet: only the needed columns, and only the row groups that `filters` do not rule out.

A byte range of a file stands for the row groups that start in it.
"""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ...storage.downloads import MIN_SPAN_BYTES
from .. import builder
from ..batch import Batch
from ..builder import BatchBuilder
from ..fields import COMPARISONS, Condition, is_same_kind
from ..input_file import InputFile, group_sizes
from ..source import Reading
from . import Part
from .arrow import opened, refuse_joined
from .tables import MAX_BATCH_ROWS, TableReader


class RowGroup(NamedTuple):
    """This is one row group, as the footer describes it."""

    number: int
    rows: range
    size: int  # of its text; 0 if it is ruled out
    stored: range  # its bytes in the file
    needed: list[range]  # of those, what reading it takes; nothing if it is ruled out


def cut(file: InputFile, reading: Reading, size: int) -> list[Part]:
    """Group a file's row groups into parts with about `size` bytes of text each."""
    groups = row_groups(file, reading)
    starts = [0, *(group.stored.start for group in groups[1:]), file.size]
    sizes = [group.size for group in groups]
    footer = range(max(file.size - MIN_SPAN_BYTES, 0), file.size)
    return [
        (
            range(starts[first], starts[last]),
            sum(sizes[first:last]),
            [footer, *joined(each for group in groups[first:last] for each in group.needed)],
        )
        for first, last in group_sizes(sizes, size)
    ]


def joined(ranges: Iterable[range]) -> list[range]:
    """Sort byte ranges and join neighbours, where the gap costs less than a request."""
    runs: list[range] = []
    for each in sorted(ranges, key=lambda each: each.start):
        if runs and each.start - runs[-1].stop <= MIN_SPAN_BYTES:
            runs[-1] = range(runs[-1].start, max(each.stop, runs[-1].stop))
        else:
            runs.append(each)
    return runs


def read(file: InputFile, out: BatchBuilder, part: range | None = None) -> Iterator[Batch]:
    """Read the rows of a file, or of the row groups that start in a part of it."""
    with _opened(file, out.reading, part) as (parquet, table):
        columns = list(dict.fromkeys(".".join(path) for path in table.paths.values()))
        for group in _described(parquet, table, part):
            if group.needed:
                yield from table.read(_batches(parquet, group, columns), out, group.rows.start)
            else:
                yield from out.flush()
                out.tally.skipped_filtered += len(group.rows)


def row_groups(file: InputFile, reading: Reading, part: range | None = None) -> list[RowGroup]:
    """Describe a file's row groups, or those that start in a part of it."""
    with _opened(file, reading, part) as (parquet, table):
        return list(_described(parquet, table, part))


@contextlib.contextmanager
def _opened(file: InputFile, reading: Reading, part: range | None) -> Iterator[tuple[pq.ParquetFile, TableReader]]:
    with opened(file) as stream:
        parquet = pq.ParquetFile(
            stream, buffer_size=builder.BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        table = TableReader(parquet.schema_arrow, reading, file.path)
        metadata = parquet.metadata
        if metadata.num_row_groups and not (part and part.start):
            last = metadata.row_group(metadata.num_row_groups - 1)
            data_end = max(_stored_range(last.column(leaf)).stop for leaf in range(last.num_columns))
            refuse_joined(file, stream, b"PAR1", data_end, stream.seek(0, io.SEEK_END) - metadata.serialized_size)
        yield parquet, table


def _described(parquet: pq.ParquetFile, table: TableReader, part: range | None) -> Iterator[RowGroup]:
    needed = _leaves_under(parquet, table.paths.values())
    content = _leaves_under(parquet, (table.paths[field] for field in table.content_fields))
    places = {leaf.path: place for place, leaf in enumerate(parquet.schema)}
    rows = range(0)
    start = 0
    for number, group in enumerate(map(parquet.metadata.row_group, range(parquet.num_row_groups))):
        rows = range(rows.stop, rows.stop + group.num_rows)
        start = max(_stored_range(group.column(0)).start, start)  # an empty group may claim to be anywhere
        if part is None or start in part:
            stored = range(start, _stored_range(group.column(group.num_columns - 1)).stop)
            if not rows or _is_ruled_out(group, places, table):
                yield RowGroup(number, rows, 0, stored, [])
            else:
                size = sum(group.column(leaf).total_uncompressed_size for leaf in content)
                yield RowGroup(number, rows, size, stored, [_stored_range(group.column(leaf)) for leaf in needed])


def _leaves_under(parquet: pq.ParquetFile, paths: Iterable[list[str]]) -> list[int]:
    prefixes = tuple(".".join(path) + "." for path in paths)
    return [place for place, leaf in enumerate(parquet.schema) if f"{leaf.path}.".startswith(prefixes)]


def _is_ruled_out(group: pq.RowGroupMetaData, leaves: dict[str, int], table: TableReader) -> bool:
    """Say whether a row group's statistics show that no row passes `filters`.

    pyarrow prunes no group that has a null.
    """

    def may_hold(condition: Condition) -> bool:
        leaf = leaves.get(".".join(table.paths[condition.field]))
        statistics = None if leaf is None else group.column(leaf).statistics
        try:
            return not (statistics and statistics.has_min_max) or _may_hold(condition, statistics.min, statistics.max)
        except ValueError:  # a bound of text may be cut inside a character
            return True

    filters = table.extractor.filters
    return bool(filters) and not any(all(map(may_hold, conditions)) for conditions in filters)


def _may_hold(condition: Condition, low: Any, high: Any) -> bool:
    """Return False only if no value from `low` to `high` passes, nor any null or NaN."""
    _, operator, value = condition
    if condition.example is None or not is_same_kind(low, condition.example) or operator == "not in":
        return True
    if operator == "in":  # which first rounds its values to a narrow float
        return isinstance(low, float) or any(each is None or low <= each <= high for each in value)
    if operator == "==":
        return bool(low <= value <= high)
    if operator == "!=":
        return isinstance(low, float) or not low == high == value
    return COMPARISONS[operator](low if "<" in operator else high, value)


def _stored_range(chunk: pq.ColumnChunkMetaData) -> range:
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return range(start, start + chunk.total_compressed_size)


def _batches(parquet: pq.ParquetFile, group: RowGroup, columns: list[str]) -> Iterator[pa.RecordBatch]:
    batch_rows = min(max(builder.BATCH_BYTES * len(group.rows) // max(group.size, 1), 1), MAX_BATCH_ROWS)
    rows = 0
    for batch in parquet.iter_batches(batch_rows, row_groups=[group.number], columns=columns, use_threads=False):
        rows += len(batch)
        yield batch
    if rows != len(group.rows):
        raise pa.ArrowInvalid(f"row group {group.number + 1} does not hold the number of rows that it states")
