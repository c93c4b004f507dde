"""Find a table's header, its delimiter, and whether its quotes are syntax or text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ...errors import Setting, TokenmillError
from ..extraction import Extractor
from ..fields import match_name, plain_name
from ..input_file import InputFile
from ..sniffing import DELIMITERS
from ..source import Reading

NO_DELIMITER = "\udc00"  # for a file of one column; no decoded text holds it
MAX_TITLE_LINES = 20


class Layout(NamedTuple):
    header_line: int
    delimiter: str
    names: list[str]
    column: int  # of the text
    is_spaced: bool  # the header has a space after each delimiter, so that space is no part of a cell

    @property
    def width(self) -> int:
        return len(self.names)

    def fits(self, line: str) -> bool:
        """Whether a line has a row's number of cells, if its quotes are text."""
        return line.count(self.delimiter) == self.width - 1


Row = tuple[list[str] | csv.Error, list[str]]  # its cells, or why it has none; and the lines that it came from


def split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(file: InputFile, head: list[str], reading: Reading) -> Layout:
    """Find the first line that names the text column. Lines above it are titles if they have fewer cells."""
    delimiters = reading.delimiter or (DELIMITERS if file.kind == "csv" else "\t" + DELIMITERS)
    candidates = head[: MAX_TITLE_LINES + 1]
    for number, line in enumerate(candidates):
        for delimiter in sorted(delimiters, key=lambda delimiter: -len(split_line(line, delimiter))):
            cells = split_line(line, delimiter)
            name = match_name(reading.text_column, cells)
            if name is None:
                continue
            # Directly under a row as wide as itself, it is a row of data that happens to hold the word.
            if number and _filled(split_line(head[number - 1], delimiter)) >= max(_filled(cells), 2):
                continue
            if len(cells) == 1 and name != reading.text_column and _is_wide_header(head[number + 1 :], reading):
                continue
            if cells.count(name) > 1:
                raise TokenmillError(f'{file.place(0, number)}: two columns are named "{name}". Rename one of them.')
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
    splits = [(number, split_line(line, delimiter)) for number, line in enumerate(lines) for delimiter in delimiters]
    usual_width = max(_filled(cells) for number, cells in splits if number < 5)
    number, cells = next(split for split in splits if _filled(split[1]) >= min(usual_width, 2))
    if are_values(cells):
        return TokenmillError(
            f'{file.place(0, number)}: the first row seems to be data, so there is no "{reading.text_column}" column',
            "Add a header row that names the columns",
            Setting("text_column", clause="with the column's name, if this row is the header"),
        )
    problem, remedy = Extractor(reading).missing(reading.text_column, cells, "column")
    recut = Setting("delimiter", clause="if the cells are cut wrongly")
    return TokenmillError(f"{file.place(0, number)}: {problem}", remedy, recut)


def are_values(cells: list[str]) -> bool:
    """Whether a row has a sentence or a number, as no header does. pandas numbers unnamed columns from 0."""
    if cells[-2:] in ([str(len(cells) - 2), str(len(cells) - 1)], [str(len(cells) - 3), str(len(cells) - 2)]):
        return False
    return any(len(cell.split()) > 3 or re.fullmatch(r"[-+]?[\d.]+|.*[\w)][.!]", cell.strip()) for cell in cells)


def _is_wide_header(lines: list[str], reading: Reading) -> bool:
    """Whether the next line with any text has several columns, the text column among them."""
    line = next((line for line in lines if line.strip()), "")
    return any(
        reading.text_column in line.rstrip("\r\n").split(delimiter) for delimiter in DELIMITERS if delimiter in line
    )


def later_header(cells: list[str], layout: Layout, column: str, *, follows_bom: bool) -> Layout | None:
    """Return the layout from here on, if a row is the header of a file that was joined to this one."""
    name = match_name(column, cells)
    if name is None:
        return None
    names = [plain_name(cell) for cell in cells]
    known = [plain_name(cell) for cell in layout.names]
    shares_another_name = len((set(names) & set(known)) - {""}) > 1
    if follows_bom or shares_another_name or (names == known and layout.width > 1):
        return layout._replace(names=cells, column=cells.index(name))
    return None


def quotes_are_syntax(rows: Iterable[Row], layout: Layout) -> bool:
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


def depends_on_guess(text: str, lines: list[str], layout: Layout, *, has_quotes: bool) -> bool:
    """Whether a row would have had another text, had the other rows led `quotes_are_syntax` to the other answer.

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


def widest_delimiter(head: list[str], reading: Reading) -> str:
    """Return the delimiter that cuts most of these lines into the same number of cells, and that above one."""

    def lines_alike(delimiter: str) -> tuple[int, int]:
        widths = Counter(len(split_line(line, delimiter)) for line in head)
        return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))

    return max(reading.delimiter or DELIMITERS, key=lines_alike)
