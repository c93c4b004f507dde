"""CSV and TSV. Every cell is text, and a row that does not fit the header is never read in part."""

import csv
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...errors import TokenmillError
from .. import records
from ..files import InputFile
from ..records import NOT_UTF8_REMEDY, BadRecord, Record, match_name, no_such_field, too_large
from ..spec import Reading
from ..streams import RecordTooLargeError, blocks

logger = logging.getLogger(__name__)
DELIMITERS = ",;\t|"
NO_DELIMITER = "\udc00"  # for a file of one column; no decoded text holds it
MAX_TITLE_LINES = 20


class _Layout(NamedTuple):
    header_line: int
    delimiter: str
    width: int
    column: int
    is_spaced: bool  # the header has a space after each delimiter, so that space is no part of a cell


def read_csv(file: InputFile, reading: Reading) -> Iterator[Record]:
    # The csv module's limit is global, so it is only ever raised. Reaching ours takes a quote that never closes.
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_DOCUMENT_BYTES))
    head = list(itertools.islice(_lines(file), MAX_TITLE_LINES + 2))
    if len(head) < MAX_TITLE_LINES + 2 and not "".join(head).strip():
        return
    layout = _find_header(file, head, reading)
    if titles := sum(bool(line.strip()) for line in head[: layout.header_line]):
        logger.info("%s: skipped %d line(s) above the header.", file.path, titles)
    is_tabbed = layout.delimiter == "\t" or file.kind == "tsv"
    has_quotes = not is_tabbed or '"' in head[layout.header_line] or _quotes_are_syntax(file, layout)
    first_line = line = layout.header_line + 1
    rows = _rows(itertools.islice(_lines(file), first_line, None), layout, has_quotes)
    for cells, raw in rows:
        place = functools.partial(file.place, 0, line)
        line += len(raw)
        if isinstance(cells, csv.Error):
            if "field limit" in str(cells):
                raise too_large(place())
            yield BadRecord(
                place, f"a quote is misplaced or never closed ({cells})", "Double each quote in a quoted cell"
            )
        elif not any(cell.strip() for cell in cells):
            yield b""
        elif len(cells) < layout.width or any(cells[layout.width :]):
            remedy = "Put quotes around text that holds the delimiter or a newline"
            yield BadRecord(place, f"{len(cells)} cell(s) where the header has {layout.width}", remedy)
        else:
            try:
                yield cells[layout.column].encode()
            except UnicodeEncodeError:
                yield BadRecord(place, f"not valid {file.encoding.upper()}", NOT_UTF8_REMEDY)


def _after_last_line_end(data: bytearray, new_from: int) -> int:
    # A CR at the very end may be half of a CRLF.
    return max(data.rfind(b"\n", new_from), data.rfind(b"\r", new_from, -1)) + 1


def _lines(file: InputFile) -> Iterator[str]:
    count = 0
    try:
        for block in blocks(file.chunks(), _after_last_line_end):
            for line in block.splitlines(keepends=True):
                yield line.decode(errors="surrogateescape")
                count += 1
    except RecordTooLargeError:
        raise too_large(file.place(0, count)) from None


def _rows(lines: Iterable[str], layout: _Layout, has_quotes: bool) -> Iterator[tuple[list[str] | csv.Error, list[str]]]:
    """Each row's cells, or why it has none, with the lines that it came from."""
    raw: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    reader = csv.reader(
        recorded(), delimiter=layout.delimiter, quoting=quoting, skipinitialspace=layout.is_spaced, strict=True
    )
    while True:
        cells: list[str] | csv.Error
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = error
        yield cells, raw
        raw = []


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(file: InputFile, head: list[str], reading: Reading) -> _Layout:
    """The first line that names the text column. Lines above it are titles if they have fewer cells."""
    delimiters = reading.delimiter or (DELIMITERS if file.kind == "csv" else "\t" + DELIMITERS)
    above: list[str] = []
    for number, line in enumerate(head[: MAX_TITLE_LINES + 1]):
        for delimiter in sorted(delimiters, key=lambda delimiter: -len(_cells(line, delimiter))):
            cells = _cells(line, delimiter)
            if (name := match_name(reading.text_column, cells)) is None:
                continue
            # Directly under a row as wide as itself, it is a row of data that happens to hold the word.
            if number and _filled(_cells(head[number - 1], delimiter)) >= max(_filled(cells), 2):
                continue
            if len(cells) == 1 and name != reading.text_column and _is_wide_header(head[number + 1 :], reading):
                continue
            if cells.count(name) > 1:
                raise TokenmillError(f'{file.place(0, number)}: two columns are named "{name}". Rename one of them.')
            is_spaced = delimiter != " " and line.count(f"{delimiter} ") == line.count(delimiter) > 0
            return _Layout(
                number, delimiter if len(cells) > 1 else NO_DELIMITER, len(cells), cells.index(name), is_spaced
            )
        above.append(line)
    candidates = [(number, _cells(line, delimiter)) for number, line in enumerate(above) for delimiter in delimiters]
    usual_width = max(_filled(cells) for number, cells in candidates if number < 5)
    number, cells = next(pair for pair in candidates if _filled(pair[1]) >= min(usual_width, 2))
    problem, remedy = no_such_field(reading.text_column, cells, "column")
    raise TokenmillError(f"{file.place(0, number)}: {problem}. {remedy}, or --delimiter if the cells are cut wrongly.")


def _is_wide_header(lines: list[str], reading: Reading) -> bool:
    """Whether the next line with any text has several columns, the text column among them."""
    line = next((line for line in lines if line.strip()), "")
    return any(
        reading.text_column in line.rstrip("\r\n").split(delimiter) for delimiter in DELIMITERS if delimiter in line
    )


def _quotes_are_syntax(file: InputFile, layout: _Layout) -> bool:
    """TSV comes in two kinds: spreadsheets and pandas quote cells, while most scripts write quotes as text.

    The first row that only one kind of writer could have made decides.
    """
    only_quoted_text = True
    needless_quotes = False
    for cells, raw in _rows(itertools.islice(_lines(file), layout.header_line + 1, None), layout, True):
        text = "".join(raw)
        if isinstance(cells, csv.Error):
            return False
        if '"' not in text:
            only_quoted_text &= not text.strip()
            continue
        if len(raw) > 1 and layout.width > 1 and all(line.count(layout.delimiter) == layout.width - 1 for line in raw):
            return False
        for cell in cells:
            if '"' in cell:
                return '"' + cell.replace('"', '""') + '"' in text
            if any(char in cell for char in "\t\r\n"):
                return True
            needless_quotes |= bool(cell) and f'"{cell}"' in text and "," not in cell and ";" not in cell
    return only_quoted_text or not needless_quotes
