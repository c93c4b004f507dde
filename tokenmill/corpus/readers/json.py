"""JSON: one record on each line, an array, or indented objects. Only the text field matters."""

import codecs
import functools
import itertools
import json
import operator
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from ...kernels.json_array import ArrayToLines
from ...kernels.json_lines import extract_field
from ..files import InputFile
from ..records import NOT_UTF8_REMEDY, BadRecord, Record, match_path, no_such_field, too_large
from ..spec import Reading
from ..streams import Block, RecordTooLargeError, blocks

_JSON_TYPES = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    list: "a list",
    dict: "an object",
    str: "text",
}
_FAST_PATH_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError, AttributeError)


class _UnreadableError(Exception):
    """Its arguments are a `BadRecord`'s problem and remedy."""


def read_json(file: InputFile, reading: Reading, start: int, end: int | None) -> Iterator[Record]:
    array = ArrayToLines() if file.kind == "json" else None
    chunks = map(array.rewrite, file.chunks()) if array else file.chunks(start, end)
    line_end = b"\r" if array else b"\n"
    field = _TextField(reading.text_column, file.encoding, bare_strings=bool(array))
    line, name = 0, reading.text_column.encode(errors="surrogateescape")
    try:
        for block in blocks(chunks):
            if not array and (extracted := extract_field(block, name)):
                yield extracted[0]
                line += extracted[1]
                continue
            lines = int(np.count_nonzero(np.frombuffer(block, np.uint8) == line_end[0]))
            if not array and (texts := field.of_block(block, lines)) is not None:
                yield from texts
            else:
                yield from _one_by_one(block, field, line_end, functools.partial(file.place, start), line)
            line += lines
    except RecordTooLargeError:
        raise too_large(file.place(start, line)) from None
    if array and array.lacks_closing_bracket:
        yield BadRecord(functools.partial(file.place, 0, line), "the array has no closing ], so the file is cut off")


def _one_by_one(
    block: Block, field: "_TextField", line_end: bytes, place: Callable[[int], str], line: int
) -> Iterator[Record]:
    # JSON holds no raw CR inside a string, so between lines a lone CR can only be a line end.
    for record in block.splitlines(keepends=True) if line_end == b"\n" else block.split(b"\n"):
        # Joining files with `cat` leaves a byte order mark at each seam.
        body = record.removeprefix(codecs.BOM_UTF8).lstrip()
        if body:
            try:
                yield field.of_record(body)
            except _UnreadableError as error:
                blank_lines = record.count(line_end, 0, len(record) - len(body))
                yield BadRecord(functools.partial(place, line + blank_lines), *error.args)
        line += record.count(line_end)


@functools.lru_cache(maxsize=64)
def _decoder(steps: tuple[tuple[str, str], ...]) -> tuple["msgspec.json.Decoder[Any]", Callable[[Any], str]]:
    """A decoder that skips all fields but the text, and the way to the text in its result.

    A step is a key and the name that it stood for. The decoder refuses a record that has a better match.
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

    def __init__(self, column: str, encoding: str, *, bare_strings: bool) -> None:
        self._column, self._encoding, self._bare_strings = column, encoding, bare_strings
        self._decoder, self._get = _decoder(((column, column),))

    def of_block(self, block: Block, lines: int) -> list[bytes] | None:
        """None unless every line is an ordinary record."""
        try:
            decoded = self._decoder.decode_lines(block)
            # The decoder does not care where lines end.
            is_ordinary = len(decoded) == lines + (not block.endswith(b"\n"))
            return [self._get(record).encode() for record in decoded] if is_ordinary else None
        except _FAST_PATH_ERRORS:
            return None

    def of_record(self, record: Block) -> bytes:
        try:
            return self._get(self._decoder.decode(record)).encode()
        except _FAST_PATH_ERRORS:
            text = self._find_text(self._parse(record))
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            raise _UnreadableError(f"the text holds half of a surrogate pair ({text[error.start]!a})") from None

    def _parse(self, record: Block) -> Any:
        """Python's parser also takes what Python's writer may leave in other fields, such as NaN."""
        try:
            return json.loads(record.decode(), parse_int=float)
        except UnicodeDecodeError:
            raise _UnreadableError(f"not valid {self._encoding.upper()}", NOT_UTF8_REMEDY) from None
        except json.JSONDecodeError as error:
            raise _UnreadableError(f"not valid JSON, or cut off ({error.msg.removesuffix(' at')})") from None
        except RecursionError:
            raise _UnreadableError("the JSON is nested too deeply", "Flatten the record") from None

    def _find_text(self, record: Any) -> str:
        if record is None or (self._bare_strings and isinstance(record, str)):
            return record or ""
        if not isinstance(record, dict):
            raise _UnreadableError(f"the record is {_JSON_TYPES[type(record)]}, not an object")
        value, wanted, steps = record, self._column, []
        while wanted and value is not None:
            step = match_path(wanted, value) if isinstance(value, dict) else None
            if step is None:
                raise _UnreadableError(*no_such_field(self._column, _field_names(record), "field"))
            steps.append((step[0], wanted))
            value, wanted = value[step[0]], step[1]
        if value is None:
            return ""
        if not isinstance(value, str):
            remedy = "Pass --text_column with a field that holds text"
            raise _UnreadableError(f'"{self._column}" is {_JSON_TYPES[type(value)]}, not text', remedy)
        self._decoder, self._get = _decoder(tuple(steps))
        return value


def _field_names(record: dict[str, Any]) -> Iterator[str]:
    for key, value in record.items():
        yield from (f"{key}.{inner}" for inner in value) if isinstance(value, dict) and value else [key]
