"""Cut files into pieces that can be read alone, and read them."""

from collections.abc import Iterator
from typing import Protocol

from msgspec import Struct

from . import records
from .files import InputFile, require_unchanged
from .readers.csv import read_csv
from .readers.json import read_json
from .readers.text import LINE_END, Boundary, read_text, seek_boundary
from .records import Record, too_large
from .spec import Reading
from .streams import open_bytes

_SEARCH_BYTES = 1 << 16


class Piece(Protocol):
    """A part of an input that can be read alone."""

    @property
    def size(self) -> int:
        """In bytes, as near as can be told without reading it."""

    @property
    def size_is_of_text(self) -> bool:
        """False where `size` says little about the amount of text, as for an archive."""

    def read(self, reading: Reading) -> Iterator[Record]: ...


class FilePiece(Struct, frozen=True):
    """A whole file, or its row groups or bytes from `start` to `end`.

    Each end of a byte range moves forward to the next boundary, so neighbours agree on who reads a record.
    """

    file: InputFile
    size: int
    start: int = 0
    end: int | None = None

    @property
    def size_is_of_text(self) -> bool:
        return self.file.is_seekable and (self.file.kind != "parquet" or self.end is not None)

    def read(self, reading: Reading) -> Iterator[Record]:
        if self.size > _SEARCH_BYTES:  # for a small file, one look after the reading is prompt enough
            require_unchanged(self.file.stamp)
        yield from self._read(reading)
        require_unchanged(self.file.stamp)

    def _read(self, reading: Reading) -> Iterator[Record]:
        file, start, end = self.file, self.start, self.end
        if file.kind in ("parquet", "arrow"):
            from .readers import arrow

            return (arrow.read_parquet if file.kind == "parquet" else arrow.read_arrow)(
                file, reading.text_column, start, end
            )
        if file.kind in ("csv", "tsv"):
            return read_csv(file, reading)
        if end is not None and (boundary := _boundary(file, reading)):
            start, end = start and _next_boundary(file, boundary, start), _next_boundary(file, boundary, end)
        return (read_text if file.kind == "text" else read_json)(file, reading, start, end)


def cut_file(file: InputFile, reading: Reading, piece_bytes: int) -> list[FilePiece]:
    size = file.stamp.size
    if size > piece_bytes and file.is_seekable:
        if _boundary(file, reading):
            count = -(-size // piece_bytes)
            edges = [size * i // count for i in range(count + 1)]
            return [FilePiece(file, edges[i + 1] - edges[i], edges[i], edges[i + 1]) for i in range(count)]
        if file.kind in ("parquet", "arrow"):
            from .readers.arrow import part_sizes

            if sizes := part_sizes(file, reading.text_column):
                return [FilePiece(file, sum(sizes[i:j]), i, j) for i, j in group_sizes(sizes, piece_bytes)]
    return [FilePiece(file, size)]


def group_sizes(sizes: list[int], target: int) -> Iterator[tuple[int, int]]:
    """Runs of consecutive items that come as near to `target` as they can: [3, 3, 9, 1], 6 -> 0:2, 2:3, 3:4."""
    start = total = 0
    for i, size in enumerate(sizes):
        if i > start and total + size / 2 > target:
            yield start, i
            start, total = i, 0
        total += size
    if sizes:
        yield start, len(sizes)


def _boundary(file: InputFile, reading: Reading) -> Boundary | None:
    return LINE_END if file.kind == "jsonl" else seek_boundary(reading) if file.kind == "text" else None


def _next_boundary(file: InputFile, boundary: Boundary, offset: int) -> int:
    """The end of the first boundary that starts at or after `offset`, or the end of the file."""
    with open_bytes(file.path, None) as stream:
        for at in range(offset, file.stamp.size, _SEARCH_BYTES):
            if at - offset > records.MAX_DOCUMENT_BYTES:
                raise too_large(file.place(offset, 0))
            stream.seek(at)
            match = boundary.pattern.search(stream.read(_SEARCH_BYTES + boundary.reach))
            if match and match.start() < _SEARCH_BYTES:
                return at + match.end()
    return file.stamp.size
