"""JSON: one record on each line, an array, or indented objects. Only the text field matters.

A block of lines goes to the quickest parser that takes it: our kernel, then msgspec, and last Python's own, a
record at a time, which also words the errors.
"""

import functools
import itertools
import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from ...errors import TokenmillError
from ...kernels.json_array import ArrayToLines
from ...kernels.json_lines import extract_field
from ..fields import Step, find_field, not_text, value_name
from ..files import InputFile
from ..records import ENCODING_REMEDY, BadRecord, Record, UnreadableError, to_utf8, too_large
from ..spec import Reading
from ..streams import Block, RecordTooLargeError, blocks
from .json_layouts import Unwrapper, describe_layout

_FAST_PATH_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError, AttributeError)
# Joining files with `cat` leaves a byte order mark at each seam.
_LEADING_SPACE = re.compile(rb"(?:\s+|\xef\xbb\xbf)*+")
_SEAM = re.compile(r"[ \t\r\n\ufeff]*")
_LATER_RECORD = re.compile(rb'[^:\[\s]\s*+\{\s*"')
_PYTHON_PARSER = json.JSONDecoder(parse_int=float)  # a long integer would be refused, and no number is of use here


class _SyntaxError(UnreadableError):
    pass


class _LayoutError(UnreadableError):
    """The value is no record, but may be a whole table. `layout` says how, for when it is the file's only value."""

    def __init__(self, error: UnreadableError, layout: str, *, is_certain: bool) -> None:
        super().__init__(*error.args)
        self.layout = layout
        self.is_certain = is_certain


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
        self._line = 0
        self._field = _TextField(reading, file.encoding, bare_strings=not self._is_lines)
        self._is_first = start == 0 and end in (None, file.size) and not reading.json_field
        self._first_value: tuple[BadRecord, str] | None = None  # held back until it is known whether others follow

    def place(self) -> str:
        return self._file.place(self._start, self._line)

    def read_block(self, block: Block) -> Iterator[Record]:
        if self._is_lines and not self._first_value:
            key = self._reading.text_column.encode(errors="surrogateescape")
            if extracted := extract_field(block, key):
                texts, lines = extracted
                self._line += lines
                self._is_first &= not len(texts)
                yield texts
                return
            lines = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            if documents := self._field.of_block(block, lines):
                self._line += lines
                self._is_first = False
                yield documents
                return
        # JSON holds no raw CR inside a string, so between lines a lone CR can only be a line end.
        for record in block.splitlines(keepends=True) if self._is_lines else block.split(b"\n"):
            space = _LEADING_SPACE.match(record).end()  # type: ignore[union-attr]
            self._line += record.count(self._line_end, 0, space)
            if space < len(record):
                yield from self._read_record(record[space:])
                self._line += record.count(self._line_end, space)

    def _read_record(self, record: Block) -> Iterator[Record]:
        if self._first_value:
            yield self._first_value[0]
            self._first_value = None
        try:
            yield from self._field.of_record(record)
        except UnreadableError as error:
            bad = BadRecord(functools.partial(self._file.place, self._start, self._line), *error.args)
            if isinstance(error, _LayoutError) and error.is_certain:
                raise TokenmillError(f"{self.place()}: {error.layout}.") from None
            if isinstance(error, _SyntaxError) and not self._is_lines and _may_hold_several(record):
                raise TokenmillError(
                    f"{bad}. A quote, bracket or comma is out of place here, so the records after it cannot be told "
                    "apart, or skipped. Mend it."
                ) from None
            if isinstance(error, _LayoutError) and self._is_first:
                self._first_value = bad, error.layout
            else:
                yield bad
        self._is_first = False

    def finish(self) -> None:
        if self._first_value:  # to skip it would be to skip the whole file
            bad, layout = self._first_value
            raise TokenmillError(f"{bad.place()}: {layout}.")


def _may_hold_several(element: Block) -> bool:
    """Whether an array's element that is not valid JSON may have swallowed its neighbours, or be part of one."""
    return bool(_LATER_RECORD.search(element)) if element.startswith(b"{") else b'"' in element


