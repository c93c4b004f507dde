"""`filters`: which records to keep. The form and the treatment of nulls are pyarrow's. A filter is data, never code."""

import json
import numbers
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import TokenmillError
from .fields import UnreadableError, value_name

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


class Condition(NamedTuple):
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
        """A null passes no comparison."""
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
    if example is None or type(found) is type(example):
        return True
    if isinstance(found, bool) or isinstance(example, bool):
        return False
    return isinstance(found, str if isinstance(example, str) else numbers.Number)


def parse_filters(given: Any) -> Filters:
    """From JSON text or lists: one condition, a list of them, or a list of such lists."""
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
