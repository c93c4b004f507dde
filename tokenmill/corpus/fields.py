"""Find fields in a record or columns in a table by name, and parse the `text_template` and `filters` that name them."""

import json
import numbers
import operator
import string
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..errors import Remedy, Setting, TokenmillError

DELIMITERS = ",;\t|"  # that a table may have between its cells
USUAL_TEXT_NAMES = ("text", "content", "body", "code")
USUAL_MESSAGES_NAMES = ("messages", "conversations", "conversation")
_VALUE_NAMES = {bool: "true or false", numbers.Number: "a number", list: "a list", Mapping: "an object", str: "text"}
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
MEMBERSHIPS = ("in", "not in")
_EXAMPLE = 'Write [["score", ">", 3], ["lang", "in", ["en", "de"]]]; a list of such lists keeps what passes any.'


class UnreadableError(Exception):
    """A record cannot be read. Its arguments are the problem and any remedy; whoever catches it knows the place."""


def match_name(wanted: str, names: Iterable[str]) -> str | None:
    """Return the name that is `wanted`, or else the only one that differs from it by letter case or outer spaces."""
    names = list(names)
    if wanted in names:
        return wanted
    near = [name for name in names if plain_name(name) == wanted.strip().casefold()]
    return near[0] if len(near) == 1 else None


def plain_name(name: str) -> str:
    """Return a name as names are compared: without case or outer spaces."""
    return name.strip(" \t\xa0\ufeff").casefold()


def match_path(wanted: str, names: Iterable[str]) -> tuple[str, str] | None:
    """Return the first step of a dotted name, and the rest: "meta.body" -> ("meta", "body"). A name may hold dots."""
    names = list(names)
    parts = wanted.split(".")
    for length in range(len(parts), 0, -1):
        name = match_name(".".join(parts[:length]), names)
        if name is not None:
            return name, ".".join(parts[length:])
    return None


def find_field(record: Mapping[str, Any], column: str) -> Any:
    """Return the value that a dotted name leads to, which is None if anything on the way is."""
    value: Any = record
    wanted = column
    while wanted and value is not None:
        found = match_path(wanted, map(str, value)) if isinstance(value, Mapping) else None
        if found is None or found[0] not in value:
            raise UnreadableError(*no_such_field(column, _field_names(record), "field"))
        key, rest = found
        value = value[key]
        wanted = rest
    return value


def _field_names(record: Mapping[str, Any]) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, Mapping) and value:
            yield from (f"{key}.{inner}" for inner in value)
        else:
            yield str(key)


def no_such_field(wanted: str, names: Iterable[str], noun: str) -> tuple[str, Remedy]:
    """Return the problem and the remedy for a missing text column, given the names that could be meant."""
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
    """Say whether a value looks like a conversation."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= first.keys())


def value_name(value: object) -> str:
    """Say what a value is, for a message: 7 -> "a number"."""
    names = (name for kind, name in _VALUE_NAMES.items() if isinstance(value, kind))
    return next(names, f"of type {type(value).__name__}")


class Template(NamedTuple):
    """The template "Q: {title}!" has the literals ("Q: ", "!") and the fields ("title",)."""

    literals: tuple[str, ...]
    fields: tuple[str, ...]

    def fill(self, values: list[str]) -> str:
        """Where every field is empty, so is the document: the literals alone are no text to learn from."""
        if not any(values):
            return ""
        return "".join(map(str.__add__, self.literals, [*values, ""]))


def parse_template(text: str) -> Template:
    """Parsing uses Python's syntax for braces, but never `str.format`, which can reach attributes."""
    example = "Write field names in braces, as in '{title}\\n\\n{body}', and a brace itself as {{ or }}."
    literals = [""]
    fields = []
    try:
        text.encode()
        for literal, field, format_spec, conversion in string.Formatter().parse(text):
            literals[-1] += literal
            if field is None:
                continue
            if not field.strip() or format_spec or conversion or "[" in field:
                raise ValueError("only a field's name may stand in braces")
            fields.append(field)
            literals.append("")
    except ValueError as error:
        raise TokenmillError(f"--text_template cannot be used ({error}). {example}") from None
    if not fields:
        raise TokenmillError(f"--text_template names no field. {example}")
    return Template(tuple(literals), tuple(fields))


