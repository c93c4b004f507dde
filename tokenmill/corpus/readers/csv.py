"""Read CSV and TSV. Every cell is text, and a row that does not fit the header is never read in part.

The header, the delimiter, and whether quotes are syntax or text are found from the file's first rows.
"""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...errors import Remedy, Setting, TokenmillError
from ...kernels.csv_rows import QUOTES_ARE_TEXT, QUOTES_ENCLOSE, QUOTES_STOP, Dialect, extract_column
from .. import builder
from ..batch import Batch
from ..builder import ENCODING_REMEDY, BatchBuilder, Id, repair, to_utf8, too_large
from ..extraction import Extractor
from ..fields import DELIMITERS, UnreadableError, match_name, plain_name
from ..input_file import Block, InputFile, RecordTooLargeError, blocks
from ..source import FIELD_END, Reading

NO_DELIMITER = "\udc00"  # for a file of one column; no decoded text holds it
MAX_TITLE_LINES = 20
_NO_QUOTING = Setting("quoting", "none", "if quotes are plain text in this file")
_BOM = "\ufeff"
_SPACES = r"(?:[^\S\n]|\ufeff)*+"
_SPLIT_BYTES = 1 << 12  # are cut into lines at a time, since the kernel may take the rest
_MAX_CELL_LINES = 200  # how far to look for the end of a cell that a misplaced quote has broken


class Layout(NamedTuple):
    """This is what a header says of the rows below it."""

    header_line: int
    delimiter: str
    names: list[str]
    column: int  # of the text
    is_spaced: bool  # the header has a space after each delimiter, so that space is no part of a cell

    @property
    def width(self) -> int:
        return len(self.names)

    def fits(self, line: str) -> bool:
        """Say whether a line has a row's number of cells, if its quotes are text."""
        return line.count(self.delimiter) == self.width - 1


Row = tuple[list[str] | csv.Error, list[str]]  # its cells, or why it has none; and the lines that it came from


def read(file: InputFile, out: BatchBuilder) -> Iterator[Batch]:
    """Read the rows below the header."""
    reading = out.reading
    # The csv module's limit is global, so it is only ever raised. Reaching ours takes a quote that never closes.
    csv.field_size_limit(max(csv.field_size_limit(), builder.MAX_DOCUMENT_BYTES))
    head = list(itertools.islice(_Lines(file), MAX_TITLE_LINES + 2))
    if len(head) < MAX_TITLE_LINES + 2 and not "".join(head).strip():
        return
    if reading.all_fields:
        yield from _read_all_cells(file, _widest_delimiter(head, reading), out)
        return
    layout = _find_header(file, head, reading)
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


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(file: InputFile, head: list[str], reading: Reading) -> Layout:
    """Find the first line that names the text column. Lines above it are titles if they have fewer cells."""
    delimiters = reading.delimiter or (DELIMITERS if file.kind == "csv" else "\t" + DELIMITERS)
    candidates = head[: MAX_TITLE_LINES + 1]
    for number, line in enumerate(candidates):
        for delimiter in sorted(delimiters, key=lambda delimiter: -len(_split_line(line, delimiter))):
            cells = _split_line(line, delimiter)
            name = match_name(reading.text_column, cells)
            if name is None:
                continue
            # Directly under a row as wide as itself, it is a row of data that happens to hold the word.
            if number and _filled(_split_line(head[number - 1], delimiter)) >= max(_filled(cells), 2):
                continue
            if len(cells) == 1 and name != reading.text_column and _is_wide_header(head[number + 1 :], reading):
                continue
            return Layout(
                header_line=number,
                delimiter=delimiter if len(cells) > 1 else NO_DELIMITER,
                names=cells,
                column=cells.index(name),
                is_spaced=delimiter != " " and line.count(f"{delimiter} ") == line.count(delimiter) > 0,
            )
    raise _no_header(file, candidates, delimiters, reading)


def _no_header(file: InputFile, lines: list[str], delimiters: str, reading: Reading) -> TokenmillError:
    """Word the error for a missing column, with the names in the line that is most likely the header."""
    splits = [(number, _split_line(line, delimiter)) for number, line in enumerate(lines) for delimiter in delimiters]
    usual_width = max(_filled(cells) for number, cells in splits if number < 5)
    number, cells = next(split for split in splits if _filled(split[1]) >= min(usual_width, 2))
    if _are_values(cells):
        return TokenmillError(
            f'{file.place(0, number)}: the first row seems to be data, so there is no "{reading.text_column}" column',
            "Add a header row that names the columns",
            Setting("text_column", clause="with the column's name, if this row is the header"),
        )
    problem, remedy = Extractor(reading).missing(reading.text_column, cells, "column")
    recut = Setting("delimiter", clause="if the cells are cut wrongly")
    return TokenmillError(f"{file.place(0, number)}: {problem}", remedy, recut)


def _are_values(cells: list[str]) -> bool:
    """Say whether a row has a sentence or a number, as no header does. pandas numbers unnamed columns from 0."""
    if cells[-2:] in ([str(len(cells) - 2), str(len(cells) - 1)], [str(len(cells) - 3), str(len(cells) - 2)]):
        return False
    return any(len(cell.split()) > 3 or re.fullmatch(r"[-+]?[\d.]+|.*[\w)][.!]", cell.strip()) for cell in cells)


def _is_wide_header(lines: list[str], reading: Reading) -> bool:
    """Say whether the next line with any text has several columns, the text column among them."""
    line = next((line for line in lines if line.strip()), "")
    return any(
        reading.text_column in line.rstrip("\r\n").split(delimiter) for delimiter in DELIMITERS if delimiter in line
    )


