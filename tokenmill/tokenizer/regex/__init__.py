"""Split patterns as data: a regex becomes the tables of an automaton, so a new pattern compiles no code."""

import contextlib
import functools
import hashlib
import tempfile
import zipfile
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import tokenizers

from ...kernels.automaton import Automaton
from ...kernels.jit import cache_folder
from .dfa import build_automaton
from .syntax import Char, Node, UnsupportedRegexError, literal, parse

__all__ = ["Pattern", "UnsupportedRegexError", "automaton_of"]


class Pattern(msgspec.Struct, frozen=True):
    """What a split or a replacement looks for. One digit, or one punctuation mark, is as the reference defines it."""

    kind: Literal["regex", "string", "digit", "punctuation"]
    text: str = ""
    on_symbols: bool = False  # it comes after ByteLevel, and so sees each byte as its printable symbol

    def tree(self) -> Node:
        if self.kind == "regex":
            return parse(self.text)
        return literal(self.text) if self.kind == "string" else Char("", self.kind)


def automaton_of(pattern: Pattern) -> Automaton:
    """Raises `UnsupportedRegexError`. Building takes a second or so, and the tables are then kept on disk."""
    found = _automaton_or_reason(pattern)
    if isinstance(found, str):
        raise UnsupportedRegexError(found)
    return found


@functools.lru_cache(maxsize=64)
def _automaton_or_reason(pattern: Pattern) -> Automaton | str:
    path = _cache_path(pattern)
    if path:
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return _load(path)
    try:
        automaton = build_automaton(pattern.tree(), on_symbols=pattern.on_symbols)
    except UnsupportedRegexError as reason:
        return str(reason)
    except RecursionError:
        return "has groups that are nested too deeply"
    if path:
        with contextlib.suppress(OSError):  # a full disk only costs the next run a second
            _save(automaton, path)
    return automaton


def _cache_path(pattern: Pattern) -> Path | None:
    """Named for all that the tables depend on: the pattern, the reference's version and this package's source."""
    folder = cache_folder()
    digest = hashlib.sha256(msgspec.json.encode([pattern, tokenizers.__version__]))
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return Path(folder, f"pattern-{digest.hexdigest()[:32]}.npz") if folder else None


def _load(path: Path) -> Automaton:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        fields = [stored[name] for name in Automaton._fields]
    return Automaton(*(field if field.ndim else field.item() for field in fields))


def _save(automaton: Automaton, path: Path) -> None:
    """Written, then renamed, since other processes may be reading."""
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
        np.savez(file, **automaton._asdict())
    Path(file.name).replace(path)
