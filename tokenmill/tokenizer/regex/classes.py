"""Sort all characters into the few classes that a pattern tells apart, by asking the reference about each of its sets.

Python, the reference's regex engine and Rust each follow their own version of Unicode, so nothing else can say.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Regex, normalizers, pre_tokenizers

from ...kernels.automaton import EDGE, PARTIAL
from ...kernels.chars import DIGIT, char_classes
from ...kernels.ragged import Array
from ..alphabet import SYMBOLS
from ..reference import library_errors
from .syntax import Char, UnsupportedRegexError

CODE_POINTS = 0x110000
TAIL_BYTES = 64  # the values that a byte of UTF-8 can have after the first


class Classes(NamedTuple):
    of_code: Array  # [code point] -> class
    members: dict[Char, frozenset[int]]  # the classes that each set is made of
    width: int  # the number of classes, PARTIAL and EDGE included


def classify(chars: Sequence[Char]) -> Classes:
    edges = [_edges(char) for char in chars]
    starts = np.unique(np.concatenate([[0], *edges]))  # of the ranges within which no set changes
    inside = np.array([own.searchsorted(starts, "right") % 2 for own in edges], np.bool_).reshape(-1, len(starts))
    signatures, range_classes = np.unique(inside, axis=1, return_inverse=True)
    first = EDGE + 1
    of_code = np.repeat(range_classes.ravel() + first, np.diff(starts, append=CODE_POINTS)).astype(np.uint16)
    members = [frozenset((np.flatnonzero(row) + first).tolist()) for row in signatures]
    return Classes(of_code, dict(zip(chars, members, strict=True)), first + int(range_classes.max()) + 1)


def utf8_tables(of_code: Array) -> tuple[Array, Array]:
    """A trie over the bytes of a character, with equal rows shared: `Automaton.char_rows` and `char_classes`."""
    rows = [np.zeros(256, np.int64)]  # an entry is `row << 16 | class`
    rows[0][:0x80] = of_code[:0x80]
    entries = np.pad(of_code.astype(np.int64), (0, 5 * TAIL_BYTES**3 - CODE_POINTS))
    for lead, lead_count in ((0xC0, 32), (0xE0, 16), (0xF0, 5)):  # each round takes one more byte off the end
        distinct: dict[bytes, int] = {}
        numbers = [distinct.setdefault(row.tobytes(), len(distinct)) for row in entries.reshape(-1, TAIL_BYTES)]
        entries = (sum(map(len, rows)) + np.array(numbers) * TAIL_BYTES - 0x80) << 16 | PARTIAL
        rows.append(np.frombuffer(b"".join(distinct), np.int64))
        rows[0][lead : lead + lead_count] = entries[:lead_count]
    table = np.concatenate(rows)
    return (table >> 16).astype(np.uint32), table.astype(np.uint16)


def symbol_tables(of_code: Array) -> tuple[Array, Array]:
    """The same for a pattern that comes after ByteLevel, and so sees each byte as its printable symbol."""
    return np.zeros(256, np.uint32), of_code[list(map(ord, SYMBOLS))]


@functools.cache
def long_foldings() -> frozenset[str]:
    """The letters that one character stands for when case is ignored, such as "ss" for "ß"."""
    return frozenset(folded for char in _all_chars()[:0x10000] if len(folded := char.casefold()) > 1)


@functools.cache
def _all_chars() -> str:
    codes = np.arange(CODE_POINTS, dtype="<u4")
    return codes[(codes < 0xD800) | (codes > 0xDFFF)].tobytes().decode("utf-32-le")


@functools.lru_cache(maxsize=1024)
def _edges(char: Char) -> Array:
    """The code points at which membership flips: [a-cx] -> [97, 100, 120, 121]."""
    if char.kind == "literal" and not char.ignore_case:
        return np.array([ord(char.source), ord(char.source) + 1])
    if char.kind == "digit":
        inside = char_classes()[:CODE_POINTS] & DIGIT != 0
    else:
        inside = np.ones(CODE_POINTS, np.bool_)
        inside[np.frombuffer(_chars_outside(char).encode("utf-32-le"), "<u4")] = False
    return np.flatnonzero(np.diff(inside, prepend=False))


def _chars_outside(char: Char) -> str:
    if char.kind == "punctuation":
        return "".join(piece for piece, _ in pre_tokenizers.Punctuation("removed").pre_tokenize_str(_all_chars()))
    source = rf"\x{{{ord(char.source):x}}}" if char.kind == "literal" else char.source
    source = f"(?i:{source})" if char.ignore_case else source
    with library_errors(f"has {char.source!r}, which cannot be read alone", "", UnsupportedRegexError):
        if char.ignore_case:
            remove_whole = normalizers.Replace(Regex(rf"\A{source}\z"), "").normalize_str
            if not all(map(remove_whole, long_foldings())):
                raise UnsupportedRegexError(f"ignores case in {char.source!r}, which can then match two letters")
        return str(normalizers.Replace(Regex(f"{source}+"), "").normalize_str(_all_chars()))
