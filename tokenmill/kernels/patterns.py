r"""One scanner for each pattern family. Each takes the start of a word and returns its end.

They follow their regex's alternatives in order, and none looks behind `at` or beyond `end`.
"""

from typing import NamedTuple

from .chars import (
    BLANK,
    LETTER,
    LOWER,
    NEWLINE,
    NUMBER,
    SPACE,
    SYMBOL,
    UPPER,
    byte_at,
    flags_at,
    previous_char,
    read_char,
    skip,
)
from .jit import helper, inline
from .ragged import Array

GPT2, CL100K, O200K, GPT2_PHRASES, CL100K_PHRASES = range(5)
APOSTROPHE, SLASH, CR, LF = b"'/\r\n"
D, E, L, M, R, S, T, V = b"delmrstv"
LOWERCASE_BIT = 0x20
LONG_S_LEAD, LONG_S_TAIL = "\u017f".encode()  # the one non-ASCII character that (?i:s) matches


class Splitter(NamedTuple):
    family: int
    max_digits: int = 3  # the longest group of digits, in cl100k and o200k
    digits_before: bool = False  # a Digits step isolates digits before the pattern runs
    digits_after: bool = False  # or after it
    contractions: bool = True  # Tekken is o200k without them


@inline
def contraction_end(text: Array, at: int, end: int, any_case: bool) -> int:
    """'s|'t|'re|'ve|'m|'ll|'d, given the apostrophe. Returns `at` where none matches."""
    fold = LOWERCASE_BIT if any_case else 0
    first = byte_at(text, at + 1) if at + 1 < end else 0
    second = byte_at(text, at + 2) if at + 2 < end else 0
    if any_case and first == LONG_S_LEAD and second == LONG_S_TAIL:
        return at + 3
    first = first | fold
    second = second | fold
    if first in (S, T, M, D):
        return at + 2
    if (first in (R, V) and second == E) or (first == L and second == L):
        return at + 3
    return at


@helper
def spaces_end(text: Array, at: int, end: int, classes: Array, stop_at_newline: bool) -> int:
    r"""`\s+(?!\S)|\s+`, after `\s*[\r\n]+` if `stop_at_newline`."""
    stop = skip(text, at, end, classes, SPACE)
    if stop_at_newline:
        for last in range(stop - 1, at - 1, -1):
            if byte_at(text, last) in (CR, LF):
                return last + 1
    last = previous_char(text, stop)
    return last if stop < end and last > at else stop


@inline
def gpt2_word_end(text: Array, at: int, end: int, classes: Array) -> int:
    r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
    lead = byte_at(text, at)
    if lead == APOSTROPHE:
        stop = contraction_end(text, at, end, False)
        if stop > at:
            return stop
    flags, after = read_char(text, at + (lead == BLANK and at + 1 < end), classes)
    if flags & SPACE:
        return spaces_end(text, at, end, classes, False)
    return skip(text, after, end, classes, flags & (LETTER | NUMBER | SYMBOL))


@helper
def non_word_end(text: Array, at: int, end: int, classes: Array, max_digits: int, trailing_slash: bool) -> int:
    r"""What cl100k and o200k share: `\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*`, then whitespace."""
    flags, after = read_char(text, at, classes)
    if flags & NUMBER:
        for _ in range(max_digits - 1):
            if flags_at(text, after, end, classes) & NUMBER:
                after = read_char(text, after, classes)[1]
        return after
    if not (flags & SYMBOL or (byte_at(text, at) == BLANK and flags_at(text, after, end, classes) & SYMBOL)):
        return spaces_end(text, at, end, classes, True)
    stop = skip(text, after, end, classes, SYMBOL)
    while stop < end and (byte_at(text, stop) in (CR, LF) or (trailing_slash and byte_at(text, stop) == SLASH)):
        stop += 1
    return stop


@inline
def cl100k_word_end(text: Array, at: int, end: int, classes: Array, max_digits: int) -> int:
    r"""(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+, or else a non-word."""
    if byte_at(text, at) == APOSTROPHE:
        stop = contraction_end(text, at, end, True)
        if stop > at:
            return stop
    flags, after = read_char(text, at, classes)
    if not flags & (NEWLINE | NUMBER):
        stop = skip(text, after, end, classes, LETTER)
        if stop > after or flags & LETTER:
            return stop
    return non_word_end(text, at, end, classes, max_digits, False)


@inline
def cased_word_end(text: Array, at: int, end: int, classes: Array) -> int:
    """`UPPER*LOWER+|UPPER+LOWER*`. Returns `at` where neither matches."""
    after_lower = 0  # where the first alternative backtracks to, when no lowercase letter follows
    while at < end:
        flags, after = read_char(text, at, classes)
        if not flags & UPPER:
            if flags & LOWER:
                return skip(text, after, end, classes, LOWER)
            break
        if flags & LOWER:
            after_lower = after
        at = after
    return after_lower if after_lower else at


@inline
def o200k_word_end(text: Array, at: int, end: int, classes: Array, splitter: Splitter) -> int:
    r"""`[^\r\n\p{L}\p{N}]?`, a cased word and perhaps a contraction, or else a non-word.

    A leading mark could be that prefix or part of the word; the match ends at the same place either way.
    """
    flags, after = read_char(text, at, classes)
    if not flags & (NEWLINE | NUMBER):
        start = at if flags & (UPPER | LOWER) else after
        stop = cased_word_end(text, start, end, classes)
        if stop > start:
            if splitter.contractions and stop < end and byte_at(text, stop) == APOSTROPHE:
                return contraction_end(text, stop, end, True)
            return stop
    return non_word_end(text, at, end, classes, splitter.max_digits, True)


@inline
def phrase_end(text: Array, at: int, end: int, classes: Array, splitter: Splitter) -> int:
    r"""A group of digits, or the text up to the next digit or line end.

    Digits and newlines go as in the word pattern of the same family, so that its tokens stay of use:
    gpt2 joins a blank to the digits after it, and newlines to the indentation after them.
    """
    is_gpt2 = splitter.family == GPT2_PHRASES
    first = at + (is_gpt2 and byte_at(text, at) == BLANK and at + 1 < end)
    if read_char(text, first, classes)[0] & NUMBER:
        if is_gpt2:
            return skip(text, first, end, classes, NUMBER)
        return non_word_end(text, at, end, classes, splitter.max_digits, False)
    start = stop = skip(text, at, end, classes, NEWLINE) if is_gpt2 else at
    flags = 0
    while stop < end:
        flags, after = read_char(text, stop, classes)
        if flags & (NUMBER | NEWLINE):
            break
        stop = after
    if is_gpt2:
        return stop - (flags & NUMBER != 0 and stop > start and byte_at(text, stop - 1) == BLANK)
    return skip(text, stop, end, classes, NEWLINE)
