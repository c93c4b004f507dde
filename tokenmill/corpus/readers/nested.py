"""Nested Arrow values as the JSON that they were made from."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from ..fields import UnreadableError

Restore = Callable[[Any], Any]
INVALID = object()  # stands for a row that cannot be read


def values_of(array: pa.Array) -> list[Any]:
    """A struct has every key that any row has, so its nulls are left out. Text of the JSON type is parsed."""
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
