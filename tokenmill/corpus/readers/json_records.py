"""Parse single JSON records, and take from them what the reading arguments ask for."""

import functools
import itertools
import json
import operator
import re
from collections.abc import Callable
from typing import Any, TypedDict

import msgspec

from ...errors import Remedy
from ..extraction import Extractor
from ..fields import Step, UnreadableError, find_field, not_text, value_name
from ..records import ENCODING_REMEDY, Id, to_utf8
from ..spec import Reading
from ..streams import Block
from .json_layouts import describe_layout

_FAST_PATH_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError, AttributeError, UnreadableError)
_SEAM = re.compile(r"[ \t\r\n\ufeff]*")
# Python refuses to make an int of thousands of digits.
_PYTHON_PARSER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 600 else float(digits))


class JsonSyntaxError(UnreadableError):
    pass


class LayoutError(UnreadableError):
    """The value is no record, but may be a whole table. `layout` says how, for when it is the file's only value."""

    def __init__(self, error: UnreadableError, layout: tuple[str, Remedy], *, is_certain: bool) -> None:
        super().__init__(*error.args)
        self.layout = layout
        self.is_certain = is_certain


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


@functools.lru_cache(maxsize=64)
def _fields_decoder(fields: tuple[str, ...]) -> "msgspec.json.Decoder[Any]":
    """Gives a dict of only those top-level keys that can lead to the fields."""
    keys = {prefix for field in fields for prefix in itertools.accumulate(field.split("."), "{}.{}".format)}
    if not all(key.isprintable() and not {'"', "\\"} & set(key) for key in keys):  # msgspec cannot name it
        return msgspec.json.Decoder(dict)
    make_type: Any = TypedDict
    return msgspec.json.Decoder(make_type("Fields", dict.fromkeys(keys, Any), total=False))


class RecordParser:
    """Gets the text out of records: quickly by the exact keys, and where that fails, with every allowance."""

    def __init__(self, reading: Reading, encoding: str, *, bare_strings: bool) -> None:
        self.extractor = Extractor(reading)
        self._fields = (*self.extractor.flags, *self.extractor.optional_fields)
        self._column = reading.text_column
        self._is_conversations = reading.is_conversations
        self._errors = reading.encoding_errors
        self._encoding = encoding
        self._bare_strings = bare_strings and not (reading.text_template or reading.filters or reading.is_conversations)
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

    def of_record(self, record: Block) -> list[tuple[bytes, Id]]:
        """One text and its id; or several, where files were joined that did not end their last line."""
        try:
            if self.extractor.is_text_only:
                return [(self._get(self._decoder.decode(record)).encode(), b"")]
            return [self.extractor.take(_fields_decoder(self._fields).decode(record))]
        except _FAST_PATH_ERRORS:
            return [self._take(value) for value in self._parse(record)]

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
            raise JsonSyntaxError(f"not valid JSON, or cut off ({error.msg.removesuffix(' at')})") from None
        except RecursionError:
            raise UnreadableError("the JSON is nested too deeply", "Flatten the record") from None
        return values

    def _take(self, record: Any) -> tuple[bytes, Id]:
        try:
            if isinstance(record, dict) and not self.extractor.is_text_only:
                return self.extractor.take(record)
            return to_utf8(self._find_text(record), self._errors), b""
        except UnreadableError as error:
            is_conversation = (
                self._is_conversations and isinstance(record, dict) and isinstance(record.get(self._column), list)
            )
            if not is_conversation and (layout := describe_layout(record, self._column)):
                raise LayoutError(error, layout, is_certain=isinstance(record, list)) from None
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
