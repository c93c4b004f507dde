"""Find the text among a record's fields or a table's columns, and say what is there if it is not."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..errors import Remedy, Setting

USUAL_TEXT_NAMES = ("text", "content", "body", "code")
USUAL_MESSAGES_NAMES = ("messages", "conversations", "conversation")
_VALUE_NAMES = {bool: "true or false", numbers.Number: "a number", list: "a list", Mapping: "an object", str: "text"}
Step = tuple[str, str]  # a key that leads to the text, and the dotted name that was looked for there


class UnreadableError(Exception):
    """Raised with a `BadRecord`'s problem and remedy, by code that does not know the place."""


def match_name(wanted: str, names: Iterable[str]) -> str | None:
    """The name that is `wanted`, or else the only one that differs from it by letter case or outer spaces."""
    names = list(names)
    if wanted in names:
        return wanted
    near = [name for name in names if plain_name(name) == wanted.strip().casefold()]
    return near[0] if len(near) == 1 else None


def plain_name(name: str) -> str:
    return name.strip(" \t\xa0\ufeff").casefold()


def match_path(wanted: str, names: Iterable[str]) -> tuple[str, str] | None:
    """The first step of a dotted name, and the rest: "meta.body" -> ("meta", "body"). A name may hold dots."""
    names = list(names)
    parts = wanted.split(".")
    for length in range(len(parts), 0, -1):
        name = match_name(".".join(parts[:length]), names)
        if name is not None:
            return name, ".".join(parts[length:])
    return None


def find_field(record: Mapping[str, Any], column: str) -> tuple[Any, list[Step]]:
    """The value that a dotted name leads to, which is None if anything on the way is; and the way to it."""
    value: Any = record
    wanted = column
    steps = []
    while wanted and value is not None:
        found = match_path(wanted, map(str, value)) if isinstance(value, Mapping) else None
        if found is None or found[0] not in value:
            raise UnreadableError(*no_such_field(column, _field_names(record), "field"))
        key, rest = found
        steps.append((key, wanted))
        value = value[key]
        wanted = rest
    return value, steps


def _field_names(record: Mapping[str, Any]) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, Mapping) and value:
            yield from (f"{key}.{inner}" for inner in value)
        else:
            yield str(key)


def no_such_field(wanted: str, names: Iterable[str], noun: str) -> tuple[str, Remedy]:
    """The problem and the remedy for a missing text column, given the names that could be meant."""
    found = [name[:40] for name in names if name.strip()]
    listing = ", ".join(found[:12]) + (", ..." if len(found) > 12 else "")
    return f'no "{wanted}" {noun} (found: {listing or "none"})', _likely_setting(found)


def _likely_setting(names: list[str]) -> Setting:
    if likely := [name for name in names if name.rpartition(".")[2].lower() in USUAL_TEXT_NAMES]:
        return Setting("text_column", likely[0])
    if likely := [name for name in names if name.lower() in USUAL_MESSAGES_NAMES]:
        return Setting("messages_column", likely[0])
    if {"prompt", "completion"} <= set(names):
        return Setting("prompt_column", "prompt", "--completion_column completion")
    return Setting("text_column", "NAME")


def not_text(column: str, value: object) -> UnreadableError:
    problem = f'"{column}" is {value_name(value)}, not text'
    if are_messages(value):
        return UnreadableError(problem, Setting("messages_column", column))
    return UnreadableError(problem, Setting("text_column", clause="with a field that holds text"))


def are_messages(value: object) -> bool:
    """Whether a value looks like a conversation."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= first.keys())


def value_name(value: object) -> str:
    """What to call a value in a message: 7 -> "a number"."""
    names = (name for kind, name in _VALUE_NAMES.items() if isinstance(value, kind))
    return next(names, f"of type {type(value).__name__}")
