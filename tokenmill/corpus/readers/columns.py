"""Turn Arrow columns into what readers need: text of any layout into rows of bytes, and nested values into JSON's."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ...kernels.ragged import Ragged
from ..fields import UnreadableError

_OFFSET_TYPES = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}
_VIEW_TYPES = ("string_view", "binary_view")
_MAX_EXPANDED_BYTES = 1 << 24  # of repeated values written out at a time


def value_type(kind: pa.DataType) -> pa.DataType:
    """Return the type of the values, however they are laid out."""
    is_encoded = pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind)
    return value_type(kind.value_type) if is_encoded else kind


def holds_text(kind: pa.DataType) -> bool:
    kind = value_type(kind)
    if isinstance(kind, pa.BaseExtensionType):
        # `datasets` stores a column of mixed types as JSON, where a text has quotes and escapes.
        return kind.extension_name != "arrow.json" and holds_text(kind.storage_type)
    return str(kind) in (*_OFFSET_TYPES, *_VIEW_TYPES, "null") or pa.types.is_fixed_size_binary(kind)


def texts_of(array: pa.Array) -> Iterator[Ragged]:
    """Yield the array's rows, in one part or several, not yet checked for UTF-8. A null is empty."""
    if isinstance(array.type, pa.BaseExtensionType):
        yield from texts_of(array.storage)
    elif pa.types.is_dictionary(array.type):
        rows = array.indices.cast(pa.int64()).fill_null(len(array.dictionary)).to_numpy()
        yield from _repeated(array.dictionary, rows)
    elif pa.types.is_run_end_encoded(array.type):
        positions = np.arange(array.offset, array.offset + len(array))
        yield from _repeated(array.values, array.run_ends.to_numpy().searchsorted(positions, "right"))
    else:
        yield _as_ragged(array)


def _repeated(values: pa.Array, rows: np.ndarray) -> Iterator[Ragged]:
    """Yield `values[rows]` a little at a time, since a small dictionary can stand for any amount of text.

    The row after the last value is a null.
    """
    if not len(rows):
        return
    if rows.min() < 0 or rows.max() > len(values):
        raise pa.ArrowInvalid("indices lie outside their dictionary")
    parts = list(texts_of(values)) or [Ragged.from_bytes([])]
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


Restore = Callable[[Any], Any]
INVALID = object()  # stands for a row that cannot be read


def values_of(array: pa.Array) -> list[Any]:
    """Return nested values as the JSON that they were made from. A struct has every row's keys, so its nulls go."""
    restore = _restorer(array.type)

    def convert(rows: pa.Array) -> list[Any]:
        return [restore(value) for value in rows.to_pylist()]

    try:
        return convert(array)
    except ValueError:
        if len(array) == 1:
            return [INVALID]
    return [value for row in range(len(array)) for value in values_of(array.slice(row, 1))]


def require_valid(values: Iterable[Any]) -> None:
    if any(value is INVALID for value in values):
        raise UnreadableError("not valid UTF-8, or not valid JSON")


def _same(value: Any) -> Any:
    return value


def _restorer(kind: pa.DataType) -> Restore:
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
    return _same
