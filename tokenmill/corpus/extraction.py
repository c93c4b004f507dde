"""Take a document's text and id from a record, if it passes the filters. `readers.tables` does the same by column."""

import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import Remedy
from ..kernels.ragged import Array, Ragged, copy_ranges, offsets_of
from .builder import Id, to_utf8
from .conversations import conversation_of, optional_fields, stored_form
from .fields import (
    Condition,
    Template,
    UnreadableError,
    find_field,
    no_such_field,
    not_text,
    parse_template,
    value_name,
)
from .source import FIELD_END, Reading


class Extractor:
    """These are the fields that the reading arguments name, and what each is for."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.template = parse_template(reading.text_template) if reading.text_template else None
        self.filters = [[Condition(*condition) for condition in group] for group in reading.filters or ()]
        self.text_fields = self.template.fields if self.template else (reading.text_column,)
        self.flags = {condition.field: "filters" for group in self.filters for condition in group}  # by field
        if reading.id_column:
            self.flags[reading.id_column] = "id_column"
        is_nested = reading.is_conversations or reading.all_fields
        # No step looks at the values of these, so they need never become Python's strings.
        self.plain_fields = [] if is_nested else [field for field in self.text_fields if field not in self.flags]
        self.flags |= dict.fromkeys(self.text_fields, "text_template" if self.template else "text_column")
        self.optional_fields: tuple[str, ...] = ()  # read where a record has them
        if reading.is_conversations:
            self.text_fields = (*(self.template.fields if self.template else ()), *reading.conversation_fields.values())
            self.optional_fields = tuple(name for name in optional_fields(reading) if name not in self.text_fields)
            self.flags |= {field: flag for flag, field in reading.conversation_fields.items()}
        if reading.all_fields:
            self.text_fields = ()
            self.flags = {field: flag for field, flag in self.flags.items() if flag != "text_column"}
        self.is_text_only = not reading.all_fields and not (
            self.template or self.filters or reading.id_column or reading.is_conversations
        )

    def missing(self, field: str, names: list[str], noun: str) -> tuple[str, Remedy]:
        """Return the problem and the remedy for a field that is not among `names`."""
        problem, remedy = no_such_field(field, names, noun)
        return problem, remedy if self.flags[field] == "text_column" else f"Check the name in --{self.flags[field]}"

    def take(self, record: Mapping[str, Any], *, are_cells: bool = False) -> tuple[bytes | None, Id]:
        """Return a record's text and id. The text is None if `filters` leave it out. A CSV's cells are all str."""
        if self.is_text_only:
            field = self.text_fields[0]
            return to_utf8(self._text(field, self._value(record, field)), self.reading.encoding_errors), b""
        if self._is_filtered(record, are_cells):
            return None, b""
        if self.reading.is_conversations or self.reading.all_fields:
            text = self.nested(record)
        else:
            values = [self._text(field, self._value(record, field)) for field in self.text_fields]
            text = to_utf8(self.template.fill(values) if self.template else values[0], self.reading.encoding_errors)
        return text, self._id(record)

    def take_many(self, records: list[Mapping[str, Any]], known: dict[str, Ragged]) -> tuple[Ragged, list[Id], Array]:
        """Return the texts and the ids of records, and which `filters` leave out. They may lack `known` fields."""
        filtered = np.array([self._is_filtered(record, False) for record in records], np.bool_)
        columns = [
            known[field]
            if field in known
            else Ragged.from_bytes([self._text(field, self._value(record, field)).encode() for record in records])
            for field in self.text_fields
        ]
        return self.join(columns, filtered), list(map(self._id, records)), filtered

    def join(self, columns: list[Ragged], filtered: Array | None) -> Ragged:
        """Return the texts that the columns of `text_fields` make. Those of `filtered` rows are empty."""
        texts = _fill(self.template, columns) if self.template else columns[0]
        if filtered is None or not filtered.any():
            return texts
        return Ragged.from_ranges(texts.values, texts.offsets[:-1], texts.lengths * ~filtered)

    def _is_filtered(self, record: Mapping[str, Any], are_cells: bool) -> bool:
        # Every condition is tried, so that a wrong type shows whatever the other fields hold.
        passed = [[self._holds(condition, record, are_cells) for condition in group] for group in self.filters]
        return bool(passed) and not any(map(all, passed))

    def _id(self, record: Mapping[str, Any]) -> Id:
        id_column = self.reading.id_column
        return as_id(self._value(record, id_column), id_column) if id_column else b""

    def nested(self, record: Mapping[str, Any]) -> bytes:
        """Return a record's conversation, as the JSON that a batch holds; or under `all_fields`, all its texts."""
        if self.reading.all_fields:
            return to_utf8(FIELD_END.join(_texts_in(record)), self.reading.encoding_errors)
        fields = {field: self._value(record, field) for field in self.text_fields}
        if self.template:  # it makes the prompt
            prompt = self.template.fill([self._text(field, fields[field]) for field in self.template.fields])
            completion = self.text_fields[-1]
            fields = {"text_template": prompt, completion: fields[completion]}
        beside = {name: record[name] for name in self.optional_fields if name in record}
        return stored_form(conversation_of(fields, beside, self.reading), self.reading.encoding_errors)

    def _holds(self, condition: Condition, record: Mapping[str, Any], are_cells: bool) -> bool:
        value = self._value(record, condition.field)
        return condition.holds(condition.parse_cell(value) if are_cells else value)

    def _value(self, record: Mapping[str, Any], field: str) -> Any:
        if field in record:
            return record[field]
        try:
            return find_field(record, field)
        except UnreadableError as error:
            if self.reading.missing_is_null and field not in self.text_fields:
                return None
            if self.flags[field] == "text_column":
                raise
            raise UnreadableError(error.args[0], f"Check the name in --{self.flags[field]}") from None

    def _text(self, field: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        if not self.template:
            raise not_text(field, value)
        if _is_integer(value):  # a fraction or a truth value has no one spelling
            return str(value)
        raise UnreadableError(
            f'"{field}" is {value_name(value)}, not text or a whole number', "Check the name in --text_template"
        )


_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if value.isascii() or not _UNDECODED_BYTE.search(value):  # which a table's image or audio has
            yield value
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_id(value: Any, field: str) -> Id:
    """A whole number stays one. Null is empty."""
    if value is None:
        return b""
    if _is_integer(value):
        return int(value)
    if isinstance(value, bool | list | Mapping):
        problem = f'"{field}" is {value_name(value)}, not text or a number'
        raise UnreadableError(problem, "Pass --id_column with a field that holds one")
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return text.encode(errors="backslashreplace")


def _fill(template: Template, fields: list[Ragged]) -> Ragged:
    """Fill the template for every row at once. With pyarrow's own join, a whole run takes a fifth longer."""
    has_text = np.any([field.lengths for field in fields], axis=0)
    zeros = np.zeros(len(fields[0]), np.int64)
    # Each part is bytes, and for every row where its share of them starts and how long that is.
    parts: list[tuple[Array, Array, Array]] = []
    for literal, field in zip(template.literals, [*fields, None], strict=True):
        encoded = np.frombuffer(literal.encode(), np.uint8)
        parts.append((encoded, zeros, len(encoded) * has_text))
        if field is not None:
            parts.append((field.values, field.offsets[:-1], field.lengths))
    offsets = offsets_of(np.sum([lengths for _, _, lengths in parts], axis=0))
    texts = np.empty(offsets[-1], np.uint8)
    places = offsets[:-1].copy()
    for values, starts, lengths in parts:
        copy_ranges(values, starts, lengths, texts, places)
        places += lengths
    return Ragged(texts, offsets)
