"""Parse the part of Oniguruma's syntax that a finite automaton can run exactly, and refuse the rest.

The pattern is one that the reference has accepted. What a class such as `[^\\s\\p{L}]` means is not decided here:
its source is kept, for the reference to be asked.
"""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

from .files import NotNativeError


@dataclass(frozen=True)
class Char:
    """This matches one character of a set. `source` is a regex for it, or for a literal the character itself."""

    source: str
    kind: Literal["literal", "regex", "digit", "punctuation"] = "regex"
    ignore_case: bool = False


@dataclass(frozen=True)
class Look:
    """This matches no text, where the character ahead or behind is `char`. None stands for the text's edge."""

    side: Literal["ahead", "behind"]
    char: Char | None
    negated: bool = False


@dataclass(frozen=True)
class Sequence:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    options: tuple["Node", ...]  # the first that leads to a match wins


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    least: int
    most: int | None
    greedy: bool = True


Node: TypeAlias = Char | Look | Sequence | Choice | Repeat

_NEWLINE = Char("\n", "literal")
_WORD = Char(r"\w")
_ANCHORS: dict[str, Node] = {
    r"\A": Look("behind", None),
    r"\z": Look("ahead", None),
    "^": Choice((Look("behind", None), Sequence((Look("behind", _NEWLINE), Look("ahead", None, negated=True))))),
    "$": Choice((Look("ahead", None), Look("ahead", _NEWLINE))),
    r"\b": Choice(tuple(Sequence((Look("behind", _WORD, no), Look("ahead", _WORD, not no))) for no in (False, True))),
    r"\B": Choice(tuple(Sequence((Look("behind", _WORD, no), Look("ahead", _WORD, no))) for no in (False, True))),
}
_CONTROLS = dict(zip("tnrfvae", "\t\n\r\f\v\a\x1b", strict=True))
_QUANTIFIERS = {"?": (0, 1), "*": (0, None), "+": (1, None)}

_ANCHOR = re.compile(r"\\[AzbB]|[$^]")
_CLASS_ESCAPE = re.compile(r"\\[sSdDwWhH]|\\[pP]\{[^}]*\}|\.")
_CODE_ESCAPE = re.compile(r"\\x\{([0-9a-fA-F]{1,8})\}|\\x([0-7][0-9a-fA-F])|\\u([0-9a-fA-F]{4})")
_COUNT = re.compile(r"\{(?=,?[0-9])([0-9]*)(,?)([0-9]*)\}")
_OPTIONS = re.compile(r"\(\?([im]*)(?:-([im]*))?([:)])")
_GROUP = re.compile(r"\(\?<?[=!]|\(\?>|\(\?<\w+>|\((?![?*])")
_CLASS_PART = re.compile(r"\[:\^?[a-z]+:\]|\[\^?\]?|\\.|.", re.DOTALL)


def parse(pattern: str) -> Node:
    """Return a regex's tree, or raise `NotNativeError`, whose message then goes on from "its pattern"."""
    return _Parser(pattern).whole()


def literal(text: str) -> Node:
    return Sequence(tuple(Char(char, "literal") for char in text))


def can_be_empty(node: Node) -> bool:
    """Return whether a pattern can match with no text."""
    match node:
        case Sequence(parts):
            return all(map(can_be_empty, parts))
        case Choice(options):
            return any(map(can_be_empty, options))
        case Repeat(body, least):
            return least == 0 or can_be_empty(body)
    return isinstance(node, Look)


