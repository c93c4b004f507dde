"""Cut a dataset's files into pieces by their sizes alone, and load each piece on its own."""

import itertools
import json
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from ...errors import TokenmillError
from .. import records
from ..arrow_dataset import BATCH_ROWS
from ..compression import SUFFIXES, compression_of, decompressed
from ..extraction import Extractor
from ..fetching import joined
from ..fields import match_path
from ..files import InputFile
from ..filesystem import require_local_unchanged
from ..pieces import SEARCH_BYTES, Piece, next_boundary
from ..plannable import Plannable
from ..readers.tables import TableReader
from ..readers.text import LINE_END
from ..records import LineCount, Record, RuledOut, too_large
from ..spec import DatasetSplit, Reading
from ..streams import Block, RecordTooLargeError, blocks
from .files import DataFile, as_input, parquet_layout, place_of
from .library import careful_options, explained
from .listing import Listing, split_names
from .serving import Served, streamed

LOADERS = ("parquet", "json", "text", "csv", "arrow", "webdataset", "xml")  # each file stands alone
LINE_SUFFIXES = {"json": (".jsonl", ".ndjson"), "text": (".txt",)}  # of files that can be read from the middle
MAX_BLOCK_BYTES = 1 << 23
Counted = Generator[Record, None, int]  # it returns the number of the row after its own


def can_be_read_in_pieces(spec: DatasetSplit, listing: Listing) -> bool:
    is_sliced = "[" in spec.split
    if is_sliced and spec.streaming:
        raise TokenmillError(f"--streaming cannot take a slice, as in {spec.split}. Pass --max_documents instead.")
    is_plain = not any("::" in file.path for file in listing.all_files)
    skips_files = listing.options.get("on_bad_files", "error") != "error"
    return listing.loader in LOADERS and is_plain and not is_sliced and not skips_files


