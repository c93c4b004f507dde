"""Find the messages in a rendered text, whatever the template did with them.

The conversation is rendered once more, with marks around each piece of text that a message holds. If that gives the
same text but for the marks, they did not change what the template does, and so they show where each piece went:

    <|user|>\\n(0.0:Hi)<|end|>\\n<|assistant|>\\n(1.0:Hello)<|end|>

What lies between two pieces is a *gap*. It is mostly the template's own text.
"""

import itertools
import re
import secrets
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from ..corpus.conversations import REASONING_FIELDS, Message

# Neither JSON, repr nor a change of case alters these characters. No result depends on the number.
FENCE = f"^{secrets.randbelow(10**12):012d}"
GENERATION_MARKS = (f"{FENCE}(", f"{FENCE})")
_PIECE = re.compile(rf"{re.escape(FENCE)}~(\d+\.\d+)~(.*?){re.escape(FENCE)}~~", re.DOTALL)
_GENERATION_MARK = re.compile(rf"{re.escape(FENCE)}[()]")
_TEXT_FIELDS = ("content", *REASONING_FIELDS)
NOTHING = re.compile("(?!)")

Place = tuple[int, int]  # the number of a gap, and of a character in it


class UncertainError(Exception):
    """The mask cannot be found with certainty. The message says why."""


class Piece(NamedTuple):
    message: int
    number: int  # within the message
    repeat: int  # how often the template has printed it before


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts that matches. As a trie, since there may be thousands."""
    distinct = sorted(set(texts))
    groups = itertools.groupby(filter(None, distinct), lambda text: text[0])
    branches = [re.escape(first) + any_of(text[1:] for text in group) for first, group in groups]
    if not branches:
        return "" if distinct else NOTHING.pattern
    if distinct[0]:
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
    return f"(?:{'|'.join(branches)})?"


def marked(text: str, message: int, number: int = 0) -> str:
    return f"{FENCE}~{message}.{number}~{text}{FENCE}~~"


def renumbered(stored: bytes, message: int) -> bytes:
    """A message's shape, for that place in a conversation."""
    return stored.replace(f"{FENCE}~0.".encode(), f"{FENCE}~{message}.".encode())


class Marker:
    """Marks messages. White space at a text's edges stays outside, so a template can trim it; so does what it seeks."""

    def __init__(self, sought: Iterable[str], *, marks_calls: bool) -> None:
        self._sought = re.compile(f"({any_of(sought)})")
        self._marks_calls = marks_calls

    def shape_of(self, message: Message) -> bytes:
        """The marked message as JSON, with one letter for each piece's text, so that many messages share it."""
        return msgspec.json.encode(self.mark(message, 0, hollow=True))

    def mark(self, message: Message, place: int, *, hollow: bool = False) -> Message:
        numbers = itertools.count()

        def text(value: str) -> str:
            parts = self._sought.split(value)
            for at in range(0, len(parts), 2):
                if core := parts[at].strip():
                    before, _, after = parts[at].partition(core)
                    parts[at] = before + marked("x" if hollow else core, place, next(numbers)) + after
            return "".join(parts)

        def values(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: each if key == "type" else values(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(values, value))
            return text(value) if isinstance(value, str) else value

        def call(given: dict[str, Any]) -> dict[str, Any]:
            """Its id is left alone, since templates measure it and compare it."""
            wanted = ("function", "name", "arguments")
            return {key: values(each) if key in wanted else each for key, each in given.items()}

        changed = {name: values(message[name]) for name in _TEXT_FIELDS if name in message}
        if self._marks_calls and "tool_calls" in message:
            changed["tool_calls"] = list(map(call, message["tool_calls"]))
        return message | changed


class Layout:
    """A text that was rendered with marks. Piece i lies between gaps i and i + 1."""

    def __init__(self, rendered: str) -> None:
        split = _PIECE.split(rendered)
        self.gaps: list[str] = split[::3]
        self.texts: list[str] = split[2::3]
        self.pieces: list[Piece] = []
        seen: Counter[str] = Counter()
        for label in split[1::3]:
            message, _, number = label.partition(".")
            self.pieces.append(Piece(int(message), int(number), seen.get(label, 0)))
            seen[label] = self.pieces[-1].repeat + 1
        self.generation_edges: list[Place] = []  # where each outermost `{% generation %}` block starts and ends
        if GENERATION_MARKS[0] in rendered:
            self._take_generation_marks()

    def _take_generation_marks(self) -> None:
        depth = 0
        for number, gap in enumerate(self.gaps):
            for count, mark in enumerate(_GENERATION_MARK.finditer(gap)):
                is_start = mark[0] == GENERATION_MARKS[0]
                depth += 1 if is_start else -1
                if depth == is_start:
                    self.generation_edges.append((number, mark.start() - count * len(mark[0])))
            self.gaps[number] = _GENERATION_MARK.sub("", gap)

    @cached_property
    def parts(self) -> list[str]:
        """Gaps and pieces in turn."""
        parts = self.gaps + self.texts
        parts[::2] = self.gaps
        parts[1::2] = self.texts
        return parts

    @cached_property
    def gap_after(self) -> dict[Piece, int]:
        return {piece: number + 1 for number, piece in enumerate(self.pieces)}

    @cached_property
    def piece_counts(self) -> Counter[int]:
        """For each message, how many of its pieces the text has."""
        return Counter(piece.message for piece in self.pieces if not piece.repeat)


def positions(parts: list[str], places: Iterable[Place]) -> list[int]:
    """In the whole text, of which `parts` are the gaps and pieces in turn."""
    starts = [0, *itertools.accumulate(map(len, parts))]
    return [starts[2 * gap] + offset for gap, offset in places]