def _quotes_are_syntax(rows: Iterable[Row], layout: Layout) -> bool:
    """TSV comes in two kinds: spreadsheets and pandas quote cells, while most scripts write quotes as text.

    `rows` are parsed as if quotes were syntax. The first that only one kind of writer could have made decides.
    """
    every_row_has_quotes = True
    needless_quotes = False
    for cells, lines in rows:
        text = "".join(lines)
        if isinstance(cells, csv.Error):
            return False
        if '"' not in text:
            every_row_has_quotes &= not text.strip()
            continue
        if len(lines) > 1 and layout.width > 1 and all(map(layout.fits, lines)):
            return False
        for cell in cells:
            if '"' in cell:
                return _quoted(cell) in text
            if any(char in cell for char in "\t\r\n"):
                return True
            needless_quotes |= bool(cell) and _quoted(cell) in text and "," not in cell and ";" not in cell
    return every_row_has_quotes or not needless_quotes


def _depends_on_guess(text: str, lines: list[str], layout: Layout, *, has_quotes: bool) -> bool:
    """Say whether a row would have had another text, had the other rows led `_quotes_are_syntax` to the other answer.

    Taken alone, a cell is quoted only if it needs to be: if it holds a quote, a tab or a line end.
    """
    if not has_quotes:
        inside = text[1:-1].replace('""', '"')
        return '"' in inside and _quoted(inside) == text
    if not all(map(layout.fits, lines)):
        return False
    if len(lines) > 1:
        return layout.width > 1
    as_written = lines[0].rstrip("\r\n").split(layout.delimiter)[layout.column]
    return bool(text.strip()) and as_written.lstrip(" ") == f'"{text}"' and "\t" not in text


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _widest_delimiter(head: list[str], reading: Reading) -> str:
    """Return the delimiter that cuts most of these lines into the same number of cells, and that above one."""

    def lines_alike(delimiter: str) -> tuple[int, int]:
        widths = Counter(len(_split_line(line, delimiter)) for line in head)
        return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))

    return max(reading.delimiter or DELIMITERS, key=lines_alike)


logger = logging.getLogger(__name__)


class _Table:
    """This reads the rows below a header."""

    def __init__(self, file: InputFile, reading: Reading, layout: Layout, header: str) -> None:
        self._file = file
        self._reading = reading
        self._layout = layout
        self._extractor = Extractor(reading)
        self._columns = self._find_columns(layout.header_line)
        self._header = header.strip()
        self._max_header_chars = 4 * len(header) + 1024  # of a later header
        self._name = reading.text_column.strip().casefold()
        self._line = layout.header_line + 1  # where the current row starts
        self._open_quote_line: int | None = None  # of the latest skipped row that left a quote open
        is_tabbed = layout.delimiter == "\t" or file.kind == "tsv"
        self._is_guessed = is_tabbed and not reading.quoting and '"' not in header
        if self._is_guessed:
            self._has_quotes = _quotes_are_syntax(_parse(self._lines_below_header(), layout, has_quotes=True), layout)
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
        """Give each block to the kernel first. The rows that it leaves go to the `csv` module, and are checked."""
        lines = self._lines_below_header()
        block = None
        while block is not lines.block:
            block = lines.block
            yield from self._read_by_kernel(lines, out)
            for row in _parse(lines, self._layout, self._has_quotes):
                try:
                    if (text := self._ordinary_text(*row)) is not None:
                        yield from out.add(text, self._line + 1)
                    elif not self._take_header(row):
                        text, document_id = self._document_of(row)
                        yield from out.add(text, self._line + 1, document_id)
                except UnreadableError as error:
                    yield from out.reject(self._place, *error.args)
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

    def _ordinary_text(self, cells: list[str] | csv.Error, lines: list[str]) -> bytes | None:
        """Return the text of a row that needs none of the checks, which for short rows take a fifth of a run."""
        line = lines[0]
        if not self._extractor.is_text_only or self._open_quote_line is not None or isinstance(cells, csv.Error):
            return None
        is_odd = len(cells) != len(self._layout.names) or (self._is_guessed and '"' in line)
        if is_odd or self._may_be_header(cells, line):
            return None
        try:
            return cells[self._layout.column].encode()
        except UnicodeEncodeError:
            return None

    def _may_be_header(self, cells: list[str], line: str) -> bool:
        if len(line) >= self._max_header_chars or self._name not in line.casefold():
            return False
        return any(len(cell) < len(self._name) + 16 and self._name in cell.casefold() for cell in cells)

    def _take_header(self, row: Row) -> bool:
        """Files joined by `cat` each bring their header, which holds for the rows below it."""
        cells, (line, *_) = row
        if isinstance(cells, csv.Error) or not self._may_be_header(cells, line):
            return False
        if (name := match_name(self._reading.text_column, cells)) is None:
            return False
        names, known = (list(map(plain_name, each)) for each in (cells, self._layout.names))
        shares_another_name = len((set(names) & set(known)) - {""}) > 1
        if line.startswith(_BOM) or shares_another_name or (names == known and len(names) > 1):
            self._layout = self._layout._replace(names=cells, column=cells.index(name))
            self._columns = self._find_columns(self._line)
            return True
        if line.strip() == self._header:
            raise UnreadableError(
                "this row repeats the header, so it may start a file that was joined to this one",
                "Pass joined files apart; if it is a document, put it in quotes",
            )
        return False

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
            _depends_on_guess(cells[column], lines, self._layout._replace(column=column), has_quotes=self._has_quotes)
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


def _after_last_line_end(data: Block, new_from: int) -> int:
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
