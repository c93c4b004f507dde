"""Rewrite the tables of docs/arguments.md from the dataclasses' help. A test fails while they are out of date."""

import dataclasses
import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from tokenmill import EncodeArguments, TrainArguments, ValidateArguments

PAGE = Path(__file__).parent.parent / "docs" / "arguments.md"
MARKER = "<!-- The rest is written by tools/write_argument_docs.py. -->\n"
SCRIPTS = {TrainArguments: "training", EncodeArguments: "encoding", ValidateArguments: "validation"}


def row(field: dataclasses.Field, hint: object) -> str:
    meaning, _, default = field.metadata["help"].replace("%%", "%").partition(" (default: ")
    if field.default is not None:
        default = f"`{str(field.default).lower()}`)"
    choices = [value for kind in (hint, *get_args(hint)) if get_origin(kind) is Literal for value in get_args(kind)]
    if choices:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    cells = (text.replace("|", r"\|").replace("<", "&lt;") for text in (default[:-1], meaning))
    return f"| `{field.name}` | {' | '.join(cells)} |"


def page() -> str:
    lines = [PAGE.read_text("utf-8").partition(MARKER)[0] + MARKER]
    for owner in dict.fromkeys(owner for script in SCRIPTS for owner in reversed(script.__mro__[:-1])):
        users = [name for script, name in SCRIPTS.items() if issubclass(script, owner)]
        lines += [f"## {owner.__doc__} ({'all scripts' if len(users) == len(SCRIPTS) else ' and '.join(users)})", ""]
        lines += ["| Argument | Default | Meaning |", "|---|---|---|"]
        own = [field for field in dataclasses.fields(owner) if field.name in inspect.get_annotations(owner)]
        lines += [*(row(field, get_type_hints(owner)[field.name]) for field in own), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
