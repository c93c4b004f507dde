"""Read plain text. `InputFile.layout` says what a document is:

line        what LF or CRLF ends; under `any_line` a lone CR too, as in `datasets`
paragraph   what lies between blank lines
separator   what lies between the `document_separator`s
eos         what lies between lines that hold only an end-of-text token
running     every byte, cut between paragraphs after each multiple of `RUNNING_BYTES`
document    the whole file
"""

import codecs
import functools
import itertools
import math
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...kernels.ragged import Ragged
from ...kernels.utf8 import first_invalid
from ...storage.downloads import cut_evenly
from .. import builder
from ..batch import Batch
from ..builder import ENCODING_REMEDY, BatchBuilder, repair, too_large
from ..input_file import SEARCH_BYTES, Block, InputFile, RecordTooLargeError, after_last_newline, blocks
from ..source import Reading
from . import Part

CR, LF = b"\r\n"
RUNNING_BYTES = 1 << 16  # about 16,000 tokens, which is more than most training contexts
EOS_TOKEN = rb"(?:<\|(?:end_?of_?text|eos)\|>|</s>|<eos>|<EOS>)"
_SMALL_BLOCK_BYTES = 1 << 14  # under this, setting up arrays costs more than splitting in Python
_BLANK_RUN = 1024  # a blank line with more spaces than this still ends a paragraph, but no block or chunk


class Boundary(NamedTuple):
    """A boundary ends a record. A match is at most `reach` bytes long, so that it can be searched for in parts."""

    pattern: re.Pattern[bytes]
    reach: int

    def first_in(self, data: bytes) -> tuple[int, int] | None:
        """Return where the first match starts and ends."""
        if self is LINE_END:  # `find` is twenty times as fast
            at = data.find(b"\n")
            return (at, at + 1) if at >= 0 else None
        match = self.pattern.search(data)
        return match.span() if match else None

    def after_last(self, data: Block, new_from: int) -> int:
        """Return where the last match ends, or 0 if there is none in the part of `data` that is new."""
        if not self.pattern.search(data, max(new_from - self.reach, 0)):
            return 0
        return max(match.end() for match in self.pattern.finditer(data))


LINE_END = Boundary(re.compile(rb"\n"), 1)
_PARAGRAPH_END = Boundary(re.compile(rb"\n[ \t\r\f\v]{0,%d}\n" % _BLANK_RUN), _BLANK_RUN + 2)
_EOS_END = Boundary(re.compile(rb"\n%b *\r?\n" % EOS_TOKEN), 64)
EOS_LINES = re.compile(rb"(?:\A|\r?\n)(?:%b *(?:\r?\n|\Z))+" % EOS_TOKEN)
# Running text is cut after a blank line, or failing that after any line. Text follows, so no document is blank.
_RUNNING_CUTS = (re.compile(rb"\n[^\S\n]*\n(?=[^\S\n]*\S)"), re.compile(rb"\n(?=[^\S\n]*\S)"))
# From the start of a line with text, through all such lines that follow; `.` stops at LF only.
_PARAGRAPH = re.compile(rb"^[^\S\n]*\S.*(?:\n[^\S\n]*\S.*)*", re.MULTILINE)
_BOMS = rb"(?:\xef\xbb\xbf)+"
# A pattern that starts with fixed bytes is searched for many times as fast.
_BOMS_AT_LINE_START = re.compile(rb"\xef\xbb\xbf(?<![^\n]\xef\xbb\xbf)(?:\xef\xbb\xbf)*")


def cut(file: InputFile, reading: Reading, size: int) -> list[Part]:
    """Cut a file into equal ranges, unless its documents can be told only from its start."""
    separator = reading.document_separator or ""
    overlaps_itself = any(separator.startswith(separator[i:]) for i in range(1, len(separator)))
    if file.layout == "document" or overlaps_itself or "\r" in separator:
        return []
    return equal_ranges(file.size, size)


