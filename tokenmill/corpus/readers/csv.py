"""Read CSV and TSV. Every cell is text, and a row that does not fit the header is never read in part."""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import Remedy, Setting, TokenmillError
from ...kernels.csv_rows import QUOTES_ARE_TEXT, QUOTES_ENCLOSE, QUOTES_STOP, Dialect, extract_column
from .. import builder
from ..batch import Batch
from ..builder import ENCODING_REMEDY, BatchBuilder, Id, repair, to_utf8, too_large
from ..extraction import Extractor
from ..fields import UnreadableError, match_name
from ..input_file import Block, InputFile, RecordTooLargeError, blocks
from ..source import FIELD_END, Reading
from .csv_layout import (
    MAX_TITLE_LINES,
    NO_DELIMITER,
    Layout,
    Row,
    depends_on_guess,
    find_header,
    later_header,
    quotes_are_syntax,
    widest_delimiter,
)

logger = logging.getLogger(__name__)
_NO_QUOTING = Setting("quoting", "none", "if quotes are plain text in this file")
_BOM = "\ufeff"
_SPACES = r"(?:[^\S\n]|\ufeff)*+"
_SPLIT_BYTES = 1 << 12  # are cut into lines at a time, since the kernel may take the rest
_MAX_CELL_LINES = 200  # how far to look for the end of a cell that a misplaced quote has broken


def read(file: InputFile, out: BatchBuilder) -> Iterator[Batch]:
    """Read the rows below the header."""
    reading = out.reading
    # The csv module's limit is global, so it is only ever raised. Reaching ours takes a quote that never closes.
    csv.field_size_limit(max(csv.field_size_limit(), builder.MAX_DOCUMENT_BYTES))
    head = list(itertools.islice(_Lines(file), MAX_TITLE_LINES + 2))
    if len(head) < MAX_TITLE_LINES + 2 and not "".join(head).strip():
        return
    if reading.all_fields:
        yield from _read_all_cells(file, widest_delimiter(head, reading), out)
        return
    layout = find_header(file, head, reading)
    if titles := sum(bool(line.strip()) for line in head[: layout.header_line]):
        logger.info("%s: skipped %d line(s) above the header.", file.path, titles)
    yield from _Table(file, reading, layout, head[layout.header_line]).read(out)


def _read_all_cells(file: InputFile, delimiter: str, out: BatchBuilder) -> Iterator[Batch]:
    """Make a document of each row's cells. There may be no header, so only a first row of single words is one."""
    rows = csv.reader(
        _Lines(file),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if out.reading.quoting == "none" else csv.QUOTE_MINIMAL,
    )
    line = 1
    try:
        for cells in rows:
            if line > 1 or not all(re.fullmatch(r"[\w.-]{0,32}", cell.strip(), re.ASCII) for cell in cells):
                yield from out.add(to_utf8(FIELD_END.join(cells), out.reading.encoding_errors), line)
            line = rows.line_num + 1
    except (csv.Error, UnreadableError) as error:
        raise TokenmillError(f"{file.path}, line {line}: {error}. Mend it.") from None


