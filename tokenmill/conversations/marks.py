"""Find the messages in a rendered text, whatever the template did with them, and find what it left out.

The conversation is rendered once more, with marks around each piece of text that a message holds. If that gives the
same text but for the marks, they did not change what the template does, and so they show where each piece went:

    <|user|>\\n(0.0:Hi)<|end|>\\n<|assistant|>\\n(1.0:Hello)<|end|>

What lies between two pieces is a *gap*. It is mostly the template's own text.
"""

import itertools
import json
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from ..corpus.conversations import REASONING_FIELDS, Conversation, Message

# Neither JSON, repr nor a change of case alters these characters. No result depends on the number.
FENCE = f"^{secrets.randbelow(10**12):012d}"
GENERATION_MARKS = (f"{FENCE}(", f"{FENCE})")
PIECE = re.compile(rf"{re.escape(FENCE)}~(\d+\.\d+)~(.*?){re.escape(FENCE)}~~", re.DOTALL)
_GENERATION_MARK = re.compile(rf"{re.escape(FENCE)}[()]")
_LABEL = re.compile(rf"{re.escape(FENCE)}~(\d+)\.(\d+)~")
_TOOL_MARK = re.compile(rf"{re.escape(FENCE)}#(\d+\.\d)#")
_TOOL_FIELDS = ("name", "description")
_TEXT_FIELDS = ("content", *REASONING_FIELDS)
NOTHING = re.compile("(?!)")

Place = tuple[int, int]  # the number of a gap, and of a character in it


class UncertainError(Exception):
    """The mask cannot be found with certainty. The message says why."""


class Piece(NamedTuple):
    """A piece is one stretch of a message's text, as the template printed it."""

    message: int
    number: int  # within the message
    repeat: int  # how often the template has printed it before


def any_of(texts: Iterable[str]) -> str:
    """Return a pattern for the longest of the texts that matches. It is a trie, since there may be thousands."""
    distinct = sorted(set(texts))
    groups = itertools.groupby(filter(None, distinct), lambda text: text[0])
    branches = [re.escape(first) + any_of(text[1:] for text in group) for first, group in groups]
    if not branches:
        return "" if distinct else NOTHING.pattern
    if distinct[0]:
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
    return f"(?:{'|'.join(branches)})?"


def marked(text: str, message: int, number: int = 0) -> str:
    """Return a text between the marks of that piece."""
    return f"{FENCE}~{message}.{number}~{text}{FENCE}~~"


def renumbered(stored: bytes, message: int) -> bytes:
    """Return a message's shape with the marks of that place in a conversation."""
    return stored.replace(f"{FENCE}~0.".encode(), f"{FENCE}~{message}.".encode())


class Marker:
    """A marker marks messages. What a template seeks, and white space that it may trim, stay outside the marks."""

    def __init__(self, sought: Iterable[str], *, marks_calls: bool) -> None:
        self._sought = re.compile(f"({any_of(sought)})")
        self.marks_calls = marks_calls

    def shape_of(self, message: Message) -> bytes:
        """Return the marked message as JSON, with one letter for each piece's text, so that many messages share it."""
        return msgspec.json.encode(self.mark(message, 0, hollow=True))

    def mark(self, message: Message, place: int, *, hollow: bool = False) -> Message:
        """Return a message with marks around each piece of what it says."""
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
            """Mark a tool call. Its id is left alone, since templates measure it and compare it."""
            wanted = ("function", "name", "arguments")
            return {key: values(each) if key in wanted else each for key, each in given.items()}

        changed = {name: values(message[name]) for name in _TEXT_FIELDS if name in message}
        if self.marks_calls and "tool_calls" in message:
            changed["tool_calls"] = list(map(call, message["tool_calls"]))
        return message | changed


def marked_tools(tools: list[Any]) -> list[Any]:
    """Return tools with a mark in each name and description. These are no pieces: a layout only notes them."""

    def mark(tool: Any, number: int) -> Any:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": mark(tool["function"], number)}
        return tool | {
            name: f"{tool[name][:1]}{FENCE}#{number}.{field}#{tool[name][1:]}"
            for field, name in enumerate(_TOOL_FIELDS)
            if isinstance(tool.get(name), str) and tool[name].strip()
        }

    return list(map(mark, tools, itertools.count()))


