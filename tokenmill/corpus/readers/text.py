"""Plain text: a document is a line, a paragraph, what lies between separators, or the whole file."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...kernels.ragged import Ragged
from .. import records
from ..files import InputFile
from ..records import NOT_UTF8_REMEDY, BadRecord, Record, only_utf8, too_large
from ..spec import Reading
from ..streams import Block, RecordTooLargeError, blocks

CR, LF = b"\r\n"
_BLANK_RUN = 1024  # a blank line with more spaces than this still ends a paragraph, but no block or unit


class Boundary(NamedTuple):
    """What ends a record. A match is at most `reach` bytes long, so that it can be searched for in chunks."""

    pattern: re.Pattern[bytes]
    reach: int

    def after_last(self, data: bytearray, new_from: int) -> int:
        if not self.pattern.search(data, max(new_from - self.reach, 0)):
            return 0
        return max(match.end() for match in self.pattern.finditer(data))


LINE_END = Boundary(re.compile(rb"\n"), 1)
_PARAGRAPH_END = Boundary(re.compile(rb"\n[ \t\r\f\v]{0,%d}\n" % _BLANK_RUN), _BLANK_RUN + 2)
# From the start of a line with text, through all such lines that follow; `.` stops at LF only.
_PARAGRAPH = re.compile(rb"^[^\S\n]*\S.*(?:\n[^\S\n]*\S.*)*", re.MULTILINE)


def seek_boundary(reading: Reading) -> Boundary | None:
    """The boundary to look for from the middle of a file, or None if documents can be told only from its start."""
    if separator := reading.document_separator:
        overlaps_itself = any(separator.startswith(separator[i:]) for i in range(1, len(separator)))
        return None if overlaps_itself or "\r" in separator else _separator(separator)
    return {"document": None, "paragraph": _PARAGRAPH_END}.get(reading.sample_by, LINE_END)


def _separator(separator: str) -> Boundary:
    """A newline in the separator also matches CRLF."""
    first, *rest = (re.escape(part) for part in separator.encode(errors="surrogateescape").split(b"\n"))
    pattern = first + b"".join(rb"\r?\n" + part for part in rest)
    return Boundary(re.compile(pattern), len(pattern))


def read_text(file: InputFile, reading: Reading, start: int, end: int | None) -> Iterator[Record]:
    if reading.sample_by == "document":
        yield _whole_file(file)
        return
    boundary = _separator(reading.document_separator) if reading.document_separator else seek_boundary(reading)
    assert boundary is not None
    chunks, line = file.chunks(start, end), 0
    try:
        for block in blocks(chunks) if boundary is LINE_END else blocks(chunks, boundary.after_last):
            data = np.frombuffer(block, np.uint8)
            starts, ends = _lines(data) if boundary is LINE_END else _spans(block, boundary)
            documents = Ragged.from_ranges(data, starts, ends - starts)
            yield from only_utf8(documents, functools.partial(_bad_span, file, start, line, data, starts, ends))
            line += int(np.count_nonzero(data == LF))
    except RecordTooLargeError:
        raise too_large(file.place(start, line)) from None


def _lines(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    newlines = np.flatnonzero(data == LF)
    starts = np.concatenate(([0], newlines + 1))
    ends = np.append(newlines - ((newlines > 0) & (data[newlines - 1] == CR)), len(data))
    return (starts[:-1], ends[:-1]) if data[-1] == LF else (starts, ends)


def _spans(block: Block, boundary: Boundary) -> tuple[np.ndarray, np.ndarray]:
    if boundary is _PARAGRAPH_END:
        spans = [match.span() for match in _PARAGRAPH.finditer(block)]
        edges = [edge for start, end in spans for edge in (start, end - (block[end - 1 : end + 1] == b"\r\n"))]
    else:
        edges = [0, *(edge for match in boundary.pattern.finditer(block) for edge in match.span()), len(block)]
        if edges[-2] == len(block):  # the next block holds what follows the last separator
            del edges[-2:]
    pairs = np.array(edges, np.int64)
    return pairs[::2], pairs[1::2]


def _bad_span(
    file: InputFile, start: int, line: int, data: np.ndarray, starts: np.ndarray, ends: np.ndarray, row: int
) -> BadRecord:
    def place() -> str:
        fault = starts[row] + (_first_invalid(data[starts[row] : ends[row]].tobytes()) or 0)
        return file.place(start, line + int(np.count_nonzero(data[:fault] == LF)))

    return BadRecord(place, f"not valid {file.encoding.upper()}", NOT_UTF8_REMEDY)


def _first_invalid(text: Block) -> int | None:
    try:
        if not text.isascii():
            text.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def _whole_file(file: InputFile) -> Record:
    if file.is_seekable and file.stamp.size > records.MAX_DOCUMENT_BYTES:
        raise too_large(file.path)
    try:
        text = b"".join(blocks(file.chunks(), lambda data, new_from: 0))
    except RecordTooLargeError:
        raise too_large(file.path) from None
    if (fault := _first_invalid(text)) is None:
        return text
    place = functools.partial(file.place, 0, text.count(b"\n", 0, fault))
    return BadRecord(place, f"not valid {file.encoding.upper()}", NOT_UTF8_REMEDY)
