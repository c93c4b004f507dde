"""Handle JSON whose records are not at the top: wrapped in an object, or laid out as pandas does."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import Remedy, Setting, TokenmillError
from ...kernels.json_array import ArrayToLines
from .. import builder
from ..fields import are_messages, match_name, match_path
from ..input_file import RecordTooLargeError

_PANDAS_REMEDY = 'Write it again with to_json(orient="records", lines=True)'
# A string, with its colon if it is a key; a bracket; or the quote of a string that has not ended yet.
_TOKEN = re.compile(rb'(?P<string>"(?:[^"\\]++|\\.)*+")\s*+(?P<colon>:)?|[\[\]{}"]', re.DOTALL)
_MAX_NAMES = 12
_MAX_DEPTH = 1000


def describe_layout(value: Any, column: str) -> tuple[str, Remedy] | None:
    """If a value that is no record holds many, return the problem and its remedy."""
    if isinstance(value, list):
        is_array = any(_has_column(item, column) for item in value)
        problem = "this is an array of records, where one record should be"
        return (problem, "Give it a file of its own") if is_array else None
    if not isinstance(value, dict) or any(map(are_messages, value.values())):
        return None
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return 'this is pandas\' "split" layout, with the names apart from the rows', _PANDAS_REMEDY
    if _is_by_columns(value, column):
        return 'this is pandas\' default "columns" layout, with an object for each column', _PANDAS_REMEDY
    if value and all(_has_column(inner, column) for inner in value.values()) and (len(value) > 1 or _is_indexed(value)):
        return 'the records lie under keys of their own, as in pandas\' "index" layout', _PANDAS_REMEDY
    if _is_indexed(value):
        return "the values lie under their row numbers, as pandas writes a Series", _PANDAS_REMEDY
    lists = dict(_lists_in(value, depth=3))
    holds_text = [name for name, items in lists.items() if name == column or _has_column(items[0], column)]
    if holds_text:
        return f'the records are in a list under "{holds_text[0]}"', Setting("json_field", holds_text[0])
    for name, items in lists.items():
        if isinstance(items[0], dict) and not _has_column(value, column):
            problem = f'there is no "{column}" field, but a list of records under "{name}"'
            fields = ", ".join(list(items[0])[:_MAX_NAMES])
            return problem, Setting("json_field", f"{name},", f"and --text_column with one of: {fields}")
    return None


def _has_column(value: Any, column: str) -> bool:
    return isinstance(value, dict) and match_path(column, value) is not None


def _is_by_columns(value: dict[str, Any], column: str) -> bool:
    """Whether each value is an object with the same row labels."""
    if not value or not all(isinstance(inner, dict) for inner in value.values()):
        return False
    first = next(iter(value.values()))
    has_same_labels = all(inner.keys() == first.keys() for inner in value.values())
    return has_same_labels and (_is_indexed(first) or (column in value and len(value) > 1))


def _is_indexed(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(key.isdigit() for key in value)


def _lists_in(value: dict[str, Any], depth: int) -> Iterator[tuple[str, list[Any]]]:
    """Yield the lists that are not empty, by dotted name."""
    for key, inner in value.items():
        if isinstance(inner, list) and inner:
            yield key, inner
        elif isinstance(inner, dict) and depth > 1:
            yield from ((f"{key}.{name}", items) for name, items in _lists_in(inner, depth - 1))


class Unwrapper:
    """Gives the elements of the list at `json_field` as `ArrayToLines` would, without holding the file in memory.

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
        """Doubles what is pending, so that a long string is not scanned once for each part."""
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
