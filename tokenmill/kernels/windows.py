"""Find many word ends at once, from the masks of a 64-byte window that begins at the start of a word.

patterns.py is the definition, and this is a shortcut: it returns only the ends that are certain, and may
return none. It stops short of anything rare, such as whitespace or digits outside ASCII.

    text     I t ' s _ _ 4 2 _ c a
    letter   1 1 . 1 . . . . . 1 1
    ends     . . 1 . 1 1 . . 1 . .      where "ca" ends is for the next window to say

`mask << 1` reads "the byte before is", and `mask >> 1` "the byte after is".
"""

from typing import NamedTuple

import numpy as np

from .chars import BLANK, DIGIT, LETTER, LOWER, NUMBER, SPACE, UPPER, read_char
from .jit import inline
from .patterns import APOSTROPHE, CR, GPT2, LF, O200K, SLASH, Splitter, contraction_end
from .ragged import Array
from .vectors import ONE, WINDOW, ZERO, below, between, bit_length, equal, first_bit, mirror, spread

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
    """For cl100k and o200k. `slash` may follow the newlines that end a run of symbols."""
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
    """Bit i is set if a word ends at `at + i`. No end is missing below the highest. Reads `WINDOW` bytes."""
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