class _Table:
    """This reads the rows below a header."""

    def __init__(self, file: InputFile, reading: Reading, layout: Layout, header: str) -> None:
        self._file = file
        self._reading = reading
        self._layout = layout
        self._extractor = Extractor(reading)
        self._columns = self._find_columns(layout.header_line)
        self._header = header.strip()
        self._max_header_chars = 4 * len(header) + 256  # of a later header that has as many cells
        self._name = reading.text_column.strip().casefold()
        self._line = layout.header_line + 1  # where the current row starts
        self._open_quote_line: int | None = None  # of the latest skipped row that left a quote open
        is_tabbed = layout.delimiter == "\t" or file.kind == "tsv"
        self._is_guessed = is_tabbed and not reading.quoting and '"' not in header
        if self._is_guessed:
            self._has_quotes = quotes_are_syntax(_parse(self._lines_below_header(), layout, has_quotes=True), layout)
        else:
            self._has_quotes = reading.quoting != "none"

    def _find_columns(self, header_line: int) -> dict[str, int]:
        """Return the place in a row of each field that is needed."""
        names = self._layout.names
        columns = {}
        for field in self._extractor.flags:
            name = match_name(field, names)
            if name is None:
                problem, remedy = self._extractor.missing(field, names, "column")
                raise TokenmillError(f"{self._file.place(0, header_line)}: {problem}", remedy)
            if names.count(name) > 1:
                raise TokenmillError(f'{self._file.place(0, header_line)}: two columns are named "{name}". Rename one.')
            columns[field] = names.index(name)
        optional = self._extractor.optional_fields
        return columns | {field: names.index(field) for field in optional if field in names}

    def _lines_below_header(self) -> "_Lines":
        lines = _Lines(self._file)
        list(itertools.islice(lines, self._line))
        return lines

    def _place(self) -> str:
        return self._file.place(0, self._line)

    def read(self, out: BatchBuilder) -> Iterator[Batch]:
        """Give each block to the kernel first. Of the rows that it leaves, look closely at any that is not ordinary."""
        lines = self._lines_below_header()
        block = None
        while block is not lines.block:
            block = lines.block
            yield from self._read_by_kernel(lines, out)
            for row in _parse(lines, self._layout, self._has_quotes):
                if (text := self._ordinary_text(row)) is not None:
                    yield from out.add(text, self._line + 1)
                else:
                    yield from self._read_closely(row, out)
                self._line += len(row[1])
                if block is not lines.block:
                    break

    def _read_by_kernel(self, lines: "_Lines", out: BatchBuilder) -> Iterator[Batch]:
        layout = self._layout
        if not self._extractor.is_text_only or layout.is_spaced or self._open_quote_line is not None:
            return
        if not layout.delimiter.isascii() and layout.delimiter != NO_DELIMITER:
            return
        dialect = Dialect(
            delimiter=ord(layout.delimiter) if layout.delimiter.isascii() else 0xFF,  # which UTF-8 never holds
            quotes=QUOTES_STOP if self._is_guessed else QUOTES_ENCLOSE if self._has_quotes else QUOTES_ARE_TEXT,
            width=layout.width,
            column=layout.column,
            short_bytes=4 * (len(self._name) + 16),
        )
        rows = extract_column(memoryview(lines.block)[lines.at :], dialect)
        # A cell that is the text column's name may belong to a later header.
        name_cell = rf"\n{_SPACES}{re.escape(self._name)}{_SPACES}\n"
        if rows and not re.search(name_cell, "\n" + rows.short_cells.decode().casefold()):
            yield from out.add_many(rows.texts, rows.lines[:-1] + self._line + 1)
            self._line += int(rows.lines[-1])
            lines.skip(rows.size, int(rows.lines[-1]))

    def _ordinary_text(self, row: Row) -> bytes | None:
        cells, lines = row
        first = lines[0]
        if isinstance(cells, csv.Error) or len(cells) != len(self._layout.names) or not self._extractor.is_text_only:
            return None
        if self._open_quote_line is not None or (self._is_guessed and '"' in first):
            return None
        if len(first) < self._max_header_chars and self._name in first.casefold() and self._names_text(cells):
            return None
        try:
            return cells[self._layout.column].encode()
        except UnicodeEncodeError:
            return None

    def _read_closely(self, row: Row, out: BatchBuilder) -> Iterable[Batch]:
        try:
            if self._take_header(row):
                return ()
            text, document_id = self._document_of(row)
        except UnreadableError as error:
            return out.reject(self._place, *error.args)
        return out.add(text, self._line + 1, document_id)

    def _take_header(self, row: Row) -> bool:
        """Files joined by `cat` each bring their header, which holds for the rows below it."""
        cells, (line, *_) = row
        if isinstance(cells, csv.Error) or not self._names_text(cells):
            return False
        layout = later_header(cells, self._layout, self._reading.text_column, follows_bom=line.startswith(_BOM))
        if layout:
            self._layout = layout
            self._columns = self._find_columns(self._line)
        elif line.strip() == self._header:
            raise UnreadableError(
                "this row repeats the header, so it may start a file that was joined to this one",
                "Pass joined files apart; if it is a document, put it in quotes",
            )
        return bool(layout)

    def _names_text(self, cells: list[str]) -> bool:
        """Whether a cell may be the text column's name."""
        return any(len(cell) < len(self._name) + 16 and self._name in cell.casefold() for cell in cells)

    def _document_of(self, row: Row) -> tuple[bytes | None, Id]:
        cells, lines = row
        width = self._layout.width
        if isinstance(cells, csv.Error):
            if "field limit" in str(cells):
                raise too_large(self._place())
            self._require_one_row(len(lines), lines[1:])
            if _has_odd_quotes(lines):
                self._open_quote_line = self._line
            remedy: Remedy = ("Double each quote in a quoted cell", _NO_QUOTING)
            raise UnreadableError(f"a quote is misplaced or never closed ({cells})", remedy)
        if self._open_quote_line is not None:
            self._require_not_rest_of_row(self._open_quote_line, lines)
        if not any(cell.strip() for cell in cells):
            return b"", b""
        if len(cells) < width or any(cells[width:]):
            self._require_one_row(len(lines), [line for cell in cells for line in cell.splitlines()[1:]])
            remedy = "Put quotes around text that holds the delimiter or a newline"
            if self._is_guessed and not self._has_quotes:
                remedy = Setting("quoting", "csv", "once text that holds the delimiter or a newline is in quotes")
            raise UnreadableError(f"{len(cells)} cell(s) where the header has {width}", remedy)
        if self._is_guessed and '"' in lines[0] and self._is_ambiguous(cells, lines):
            raise TokenmillError(
                f"{self._place()}: it is ambiguous whether these quotes are part of the text",
                Setting("quoting", "csv", "if they enclose cells, as spreadsheets and pandas write them"),
                _NO_QUOTING,
            )
        if self._extractor.is_text_only:
            return self._encode(cells[self._layout.column]), b""
        record = {field: cells[column] for field, column in self._columns.items()}
        try:
            return self._extractor.take(record, are_cells=True)
        except UnreadableError:
            self._encode("".join(record.values()))  # names the encoding, if that is the cause
            raise

    def _is_ambiguous(self, cells: list[str], lines: list[str]) -> bool:
        return any(
            depends_on_guess(cells[column], lines, self._layout._replace(column=column), has_quotes=self._has_quotes)
            for column in self._columns.values()
        )

    def _encode(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError:
            if self._reading.encoding_errors != "strict":
                return repair(text, self._reading.encoding_errors)
            raise UnreadableError(f"not valid {self._file.encoding.upper()}", ENCODING_REMEDY) from None

    def _require_one_row(self, line_count: int, quoted_lines: list[str]) -> None:
        """A bad row may be skipped, but not along with good rows that its open quote has swallowed."""
        delimiters = self._layout.width - 1
        if any(line.strip() and line.count(self._layout.delimiter) >= delimiters for line in quoted_lines):
            raise TokenmillError(
                f"{self._place()}: a quote is misplaced or never closed, and takes in the rows down to line "
                f"{self._line + line_count:,}, so this row cannot be skipped alone",
                "Close or double the quote",
                _NO_QUOTING,
            )

    def _require_not_rest_of_row(self, skipped_line: int, lines: list[str]) -> None:
        """If a quote soon closes that of a skipped row, the lines between were the rest of that row, not rows."""
        if self._line - skipped_line > _MAX_CELL_LINES:
            self._open_quote_line = None
        elif _has_odd_quotes(lines):
            raise TokenmillError(
                f"{self._file.place(0, skipped_line)}: a quote is misplaced in a cell that may go on to line "
                f"{self._line + 1:,}, so this row cannot be skipped alone. Double each quote in a quoted cell."
            )


def _has_odd_quotes(lines: list[str]) -> bool:
    return sum(line.count('"') for line in lines) % 2 == 1


def _after_last_line_end(data: bytearray, new_from: int) -> int:
    # A CR at the very end may be half of a CRLF.
    return max(data.rfind(b"\n", new_from), data.rfind(b"\r", new_from, -1)) + 1


class _Lines:
    """This gives a file's lines. Iterating again goes on where the last iteration stopped."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._blocks = blocks(file.text(), _after_last_line_end)
        self._count = 0
        self.block: Block = b""
        self.at = 0  # where the next line starts in `block`

    def __iter__(self) -> Iterator[str]:
        while self.at < len(self.block) or self._next_block():
            end = self.block.find(b"\n", self.at + _SPLIT_BYTES) + 1 or len(self.block)
            for line in self.block[self.at : end].splitlines(keepends=True):
                self.at += len(line)
                self._count += 1
                yield line.decode(errors="surrogateescape")

    def skip(self, size: int, count: int) -> None:
        """Move past `count` lines of the block, which have `size` bytes."""
        self.at += size
        self._count += count

    def _next_block(self) -> bool:
        try:
            block = next(self._blocks, None)
        except RecordTooLargeError:
            raise too_large(self._file.place(0, self._count)) from None
        if block:
            self.block = block
            self.at = 0
        return bool(block)


def _parse(lines: Iterable[str], layout: Layout, has_quotes: bool) -> Iterator[Row]:
    """Yield each row, without the byte order mark that a joined file may have left at its start."""
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line if len(taken) > 1 else line.lstrip(_BOM)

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
        yield cells, taken
        taken = []
