"""Read JSON: one record on each line, an array, indented objects, or the list at `json_field`.

A block of ordinary lines goes to our kernel. Any other record goes to msgspec, and if that refuses it, to Python's
own parser, which is more lenient and words the errors.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

import msgspec
import numpy as np

from ...errors import Remedy, Setting, TokenmillError
from ...kernels.json_array import ArrayToLines
from ...kernels.json_lines import extract_field
from ...kernels.ragged import Array, Ragged
from .. import builder
from ..batch import Batch
from ..builder import ENCODING_REMEDY, BatchBuilder, Id, to_utf8, too_large
from ..extraction import Extractor
from ..fields import UnreadableError, are_messages, match_name, match_path, value_name
from ..input_file import Block, InputFile, RecordTooLargeError, blocks
from ..source import Reading
from . import Part
from .text import LINE_END, equal_ranges, whole_records

# Joining files with `cat` leaves a byte order mark at each seam.
_LEADING_SPACE = re.compile(rb"(?:\s+|\xef\xbb\xbf)*+")
_LATER_RECORD = re.compile(rb'[^:\[\s]\s*+\{\s*"')
_NOT_ORDINARY = (msgspec.MsgspecError, ValueError, RecursionError, UnreadableError)
MAX_SPELLINGS = 64  # of the wanted fields, such as Text for text, that the quick decoder is told of
_SEAM = re.compile(r"[ \t\r\n\ufeff]*")
# Python refuses to make an int of thousands of digits.
_PYTHON_PARSER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 600 else float(digits))
# A string, with its colon if it is a key; a bracket; or the quote of a string that has not ended yet.
_TOKEN = re.compile(rb'(?P<string>"(?:[^"\\]++|\\.)*+")\s*+(?P<colon>:)?|[\[\]{}"]', re.DOTALL)
_MAX_NAMES = 12
_MAX_DEPTH = 1000


def cut(file: InputFile, reading: Reading, size: int) -> list[Part]:
    """Cut JSON lines into equal ranges. An array can be read only from its start."""
    return equal_ranges(file.size, size) if file.kind == "jsonl" else []


def read(file: InputFile, out: BatchBuilder, part: range | None = None) -> Iterator[Batch]:
    """Read the records of a file, or the lines that start in a part of it."""
    start, end = whole_records(file, part, LINE_END)
    array = ArrayToLines()
    text: Iterable[bytes] = file.text(start, end)
    if out.reading.json_field:
        text = _Unwrapper(text, out.reading.json_field, file.path).lines()
    elif file.kind == "json":
        text = map(array.rewrite, text)
    reader = _Reader(file, out, start)
    try:
        for block in blocks(text):
            yield from reader.read_block(block)
    except RecordTooLargeError:
        raise too_large(reader.place(), "if it is an object that holds the records, pass --json_field") from None
    if reader.table_error and reader.records == 1 and end in (None, file.size):
        raise reader.table_error
    if array.lacks_closing_bracket:
        yield from out.reject(reader.place, "the array has no closing ], so the file is cut off")
    if part:
        out.tally.lines = reader.line


class _Reader:
    """This reads blocks with one value on each line, and keeps count of the file's own lines."""

    def __init__(self, file: InputFile, out: BatchBuilder, start: int) -> None:
        reading = out.reading
        self._file = file
        self._out = out
        self._start = start
        self._extractor = Extractor(reading)
        self._is_lines = file.kind == "jsonl"
        self._line_end = b"\n" if self._is_lines else b"\r"  # see ArrayToLines
        self._takes_strings = not (
            self._is_lines or reading.text_template or reading.filters or reading.is_conversations
        )
        self._fields = () if reading.all_fields else (*self._extractor.flags, *self._extractor.optional_fields)
        self.line = 0  # how many lie behind
        self.records = 0
        self.table_error: TokenmillError | None = None  # if the first record was skipped, and looks like a whole table

    def place(self) -> str:
        return self._file.place(self._start, self.line)

    def read_block(self, block: Block) -> Iterator[Batch]:
        if extracted := self._extract(block):
            yield from self._out.add_many(*extracted)
            return
        if self._is_lines and (taken := self._take_ordinary(block)):
            lines = self._pass_lines(block, len(taken), block.count(b"\n"))
            for (text, document_id), line in zip(taken, lines, strict=True):
                yield from self._out.add(text, line, document_id)
            return
        # JSON holds no raw CR inside a string, so between lines a lone CR can only be a line end.
        for record in block.splitlines(keepends=True) if self._is_lines else block.split(b"\n"):
            space = _LEADING_SPACE.match(record).end()  # type: ignore[union-attr]
            self.line += record.count(self._line_end, 0, space)
            if space < len(record):
                yield from self._read_record(record[space:])
                self.line += record.count(self._line_end, space)

    def _extract(self, block: Block) -> tuple[Ragged, range | Array, list[Id] | None, Array | None] | None:
        """Return what `add_many` takes of a block, unless the kernel leaves it to the parsers.

        The kernel takes the texts. Any other fields, such as an id, go to msgspec, which skips the texts quickly.
        """
        # In an array, CR stands for a line end. To JSON a tab is the same: a space, and not allowed in a string.
        lines = block if self._is_lines else block.replace(b"\r", b"\t")
        known = {}
        for field in self._extractor.plain_fields:
            if extracted := extract_field(lines, field.encode(errors="surrogateescape")):
                known[field], starts, newlines = extracted
        if not known:
            return None
        texts, ids, filtered = next(iter(known.values())), None, None
        if not self._extractor.is_text_only:
            others = tuple(field for field in self._fields if field not in known)
            try:
                records = _decoder(others).decode_lines(lines) if others else [{}] * len(texts)
                texts, ids, filtered = self._extractor.take_many(records, known)
            except _NOT_ORDINARY:
                return None
        if self._is_lines:
            return texts, self._pass_lines(block, len(texts), newlines), ids, filtered
        line_ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord(self._line_end))
        first = self.line + 1
        self.line += len(line_ends)
        self.records += len(texts)
        return texts, first + line_ends.searchsorted(starts), ids, filtered

    def _take_ordinary(self, block: Block) -> list[tuple[bytes | None, Id]] | None:
        """Take a whole block at once, or return None unless every line is a sound record."""
        try:
            records = _decoder(self._fields).decode_lines(block)
            if len(records) != block.count(b"\n") + (not block.endswith(b"\n")):  # the decoder ignores line ends
                return None
            return list(map(self._extractor.take, records))
        except _NOT_ORDINARY:
            return None

    def _pass_lines(self, block: Block, records: int, newlines: int) -> range | Array:
        """Move past a block that has a record on each line but the blank ones, and return the records' lines."""
        first = self.line + 1
        self.line += newlines
        self.records += records
        if records == newlines + (not block.endswith(b"\n")):
            return range(first, first + records)
        return first + np.flatnonzero([bool(line.strip()) for line in block.split(b"\n")])

    def _read_record(self, record: Block) -> Iterator[Batch]:
        """Read one line, which has several records where files were joined that did not end their last line."""
        value = None
        taken = []
        try:
            try:
                taken = [self._extractor.take(_decoder(self._fields).decode(record))]
            except _NOT_ORDINARY:
                for value in self._parse(record):
                    taken.append(self._take(value))
        except UnreadableError as error:
            yield from self._reject(value, error)
        else:
            for text, document_id in taken:
                yield from self._out.add(text, self.line + 1, document_id)
        self.records += 1

    def _reject(self, value: Any, error: UnreadableError) -> Iterator[Batch]:
        """A value that is no record may hold many, and must then not be skipped unless other records follow it."""
        reading = self._out.reading
        column = reading.text_column
        is_first = not (self._start or self.records or reading.json_field)
        if isinstance(value, list) and any(_has_column(item, column) for item in value):
            problem = "this is an array of records, where one record should be"
            raise TokenmillError(f"{self.place()}: {problem}", "Give it a file of its own")
        is_conversation = reading.is_conversations and isinstance(value, dict) and isinstance(value.get(column), list)
        if is_first and not is_conversation and (table := _as_table(value, column)):
            self.table_error = TokenmillError(f"{self.place()}: {table[0]}", table[1])
            if reading.on_bad_record == "error":
                raise self.table_error
        yield from self._out.reject(self.place, *error.args)

    def _parse(self, record: Block) -> list[Any]:
        """Python's parser also takes what Python's writer may leave in other fields, such as NaN."""
        try:
            text = record.decode(
                errors="strict" if self._out.reading.encoding_errors == "strict" else "surrogateescape"
            )
            values = []
            at = 0
            while at < len(text):
                value, at = _PYTHON_PARSER.raw_decode(text, at)
                values.append(value)
                at = _SEAM.match(text, at).end()  # type: ignore[union-attr]
                if at < len(text) and not (isinstance(value, dict) and text[at] == "{"):
                    raise json.JSONDecodeError("Extra data", text, at)
        except UnicodeDecodeError:
            raise UnreadableError(f"not valid {self._file.encoding.upper()}", ENCODING_REMEDY) from None
        except json.JSONDecodeError as error:
            problem = f"not valid JSON, or cut off ({error.msg.removesuffix(' at')})"
            if not self._is_lines and _may_hold_several(record):
                raise TokenmillError(
                    f"{self.place()}: {problem}. A quote, bracket or comma is out of place here, so the records after "
                    "it cannot be told apart, or skipped. Mend it."
                ) from None
            raise UnreadableError(problem) from None
        except RecursionError:
            raise UnreadableError("the JSON is nested too deeply", "Flatten the record") from None
        return values

    def _take(self, record: Any) -> tuple[bytes | None, Id]:
        """Take a parsed value with every allowance, and remember how its fields are spelled."""
        reading = self._out.reading
        if record is None or (self._takes_strings and isinstance(record, str)):
            return to_utf8(record or "", reading.encoding_errors), b""
        if not isinstance(record, dict) and not reading.all_fields:
            remedy = 'Write each as an object, as to_json(orient="records") does, not as "values" does'
            raise UnreadableError(f"the record is {value_name(record)}, not an object", remedy)
        if reading.missing_is_null and (self._start or self.records):
            record = {field: None for field in self._extractor.text_fields if not match_path(field, record)} | record
        taken = self._extractor.take(record)
        spelled = [found[0] for field in self._fields if (found := match_path(field, record))]
        self._fields = tuple(dict.fromkeys([*self._fields, *spelled]))[:MAX_SPELLINGS]
        return taken


