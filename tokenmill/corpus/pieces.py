"""Cut files into pieces that can be read alone, and read them."""

import itertools
from collections.abc import Iterator
from typing import Protocol

from msgspec import Struct, structs

from . import records
from .detection import COLUMN_KINDS
from .files import InputFile
from .filesystem import HEAD_BYTES, read_stamped, require_local_unchanged
from .readers.csv import read_csv
from .readers.json import read_json
from .readers.text import LINE_END, Boundary, read_text, seek_boundary
from .records import Record, too_large
from .spec import Reading

SEARCH_BYTES = 1 << 16


class Piece(Protocol):
    """A part of an input that can be read alone, in any process."""

    @property
    def size(self) -> int:
        """In bytes, as near as can be told without reading it."""

    @property
    def size_is_of_text(self) -> bool:
        """False where `size` says little about the amount of text, as for a compressed file."""

    @property
    def file_number(self) -> int:
        """The place of its file, or of its first file, in `Input.file_names`."""

    @property
    def counts_from_its_start(self) -> bool:
        """Whether it starts inside a file, at a line whose number it cannot know."""

    def read(self, reading: Reading) -> Iterator[Record]: ...


class FilePiece(Struct, frozen=True):
    """A whole file, or its row groups or bytes from `start` to `end`.

    Each end of a byte range moves forward to the next boundary, so neighbours agree on who reads a record.
    """

    file: InputFile
    file_number: int
    size: int
    start: int = 0
    end: int | None = None
    stored: tuple[range, ...] = ()  # the bytes of a remote file that reading it takes, where that is known

    @property
    def size_is_of_text(self) -> bool:
        return self.file.is_seekable and (self.file.kind != "parquet" or self.end is not None)

    @property
    def counts_from_its_start(self) -> bool:
        return self.start > 0 and self.file.kind != "parquet"

    def read(self, reading: Reading) -> Iterator[Record]:
        file = self.file
        is_small = file.size <= min(HEAD_BYTES, records.BATCH_BYTES) and self.end is None and not file.stamp.is_remote
        if is_small and file.is_seekable and file.kind not in COLUMN_KINDS:
            return read_file(structs.replace(file, content=read_stamped(file.stamp)), reading)
        return self._read_range(reading)

    def _read_range(self, reading: Reading) -> Iterator[Record]:
        require_local_unchanged(self.file.stamp)
        start = self.start
        end = self.end
        if end is not None and (boundary := _boundary(self.file, reading)):
            start = next_boundary(self.file, boundary, start) if start else 0
            end = next_boundary(self.file, boundary, end)
        yield from read_file(self.file, reading, start, end)
        require_local_unchanged(self.file.stamp)


def read_file(file: InputFile, reading: Reading, start: int = 0, end: int | None = None) -> Iterator[Record]:
    """The records of a file, or of its bytes or row groups from `start` to `end`."""
    if file.kind == "text":
        return read_text(file, reading, start, end)
    if file.kind in ("jsonl", "json"):
        return read_json(file, reading, start, end)
    if file.kind in ("csv", "tsv"):
        return read_csv(file, reading)
    from .readers.arrow import read_arrow, read_parquet  # pyarrow is slow to import

    reader = read_parquet if file.kind == "parquet" else read_arrow
    return reader(file, reading, start, end)


def cut_file(file: InputFile, number: int, reading: Reading, piece_bytes: int) -> list[FilePiece]:
    """Pieces of about `piece_bytes`, or the whole file if it can only be read from its start."""
    if file.size > piece_bytes and file.is_seekable:
        if _boundary(file, reading):
            count = -(-file.size // piece_bytes)
            edges = [file.size * i // count for i in range(count + 1)]
            return [FilePiece(file, number, end - start, start, end) for start, end in itertools.pairwise(edges)]
        if file.kind in COLUMN_KINDS:
            from .readers.arrow import part_sizes

            if sizes := part_sizes(file, reading):
                groups = group_sizes(sizes, piece_bytes)
                return [FilePiece(file, number, sum(sizes[start:end]), start, end) for start, end in groups]
    return [FilePiece(file, number, file.size)]


def group_sizes(sizes: list[int], target: int) -> Iterator[tuple[int, int]]:
    """Runs of consecutive items that come as near to `target` as they can: [3, 3, 9, 1], 6 -> 0:2, 2:3, 3:4."""
    start = 0
    total = 0
    for i, size in enumerate(sizes):
        if i > start and total + size / 2 > target:
            yield start, i
            start = i
            total = 0
        total += size
    if sizes:
        yield start, len(sizes)


def _boundary(file: InputFile, reading: Reading) -> Boundary | None:
    if file.kind == "text":
        return seek_boundary(reading)
    return LINE_END if file.kind == "jsonl" else None


def next_boundary(file: InputFile, boundary: Boundary, offset: int) -> int:
    """The end of the first boundary that starts at or after `offset`, or the end of the file."""
    with file.open() as stream:
        for at in range(offset, file.size, SEARCH_BYTES):
            if at - offset > records.MAX_DOCUMENT_BYTES:
                raise too_large(file.place(offset, 0))
            stream.seek(at)
            found = boundary.first_in(stream.read(SEARCH_BYTES + boundary.reach))
            if found and found[0] < SEARCH_BYTES:
                return at + found[1]
    return file.size