def in_pieces(spec: DatasetSplit, reading: Reading, listing: Listing) -> Plannable:
    files = [file for part in split_names(spec.split) for file in listing.files[part]]
    loading = Loading(spec, listing.loader, listing.options)
    expansion = 1.0  # bytes of text in a stored byte
    least_bytes = 0
    if listing.loader == "parquet":
        most = max(file.size for file in files)
        typical = next(file for file in files if file.size >= most / 2)
        unfiltered = msgspec.structs.replace(reading, filters=None)  # which may rule out this very file
        sizes = [each.group.size for each in parquet_layout(spec, typical, unfiltered).groups]
        expansion = max(sum(sizes), 1) / typical.size
        least_bytes = max(sizes, default=0)

    def cut(piece_bytes: int) -> list[Piece]:
        pieces: list[Piece] = []
        for number, file in enumerate(files):
            size = round(file.size * expansion)
            count = max(round(size / max(piece_bytes, least_bytes)), 1) if loading.can_cut(file) else 1
            edges = [file.size * each // count for each in range(count + 1)]
            parts = itertools.starmap(range, itertools.pairwise(edges))
            pieces += (DatasetPiece(loading, file, number, size // count, part) for part in parts)
        return pieces

    return Plannable(
        size=round(sum(file.size for file in files) * expansion),
        cut=cut,
        stamps=listing.stamps,
        identity=listing.identity,
        file_names=[file.name for file in files],
        is_remote=any(file.is_remote for file in files),
        size_is_of_text=listing.loader == "parquet",
    )


@dataclass(frozen=True)
class Loading:
    """How a dataset's files are loaded."""

    spec: DatasetSplit
    loader: str
    options: dict[str, Any]

    @property
    def has_lines(self) -> bool:
        """Whether a line may be a record."""
        is_usual = self.options.get("sample_by", "line") == "line" and not self.options.keys() & {"field", "encoding"}
        return self.loader in LINE_SUFFIXES and is_usual

    def can_cut(self, file: DataFile) -> bool:
        return self.loader == "parquet" or (self.has_lines and file.name.lower().endswith(LINE_SUFFIXES[self.loader]))


@dataclass(frozen=True)
class DatasetPiece:
    """The row groups, or the lines, that start within `part` of a file's bytes."""

    loading: Loading
    file: DataFile
    file_number: int
    size: int
    part: range

    @property
    def size_is_of_text(self) -> bool:
        return self.loading.loader == "parquet" or not self.file.name.lower().endswith((*SUFFIXES, ".zip"))

    @property
    def counts_from_its_start(self) -> bool:
        return self.part.start > 0 and self.loading.has_lines

    def read(self, reading: Reading) -> Iterator[Record]:
        loading = self.loading
        if self.file.stamp:
            require_local_unchanged(self.file.stamp)
        with explained(loading.spec):
            if loading.loader == "parquet":
                yield from self._read_row_groups(reading)
            elif loading.has_lines:
                yield from self._read_lines(reading)
            else:
                yield from self._read_whole(reading)

    def _options(self, reading: Reading) -> dict[str, Any]:
        return self.loading.options | careful_options(self.loading.loader, reading)

    def _records(self, dataset: Any, reading: Reading, row: int, rows_at_once: int = BATCH_ROWS) -> Counted:
        where = place_of(self.loading.spec, self.file)
        if self.counts_from_its_start:
            where += f", from byte {self.part.start:,}"
        for table in dataset.with_format("arrow").iter(rows_at_once):  # whose types may differ from one to the next
            whole = _with_missing_columns(table, reading) if row or self.part.start else table
            yield from TableReader(whole.schema, reading, where).records([whole], row)
            row += len(table)
        return row

    def _read_whole(self, reading: Reading) -> Iterator[Record]:
        served = Served(self.file.name, self.file.size, self.file.opener(self.loading.spec))
        with streamed(self.loading.loader, served, self._options(reading)) as dataset:
            yield from self._records(dataset, reading, 0)

    def _read_row_groups(self, reading: Reading) -> Iterator[Record]:
        spec = self.loading.spec
        layout = parquet_layout(spec, self.file, reading)
        own = {number: each for number, each in enumerate(layout.groups) if each.stored.start in self.part}
        yield from (RuledOut(each.group.rows) for each in own.values() if each.group.is_ruled_out)
        wanted = {number: each for number, each in own.items() if each.needed}
        if not wanted:
            return
        # A download has all columns, so that it serves any later run.
        chunks = [chunk for each in wanted.values() for chunk in (each.needed if spec.streaming else [each.stored])]
        served = Served(self.file.name, self.file.size, self.file.opener(spec, joined(chunks)))
        options = self._options(reading) | {"columns": layout.columns, "batch_size": BATCH_ROWS}
        with streamed("parquet", served, options) as dataset:
            by_group = dataset.reshard()
            for number, each in wanted.items():
                yield from self._records(by_group.shard(len(layout.groups), number), reading, each.first_row)

    def _read_lines(self, reading: Reading) -> Iterator[Record]:
        """Each block of lines is loaded on its own, so that the library casts none to another's columns."""
        is_cut = len(self.part) < self.file.size
        expected = [range(self.part.start, self.part.stop + 2 * SEARCH_BYTES)] if is_cut else []
        opened = as_input(self.loading.spec, self.file, self.loading.loader, expected)
        lines = _growing_blocks(self._chunks(opened, is_cut=is_cut))
        row = 0
        try:
            for block in lines:
                if not row and not is_cut and not _are_lines(block, self.loading.loader):
                    yield from self._read_whole(reading)
                    return
                row = yield from self._read_block(bytes(block), reading, row)
        except RecordTooLargeError:
            raise too_large(opened.path) from None
        if is_cut:
            yield LineCount(row)

    def _chunks(self, opened: InputFile, *, is_cut: bool) -> Iterator[bytes]:
        if is_cut:
            start = next_boundary(opened, LINE_END, self.part.start) if self.part.start else 0
            return opened.chunks(start, next_boundary(opened, LINE_END, self.part.stop))
        return _decompressed_chunks(opened)

    def _read_block(self, block: bytes, reading: Reading, row: int) -> Counted:
        if self.loading.loader == "json" and block.isspace():
            return row
        served = Served.of(block, "block" + LINE_SUFFIXES[self.loading.loader][0])
        options = self._options(reading) | {"chunksize": len(block) + 1}  # so that it is one table
        with streamed(self.loading.loader, served, options) as dataset:
            return (yield from self._records(dataset, reading, row, rows_at_once=len(block)))


def _with_missing_columns(table: pa.Table, reading: Reading) -> pa.Table:
    """A field that only some records have, to filter by, may be in none of a later block's."""
    extractor = Extractor(reading)
    for field in extractor.flags.keys() - set(extractor.text_fields):
        if match_path(field, table.column_names) is None:
            table = table.append_column(field, pa.nulls(len(table)))
    return table


def _decompressed_chunks(opened: InputFile) -> Iterator[bytes]:
    with opened.open() as stream:
        compression = compression_of(stream.read(16))
        stream.seek(0)
        text = decompressed(stream, compression, opened.path) if compression else stream
        while chunk := text.read(records.BATCH_BYTES):
            yield chunk


def _growing_blocks(chunks: Iterator[bytes]) -> Iterator[Block]:
    """Small at first, for a reader that may stop early; then large, since each costs a call to the library."""
    passed = 0

    def cut(data: bytearray, new_from: int) -> int:
        return data.rfind(b"\n") + 1 if len(data) >= min(2 * passed, MAX_BLOCK_BYTES) else 0

    for block in blocks(chunks, cut):
        passed += len(block)
        yield block


def _are_lines(block: Block, loader: str) -> bool:
    """False for an archive, and for JSON that is an array or is spread over lines."""
    if block.startswith((b"PK\x03\x04", b"\x04\x22\x4d\x18")):  # zip, lz4
        return False
    if loader == "text":
        return True
    try:
        return isinstance(json.loads(block.lstrip().partition(b"\n")[0]), dict)
    except ValueError:
        return block.isspace()
