"""Cut documents into words, as the reference's pre-tokenizers do."""

from typing import NamedTuple

import numpy as np

from .chars import DIGIT, char_classes, read_char
from .jit import inline, kernel
from .patterns import cl100k_word_end, gpt2_word_end, o200k_word_end
from .ragged import Array, Ragged

GPT2, CL100K, O200K = range(3)


class Splitter(NamedTuple):
    family: int
    max_digits: int = 3  # the longest group of digits, in cl100k and o200k
    digits_before: bool = False  # a Digits step isolates digits before the pattern runs
    digits_after: bool = False  # or after it


def split_words(texts: Ragged, splitter: Splitter) -> tuple[Ragged, Array]:
    """The words of all texts, and the index of each text's first word, closed by the number of words.

    ["a cat", "it's"] -> ["a", " cat", "it", "'s"], [0, 2, 4]
    """
    bounds = np.empty(len(texts.values) + 1, np.int64)
    first_words = np.empty(len(texts) + 1, np.int64)
    _split(texts.values, texts.offsets, splitter, char_classes(), bounds, first_words)
    return Ragged(texts.values, bounds[: first_words[-1] + 1]), first_words


@inline
def _digit_piece_end(text: Array, at: int, end: int, classes: Array) -> int:
    """The end of one digit, or of a run with no digit."""
    flags, stop = read_char(text, at, classes)
    while stop < end and not flags & DIGIT:
        flags, after = read_char(text, stop, classes)
        if not flags & DIGIT:
            stop = after
    return stop


@kernel
def _split(text: Array, offsets: Array, splitter: Splitter, classes: Array, bounds: Array, first_words: Array) -> None:
    count = bounds[0] = first_words[0] = 0
    for row in range(len(offsets) - 1):
        at, row_end = offsets[row], offsets[row + 1]
        while at < row_end:
            end = _digit_piece_end(text, at, row_end, classes) if splitter.digits_before else row_end
            while at < end:
                if splitter.family == GPT2:
                    stop = gpt2_word_end(text, at, end, classes)
                elif splitter.family == CL100K:
                    stop = cl100k_word_end(text, at, end, classes, splitter.max_digits)
                else:
                    stop = o200k_word_end(text, at, end, classes, splitter.max_digits)
                while at < stop:
                    at = _digit_piece_end(text, at, stop, classes) if splitter.digits_after else stop
                    count += 1
                    bounds[count] = at
        first_words[row + 1] = count