@functools.lru_cache(maxsize=64)
def _decoder(fields: tuple[str, ...]) -> "msgspec.json.Decoder[Any]":
    """Return a decoder that gives a dict of only those top-level keys that can lead to the fields, if any."""
    keys = {prefix for field in fields for prefix in itertools.accumulate(field.split("."), "{}.{}".format)}
    if not keys or not all(key.isprintable() and not {'"', "\\"} & set(key) for key in keys):  # msgspec cannot name it
        return msgspec.json.Decoder(dict)
    make_type: Any = TypedDict
    return msgspec.json.Decoder(make_type("Fields", dict.fromkeys(keys, Any), total=False))


def _may_hold_several(element: Block) -> bool:
    """Say whether an array's element that is not valid JSON may have swallowed its neighbours, or be part of one."""
    return bool(_LATER_RECORD.search(element)) if element.startswith(b"{") else b'"' in element


def _as_table(value: Any, column: str) -> tuple[str, Remedy] | None:
    """If an object holds many records, return the problem and its remedy."""
    if not isinstance(value, dict) or not value or any(map(are_messages, value.values())):
        return None
    first = next(iter(value.values()))
    is_nested = bool(first) and all(isinstance(inner, dict) for inner in value.values())
    if (
        all(isinstance(value.get(key), list) for key in ("columns", "data"))
        or all(map(str.isdigit, value))
        or (is_nested and (all(map(str.isdigit, first)) or (len(value) > 1 and (column in value or column in first))))
    ):
        return "this is a table in one object, as pandas writes it", 'Write it with to_json(orient="records")'
    lists = dict(_lists_in(value, depth=3))
    for name, items in lists.items():
        if name == column or _has_column(items[0], column):
            return f'the records are in a list under "{name}"', Setting("json_field", name)
    for name, items in lists.items():
        if isinstance(items[0], dict) and not _has_column(value, column):
            problem = f'there is no "{column}" field, but a list of records under "{name}"'
            fields = ", ".join(list(items[0])[:_MAX_NAMES])
            return problem, Setting("json_field", f"{name},", f"and --text_column with one of: {fields}")
    return None


