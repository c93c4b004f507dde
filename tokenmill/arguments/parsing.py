"""Parse flags, one JSON file, or both, into a script's dataclass.

HfArgumentParser makes the flags. Around it, this adds what it lacks: a JSON file followed by flags, keys
that belong to another script, repeated flags that add up or are refused, and errors without a usage dump.
"""

import argparse
import dataclasses
import importlib.util
import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ..errors import TokenmillError
from . import EncodeArguments, RunArguments, TrainArguments, ValidateArguments
from .checks import as_flags_read, parse_json, require, suggest, whole_number


def _load() -> Any:
    """Load `HfArgumentParser` from its own file, since importing transformers would double a small job's time."""
    try:
        package = importlib.util.find_spec("transformers")
        source = Path((package and package.origin) or "").with_name("hf_argparser.py")
        spec = importlib.util.spec_from_file_location("hf_argparser", source)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (ImportError, OSError, ValueError):  # a release in which that file has moved, or needs its package
        module = importlib.import_module("transformers")
    return module.HfArgumentParser


if TYPE_CHECKING:
    from transformers import HfArgumentParser as HfArgumentParser
else:
    HfArgumentParser = _load()


Arguments = TypeVar("Arguments", bound=RunArguments)
ALL_KEYS = {
    field.name for kind in (TrainArguments, EncodeArguments, ValidateArguments) for field in dataclasses.fields(kind)
}


def parse_arguments(kind: type[Arguments], argv: Sequence[str], *, prog: str, description: str) -> Arguments:
    """Return a script's dataclass for its command line. Flags override the JSON file, which comes first."""
    parser = _Parser(kind, prog=prog, description=description)
    from_file = bool(argv) and not argv[0].startswith("-")
    flags, unknown = parser.parse_known_args(argv[1:] if from_file else argv)
    if unknown:
        _refuse_flag(unknown[0].split("=")[0], kind)
    for name in kind.unused:
        if hasattr(flags, name):
            _refuse_flag(f"--{name}", kind)
    values = as_flags_read(_read_json(Path(argv[0])), kind) if from_file else {}
    (arguments,) = parser.parse_dict(values | vars(flags), allow_extra_keys=True)
    assert isinstance(arguments, kind)
    return arguments


def _refuse_flag(flag: str, kind: type[RunArguments]) -> NoReturn:
    name = flag.lstrip("-").replace("-", "_")
    require(flag.startswith("-"), f"{flag!r} follows no flag. A JSON file of arguments must come first.")
    require(name not in ALL_KEYS or not flag.startswith("--"), f"{flag} belongs to another script. Leave it out here.")
    hint = suggest(name, [field.name for field in dataclasses.fields(kind)], prefix="--")
    raise TokenmillError(f"{flag} is not an argument.{hint or ' See --help.'}")


def _read_json(path: Path) -> dict[str, Any]:
    usage = "The first argument must be a JSON file of arguments, or a flag; a corpus goes after --train_file."
    try:
        values = parse_json(path.read_bytes(), path)  # in bytes, json detects a byte order mark and UTF-16
    except OSError as error:
        raise TokenmillError(f"{path}: {error.strerror}. {usage}") from None
    except json.JSONDecodeError as error:
        raise TokenmillError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). {usage}") from None
    except (ValueError, RecursionError):
        raise TokenmillError(f"{path}: not JSON in UTF-8. {usage}") from None
    require(isinstance(values, dict), f'{path}: expected one object, such as {{"vocab_size": 32768}}.')
    for key in values:
        require(key in ALL_KEYS, f"{path}: {key!r} is not an argument.{suggest(key, ALL_KEYS) or ' See --help.'}")
    return dict(values)


class _StoreOnce(argparse.Action):
    """This action refuses a second value, which argparse would let win without a word."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        value = self.const if self.nargs == 0 else values
        earlier = getattr(namespace, self.dest, value)
        require(
            earlier == value,
            f"--{self.dest} is given twice, as {earlier!r} and {value!r}, and takes one value. Keep one.",
        )
        setattr(namespace, self.dest, value)


class _Parser(HfArgumentParser):
    """This parser's namespace holds only the flags that were given, so that they alone override the JSON file."""

    def __init__(self, kind: type[RunArguments], *, prog: str, description: str) -> None:
        # Each dataclass that declares fields becomes a section of the help, titled by its docstring.
        # The common fields are taken out of theirs, and come first.
        self._owners = {name: owner for owner in kind.__mro__ for name in inspect.get_annotations(owner)}
        self._unused, self._common = kind.unused, kind.common
        self._sections: dict[type | None, Any] = {}
        super().__init__(
            [kind],  # type: ignore[list-item]
            prog=prog,
            description=description,
            usage="%(prog)s [ARGS.json] [--flag value ...]",
            formatter_class=argparse.HelpFormatter,
            allow_abbrev=False,
            epilog=f"This script refuses --{' and --'.join(kind.unused)} except in a shared JSON file.",
        )

    def add_argument(self, *flags: Any, **options: Any) -> argparse.Action:
        name = options.get("dest", flags[0].lstrip("-"))
        owner = self._owners.get(name)
        if owner is None:
            return super().add_argument(*flags, **options)
        if not self._sections:
            self._sections[None] = self.add_argument_group("Common arguments")
        if name in self._common:
            owner = None
        elif owner not in self._sections:
            self._sections[owner] = self.add_argument_group((owner.__doc__ or "").partition("\n")[0])
        default = options.pop("default", None)
        options.pop("required", None)
        kind = options.get("type")
        if options.get("action") == "store_false":  # --no_flag
            options.update(action=_StoreOnce, nargs=0, const=False, help=argparse.SUPPRESS)
        elif name in self._unused:
            options["help"] = argparse.SUPPRESS
        elif default is not None:
            options["help"] += f" (default: {str(default).lower()})"
        options.setdefault("action", _StoreOnce)
        if options.get("nargs") == "+":
            options.update(action="extend", nargs="*", metavar="VALUE", type=kind if callable(kind) else str)
        if kind is int:
            options.update(type=whole_number, metavar="N")
        elif getattr(kind, "__name__", "") == "string_to_bool":
            options.update(nargs="?", const=True, metavar="true|false")
        elif "choices" in options:
            options["type"] = str.lower
        elif kind is not None:
            options["metavar"] = "VALUE"
        action: argparse.Action = self._sections[owner].add_argument(*flags, default=argparse.SUPPRESS, **options)
        action.option_strings = action.option_strings[:1]  # the dashed spelling works too, but clutters the help
        return action

    def error(self, message: str) -> NoReturn:
        raise TokenmillError(f"{message.replace('whole_number', 'whole number')}. See --help.")