class _Parser:
    """This parses by recursive descent. `options` has "i" where case is ignored, and "m" where dots match all."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0

    def whole(self) -> Node:
        node = self._choice(frozenset())
        if self._at < len(self._pattern):
            raise self._unsupported()
        return node

    def _take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        found = token.match(self._pattern, self._at)
        if found:
            self._at = found.end()
        return found

    def _skip(self, char: str) -> bool:
        is_next = self._pattern.startswith(char, self._at)
        self._at += is_next
        return is_next

    def _unsupported(self) -> NotNativeError:
        return NotNativeError(f"has {self._pattern[self._at : self._at + 4]!r} at character {self._at + 1}")

    def _choice(self, options: frozenset[str]) -> Node:
        choices = [self._sequence(options)]
        while self._skip("|"):
            choices.append(self._sequence(options))
        return choices[0] if len(choices) == 1 else Choice(tuple(choices))

    def _sequence(self, options: frozenset[str]) -> Node:
        parts = []
        while self._at < len(self._pattern) and self._pattern[self._at] not in "|)":
            parts.append(self._quantified(self._atom(options)))
        return parts[0] if len(parts) == 1 else Sequence(tuple(parts))

    def _atom(self, options: frozenset[str]) -> Node:
        ignore_case = "i" in options
        first = self._pattern[self._at]
        if first == "(":
            return self._group(options)
        if first == "[":
            return Char(self._bracketed(), ignore_case=ignore_case)
        if anchor := self._take(_ANCHOR):
            return _ANCHORS[anchor[0]]
        if escape := self._take(_CLASS_ESCAPE):
            return Char("(?m:.)" if escape[0] == "." and "m" in options else escape[0], ignore_case=ignore_case)
        return Char(self._literal(), "literal", ignore_case)

    def _literal(self) -> str:
        if escape := self._take(_CODE_ESCAPE):
            code = int(escape[1] or escape[2] or escape[3], 16)
            if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
                raise NotNativeError(f"has {escape[0]}, which is no character")
            return chr(code)
        is_escaped = self._pattern[self._at] == "\\"
        char = self._pattern[self._at + is_escaped]
        if is_escaped and char in "123456789k":
            raise NotNativeError("has a back-reference")
        if is_escaped and char.isascii() and char.isalnum() and char not in _CONTROLS:
            raise self._unsupported()
        self._at += is_escaped + 1
        return _CONTROLS.get(char, char) if is_escaped else char

    def _bracketed(self) -> str:
        start = self._at
        depth = 0
        while part := self._take(_CLASS_PART):
            if part[0] in (r"\c", r"\C", r"\M"):  # each takes the next character, which may be a bracket
                break
            depth += part[0] in ("[", "[^", "[]", "[^]")
            depth -= part[0] == "]"
            if not depth:
                return self._pattern[start : self._at]
        self._at = start
        raise self._unsupported()

    def _group(self, options: frozenset[str]) -> Node:
        if change := self._take(_OPTIONS):
            body = self._choice(options.union(change[1]).difference(change[2] or ""))
            if change[3] == ":":  # a bare (?i) reaches to the end of the group that it is in
                self._skip(")")
            return body
        opening = self._take(_GROUP)
        if opening is None:
            raise self._unsupported()
        body = self._choice(options)
        self._skip(")")
        if opening[0] == "(?>":
            return _atomic(body)
        if opening[0][-1] in "=!":
            return _lookaround("behind" if "<" in opening[0] else "ahead", body, negated=opening[0][-1] == "!")
        return body

    def _quantified(self, node: Node) -> Node:
        while True:
            mark = self._pattern[self._at : self._at + 1]
            if mark in _QUANTIFIERS:
                self._at += 1
                lazy = self._skip("?")
                node = _repeat(node, *_QUANTIFIERS[mark], greedy=not lazy)
                if not lazy and self._skip("+"):
                    node = _atomic(node)
            elif count := self._take(_COUNT):  # never possessive, and lazy only with a comma
                least = int(count[1] or 0)
                most = int(count[3]) if count[3] else None if count[2] else least
                node = _repeat(node, least, most, greedy=not (count[2] and self._skip("?")))
            else:
                return node


def _repeat(body: Node, least: int, most: int | None, *, greedy: bool) -> Node:
    if most is not None and most < least:
        raise NotNativeError(f"has the count {{{least},{most}}}")
    if can_be_empty(body) and most != 1:  # engines differ in when they leave such a loop
        raise NotNativeError("repeats something that can be empty")
    if isinstance(body, Repeat) and not (greedy and body.greedy):  # Oniguruma folds these into other repeats
        raise NotNativeError("has a repeat of a repeat, and one is lazy")
    return Repeat(body, least, most, greedy)


def _atomic(node: Node) -> Node:
    """Rewrite a possessive repeat: `X++` is `X+(?!X)`, and `X?+` is `X|(?!X)`."""
    if isinstance(node, Char):
        return node
    if not (isinstance(node, Repeat) and isinstance(node.body, Char) and node.greedy):
        raise NotNativeError("has an atomic group, or a possessive repeat, of more than one character")
    stopped = Sequence((node, Look("ahead", node.body, negated=True)))
    return stopped if node.most is None else Choice((Repeat(node.body, node.most, node.most), stopped))


def _lookaround(side: Literal["ahead", "behind"], body: Node, *, negated: bool) -> Node:
    """Return a condition on the two characters around a place, out of `Look`s."""
    match body:
        case Char():
            return Look(side, body, negated)
        case Look():
            return Look(body.side, body.char, body.negated != negated)
        case Choice(options):
            looks = tuple(_lookaround(side, option, negated=negated) for option in options)
            return Sequence(looks) if negated else Choice(looks)
        case Sequence(parts) if parts and all(map(_is_condition, parts)):
            looks = tuple(_lookaround(side, part, negated=negated) for part in parts)
            return Choice(looks) if negated else Sequence(looks)
        case Repeat(Char() as char, 1):  # where there is one, there are one or more
            return Look(side, char, negated)
    raise NotNativeError(f"looks {side} by more than one character")


def _is_condition(node: Node) -> bool:
    match node:
        case Sequence(members) | Choice(members):
            return all(map(_is_condition, members))
    return isinstance(node, Look)
