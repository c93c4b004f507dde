"""Records from Arrow tables, whether they came from a file or from `datasets`. As `Extractor`, a column at a time."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import TokenmillError
from ...kernels.ragged import Array, Ragged, copy_ranges, offsets_of
from .. import records
from ..extraction import Extractor, as_id
from ..fields import UnreadableError, match_path, value_name
from ..filters import MEMBERSHIPS, Condition
from ..records import LEFT_OUT, REPAIR_REMEDY, BadRecord, Document, Documents, Id, Record, only_utf8, too_large
from ..spec import Reading
from ..template import Template
from .columns import holds_text, texts_of, value_type
from .nested import require_valid, values_of

MAX_BATCH_ROWS = 16384
_COMPARISONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}


class TableReader:
    """Finds the needed columns in a schema, and reads tables that have them. `where` is for messages."""

    def __init__(self, schema: pa.Schema, reading: Reading, where: str) -> None:
        self.extractor = Extractor(reading)
        self._reading = reading
        self._where = where
        self.paths: dict[str, list[str]] = {}  # for each field, the names that lead to it: ["meta", "body"]
        self._types: dict[str, pa.DataType] = {}
        optional = [name for name in self.extractor.optional_fields if name in schema.names]
        self.content_fields = [*self.extractor.text_fields, *optional]
        for field in (*self.extractor.flags, *optional):
            self.paths[field], self._types[field] = self._find(schema, field)
        self._check_types()

    @property
    def column_names(self) -> list[str]:
        """The top-level columns that are needed."""
        return list(dict.fromkeys(path[0] for path in self.paths.values()))

    def _find(self, schema: pa.Schema, wanted: str) -> tuple[list[str], pa.DataType]:
        path = []
        rest = wanted
        fields = list(schema)
        while rest:
            step = match_path(rest, [field.name for field in fields])
            if step is None:
                names = [inner.name for field in schema for inner in field.flatten()]
                problem, remedy = self.extractor.missing(wanted, names, "column")
                raise TokenmillError(f"{self._where}: {problem}", remedy)
            name, rest = step
            path.append(name)
            kind, *others = (field.type for field in fields if field.name == name)
            if others:
                raise TokenmillError(f'{self._where}: two columns are named "{name}". Rename one of them.')
            fields = list(kind) if pa.types.is_struct(kind) else []
        return path, kind

    def _check_types(self) -> None:
        if not self._reading.is_conversations:
            self._check_text_types()
        if field := self._reading.id_column:
            kind = value_type(self._types[field])
            if pa.types.is_nested(kind) or pa.types.is_boolean(kind):
                raise self._wrong_type(field, "not text or numbers. Pass --id_column with a column that holds one")
        for group in self.extractor.filters:
            for condition in group:
                if not _can_compare(value_type(self._types[condition.field]), condition.example):
                    raise self._cannot_compare(condition)

    def _check_text_types(self) -> None:
        for field in self.extractor.text_fields:
            kind = self._types[field]
            if self.extractor.template and not (holds_text(kind) or pa.types.is_integer(kind)):
                raise self._wrong_type(field, "not text or whole numbers. Check the name in --text_template")
            if not self.extractor.template and not holds_text(kind):
                raise self._wrong_type(
                    field,
                    "not text. Pass --text_column with a column of text, or --messages_column for conversations. "
                    "If load_dataset guessed this type for a JSON or CSV file, pass the file as --train_file",
                )

    def _wrong_type(self, field: str, remainder: str) -> TokenmillError:
        return TokenmillError(f'{self._where}: "{field}" holds {str(self._types[field])[:60]}, {remainder}.')

    def _cannot_compare(self, condition: Condition) -> TokenmillError:
        example = f"{value_name(condition.example)}, {condition.example!r}"
        return self._wrong_type(condition.field, f"but --filters compares it with {example}. Mend the filter")

    def records(self, tables: Iterable[Any], first_row: int = 0) -> Iterator[Record]:
        """`tables` are tables or record batches, the first of which starts at `first_row`, counted from 0."""
        row = first_row
        for table in tables:
            for batch in table.to_batches() if isinstance(table, pa.Table) else [table]:
                for start in range(0, len(batch), MAX_BATCH_ROWS):
                    yield from self._read(batch.slice(start, MAX_BATCH_ROWS), row + start)
                row += len(batch)

    def _read(self, batch: pa.RecordBatch, row: int) -> Iterator[Record]:
        left_out = ~self._kept(batch) if self.extractor.filters else None
        id_column = self._reading.id_column
        ids = [as_id(value, id_column) for value in self._array(batch, id_column).to_pylist()] if id_column else None
        if self._reading.is_conversations:
            yield from self._conversations(batch, row, left_out, ids)
            return
        start = 0
        for texts in self._texts(batch):
            stop = start + len(texts)
            lines = range(row + start + 1, row + stop + 1)
            documents = Documents(texts, lines, ids and ids[start:stop])
            if left_out is not None:
                documents.left_out = left_out[start:stop]
                texts = Ragged.from_ranges(texts.values, texts.offsets[:-1], texts.lengths * ~documents.left_out)
                documents.texts = texts
            if texts.lengths.max(initial=0) > records.MAX_DOCUMENT_BYTES:
                raise too_large(f"{self._where}, row {lines[int(texts.lengths.argmax())]:,}")

            def bad_row(index: int, lines: range = lines) -> BadRecord:
                return BadRecord(lambda: f"{self._where}, row {lines[index]:,}", "not valid UTF-8", REPAIR_REMEDY)

            yield from only_utf8(documents, self._reading.encoding_errors, bad_row)
            start = stop

    def _conversations(
        self, batch: pa.RecordBatch, row: int, left_out: Array | None, ids: list[Id] | None
    ) -> Iterator[Record]:
        columns = [values_of(self._array(batch, field)) for field in self.content_fields]
        for index, values in enumerate(zip(*columns, strict=True)):
            line = row + index + 1
            if left_out is not None and left_out[index]:
                yield Document(LEFT_OUT, line)
                continue
            try:
                require_valid(values)
                text = self.extractor.conversation(dict(zip(self.content_fields, values, strict=True)))
            except UnreadableError as error:
                yield BadRecord(functools.partial("{}, row {:,}".format, self._where, line), *error.args)
                continue
            if len(text) > records.MAX_DOCUMENT_BYTES:
                raise too_large(f"{self._where}, row {line:,}")
            yield Document(text, line, ids[index] if ids else b"")

    def _array(self, batch: pa.RecordBatch, field: str) -> pa.Array:
        first, *inner = self.paths[field]
        array = batch.column(first)
        for name in inner:
            array = array.flatten()[array.type.get_field_index(name)]
        return array

    def _texts(self, batch: pa.RecordBatch) -> Iterable[Ragged]:
        arrays = [self._array(batch, field) for field in self.extractor.text_fields]
        if not self.extractor.template:
            return texts_of(arrays[0])
        return [_fill(self.extractor.template, [_whole(array) for array in arrays])]

    def _kept(self, batch: pa.RecordBatch) -> Array:
        groups = [[self._holds(condition, batch) for condition in group] for group in self.extractor.filters]
        return np.logical_or.reduce([np.logical_and.reduce(group) for group in groups])

    def _holds(self, condition: Condition, batch: pa.RecordBatch) -> Array:
        import pyarrow.compute as pc  # slow to import

        array = self._array(batch, condition.field)
        kind = value_type(array.type)
        if pa.types.is_null(kind):
            return np.full(len(array), condition.holds(None))
        values = condition.value if condition.operator in MEMBERSHIPS else [condition.value]
        try:
            if holds_text(kind):  # bytes compare as their text does, and every layout of text can become them
                array = _as_binary(array)
            elif pa.types.is_dictionary(array.type):
                array = array.dictionary_decode()
            wanted = pa.array(values)
            if not (pa.types.is_integer(wanted.type) or pa.types.is_floating(wanted.type)):
                wanted = wanted.cast(array.type)  # a date is given as text
            elif not (pa.types.is_integer(array.type) and pa.types.is_integer(wanted.type)):
                array = array.cast(pa.float64(), safe=False)
                wanted = wanted.cast(pa.float64(), safe=False)
            if condition.operator in MEMBERSHIPS:
                return pc.is_in(array, wanted).to_numpy(zero_copy_only=False) == (condition.operator == "in")
            passed = pc.call_function(_COMPARISONS[condition.operator], [array, wanted[0]])
        except (pa.ArrowException, OverflowError, UnicodeError):
            raise self._cannot_compare(condition) from None
        return passed.fill_null(False).to_numpy(zero_copy_only=False)


def _can_compare(kind: pa.DataType, example: Any) -> bool:
    if example is None or pa.types.is_null(kind):
        return True
    if isinstance(example, bool):
        return pa.types.is_boolean(kind)
    if isinstance(example, str):
        return holds_text(kind) or pa.types.is_temporal(kind)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _as_binary(array: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return _as_binary(array.dictionary).take(array.indices)
    return array.cast(pa.large_binary())


def _whole(array: pa.Array) -> Ragged:
    parts = list(texts_of(array.cast(pa.string()) if pa.types.is_integer(array.type) else array))
    return parts[0] if len(parts) == 1 else Ragged.join(parts)


def _fill(template: Template, fields: list[Ragged]) -> Ragged:
    """`Template.fill` for every row at once."""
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


def serialize(tables: Iterable[pa.Table], schema: pa.Schema, sink: Any) -> None:
    """Write tables as an Arrow stream. Of a slice, this writes only its own rows, where pickle would write all."""
    with pa.ipc.new_stream(sink, schema) as writer:
        for table in tables:
            writer.write_table(table)


@dataclass(frozen=True)
class TablePiece:
    """A piece that carries its rows with it, serialized."""

    stream: bytes
    where: str
    first_row: int
    size: int
    size_is_of_text = True
    file_number = 0
    counts_from_its_start = False

    def read(self, reading: Reading) -> Iterator[Record]:
        batches = pa.ipc.open_stream(self.stream)
        return TableReader(batches.schema, reading, self.where).records(batches, self.first_row)
