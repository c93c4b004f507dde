"""Find the texts that share a run of words with any of many others, whatever the case, punctuation and spacing.

A word is a run of letters, digits and marks, or one character of a script that has no spaces. Each becomes a 32-bit
hash, and 0 ends a text. The index holds the others' words, and the hash of an *anchor*, a short run of them, at steps
so small that every long enough run holds one. A text's anchors are looked up in a bit filter and then in a sorted
array, and a hit is extended both ways word by word.
"""

import functools
import unicodedata

import numpy as np

from .chars import read_code
from .intrinsics import choose
from .jit import helper, inline, kernel
from .ragged import Array, Ragged

ANCHOR_WORDS = 6  # a shorter text is not indexed, since ordinary prose would match it
FILTER_BITS_PER_ANCHOR = 32
_PRIME = 0x01000193
_MASK = 0xFFFFFFFF
_TABLE_SIZE = 0x20000  # above it lie only ideographs, and characters that are no part of a word
_IDEOGRAPHS_END = 0x40000
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and ideographs.
_UNSPACED = ((0x0E00, 0x10A0), (0x1780, 0x1800), (0x3005, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00), (0xFF66, 0xFFA0))
_SEPARATOR, _LETTER, _ALONE, _MARK = range(4)


@functools.cache
def _characters() -> Array:
    """Return a row for each code point: its kind, and the factor and the term by which it changes a word's hash."""
    characters = list(map(chr, range(_TABLE_SIZE)))
    categories = np.array(list(map(unicodedata.category, characters)), "U1")
    table = np.zeros((_TABLE_SIZE, 3), np.uint32)
    table[np.isin(categories, ["L", "N"]), 0] = _LETTER
    for start, stop in _UNSPACED:
        table[start:stop, 0] *= _ALONE
    table[categories == "M", 0] = _MARK
    table[:, 1] = _PRIME
    table[:, 2] = np.arange(_TABLE_SIZE)
    for code, folded in enumerate(map(str.casefold, characters)):
        if folded != characters[code]:
            term = functools.reduce(lambda total, each: (total * _PRIME + ord(each)) & _MASK, folded, 0)
            table[code, 1:] = _PRIME ** len(folded) & _MASK, term
    table[table[:, 0] == _SEPARATOR, 1:] = 0
    return table


def hash_words(texts: Ragged) -> Ragged:
    """Return each text's words as hashes, with a 0 after the last."""
    words = np.empty(len(texts.values) + len(texts) + 1, np.uint32)
    offsets = np.zeros(len(texts) + 1, np.int64)
    _hash_words(texts.values, texts.offsets, _characters(), words, offsets)
    return Ragged(words[: offsets[-1]], offsets)


@inline
def _finished(word: int) -> int:
    """Spread a word's hash over 32 bits. It is never 0."""
    return (np.uint64(word & _MASK) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32) | np.uint64(1)


@kernel
def _hash_words(text: Array, offsets: Array, table: Array, words: Array, word_offsets: Array) -> None:
    count = np.uint64(0)
    for row in range(len(offsets) - 1):
        at = np.uint64(offsets[row])
        end = np.uint64(offsets[row + 1])
        word = 0
        last = _SEPARATOR  # the kind of the character that began the word
        while at < end:
            # ASCII takes no branch, since nothing predicts where a word ends.
            while at < end and text[at] < 0x80 and last != _ALONE:
                kind = np.int64(table[text[at], 0])
                words[count] = _finished(word)
                count += np.uint64(last > kind)
                word = word * np.int64(table[text[at], 1]) + np.int64(table[text[at], 2])
                last = kind
                at += np.uint64(1)
            if at == end:
                break
            code, following = read_code(text, np.int64(at))
            at = np.uint64(following)
            kind, factor, term = _ALONE * (code < _IDEOGRAPHS_END), _PRIME, code * (code < _IDEOGRAPHS_END)
            if code < _TABLE_SIZE:
                kind, factor, term = np.int64(table[code, 0]), np.int64(table[code, 1]), np.int64(table[code, 2])
            goes_on = (kind == _MARK) | ((kind == _LETTER) & (last == _LETTER))
            words[count] = _finished(word)
            count += np.uint64((last != _SEPARATOR) & (not goes_on))
            word = choose(goes_on, word, 0) * factor + term
            last = choose(kind == _MARK, max(last, _LETTER), kind)
        words[count] = _finished(word)
        count += np.uint64(last != _SEPARATOR)
        words[count] = 0
        count += np.uint64(1)
        word_offsets[row + 1] = count