def _has_column(value: Any, column: str) -> bool:
    return isinstance(value, dict) and match_path(column, value) is not None


def _lists_in(value: dict[str, Any], depth: int) -> Iterator[tuple[str, list[Any]]]:
    """Yield the lists that are not empty, by dotted name."""
    for key, inner in value.items():
        if isinstance(inner, list) and inner:
            yield key, inner
        elif isinstance(inner, dict) and depth > 1:
            yield from ((f"{key}.{name}", items) for name, items in _lists_in(inner, depth - 1))


class _Unwrapper:
    """This gives the elements of the list at `json_field` as `ArrayToLines` would, a little of the file at a time.

    Outside that list it follows only strings and brackets, and keeps only the line ends.
    """

    def __init__(self, parts: Iterable[bytes], json_field: str, path: str) -> None:
        self._parts = iter(parts)
        self._json_field = json_field
        self._path = path
        self._data = b""
        self._at = 0
        self._keys: list[str | None] = []  # for each open bracket, the latest key; None in an array
        self._other_lists: dict[str, None] = {}
        self._was_found = False  # in the current top-level value

    def lines(self) -> Iterator[bytes]:
        values = 0
        while True:
            token = _TOKEN.search(self._data, self._at)
            may_go_on = not token or token.group() == b'"' or (token["string"] and token.end() == len(self._data))
            if may_go_on:
                yield self._skip_to(token.start() if token else len(self._data))
                if self._read_more():
                    continue
                break
            assert token is not None
            if token.group() == b"[" and self._is_wanted():
                yield self._skip_to(token.start())
                yield from self._elements()
                continue
            if line_ends := self._skip_to(token.end()):
                yield line_ends
            self._follow(token)
            values += not self._keys
        if self._keys or token or not values:
            raise self._cut_off()

    def _skip_to(self, end: int) -> bytes:
        line_ends = b"\r" * self._data.count(b"\n", self._at, end)
        self._at = end
        return line_ends

    def _read_more(self) -> bool:
        """Double what is pending, so that a long string is not scanned once for each part."""
        pending = [self._data[self._at :]]
        if len(pending[0]) > builder.MAX_DOCUMENT_BYTES:
            raise RecordTooLargeError
        added = 0
        for part in self._parts:
            pending.append(part)
            added += len(part)
            if added > len(pending[0]):
                break
        self._data = b"".join(pending)
        self._at = 0
        return added > 0

    def _is_wanted(self) -> bool:
        if not self._keys or None in self._keys:
            return False
        name = ".".join(map(str, self._keys))
        if len(self._other_lists) < _MAX_NAMES:
            self._other_lists[name] = None
        return match_name(self._json_field, [name]) is not None

    def _elements(self) -> Iterator[bytes]:
        self._was_found = True
        array = ArrayToLines()
        while True:
            # A slice at a time, since a file may hold very many short lists.
            lines, taken = array.rewrite_one_array(self._data[self._at : self._at + (1 << 16)])
            self._at += taken
            yield lines
            if not array.is_in_array:
                return
            if self._at == len(self._data) and not self._read_more():
                raise self._cut_off()

    def _follow(self, token: re.Match[bytes]) -> None:
        if token["colon"] and self._keys:
            self._keys[-1] = _decode_key(token["string"])
        elif token.group() in (b"{", b"["):
            self._keys.append("" if token.group() == b"{" else None)
            if len(self._keys) > _MAX_DEPTH:
                raise TokenmillError(f"{self._path}: the JSON is nested too deeply. Flatten it.")
        elif not self._keys:
            raise self._cut_off()
        elif not token["string"]:
            self._keys.pop()
            if not self._keys:
                self._require_found()

    def _require_found(self) -> None:
        if not self._was_found:
            raise TokenmillError(
                f'{self._path} has no list under "{self._json_field}" (found: {", ".join(self._other_lists) or "none"}'
                "). Pass --json_field with the key that holds the records, or leave it out if they are at the top."
            )
        self._was_found = False

    def _cut_off(self) -> TokenmillError:
        return TokenmillError(f"{self._path} is cut off, or its brackets or quotes do not pair up. Fetch it again.")


def _decode_key(string: bytes) -> str:
    text = string.decode(errors="replace")
    try:
        return json.loads(text)
    except ValueError:
        return text
