"""Ask for a remote piece's bytes before they are needed, so that reading seldom waits for a request."""

import collections
from collections.abc import Iterator, Sequence

from msgspec import structs

from ..storage.ranges import AHEAD_BYTES, MIN_SPAN_BYTES
from ..storage.threads import MAX_REQUESTS
from .detection import COLUMN_KINDS
from .files import InputFile
from .filesystem import start_fetching
from .pieces import SEARCH_BYTES, FilePiece, Piece, cut_file
from .spec import Reading


def cut_remote(file: InputFile, number: int, reading: Reading, piece_bytes: int) -> list[FilePiece]:
    """`cut_file`, where each piece knows which bytes it takes."""
    opened = structs.replace(file, ranges=start_fetching(file.stamp, ()))
    pieces = cut_file(opened, number, reading, piece_bytes)
    stored: list[tuple[range, ...]]
    if pieces[0].end is None:
        stored = [(range(file.size),)]
    elif file.kind not in COLUMN_KINDS:
        stored = [(range(piece.start, piece.start + piece.size + 2 * SEARCH_BYTES),) for piece in pieces]
    elif file.kind == "parquet":
        stored = _parquet_ranges(opened, reading, pieces)
    else:
        stored = [() for _ in pieces]
    return [structs.replace(piece, file=file, stored=own) for piece, own in zip(pieces, stored, strict=True)]


def _parquet_ranges(file: InputFile, reading: Reading, pieces: list[FilePiece]) -> list[tuple[range, ...]]:
    """The footer, and the needed columns of each piece's row groups."""
    from .readers.arrow import layout_of  # pyarrow is slow to import

    groups, _, footer_bytes = layout_of(file, reading)
    footer = range(max(file.size - footer_bytes - MIN_SPAN_BYTES, 0), file.size)
    chunks = ([chunk for group in groups[piece.start : piece.end] for chunk in group.needed] for piece in pieces)
    return [(footer, *joined(own)) for own in chunks]


def joined(ranges: list[range]) -> list[range]:
    """Neighbours as one, where the gap costs less than a request."""
    runs: list[range] = []
    for each in sorted(ranges, key=lambda each: each.start):
        if runs and each.start - runs[-1].stop <= MIN_SPAN_BYTES:
            runs[-1] = range(runs[-1].start, max(each.stop, runs[-1].stop))
        else:
            runs.append(each)
    return runs


def fetching(piece: Piece) -> Piece:
    """The same piece. If it is remote, its first bytes are now on their way."""
    if not isinstance(piece, FilePiece) or not piece.stored or piece.file.ranges:
        return piece
    ranges = start_fetching(piece.file.stamp, piece.stored)
    return structs.replace(piece, file=structs.replace(piece.file, ranges=ranges))


def fetched_ahead(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """The same pieces. While a remote one is read, those after it are on their way."""
    started: collections.deque[Piece] = collections.deque()
    started_bytes = 0
    for piece in pieces:
        started.append(fetching(piece))
        started_bytes += piece.size
        while len(started) > MAX_REQUESTS or started_bytes > AHEAD_BYTES:
            started_bytes -= started[0].size
            yield started.popleft()
    yield from started
