"""JSON: one record on each line, an array, or indented objects. Only the text field matters.

A block of lines goes to the quickest parser that takes it: our kernel, then msgspec, and last Python's own, a
record at a time, which also words the errors.
"""

import functools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from ...errors import Remedy, TokenmillError
from ...kernels.json_array import ArrayToLines
from ...kernels.json_lines import extract_field
from ...kernels.ragged import Array
from ..fields import UnreadableError
from ..files import InputFile
from ..records import BadRecord, Document, Documents, LineCount, Record, too_large
from ..spec import Reading
from ..streams import Block, RecordTooLargeError, blocks
from .json_layouts import Unwrapper
from .json_records import JsonSyntaxError, LayoutError, RecordParser

# Joining files with `cat` leaves a byte order mark at each seam.
_LEADING_SPACE = re.compile(rb"(?:\s+|\xef\xbb\xbf)*+")
_LATER_RECORD = re.compile(rb'[^:\[\s]\s*+\{\s*"')


def read_json(file: InputFile, reading: Reading, start: int, end: int | None) -> Iterator[Record]:
    """The records of a file; or for JSON lines, of its bytes from `start` to `end`, which lie at line ends."""
    array = ArrayToLines()
    chunks: Iterable[bytes] = file.chunks(start, end)
    if reading.json_field:
        chunks = Unwrapper(chunks, reading.json_field, file.path).lines()
    elif file.kind == "json":
        chunks = map(array.rewrite, chunks)
    reader = _Reader(file, reading, start, end)
    try:
        for block in blocks(chunks):
            yield from reader.read_block(block)
    except RecordTooLargeError:
        raise too_large(reader.place(), "if it is an object that holds the records, pass --json_field") from None
    reader.finish()
    if end is not None:
        yield LineCount(reader.line)
    if array.lacks_closing_bracket:
        yield BadRecord(reader.place, "the array has no closing ], so the file is cut off")


class _Reader:
    """Reads blocks with one value on each line, and keeps count of the file's own lines."""

    def __init__(self, file: InputFile, reading: Reading, start: int, end: int | None) -> None:
        self._file = file
        self._reading = reading
        self._start = start
        self._is_lines = file.kind == "jsonl"
        self._line_end = b"\n" if self._is_lines else b"\r"  # see ArrayToLines
        self.line = 0  # how many lie behind
        self._parser = RecordParser(reading, file.encoding, bare_strings=not self._is_lines)
        self._is_first = start == 0 and end in (None, file.size) and not reading.json_field
        self._first_value: tuple[BadRecord, tuple[str, Remedy]] | None = None  # held back until others follow

    def place(self) -> str:
        return self._file.place(self._start, self.line)

    def read_block(self, block: Block) -> Iterator[Record]:
        if self._is_lines and not self._first_value and self._parser.extractor.is_text_only:
            key = self._reading.text_column.encode(errors="surrogateescape")
            if extracted := extract_field(block, key):
                texts, newlines = extracted
                yield Documents(texts, self._pass_lines(block, len(texts), newlines))
                return
            newlines = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            if documents := self._parser.of_block(block, newlines):
                yield Documents(documents, self._pass_lines(block, len(documents), newlines))
                return
        # JSON holds no raw CR inside a string, so between lines a lone CR can only be a line end.
        for record in block.splitlines(keepends=True) if self._is_lines else block.split(b"\n"):
            space = _LEADING_SPACE.match(record).end()  # type: ignore[union-attr]
            self.line += record.count(self._line_end, 0, space)
            if space < len(record):
                yield from self._read_record(record[space:])
                self.line += record.count(self._line_end, space)

    def _pass_lines(self, block: Block, records: int, newlines: int) -> range | Array:
        """Move past a block that has a record on each line but the blank ones, and return the records' lines."""
        first = self.line + 1
        self.line += newlines
        self._is_first &= not records
        if records == newlines + (not block.endswith(b"\n")):
            return range(first, first + records)
        return first + np.flatnonzero([bool(line.strip()) for line in block.split(b"\n")])

    def _read_record(self, record: Block) -> Iterator[Record]:
        if self._first_value:
            yield self._first_value[0]
            self._first_value = None
        try:
            for text, document_id in self._parser.of_record(record):
                yield Document(text, self.line + 1, document_id)
        except UnreadableError as error:
            bad = BadRecord(functools.partial(self._file.place, self._start, self.line), *error.args)
            if isinstance(error, LayoutError) and error.is_certain:
                problem, remedy = error.layout
                raise TokenmillError(f"{self.place()}: {problem}", remedy) from None
            if isinstance(error, JsonSyntaxError) and not self._is_lines and _may_hold_several(record):
                raise TokenmillError(
                    f"{bad}. A quote, bracket or comma is out of place here, so the records after it cannot be told "
                    "apart, or skipped. Mend it."
                ) from None
            if isinstance(error, LayoutError) and self._is_first:
                self._first_value = bad, error.layout
            else:
                yield bad
        self._is_first = False

    def finish(self) -> None:
        if self._first_value:  # to skip it would be to skip the whole file
            bad, (problem, remedy) = self._first_value
            raise TokenmillError(f"{bad.place()}: {problem}", remedy)


def _may_hold_several(element: Block) -> bool:
    """Whether an array's element that is not valid JSON may have swallowed its neighbours, or be part of one."""
    return bool(_LATER_RECORD.search(element)) if element.startswith(b"{") else b'"' in element
