"""Jinja as transformers sets it up for chat templates: the immutable sandbox, with the same filters and functions."""

import datetime
import json
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

# What `strftime_now` gives, so that output does not depend on the day. Llama 3's templates fall back on this date.
TODAY = datetime.datetime(2024, 7, 26)
# The variables that are printed around the body of `{% generation %}`.
GENERATION_VARIABLES = ("tokenmill_generation_start", "tokenmill_generation_end")

_DICT_ATTRIBUTES = frozenset(dir(dict))
_ALLOWED = {
    dict: frozenset(("get", "items", "keys", "values")),
    str: frozenset(("strip", "lstrip", "rstrip", "split", "replace", "startswith", "endswith")),
    LoopContext: frozenset(("index", "index0", "first", "last", "length", "previtem", "nextitem")),
}


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (nodes.Output([nodes.Name(name, "load")]) for name in GENERATION_VARIABLES)
        return nodes.Scope([start, *body, end]).set_lineno(line)


class _Namespace(jinja2.utils.Namespace):
    """Its values are in its `__dict__`, where they are quick to reach."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class Sandbox(ImmutableSandboxedEnvironment):
    """The sandbox's own checks take most of a template's time, so lookups that it always allows go past them."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals |= {"raise_exception": _raise, "strftime_now": _today, "namespace": _Namespace, "dict": _dict}
        del self.filters["random"], self.globals["lipsum"]  # the same conversation must always give the same ids

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _Namespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        if attribute in _ALLOWED.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is not BuiltinMethodType or type(function.__self__) not in _ALLOWED:
            return super().call(context, function, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return function(*args, **kwargs)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own, it leaves `<` and `&` alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _today(pattern: str) -> str:
    return TODAY.strftime(pattern)


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """The class itself would hand a template `dict.update`."""
    return dict(*args, **kwargs)


_dict.fromkeys = dict.fromkeys  # type: ignore[attr-defined]