class Layout:
    """A layout is a text that was rendered with marks, cut at them. Piece i lies between gaps i and i + 1."""

    def __init__(self, rendered: str) -> None:
        self.tool_marks = set(_TOOL_MARK.findall(rendered))
        split = PIECE.split(_TOOL_MARK.sub("", rendered) if self.tool_marks else rendered)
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
        """Return the gaps and the pieces in turn."""
        parts = self.gaps + self.texts
        parts[::2] = self.gaps
        parts[1::2] = self.texts
        return parts

    @cached_property
    def gap_after(self) -> dict[Piece, int]:
        return {piece: number + 1 for number, piece in enumerate(self.pieces)}

    @cached_property
    def piece_counts(self) -> Counter[int]:
        """Return how many pieces of each message the text has."""
        return Counter(piece.message for piece in self.pieces if not piece.repeat)


def positions(parts: list[str], places: Iterable[Place]) -> list[int]:
    """Return where places are in the whole text, of which `parts` are the gaps and pieces in turn."""
    starts = [0, *itertools.accumulate(map(len, parts))]
    return [starts[2 * gap] + offset for gap, offset in places]


def find_losses(layout: Layout, conversation: Conversation, first: int) -> Iterator[tuple[int | None, str]]:
    """Yield the message and the field of all that is missing from a layout, from message `first` on.

    `conversation` is the one that gave the layout. What has marks must be there with them. What has none, such as a
    number, must be spelled beside the message's pieces, or anywhere if there are none. The tools' message is None.
    """
    printed = {piece[:2] for piece in layout.pieces}
    for place, message in enumerate(conversation.messages[first:], first):
        calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", ())]
        said = {name: message[name] for name in _TEXT_FIELDS if name in message} | {"tool_calls": calls}
        nearby = ""
        for field, value in said.items():
            for leaf in _leaves(value):
                if FENCE in leaf:
                    missing = [label for label in _LABEL.findall(leaf) if (place, int(label[1])) not in printed]
                    is_lost = bool(missing)
                    is_thought = is_lost and f"~{place}.{missing[-1][1]}~" in leaf.rpartition("</think>")[0]
                else:
                    nearby = nearby or _text_beside(layout, place)
                    is_lost = not _is_spelled(leaf, nearby)
                    is_thought = is_lost and _is_spelled(leaf.rpartition("</think>")[2], nearby)
                if is_lost:
                    yield place, "reasoning_content" if is_thought else field
    for tool in conversation.tools or ():
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        schema = function.get("parameters")
        parameters = schema.get("properties") if isinstance(schema, dict) else None
        names = list(parameters) if isinstance(parameters, dict) else []
        text = "".join(layout.gaps)
        for leaf in _leaves([*map(function.get, _TOOL_FIELDS), *names]):
            mark = _TOOL_MARK.search(leaf)
            if not (mark[1] in layout.tool_marks if mark else _is_spelled(leaf, text)):
                yield None, "tools"


def _leaves(value: Any) -> Iterator[str]:
    """Yield the texts, keys and numbers in a value. The keys that make up a part of a message's content say nothing."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        is_part = value.get("type") == "text" and "text" in value
        yield from _leaves(value["text"] if is_part else [*value, *value.values()])
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    elif value is not None and not isinstance(value, bool):  # which each template spells in its own way
        yield str(value)


def _text_beside(layout: Layout, message: int) -> str:
    gaps = [number for number, piece in enumerate(layout.pieces) if piece.message == message]
    return "".join(layout.parts[2 * gaps[0] : 2 * gaps[-1] + 3] if gaps else layout.parts)


def _is_spelled(said: str, text: str) -> bool:
    """Return whether a text holds every word of what was said, in order, as it stands or with JSON's escapes."""
    said = said.strip()
    if said in text:
        return True
    words = re.findall(r"\w+|\S", re.sub("</?think>", " ", said))
    at = 0
    for word in words:
        found = text.find(word, at)
        if found < 0 and (found := text.find(json.dumps(word)[1:-1], at)) < 0:
            return False
        at = found + len(word)
    return True
