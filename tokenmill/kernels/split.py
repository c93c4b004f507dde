"""Cut documents into words, as the reference's pre-tokenizers do."""

import numpy as np

from .chars import DIGIT, char_classes, read_char
from .jit import helper, inline, kernel
from .patterns import CL100K, GPT2, O200K, Splitter, cl100k_word_end, gpt2_word_end, o200k_word_end, phrase_end
from .ragged import Array, Ragged
from .vectors import WINDOW, ZERO, bit_count, bit_length, store_sums
from .windows import window_ends

SLACK = 8  # ends are written eight at a time, and the next ones overwrite what was too much
# For each byte, the places of its set bits, a byte each: 0b1010 -> 0x0301
_SET_BITS = np.array(
    [int.from_bytes(bytes(i for i in range(8) if byte >> i & 1), "little") for byte in range(256)], np.uint64
)


def split_words(texts: Ragged, splitter: Splitter, *, vectorized: bool = True) -> tuple[Ragged, Array]:
    """The words of all texts, and the index of each text's first word, closed by the number of words.

    ["a cat", "it's"] -> ["a", " cat", "it", "'s"], [0, 2, 4]
    """
    bounds = np.empty(len(texts.values) + 1 + SLACK, np.int64)
    first_words = np.empty(len(texts) + 1, np.int64)
    last_window = len(texts.values) - WINDOW if vectorized and splitter.family <= O200K else -1
    _split(texts.values, texts.offsets, splitter, char_classes(), last_window, bounds, first_words)
    return Ragged(texts.values, bounds[: first_words[-1] + 1]), first_words


@helper
def _digit_piece_end(text: Array, at: int, end: int, classes: Array) -> int:
    """The end of one digit, or of a run with no digit."""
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
def _split(
    text: Array, offsets: Array, splitter: Splitter, classes: Array, last_window: int, bounds: Array, first_words: Array
) -> None:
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
