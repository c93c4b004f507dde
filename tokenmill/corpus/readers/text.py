"""Plain text: a document is a line, a paragraph, what lies between separators, or the whole file."""

import codecs
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...kernels.ragged import Ragged
from .. import records
from ..files import InputFile
from ..records import ENCODING_REMEDY, BadRecord, Document, Documents, LineCount, Record, only_utf8, repair, too_large
from ..spec import Reading
from ..streams import Block, RecordTooLargeError, after_last_newline, blocks

CR, LF = b"\r\n"
_SMALL_BLOCK_BYTES = 1 << 14  # under this, setting up arrays costs more than splitting in Python
_BLANK_RUN = 1024  # a blank line with more spaces than this still ends a paragraph, but no block or chunk


class Boundary(NamedTuple):
    """What ends a record. A match is at most `reach` bytes long, so that it can be searched for in chunks."""

    pattern: re.Pattern[bytes]
    reach: int

    def first_in(self, data: bytes) -> tuple[int, int] | None:
        """Where the first match starts and ends."""
        if self is LINE_END:  # `find` is twenty times as fast
            at = data.find(b"\n")
            return (at, at + 1) if at >= 0 else None
        match = self.pattern.search(data)
        return match.span() if match else None

    def after_last(self, data: bytearray, new_from: int) -> int:
        """Where the last match ends, or 0 if there is none in the part of `data` that is new."""
        if not self.pattern.search(data, max(new_from - self.reach, 0)):
            return 0
        return max(match.end() for match in self.pattern.finditer(data))


LINE_END = Boundary(re.compile(rb"\n"), 1)
_PARAGRAPH_END = Boundary(re.compile(rb"\n[ \t\r\f\v]{0,%d}\n" % _BLANK_RUN), _BLANK_RUN + 2)
# From the start of a line with text, through all such lines that follow; `.` stops at LF only.
_PARAGRAPH = re.compile(rb"^[^\S\n]*\S.*(?:\n[^\S\n]*\S.*)*", re.MULTILINE)
_BOMS = rb"(?:\xef\xbb\xbf)+"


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
    """The documents of a file, or of its bytes from `start` to `end`, which lie at boundaries."""
    if reading.is_conversations:
        if not start:
            remedy = "Move it away, pass --file_type if it holds records"
            yield BadRecord(lambda: file.path, "this is plain text, among files of conversations", remedy)
        return
    if reading.sample_by == "document":
        yield _whole_file(file, reading)
        return
    boundary = _separator(reading.document_separator) if reading.document_separator else seek_boundary(reading)
    assert boundary is not None
    cut = after_last_newline if boundary is LINE_END else boundary.after_last
    line = 0
    try:
        chunks = file.chunks(start, end)
        for block in chunks if file.content else blocks(chunks, cut):
            block = _without_boms(block, boundary)
            if not block:
                continue
            if boundary is LINE_END and len(block) < _SMALL_BLOCK_BYTES and _first_invalid(block) is None:
                texts = _split_lines(block)
                yield Documents(texts, range(line + 1, line + 1 + len(texts)))
                line += block.count(b"\n")
                continue
            data = np.frombuffer(block, np.uint8)
            newlines = np.flatnonzero(data == LF)
            starts, ends = _lines(data, newlines) if boundary is LINE_END else _spans(block, boundary)
            offsets = np.arange(len(starts)) if boundary is LINE_END else newlines.searchsorted(starts)
            documents = Documents(Ragged.from_ranges(data, starts, ends - starts), line + 1 + offsets)
            bad_row = functools.partial(_bad_span, file, start, line, data, starts, ends)
            yield from only_utf8(documents, reading.encoding_errors, bad_row)
            line += len(newlines)
    except RecordTooLargeError:
        raise too_large(file.place(start, line)) from None
    if end is not None:
        yield LineCount(line)


def _without_boms(block: Block, boundary: Boundary) -> Block:
    """Joining files with `cat` leaves a byte order mark at each seam: where a line or a document starts."""
    if b"\xef" not in block or codecs.BOM_UTF8 not in block:  # looking for one byte is far quicker
        return block
    return re.sub(rb"(\A|\n|%b)%b" % (boundary.pattern.pattern, _BOMS), rb"\1", block)


def _split_lines(block: Block) -> list[bytes]:
    lines = bytes(block).replace(b"\r\n", b"\n").split(b"\n")
    return lines if lines[-1] else lines[:-1]


def _lines(data: np.ndarray, newlines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each line starts and ends, without its LF or CRLF."""
    follows_cr = (newlines > 0) & (data[newlines - 1] == CR)
    starts = np.concatenate(([0], newlines + 1))
    ends = np.append(newlines - follows_cr, len(data))
    return (starts[:-1], ends[:-1]) if data[-1] == LF else (starts, ends)


def _spans(block: Block, boundary: Boundary) -> tuple[np.ndarray, np.ndarray]:
    """Where each paragraph, or each text between separators, starts and ends."""
    if boundary is _PARAGRAPH_END:
        edges = []
        for match in _PARAGRAPH.finditer(block):
            start, end = match.span()
            ends_in_crlf = block[end - 1 : end + 1] == b"\r\n"
            edges += [start, end - ends_in_crlf]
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

    return BadRecord(place, f"not valid {file.encoding.upper()}", ENCODING_REMEDY)


def _first_invalid(text: Block) -> int | None:
    try:
        if not text.isascii():
            text.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def _whole_file(file: InputFile, reading: Reading) -> Record:
    if file.is_seekable and file.size > records.MAX_DOCUMENT_BYTES:
        raise too_large(file.path)
    chunks = file.chunks()
    try:
        text = b"".join(chunks if file.content else blocks(chunks, lambda data, new_from: 0))
    except RecordTooLargeError:
        raise too_large(file.path) from None
    fault = _first_invalid(text)
    if fault is None:
        return Document(text, 1)
    if reading.encoding_errors != "strict":
        return Document(repair(text, reading.encoding_errors), 1)
    place = functools.partial(file.place, 0, text.count(b"\n", 0, fault))
    return BadRecord(place, f"not valid {file.encoding.upper()}", ENCODING_REMEDY)