class OverlapIndex:
    """Finds runs of `length` words of some texts, or the whole of a shorter one. `words` is from `hash_words`."""

    def __init__(self, words: Array, length: int) -> None:
        self._words = words
        self._length = length
        self._width = min(length, ANCHOR_WORDS)
        step = length - self._width + 1
        anchors = np.empty(len(words) // step + int(len(words) - np.count_nonzero(words)), np.uint64)
        self._anchors = anchors[: _list_anchors(words, self._width, step, anchors)]
        self._anchors.sort()
        bits = min(max((FILTER_BITS_PER_ANCHOR * len(self._anchors)).bit_length(), 16), 28)
        self._filter = np.zeros(1 << (bits - 6), np.uint64)
        _fill_filter(self._anchors, self._filter)

    def find(self, texts: Ragged) -> Array:
        """Return for each text the place in `words` of its first overlap, or -1 if it has none."""
        own = hash_words(texts)
        found = np.full(len(texts), -1, np.int64)
        _find(own.values, own.offsets, self._words, self._anchors, self._filter, self._width, self._length, found)
        return found


@inline
def _rolled(key: int, word: int, width: int) -> int:
    """Take one more word into the hash of an anchor. What came `width` words earlier is shifted out."""
    return (np.uint64(key) << np.uint64(-(-64 // width))) + np.uint64(word) * np.uint64(0xD6E8FEB86659FD93)


@inline
def _short(key: int) -> int:
    return ((np.uint64(key) ^ np.uint64(key) >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)) >> np.uint64(32)


@inline
def _filter_bits(short: int) -> int:
    """Return the three bits that an anchor sets in its word of the Bloom filter."""
    mixed = np.uint64(short) * np.uint64(0x9E3779B97F4A7C15)
    one, place = np.uint64(1), np.uint64(63)
    return (
        one << (mixed >> np.uint64(58))
        | one << (mixed >> np.uint64(52) & place)
        | one << (mixed >> np.uint64(46) & place)
    )


@kernel
def _list_anchors(words: Array, width: int, step: int, anchors: Array) -> int:
    """Each anchor is its hash above the place of its last word."""
    count = 0
    key = np.uint64(0)
    seen = 0
    for at in range(len(words)):
        seen = seen + 1 if words[at] else 0
        key = _rolled(key, words[at], width)
        if seen >= width and (seen - width) % step == 0:
            anchors[count] = _short(key) << np.uint64(32) | np.uint64(at)
            count += 1
    return count


@kernel
def _fill_filter(anchors: Array, bits: Array) -> None:
    for anchor in anchors:
        short = anchor >> np.uint64(32)
        bits[short & np.uint64(len(bits) - 1)] |= _filter_bits(short)


@kernel
def _find(
    own: Array, offsets: Array, words: Array, anchors: Array, bits: Array, width: int, length: int, found: Array
) -> None:
    for row in range(len(found)):
        key = np.uint64(0)
        for at in range(offsets[row], offsets[row + 1] - 1):
            key = _rolled(key, own[np.uint64(at)], width)
            short = _short(key)
            if not _filter_bits(short) & ~bits[short & np.uint64(len(bits) - 1)]:
                found[row] = _overlap_at(own, at, words, anchors, short, length)
                if found[row] >= 0:
                    break


@helper
def _overlap_at(own: Array, at: int, words: Array, anchors: Array, short: int, length: int) -> int:
    """Extend each anchor with that hash around `own[at]`. Return where a long enough overlap starts, or -1."""
    low, high = 0, len(anchors)
    while low < high:
        middle = (low + high) // 2
        if anchors[middle] >> np.uint64(32) < short:
            low = middle + 1
        else:
            high = middle
    while low < len(anchors) and anchors[low] >> np.uint64(32) == short:
        there = np.int64(anchors[low] & np.uint64(_MASK))
        before, after = 0, 1
        while before < length and before <= at and before <= there and 0 != words[there - before] == own[at - before]:
            before += 1
        while before and after < length and 0 != words[there + after] == own[at + after]:
            after += 1
        is_whole = before and (before > there or not words[there - before]) and not words[there + after]
        if before + after > length or is_whole:
            return there - before + 1
        low += 1
    return -1