def equal_ranges(total: int, size: int) -> list[Part]:
    """Cut `total` bytes into parts of at most `size`. Reading one takes a little of the next, where a record ends."""
    parts = cut_evenly(range(total), -(-total // size))
    return [(part, len(part), [range(part.start, part.stop + 2 * SEARCH_BYTES)]) for part in parts]


def read(file: InputFile, out: BatchBuilder, part: range | None = None) -> Iterator[Batch]:
    """Read the documents of a file, or those that start in a part of it."""
    if out.reading.is_conversations:
        if not (part and part.start):
            remedy = "Move it away, pass --file_type if it holds records"
            yield from out.reject(lambda: file.path, "this is plain text, among files of conversations", remedy)
    elif file.layout == "document":
        yield from _read_whole(file, out)
    else:
        yield from _read_blocks(file, out, part)


def _read_blocks(file: InputFile, out: BatchBuilder, part: range | None) -> Iterator[Batch]:
    boundary = _boundary(file, out.reading)
    text: Iterator[Block]
    if file.layout == "running":
        start, text = _running_blocks(file, part)
    else:
        start, end = whole_records(file, part, boundary)
        text = blocks(file.text(start, end), after_last_newline if boundary is LINE_END else boundary.after_last)
    line = 0
    try:
        for block in text:
            if file.layout == "any_line":
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if block := _without_boms(block, boundary):
                place = functools.partial(_place, file, start, line, block)
                line += yield from _read_block(block, boundary, line, place, file, out)
    except RecordTooLargeError:
        raise too_large(file.place(start, line)) from None
    if part:
        out.tally.lines = line


def _read_block(
    block: Block, boundary: Boundary, line: int, place: Callable[[int, int], str], file: InputFile, out: BatchBuilder
) -> Generator[Batch, None, int]:
    """Read a block of whole documents that follows `line` lines. Return how many lines it has."""
    is_small = len(block) < _SMALL_BLOCK_BYTES and first_invalid(block) is None
    if is_small and boundary is LINE_END:
        texts = bytes(block).replace(b"\r\n", b"\n").removesuffix(b"\n").split(b"\n")
        yield from out.add_many(texts, range(line + 1, line + 1 + len(texts)))
        return block.count(b"\n")
    if boundary is _EOS_END and not _may_hold_eos(block) and first_invalid(block) is None:
        yield from out.add(bytes(block), line + 1)
        return block.count(b"\n")
    data = np.frombuffer(block, np.uint8)
    newlines = np.flatnonzero(data == LF)
    starts, ends = _lines(data, newlines) if boundary is LINE_END else _spans(block, boundary)
    lines = line + 1 + (np.arange(len(starts)) if boundary is LINE_END else newlines.searchsorted(starts))

    def reject(row: int) -> Iterator[Batch]:
        return out.reject(lambda: place(starts[row], ends[row]), f"not valid {file.encoding.upper()}", ENCODING_REMEDY)

    yield from out.add_unchecked(Ragged.from_ranges(data, starts, ends - starts), lines, reject)
    return len(newlines)


def _may_hold_eos(block: Block) -> bool:
    return b"<" in block and re.search(EOS_TOKEN, block) is not None


def _place(file: InputFile, start: int, line: int, block: Block, first: int, last: int) -> str:
    """Name the line of the first invalid byte in `block[first:last]`."""
    return file.place(start, line + block.count(b"\n", 0, first + (first_invalid(block[first:last]) or 0)))


def _boundary(file: InputFile, reading: Reading) -> Boundary:
    if not reading.document_separator:
        return {"paragraph": _PARAGRAPH_END, "eos": _EOS_END, "running": _EOS_END}.get(file.layout, LINE_END)
    first, *rest = map(re.escape, reading.document_separator.encode(errors="surrogateescape").split(b"\n"))
    pattern = first + b"".join(rb"\r?\n" + each for each in rest)  # a newline in it also matches CRLF
    return Boundary(re.compile(pattern), len(pattern))


def whole_records(file: InputFile, part: range | None, boundary: Boundary) -> tuple[int, int | None]:
    """Move each end of a byte range forward to the next boundary, so that neighbours agree on who reads a record."""
    if part is None:
        return 0, None
    return part.start and _next_boundary(file, boundary, part.start), _next_boundary(file, boundary, part.stop)


def _next_boundary(file: InputFile, boundary: Boundary, offset: int) -> int:
    """Return the end of the first boundary that starts at or after `offset`, or the end of the file."""
    with file.open() as stream:
        for at in range(offset, file.size, SEARCH_BYTES):
            if at - offset > builder.MAX_DOCUMENT_BYTES:
                raise too_large(file.place(offset, 0))
            stream.seek(at)
            found = boundary.first_in(stream.read(SEARCH_BYTES + boundary.reach))
            if found and found[0] < SEARCH_BYTES:
                return at + found[1]
    return file.size


def _running_blocks(file: InputFile, part: range | None) -> tuple[int, Iterator[bytes]]:
    """Return where the part's first document starts, and its documents. A cut depends only on the text around it."""
    if part is None:
        return 0, _cut_running(file.text(), 0, math.inf)
    start = part.start and _next_running_cut(file, part.start)
    text = file.text(start, _next_running_cut(file, part.stop))
    return start, _cut_running(text, max(start - file.bom_bytes, 0), part.stop - file.bom_bytes)


def _next_running_cut(file: InputFile, offset: int) -> int:
    first = max(-(-(offset - file.bom_bytes) // RUNNING_BYTES), 1) * RUNNING_BYTES + file.bom_bytes
    with file.open() as stream:
        for at in range(first, file.size, RUNNING_BYTES):
            stream.seek(at)
            if found := _running_cut(stream.read(RUNNING_BYTES // 2), 0):
                return at + found
    return file.size


def _running_cut(data: Block, at: int) -> int:
    """Return where to cut in the half of `RUNNING_BYTES` that follows `at`, or 0 if no line ends there."""
    found = (pattern.search(data, at, at + RUNNING_BYTES // 2) for pattern in _RUNNING_CUTS)
    return next((match.end() for match in found if match), 0)


def _cut_running(parts: Iterable[bytes], start: int, stop: float) -> Iterator[bytes]:
    """Cut text that begins at the offset `start`, near each multiple of `RUNNING_BYTES` before `stop`."""
    pending = bytearray()
    mark = (start // RUNNING_BYTES + 1) * RUNNING_BYTES
    for part in itertools.chain(parts, [None]):
        pending += part or b""
        while mark < stop and mark + (0 if part is None else RUNNING_BYTES // 2) < start + len(pending):
            if end := _running_cut(pending, mark - start):
                yield bytes(pending[:end])
                del pending[:end]
                start += end
            mark += RUNNING_BYTES
        if len(pending) > builder.MAX_DOCUMENT_BYTES:
            raise RecordTooLargeError
    yield bytes(pending)


def _without_boms(block: Block, boundary: Boundary) -> Block:
    """Joining files with `cat` leaves a byte order mark at each seam: where a line or a document starts."""
    if b"\xef" not in block:  # looking for one byte is far quicker
        return block
    if boundary is LINE_END:
        return _BOMS_AT_LINE_START.sub(b"", block)
    if codecs.BOM_UTF8 not in block:
        return block
    return re.sub(rb"(\A|\n|%b)%b" % (boundary.pattern.pattern, _BOMS), rb"\1", block)


def _lines(data: np.ndarray, newlines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each line starts and ends, without its LF or CRLF."""
    follows_cr = (newlines > 0) & (data[newlines - 1] == CR)
    starts = np.concatenate(([0], newlines + 1))
    ends = np.append(newlines - follows_cr, len(data))
    return (starts[:-1], ends[:-1]) if data[-1] == LF else (starts, ends)


def _spans(block: Block, boundary: Boundary) -> tuple[np.ndarray, np.ndarray]:
    """Return where each paragraph, or each text between separators, starts and ends."""
    if boundary is _PARAGRAPH_END:
        edges = []
        for match in _PARAGRAPH.finditer(block):
            start, end = match.span()
            ends_in_crlf = block[end - 1 : end + 1] == b"\r\n"
            edges += [start, end - ends_in_crlf]
    else:
        pattern = EOS_LINES if boundary is _EOS_END else boundary.pattern
        edges = [0, *(edge for match in pattern.finditer(block) for edge in match.span()), len(block)]
        if edges[-2] == len(block):  # the next block holds what follows the last separator
            del edges[-2:]
    pairs = np.array(edges, np.int64)
    return pairs[::2], pairs[1::2]


def _read_whole(file: InputFile, out: BatchBuilder) -> Iterable[Batch]:
    if file.is_seekable and file.size > builder.MAX_DOCUMENT_BYTES:
        raise too_large(file.path)
    try:
        text = b"".join(file.text() if file.is_seekable else blocks(file.text(), lambda data, new_from: 0))
    except RecordTooLargeError:
        raise too_large(file.path) from None
    if first_invalid(text) is None:
        return out.add(text, 1)
    if out.reading.encoding_errors != "strict":
        return out.add(repair(text, out.reading.encoding_errors), 1)
    place = functools.partial(_place, file, 0, 0, text, 0, len(text))
    return out.reject(place, f"not valid {file.encoding.upper()}", ENCODING_REMEDY)
