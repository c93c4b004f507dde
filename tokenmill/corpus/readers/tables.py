"""Take documents from Arrow tables, a column at a time, as `Extractor` takes them from single records."""

import functools
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import TokenmillError
from ...kernels.ragged import Array, Ragged
from .. import builder
from ..batch import Batch
from ..builder import REPAIR_REMEDY, BatchBuilder, Id, too_large
from ..extraction import Extractor, as_id
from ..fields import MEMBERSHIPS, Condition, UnreadableError, match_path, value_name
from ..source import Reading

MAX_BATCH_ROWS = 16384
_OFFSET_TYPES = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}
_VIEW_TYPES = ("string_view", "binary_view")
_MAX_EXPANDED_BYTES = 1 << 24  # of repeated values written out at a time


def _value_type(kind: pa.DataType) -> pa.DataType:
    """Return the type of the values, however they are laid out."""
    is_encoded = pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind)
    return _value_type(kind.value_type) if is_encoded else kind


def _holds_text(kind: pa.DataType) -> bool:
    kind = _value_type(kind)
    if isinstance(kind, pa.BaseExtensionType):
        # `datasets` stores a column of mixed types as JSON, where a text has quotes and escapes.
        return kind.extension_name != "arrow.json" and _holds_text(kind.storage_type)
    return str(kind) in (*_OFFSET_TYPES, *_VIEW_TYPES, "null") or pa.types.is_fixed_size_binary(kind)


def _plain(array: pa.Array) -> pa.Array:
    """Write out an array's repeated values, and turn every layout of text into bytes, which compare as text does."""
    if isinstance(array.type, pa.BaseExtensionType):
        return _plain(array.storage)
    if pa.types.is_dictionary(array.type):
        return _take(array.dictionary, array.indices)
    if pa.types.is_run_end_encoded(array.type):
        rows = np.arange(array.offset, array.offset + len(array))
        return _take(array.values, array.run_ends.to_numpy().searchsorted(rows, "right"))
    if not _holds_text(array.type) or pa.types.is_null(array.type):
        return array
    if str(array.type) in _VIEW_TYPES:
        array = array.view(pa.binary_view())
        array.validate(full=True)  # pyarrow would trust the file's views
        return array.cast(pa.large_binary())
    array = array.cast(pa.large_binary())
    array.validate(full=True)  # and its offsets
    return array


def _take(values: pa.Array, rows: Any) -> pa.Array:
    """Write out repeated values. `_longest_repeat` has checked their offsets, once for all slices of their batch."""
    return _plain((values if str(values.type) in _OFFSET_TYPES else _plain(values)).take(rows))


def _longest_repeat(array: pa.Array) -> int:
    """Return the size of the longest text that an array stores once for many rows, or 0."""
    if isinstance(array.type, pa.BaseExtensionType):
        return _longest_repeat(array.storage)
    is_dictionary = pa.types.is_dictionary(array.type)
    if not _holds_text(array.type) or not (is_dictionary or pa.types.is_run_end_encoded(array.type)):
        return 0
    values = array.dictionary if is_dictionary else array.values
    return max(_longest_repeat(values), int(_as_ragged(values).lengths.max(initial=0)))


def _as_ragged(array: pa.Array) -> Ragged:
    """Return an array's texts, not yet checked for UTF-8. A null is empty."""
    if str(array.type) not in _OFFSET_TYPES:
        array = _plain(array).cast(pa.large_binary())
    if not len(array):
        return Ragged.from_bytes([])
    validity, offset_buffer, data = array.buffers()
    width = np.dtype(_OFFSET_TYPES[str(array.type)])
    offsets = np.frombuffer(offset_buffer, width, len(array) + 1, array.offset * width.itemsize).astype(np.int64)
    values = np.frombuffer(data or b"", np.uint8)
    lengths = np.diff(offsets)
    # Arrow trusts a file's offsets, and the kernels trust ours.
    if offsets[0] < 0 or offsets[-1] > len(values) or (lengths < 0).any():
        raise pa.ArrowInvalid("string offsets lie outside their buffer")
    if array.null_count:  # a null may have bytes
        is_valid = np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")
        lengths *= is_valid[array.offset : array.offset + len(array)]
        return Ragged.from_ranges(values, offsets[:-1], lengths)
    return Ragged(values[offsets[0] : offsets[-1]], offsets - offsets[0])