@functools.lru_cache(maxsize=64)
def _decoder(steps: tuple[Step, ...]) -> tuple["msgspec.json.Decoder[Any]", Callable[[Any], str]]:
    """A decoder that skips all fields but the text, and the way to the text in its result.

    The decoder refuses a record in which another key matches better than the step's.
    """
    kind: Any = str
    for key, wanted in reversed(steps):
        if not (key + wanted).isprintable() or {'"', "\\"} & set(key + wanted):  # msgspec cannot name it
            return msgspec.json.Decoder(type(None)), operator.attrgetter("value")
        prefixes = itertools.accumulate(wanted.split("."), "{}.{}".format)
        rivals = {f"rival{i}": name for i, name in enumerate(prefixes) if name != key}
        fields: list[Any] = [("value", kind), *((name, msgspec.UnsetType, msgspec.UNSET) for name in rivals)]
        kind = msgspec.defstruct("Record", fields, rename={"value": key, **rivals}, gc=False)
    return msgspec.json.Decoder(kind), operator.attrgetter(".".join("value" for _ in steps))


class _TextField:
    """Gets the text out of records: quickly by the exact keys, and where that fails, with every allowance."""

    def __init__(self, reading: Reading, encoding: str, *, bare_strings: bool) -> None:
        self._column = reading.text_column
        self._errors = reading.encoding_errors
        self._encoding = encoding
        self._bare_strings = bare_strings
        self._decoder, self._get = _decoder(((self._column, self._column),))

    def of_block(self, block: Block, lines: int) -> list[bytes] | None:
        """None unless every line is an ordinary record."""
        try:
            decoded = self._decoder.decode_lines(block)
            # The decoder does not care where lines end.
            is_ordinary = len(decoded) == lines + (not block.endswith(b"\n"))
            return [self._get(record).encode() for record in decoded] if is_ordinary else None
        except _FAST_PATH_ERRORS:
            return None

    def of_record(self, record: Block) -> list[bytes]:
        """One text; or several, where files were joined that did not end their last line."""
        try:
            return [self._get(self._decoder.decode(record)).encode()]
        except _FAST_PATH_ERRORS:
            return [self._text_of(value) for value in self._parse(record)]

    def _parse(self, record: Block) -> list[Any]:
        """Python's parser also takes what Python's writer may leave in other fields, such as NaN."""
        try:
            text = record.decode(errors="strict" if self._errors == "strict" else "surrogateescape")
            values = []
            at = 0
            while at < len(text):
                value, at = _PYTHON_PARSER.raw_decode(text, at)
                values.append(value)
                at = _SEAM.match(text, at).end()  # type: ignore[union-attr]
                if at < len(text) and not (isinstance(value, dict) and text[at] == "{"):
                    raise json.JSONDecodeError("Extra data", text, at)
        except UnicodeDecodeError:
            raise UnreadableError(f"not valid {self._encoding.upper()}", ENCODING_REMEDY) from None
        except json.JSONDecodeError as error:
            raise _SyntaxError(f"not valid JSON, or cut off ({error.msg.removesuffix(' at')})") from None
        except RecursionError:
            raise UnreadableError("the JSON is nested too deeply", "Flatten the record") from None
        return values

    def _text_of(self, record: Any) -> bytes:
        try:
            return to_utf8(self._find_text(record), self._errors)
        except UnreadableError as error:
            if layout := describe_layout(record, self._column):
                raise _LayoutError(error, layout, is_certain=isinstance(record, list)) from None
            raise

    def _find_text(self, record: Any) -> str:
        if record is None or (self._bare_strings and isinstance(record, str)):
            return record or ""
        if not isinstance(record, dict):
            remedy = 'Write each as an object, as to_json(orient="records") does, not as "values" does'
            raise UnreadableError(f"the record is {value_name(record)}, not an object", remedy)
        value, steps = find_field(record, self._column)
        if value is None:
            return ""
        if not isinstance(value, str):
            raise not_text(self._column, value)
        self._decoder, self._get = _decoder(tuple(steps))
        return value
