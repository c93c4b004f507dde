"""Check values against their fields' annotations, whether they came from flags, JSON or Python."""

import contextlib
import dataclasses
import difflib
import functools
import json
import math
import os
import types
from collections.abc import Callable, Iterable
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from ..errors import TokenmillError

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "an object"}
_TRUTH = dict.fromkeys(("yes", "true", "t", "y", "1"), True) | dict.fromkeys(("no", "false", "f", "n", "0"), False)
# One text or several. HfArgumentParser makes a flag of a union's first member only if None comes second.
Texts = list[str] | None | str
_hints: Callable[[type], dict[str, Any]] = functools.cache(get_type_hints)


def option(default: Any, help_text: str) -> Any:
    """Return a dataclass field with help for HfArgumentParser, which takes `%` for a placeholder."""
    return dataclasses.field(default=default, metadata={"help": help_text.replace("%", "%%")})


def require(condition: object, message: str) -> None:
    """Raise `TokenmillError` unless the condition holds."""
    if not condition:
        raise TokenmillError(message)


def require_range(arguments: object, low: int, *names: str, high: int = 2**63 - 1) -> None:
    """Refuse any of the named arguments that is set, and lies outside `low` to `high`."""
    for name in names:
        value = getattr(arguments, name)
        if value is not None:
            require(value >= low, f"--{name} must be at least {low:,}, not {value:,}.")
            require(value <= high, f"--{name} must be at most {high:,}, not {value:,}.")


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Return ' Did you mean vocab_size?' for a slip of the finger, or for the start of just one name; else nothing."""
    name, names = name.lower(), list(known)
    longer = [each for each in names if each.startswith(f"{name}_")]
    nearest = longer if len(longer) == 1 else difflib.get_close_matches(name, names, n=1, cutoff=0.8)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def as_list(value: Texts) -> list[str]:
    return [value] if isinstance(value, str) else list(value or [])


def parse_json(text: str | bytes, where: object) -> Any:
    """Parse arguments, whose keys may have dashes for underscores. A key that is given twice is refused."""

    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key.replace("-", "_") for key, _ in pairs]
        for key in keys:
            require(keys.count(key) == 1, f"{where} gives {key!r} twice in one object. Keep one.")
        return {key: value for key, (_, value) in zip(keys, pairs, strict=True)}

    return json.loads(text, object_pairs_hook=unique_keys)


def as_flags_read(values: dict[str, Any], kind: type) -> dict[str, Any]:
    """Read JSON values as the flags of the dataclass `kind` read their text. A null is left out, as unset.

    {"num_workers": "3", "output_format": "BIN", "seed": null} -> {"num_workers": 3, "output_format": "bin"}
    """
    hints = _hints(kind)
    return {name: _as_flag_reads(value, hints.get(name)) for name, value in values.items() if value is not None}


def _as_flag_reads(value: Any, hint: Any) -> Any:
    """Return a value that no flag would take as it is, so that `check_types` refuses it."""
    if get_origin(hint) in (Union, types.UnionType):
        hint = str if isinstance(value, str) and str in get_args(hint) else get_args(hint)[0]
    if get_origin(hint) is list:
        listed = value if isinstance(value, list) else [value]
        return [_as_flag_reads(each, get_args(hint)[0]) for each in listed]
    if type(value) not in (str, int):
        return value
    text = str(value)
    if get_origin(hint) is Literal:
        return text.lower() if text.lower() in get_args(hint) else value
    if hint is bool:
        return _TRUTH.get(text.lower(), value)
    if hint in (int, float, str):
        with contextlib.suppress(ValueError):
            return whole_number(text) if hint is int else hint(text)
    return value


def whole_number(text: str) -> int | float:
    """Parse a flag's number, and let 2e9 through. The dataclass refuses one that is not whole."""
    try:
        return int(text)
    except ValueError:
        return float(text)


def check_types(arguments: Any) -> None:
    """Refuse a value of the wrong type, and store the right one in its plain form: 2e9 as an int, a Path as text."""
    hints = _hints(type(arguments))
    for field in dataclasses.fields(arguments):
        value = getattr(arguments, field.name)
        try:
            plain = msgspec.convert(_plain(value), hints[field.name])
        except (msgspec.ValidationError, ValueError):
            shown = json.dumps(value, default=repr)[:80]
            raise TokenmillError(f"--{field.name} must be {_describe(hints[field.name])}, not {shown}.") from None
        for text in plain if isinstance(plain, list) else [plain]:
            require(text != "", f"--{field.name} has an empty value. Give it one, or leave it out.")
        setattr(arguments, field.name, plain)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(value)
        return int(value) if value.is_integer() else float(value)
    return value


def _describe(hint: Any) -> str:
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return " or ".join(_describe(kind) for kind in members if kind is not type(None))
    if origin is Literal:
        return "one of " + ", ".join(members)
    if origin is list:
        return f"a list with {_describe(members[0])} in each place"
    return _TYPE_NAMES[origin or hint]
