r"""Take one column out of CSV rows, without the GIL.

This is a shortcut for rows that are valid UTF-8, end in LF or CRLF, have the header's number of cells, and are quoted
as `csv.reader` expects. It stops before any other row, and the reader's parser decides what that means.

    7,"say ""hi"" twice"   ->   say "hi" twice
"""

from typing import NamedTuple

import numpy as np

from .chars import byte_at
from .intrinsics import WINDOW, below, bit_count, copy, equal, first_bit
from .jit import helper, inline, is_small_work, kernel
from .ragged import Array, Ragged, read_only
from .utf8 import is_utf8

GIVE_UP = -1  # as a position
QUOTE, CR, LF = b'"\r\n'
BOM = np.frombuffer(b"\xef\xbb\xbf", np.uint8)
QUOTES_ENCLOSE, QUOTES_ARE_TEXT, QUOTES_STOP = range(3)


class Dialect(NamedTuple):
    """A dialect says how a file's rows are written, and which cell to take."""

    delimiter: int
    quotes: int  # QUOTES_ENCLOSE, QUOTES_ARE_TEXT or QUOTES_STOP
    width: int  # in cells
    column: int  # the one to take
    short_bytes: int  # cells up to this size are listed, so that the caller can look for a header


class Rows(NamedTuple):
    """These are the rows that the kernel has read."""

    texts: Ragged
    lines: Array  # how many lines come before each row, and then how many there are in all
    size: int  # of the rows as they are stored
    short_cells: bytes  # of all columns, each followed by LF


def extract_column(block: memoryview, dialect: Dialect) -> Rows | None:
    """Return the ordinary rows at the start of a block, or None if there are none."""
    if is_small_work(read_rows, len(block)):
        return None
    text = read_only(np.frombuffer(block, np.uint8))
    output = np.empty(len(text) + WINDOW, np.uint8)
    short = np.empty(len(text) + WINDOW, np.uint8)
    offsets = np.empty(len(text) + 1, np.int64)
    lines = np.empty(len(text) + 1, np.int64)
    rows, size, short_size = read_rows(text, dialect, output, offsets, lines, short)
    if not rows:
        return None
    return Rows(
        Ragged(output[: offsets[rows]], offsets[: rows + 1].copy()),
        lines[: rows + 1],
        size,
        short[:short_size].tobytes(),
    )


@inline
def _read_quoted(text: Array, at: int, output: Array, out: int) -> tuple[int, int, int]:
    """Copy the cell whose quote is at `at` to `output[out:]`. Returns where it ends in both, and its line ends."""
    at += 1
    line_ends = 0
    while at + 1 < len(text):
        if at + WINDOW + 1 < len(text):
            plain = first_bit(equal(text, at, QUOTE))
            ends = equal(text, at, LF) | equal(text, at, CR) & ~equal(text, at + 1, LF)
            line_ends += bit_count(ends & below(plain))
            copy(output, out, text, at, WINDOW)
            at += plain
            out += plain
            if plain == WINDOW:
                continue
        byte = byte_at(text, at)
        if byte == QUOTE and byte_at(text, at + 1) != QUOTE:
            return at + 1, out, line_ends
        line_ends += byte == LF or (byte == CR and byte_at(text, at + 1) != LF)
        output[out] = byte
        at += 1 + (byte == QUOTE)
        out += 1
    return GIVE_UP, out, line_ends


@inline
def _read_bare(text: Array, at: int, dialect: Dialect, output: Array, out: int) -> tuple[int, int]:
    """Copy a cell that no quotes enclose to `output[out:]`. Returns where it ends in both."""
    stop = QUOTE if dialect.quotes == QUOTES_STOP else LF
    while at + WINDOW <= len(text):
        plain = first_bit(
            equal(text, at, dialect.delimiter) | equal(text, at, LF) | equal(text, at, CR) | equal(text, at, stop)
        )
        copy(output, out, text, at, WINDOW)
        at += plain
        out += plain
        if plain < WINDOW:
            return at, out
    while at < len(text) and byte_at(text, at) not in (dialect.delimiter, LF, CR, stop):
        output[out] = text[at]
        at += 1
        out += 1
    return at, out


@helper
def _read_row(
    text: Array, at: int, dialect: Dialect, output: Array, out: int, short: Array, short_size: int
) -> tuple[int, int, int, int]:
    """Leave a row's text at `output[out:]`. Returns where it ends in `text`, `output` and `short`, and its lines."""
    lines = 1
    is_blank = byte_at(text, at) in (CR, LF)
    for column in range(1 if is_blank else dialect.width):
        if column and byte_at(text, at) != dialect.delimiter:
            return GIVE_UP, 0, 0, 0
        at += column > 0
        if at < len(text) and byte_at(text, at) == QUOTE and dialect.quotes == QUOTES_ENCLOSE:
            at, stop, line_ends = _read_quoted(text, at, output, out)
            lines += line_ends
        else:
            at, stop = _read_bare(text, at, dialect, output, out)
        if not 0 <= at < len(text):
            return GIVE_UP, 0, 0, 0
        if 0 < stop - out <= dialect.short_bytes:
            copy(short, short_size, output, out, stop - out)
            short_size += stop - out + 1
            short[short_size - 1] = LF
        if column == dialect.column:
            out = stop
    at += byte_at(text, at) == CR
    return (at + 1 if at < len(text) and byte_at(text, at) == LF else GIVE_UP), out, short_size, lines


@kernel
def read_rows(
    text: Array, dialect: Dialect, output: Array, offsets: Array, lines: Array, short: Array
) -> tuple[int, int, int]:
    at = np.int64(0)
    rows = np.int64(0)
    short_size = np.int64(0)
    offsets[0] = lines[0] = 0
    while at < len(text):
        if at + 2 < len(text) and text[at] == BOM[0] and text[at + 1] == BOM[1] and text[at + 2] == BOM[2]:
            break
        end, out, short_end, row_lines = _read_row(text, at, dialect, output, offsets[rows], short, short_size)
        if end == GIVE_UP or not is_utf8(text, at, end):
            break
        at = end
        short_size = short_end
        rows += 1
        offsets[rows] = out
        lines[rows] = lines[rows - 1] + row_lines
    return rows, at, short_size
