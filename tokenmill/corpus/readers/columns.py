"""The text column of any Arrow table, whether it came from a file or from `datasets`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import TokenmillError
from ...kernels.ragged import Ragged
from .. import records
from ..fields import match_path, no_such_field
from ..records import REPAIR_REMEDY, BadRecord, Record, only_utf8, too_large
from ..spec import EncodingErrors, Reading

_OFFSET_TYPES = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}
_VIEW_TYPES = ("string_view", "binary_view")
_MAX_EXPANDED_BYTES = 1 << 24  # of repeated values written out at a time


def find_column(schema: pa.Schema, wanted: str, where: str) -> list[str]:
    """The names that lead to the text column: "meta.body" -> ["meta", "body"]. `where` is for messages."""
    path = []
    rest = wanted
    fields = list(schema)
    while rest:
        step = match_path(rest, [field.name for field in fields])
        if step is None:
            names = [inner.name for field in schema for inner in field.flatten()]
            problem, remedy = no_such_field(wanted, names, "column")
            raise TokenmillError(f"{where}: {problem}. {remedy}.")
        name, rest = step
        path.append(name)
        kind, *others = (field.type for field in fields if field.name == name)
        if others:
            raise TokenmillError(f'{where}: two columns are named "{name}". Rename one of them.')
        fields = list(kind) if pa.types.is_struct(kind) else []
    if not _holds_text(kind):
        raise TokenmillError(
            f'{where}: "{wanted}" holds {str(kind)[:60]}, not text. Pass --text_column with a column of text. '
            "If load_dataset guessed this type for a JSON or CSV file, pass the file as --train_file."
        )
    return path


def _holds_text(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        # `datasets` stores a column of mixed types as JSON, where a text has quotes and escapes.
        return kind.extension_name != "arrow.json" and _holds_text(kind.storage_type)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _holds_text(kind.value_type)
    return str(kind) in (*_OFFSET_TYPES, *_VIEW_TYPES, "null") or pa.types.is_fixed_size_binary(kind)


def column_texts(tables: Iterable[Any], path: list[str]) -> Iterator[Ragged]:
    """The column at `path` of Arrow tables or record batches, not yet checked. A null is empty."""
    for table in tables:
        column = table.column(path[0])
        for array in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            for name in path[1:]:
                array = array.flatten()[array.type.get_field_index(name)]
            yield from _texts(array)


def checked_records(parts: Iterable[Ragged], where: str, row: int, errors: EncodingErrors) -> Iterator[Record]:
    """The records of a column's texts, the first of which is in `row`, counted from 0."""
    for texts in parts:
        if texts.lengths.max(initial=0) > records.MAX_DOCUMENT_BYTES:
            raise too_large(f"{where}, row {row + int(texts.lengths.argmax()) + 1:,}")

        def bad_row(index: int, first: int = row) -> BadRecord:
            return BadRecord(lambda: f"{where}, row {first + index + 1:,}", "not valid UTF-8", REPAIR_REMEDY)

        yield from only_utf8(texts, errors, bad_row)
        row += len(texts)


@dataclass(frozen=True)
class TextsPiece:
    """A piece that carries its texts with it."""

    texts: tuple[Ragged, ...]
    where: str
    first_row: int
    size: int
    size_is_of_text: bool = True

    def read(self, reading: Reading) -> Iterator[Record]:
        texts = (Ragged(part.values, part.offsets) for part in self.texts)  # unpickled arrays may be writable
        return checked_records(texts, self.where, self.first_row, reading.encoding_errors)


def _texts(array: pa.Array) -> Iterator[Ragged]:
    if isinstance(array.type, pa.BaseExtensionType):
        yield from _texts(array.storage)
    elif pa.types.is_dictionary(array.type):
        rows = array.indices.cast(pa.int64()).fill_null(len(array.dictionary)).to_numpy()
        yield from _repeated(array.dictionary, rows)
    elif pa.types.is_run_end_encoded(array.type):
        positions = np.arange(array.offset, array.offset + len(array))
        yield from _repeated(array.values, array.run_ends.to_numpy().searchsorted(positions, "right"))
    else:
        yield _as_ragged(array)


def _repeated(values: pa.Array, rows: np.ndarray) -> Iterator[Ragged]:
    """`values[rows]`, a little at a time, since a small dictionary can stand for any amount of text.

    The row after the last value is a null.
    """
    if not len(rows):
        return
    if rows.min() < 0 or rows.max() > len(values):
        raise pa.ArrowInvalid("indices lie outside their dictionary")
    parts = list(_texts(values)) or [Ragged.from_bytes([])]
    known = parts[0] if len(parts) == 1 else Ragged.join(parts)
    known = Ragged(known.values, np.append(known.offsets, known.offsets[-1]))
    step = max(_MAX_EXPANDED_BYTES // int(known.lengths.max(initial=1)), 1)
    for start in range(0, len(rows), step):
        yield known.take(rows[start : start + step])


def _as_ragged(array: pa.Array) -> Ragged:
    if str(array.type) in _VIEW_TYPES:
        array.view(pa.binary_view()).validate(full=True)  # a cast would trust the file's views
    if str(array.type) not in _OFFSET_TYPES:
        array = array.cast(pa.large_binary())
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
