r"""Cut documents into words, as the reference's pre-tokenizers do.

Each pattern family has a scanner, which takes the start of a word and returns its end.
They follow their regex's alternatives in order, and none looks behind `at` or beyond `end`.
"""

from typing import NamedTuple

import numpy as np

from .chars import (
    BLANK,
    DIGIT,
    LETTER,
    LOWER,
    NEWLINE,
    NUMBER,
    SPACE,
    SYMBOL,
    UPPER,
    byte_at,
    char_classes,
    flags_at,
    previous_char,
    read_char,
    skip,
)
from .intrinsics import (
    ONE,
    WINDOW,
    ZERO,
    below,
    between,
    bit_count,
    bit_length,
    equal,
    first_bit,
    mirror,
    spread,
    store_sums,
)
from .jit import helper, inline, kernel
from .ragged import Array, Ragged

GPT2, CL100K, O200K, GPT2_PHRASES, CL100K_PHRASES = range(5)  # those up to O200K give words, and the rest phrases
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
    """Match 's|'t|'re|'ve|'m|'ll|'d at an apostrophe. Returns `at` where none matches."""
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
    r"""Match `\s+(?!\S)|\s+`, after `\s*[\r\n]+` if `stop_at_newline`."""
    stop = skip(text, at, end, classes, SPACE)
    if stop_at_newline:
        for last in range(stop - 1, at - 1, -1):
            if byte_at(text, last) in (CR, LF):
                return last + 1
    last = previous_char(text, stop)
    return last if stop < end and last > at else stop