class Condition(NamedTuple):
    """This is one comparison in `filters`. Its form and its treatment of nulls are pyarrow's. It is never code."""

    field: str
    operator: str
    value: Any  # a text, a number or a truth value; for `in`, a tuple of one of these kinds, in which None is null

    @property
    def example(self) -> Any:
        """Return a value of the kind that the field must hold; None if any will do."""
        if self.operator in MEMBERSHIPS:
            return next((value for value in self.value if value is not None), None)
        return self.value

    def holds(self, found: Any) -> bool:
        """Say whether a field's value meets the condition. A null passes no comparison."""
        if found is not None and not is_same_kind(found, self.example):
            raise UnreadableError(
                f'"{self.field}" is {value_name(found)}, but --filters compares it with {value_name(self.example)}'
            )
        if self.operator in MEMBERSHIPS:
            return (found in self.value) == (self.operator == "in")
        return found is not None and bool(COMPARISONS[self.operator](found, self.value))

    def parse_cell(self, cell: str) -> Any:
        """Return a CSV cell as the kind of value that it is compared with. An empty one is null."""
        if not cell.strip():
            return None
        if isinstance(self.example, bool):
            return {"true": True, "false": False}.get(cell.strip().lower(), cell)
        if isinstance(self.example, int | float):
            for kind in (int, float):
                try:
                    return kind(cell)
                except ValueError:
                    continue
        return cell


Filters = tuple[tuple[Condition, ...], ...]  # a record is kept if it meets every condition of any one group


def is_same_kind(found: Any, example: Any) -> bool:
    """Say whether two values are both texts, both numbers or both truth values. Anything is like None."""
    if example is None or type(found) is type(example):
        return True
    if isinstance(found, bool) or isinstance(example, bool):
        return False
    return isinstance(found, str if isinstance(example, str) else numbers.Number)


def parse_filters(given: Any) -> Filters:
    """Parse JSON text or lists that hold one condition, a list of them, or a list of such lists."""
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise TokenmillError(f"--filters is not JSON ({error}). {_EXAMPLE}") from None
    if _is_condition(given):
        given = [given]
    if _is_filled_list(given) and _is_condition(given[0]):
        given = [given]
    if not (_is_filled_list(given) and all(map(_is_filled_list, given))):
        raise TokenmillError(f"--filters must be a list of conditions. {_EXAMPLE}")
    return tuple(tuple(map(_parse_condition, group)) for group in given)


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value)


def _is_condition(value: Any) -> bool:
    return _is_filled_list(value) and isinstance(value[0], str)


def _parse_condition(given: Any) -> Condition:
    def refuse(problem: str) -> TokenmillError:
        return TokenmillError(f"--filters: {json.dumps(given, default=repr)[:80]} {problem}. {_EXAMPLE}")

    if not (_is_condition(given) and len(given) == 3 and given[0]):
        raise refuse("is not a field, an operator and a value")
    field, name, value = given
    name = "==" if name == "=" else name
    if name not in (*COMPARISONS, *MEMBERSHIPS):
        raise refuse(f"has none of the operators {', '.join((*COMPARISONS, *MEMBERSHIPS))}")
    if name in COMPARISONS:
        if not isinstance(value, str | int | float):
            raise refuse('must compare with a text, a number, true or false; for null, use "in" or "not in" [null]')
        return Condition(field, name, value)
    if not isinstance(value, list | tuple):
        raise refuse("needs a list as its value")
    condition = Condition(field, name, tuple(value))
    listed = [item for item in value if item is not None]
    if not all(isinstance(item, str | int | float) and is_same_kind(item, listed[0]) for item in listed):
        raise refuse("must list only texts, only numbers, or only true and false")
    return condition