def _restorer(kind: pa.DataType) -> Callable[[Any], Any]:
    """Return what gives nested values as the JSON that they were made from. A struct has all keys, so its nulls go."""
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.json":
            return lambda text: text and json.loads(text)
        return _restorer(kind.storage_type)
    if pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda row: row and {key: fields[key](value) for key, value in row.items() if value is not None}
    if pa.types.is_map(kind):
        item = _restorer(kind.item_type)
        return lambda pairs: None if pairs is None else {key: item(value) for key, value in pairs}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and not pa.types.is_run_end_encoded(kind):
        element = _restorer(kind.value_type)
        return lambda items: items and list(map(element, items))
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return lambda data: None if data is None else data.decode(errors="surrogateescape")
    return lambda value: value


class TableReader:
    """This finds the needed columns in a schema, and reads tables that have them. `where` is for messages."""

    def __init__(self, schema: pa.Schema, reading: Reading, where: str) -> None:
        self.extractor = Extractor(reading)
        self._reading = reading
        self._where = where
        self.paths: dict[str, list[str]] = {}  # for each field, the names that lead to it: ["meta", "body"]
        self._types: dict[str, pa.DataType] = {}
        optional = [name for name in self.extractor.optional_fields if name in schema.names]
        if reading.all_fields:
            optional = schema.names
        self.content_fields = [*self.extractor.text_fields, *optional]
        for field in (*self.extractor.flags, *optional):
            self.paths[field], self._types[field] = self._find(schema, field)
        self._check_types()

    @property
    def column_names(self) -> list[str]:
        """Return the top-level columns that are needed."""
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
            kind = _value_type(self._types[field])
            if pa.types.is_nested(kind) or pa.types.is_boolean(kind):
                raise self._wrong_type(field, "not text or numbers. Pass --id_column with a column that holds one")
        for group in self.extractor.filters:
            for condition in group:
                if not _can_compare(_value_type(self._types[condition.field]), condition.example):
                    raise self._cannot_compare(condition)

    def _check_text_types(self) -> None:
        for field in self.extractor.text_fields:
            kind = self._types[field]
            if self.extractor.template and not (_holds_text(kind) or pa.types.is_integer(kind)):
                raise self._wrong_type(field, "not text or whole numbers. Check the name in --text_template")
            if not self.extractor.template and not _holds_text(kind):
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

    def read(self, tables: Iterable[Any], out: BatchBuilder, first_row: int = 0) -> Generator[Batch, None, int]:
        """Read tables or record batches that start at `first_row`, counted from 0. Return the row after the last."""
        row = first_row
        for table in tables:
            for batch in table.to_batches() if isinstance(table, pa.Table) else [table]:
                longest = max((_longest_repeat(self._array(batch, field)) for field in self.paths), default=0)
                step = min(_MAX_EXPANDED_BYTES // (longest + 1) + 1, MAX_BATCH_ROWS)
                for start in range(0, len(batch), step):
                    yield from self._read_batch(batch.slice(start, step), out, row + start)
                row += len(batch)
        return row

    def _read_batch(self, batch: pa.RecordBatch, out: BatchBuilder, row: int) -> Iterator[Batch]:
        filtered = ~self._kept(batch) if self.extractor.filters else None
        id_column = self._reading.id_column
        ids = [as_id(value, id_column) for value in self._array(batch, id_column).to_pylist()] if id_column else None
        if self._reading.is_conversations or self._reading.all_fields:
            yield from self._read_nested(batch, out, row, filtered, ids)
            return
        arrays = [self._array(batch, field) for field in self.extractor.text_fields]
        columns = [
            _as_ragged(array.cast(pa.string()) if pa.types.is_integer(array.type) else array) for array in arrays
        ]
        texts = self.extractor.join(columns, filtered)
        lines = range(row + 1, row + len(texts) + 1)
        if texts.lengths.max() > builder.MAX_DOCUMENT_BYTES:
            raise too_large(self._place(lines[int(texts.lengths.argmax())]))

        def reject(index: int) -> Iterator[Batch]:
            return out.reject(lambda: self._place(lines[index]), "not valid UTF-8", REPAIR_REMEDY)

        yield from out.add_unchecked(texts, lines, reject, ids, filtered)

    def _place(self, row: int) -> str:
        return f"{self._where}, row {row:,}"

    def _read_nested(
        self, batch: pa.RecordBatch, out: BatchBuilder, row: int, filtered: Array | None, ids: list[Id] | None
    ) -> Iterator[Batch]:
        """Read conversations, or all fields, a record at a time."""
        arrays = [self._array(batch, field) for field in self.content_fields]
        try:
            columns = [list(map(_restorer(array.type), array.to_pylist())) for array in arrays]
        except ValueError:
            if len(batch) > 1:
                for index in range(len(batch)):
                    yield from self._read_batch(batch.slice(index, 1), out, row + index)
            elif filtered is not None and filtered[0]:
                yield from out.add(None, row + 1)
            else:
                yield from out.reject(lambda: self._place(row + 1), "not valid UTF-8, or not valid JSON")
            return
        for index, values in enumerate(zip(*columns, strict=True)):
            line = row + index + 1
            try:
                is_kept = filtered is None or not filtered[index]
                text = self.extractor.nested(dict(zip(self.content_fields, values, strict=True))) if is_kept else None
            except UnreadableError as error:
                yield from out.reject(functools.partial(self._place, line), *error.args)
                continue
            if len(text or b"") > builder.MAX_DOCUMENT_BYTES:
                raise too_large(self._place(line))
            yield from out.add(text, line, ids[index] if ids else b"")

    def _array(self, batch: pa.RecordBatch, field: str) -> pa.Array:
        first, *inner = self.paths[field]
        array = batch.column(first)
        for name in inner:
            array = array.flatten()[array.type.get_field_index(name)]
        return array

    def _kept(self, batch: pa.RecordBatch) -> Array:
        """Mark the rows that pass `filters`, as pyarrow evaluates them."""
        import pyarrow.parquet as pq

        fields = {condition.field for group in self.extractor.filters for condition in group}
        arrays = [_plain(self._array(batch, field)) for field in fields]
        table = pa.table([*arrays, pa.array(np.arange(len(batch)))], [*fields, ""])
        filters = [
            [(each.field, each.operator, self._typed(each)) for each in group] for group in self.extractor.filters
        ]
        kept = np.zeros(len(batch), np.bool_)
        try:
            kept[table.filter(pq.filters_to_expression(filters))[""].to_numpy()] = True
        except (pa.ArrowException, OverflowError) as error:
            cause = str(error).partition("\n")[0]
            raise TokenmillError(f"{self._where}: --filters cannot be applied ({cause}). Mend the filter.") from None
        return kept

    def _typed(self, condition: Condition) -> Any:
        """Give a condition's value the column's type where JSON cannot spell that, as for a date."""
        kind = _value_type(self._types[condition.field])
        is_list = condition.operator in MEMBERSHIPS
        try:
            values = pa.array(condition.value if is_list else [condition.value])
            if _holds_text(kind) or pa.types.is_null(kind):
                values = values.cast(pa.large_binary()) if _holds_text(values.type) else values
            elif _holds_text(values.type):
                values = values.cast(kind)
        except (pa.ArrowException, OverflowError, UnicodeError):
            raise self._cannot_compare(condition) from None
        return values if is_list else values[0]


def _can_compare(kind: pa.DataType, example: Any) -> bool:
    if example is None or pa.types.is_null(kind):
        return True
    if isinstance(example, bool):
        return pa.types.is_boolean(kind)
    if isinstance(example, str):
        return _holds_text(kind) or pa.types.is_temporal(kind)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