@inline
def gpt2_word_end(text: Array, at: int, end: int, classes: Array) -> int:
    r"""Match 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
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
    r"""Match what cl100k and o200k share: `\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*`, then whitespace."""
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
    r"""Match (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+, or else a non-word."""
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
    """Match `UPPER*LOWER+|UPPER+LOWER*`. Returns `at` where neither matches."""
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
    r"""Match `[^\r\n\p{L}\p{N}]?`, a cased word and perhaps a contraction, or else a non-word.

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
    """Match a group of digits, or the text up to the next digit or line end.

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


# Find many word ends at once, from the masks of a 64-byte window that begins at the start of a word.
#
# The scanners are the definition, and this is a shortcut: it returns only the ends that are certain, and may
# return none. It stops short of anything rare, such as whitespace or digits outside ASCII.
#
#     text     I t ' s _ _ 4 2 _ c a
#     letter   1 1 . 1 . . . . . 1 1
#     ends     . . 1 . 1 1 . . 1 . .      where "ca" ends is for the next window to say
#
# `mask << 1` reads "the byte before is", and `mask >> 1` "the byte after is".


TAB = ord("\t")
DIGIT_0, DIGIT_9, SMALL_A, SMALL_Z, CAPITAL_A, CAPITAL_Z = b"09azAZ"


class Masks(NamedTuple):
    """All bytes of a character have its class, and each byte is in one of the first four."""

    letter: np.uint64  # for o200k, marks too
    digit: np.uint64
    space: np.uint64
    symbol: np.uint64
    blank: np.uint64
    newline: np.uint64
    tail: np.uint64  # the bytes of a character after its first
    case_change: np.uint64  # a capital after a lowercase letter
    rare: np.uint64


@inline
def _flag_bit(flags: int, wanted: int, place: int) -> np.uint64:
    return np.uint64(flags & wanted != 0) << place


@inline
def _classify(text: Array, at: int, inside: np.uint64, classes: Array, by_case: bool) -> Masks:
    lower = between(text, at, SMALL_A, SMALL_Z)
    upper = between(text, at, CAPITAL_A, CAPITAL_Z)
    letter = lower | upper
    rare = ZERO
    tail = between(text, at, 0x80, 0xBF)
    leads = between(text, at, 0xC0, 0xFF) & inside
    if leads:
        while leads:
            place = first_bit(leads)
            leads &= leads - ONE
            flags = read_char(text, at + place, classes)[0]
            letter |= _flag_bit(flags, LETTER, place)
            rare |= _flag_bit(flags, NUMBER | DIGIT | SPACE, place)
            if by_case:
                lower |= _flag_bit(flags, LOWER, place)
                upper |= _flag_bit(flags, UPPER, place)
        letter |= spread(letter << 1, tail)
        lower |= spread(lower << 1, tail)
        upper |= spread(upper << 1, tail)
    blank = equal(text, at, BLANK)
    digit = between(text, at, DIGIT_0, DIGIT_9)
    space = blank | between(text, at, TAB, CR)
    mark = (lower | upper) & ~letter
    symbol = ~(letter | mark | digit | space)
    capital = upper & ~lower
    # After a symbol, a mark may be one more symbol. After a caseless letter, a capital needs backtracking.
    rare |= mark & symbol << 1 | capital & (lower & upper) << 1
    newline = equal(text, at, LF) | equal(text, at, CR)
    return Masks(letter | mark, digit, space, symbol, blank, newline, tail, capital & lower << 1, rare)


@inline
def _firsts(runs: np.uint64) -> np.uint64:
    return runs & ~(runs << 1)


@inline
def _gpt2_starts(masks: Masks, inside: np.uint64, splitter: Splitter) -> np.uint64:
    starts = (_firsts(masks.letter) | _firsts(masks.digit) | _firsts(masks.symbol)) & ~(masks.blank << 1)
    visible = ~masks.space & inside
    if splitter.digits_before:  # the pattern then sees the text end at each digit
        visible &= ~masks.digit
    if splitter.digits_before or splitter.digits_after:
        starts |= masks.digit
    return starts | _firsts(masks.space) | masks.space & visible >> 1


@inline
def _tiktoken_starts(masks: Masks, inside: np.uint64, slash: np.uint64, max_digits: int) -> np.uint64:
    """Return the mask of word starts for cl100k and o200k. `slash` may follow the newlines after symbols."""
    trailing = spread(masks.symbol << 1 & masks.newline, masks.newline | slash)
    space = masks.space & ~trailing
    symbol = masks.symbol & ~trailing
    indent = space & ~masks.newline
    # Whitespace breaks after its last newline, and again before its last character if text follows.
    before_newline = mirror(spread(mirror((masks.newline & inside) >> 1), mirror(indent)))
    starts = _firsts(space) | _firsts(indent) & ~before_newline | indent & (~masks.space & inside) >> 1
    first_symbols = _firsts(symbol) & ~(masks.blank << 1)
    prefixes = indent | first_symbols | spread(first_symbols << 1, masks.tail)
    starts |= first_symbols | _firsts(masks.letter) & ~(prefixes << 1)
    group = _firsts(masks.digit)
    while group:
        starts |= group
        for _ in range(max_digits):
            group = group << 1 & masks.digit
    return starts


@inline
def window_ends(text: Array, at: int, end: int, classes: Array, splitter: Splitter) -> np.uint64:
    """Read `WINDOW` bytes, and set bit i if a word ends at `at + i`. No end is missing below the highest."""
    inside = below(end - at)
    masks = _classify(text, at, inside, classes, splitter.family == O200K)
    max_digits = 1 if splitter.digits_after else splitter.max_digits
    if splitter.family == GPT2:
        starts = _gpt2_starts(masks, inside, splitter)
    else:
        slash = equal(text, at, SLASH) if splitter.family == O200K else ZERO
        starts = _tiktoken_starts(masks, inside, slash, max_digits)
    if splitter.family == O200K:  # a contraction ends a word here, and is a word of its own elsewhere
        starts |= masks.case_change
        candidates = masks.letter << 1
    else:
        candidates = starts
    apostrophes = equal(text, at, APOSTROPHE) & candidates & inside if splitter.contractions else ZERO
    while apostrophes:
        place = first_bit(apostrophes)
        apostrophes &= apostrophes - ONE
        stop = contraction_end(text, at + place, end, splitter.family != GPT2) - at
        if stop > place:
            after = below(stop + 1) & ~below(stop)
            starts = starts & (below(place + (splitter.family != O200K)) | ~below(stop)) | after
            if splitter.family == O200K:
                apostrophes &= ~after
    rare = masks.rare & inside
    if end - at < WINDOW and not rare:
        return (starts & inside | ONE << end - at) & ~ONE
    # How whitespace breaks depends on what follows it, so nothing is certain past the last visible byte.
    return starts & below(bit_length(~masks.space & below(first_bit(rare)))) & ~ONE


SLACK = 8  # ends are written eight at a time, and the next ones overwrite what was too much
# For each byte, the places of its set bits, a byte each: 0b1010 -> 0x0301
_SET_BITS = np.array(
    [int.from_bytes(bytes(i for i in range(8) if byte >> i & 1), "little") for byte in range(256)], np.uint64
)


def split_words(texts: Ragged, splitter: Splitter, *, vectorized: bool = True) -> tuple[Ragged, Array]:
    """Return the words of all texts, and the index of each text's first word, closed by the number of words.

    ["a cat", "it's"] -> ["a", " cat", "it", "'s"], [0, 2, 4]
    """
    bounds = np.empty(len(texts.values) + 1 + SLACK, np.int64)
    first_words = np.empty(len(texts) + 1, np.int64)
    last_window = len(texts.values) - WINDOW if vectorized and splitter.family <= O200K else -1
    find_words(texts.values, texts.offsets, splitter, char_classes(), last_window, bounds, first_words)
    return Ragged(texts.values, bounds[: first_words[-1] + 1]), first_words


@helper
def _digit_piece_end(text: Array, at: int, end: int, classes: Array) -> int:
    """Return the end of one digit, or of a run with no digit."""
    flags, stop = read_char(text, at, classes)
    while stop < end and not flags & DIGIT:
        flags, after = read_char(text, stop, classes)
        if not flags & DIGIT:
            stop = after
    return stop


@helper
def _word_end(text: Array, at: int, end: int, classes: Array, splitter: Splitter) -> int:
    if splitter.family == GPT2:
        return gpt2_word_end(text, at, end, classes)
    if splitter.family == CL100K:
        return cl100k_word_end(text, at, end, classes, splitter.max_digits)
    if splitter.family == O200K:
        return o200k_word_end(text, at, end, classes, splitter)
    return phrase_end(text, at, end, classes, splitter)


@inline
def _write_ends(bounds: Array, count: int, at: int, ends: np.uint64) -> None:
    for place in range(0, WINDOW, 8):
        byte = ends >> np.uint64(place) & np.uint64(0xFF)
        store_sums(bounds, count + 1, at + place, _SET_BITS[byte])
        count += bit_count(byte)


@kernel
def find_words(
    text: Array, offsets: Array, splitter: Splitter, classes: Array, last_window: int, bounds: Array, first_words: Array
) -> None:
    """Fill in the arrays that `split_words` describes. Windows may start up to `last_window`."""
    count = bounds[0] = first_words[0] = 0
    for row in range(len(offsets) - 1):
        at = offsets[row]
        row_end = offsets[row + 1]
        end = at if splitter.digits_before else row_end  # of the text that the pattern sees
        while at < row_end:
            ends = window_ends(text, at, row_end, classes, splitter) if at <= last_window else ZERO
            if ends:
                _write_ends(bounds, count, at, ends)
                count += bit_count(ends)
                at += bit_length(ends) - 1
                continue
            if at >= end:
                end = _digit_piece_end(text, at, row_end, classes)
            stop = _word_end(text, at, end, classes, splitter)
            while at < stop:
                at = _digit_piece_end(text, at, stop, classes) if splitter.digits_after else stop
                count += 1
                bounds[count] = at
        first_words[row + 1] = count
