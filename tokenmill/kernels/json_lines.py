r"""Take one text field out of JSON lines, without the GIL.

This is a shortcut for blocks in which every line is a strictly valid object that has the field once, as a
string. On anything else it gives up, and the reader's parser decides what the lines mean.

    {"id": 7, "text": "a\tb"}   ->   a<TAB>b
"""

import numpy as np

from .chars import BLANK, byte_at
from .intrinsics import WINDOW, between, copy, equal, first_bit
from .jit import helper, inline, is_small_work, kernel
from .ragged import Array, Ragged, read_only
from .utf8 import is_utf8

GIVE_UP = -1  # as a position
MAX_DEPTH = 60  # the open brackets are the bits of one integer
SHORTEST_LINE = len('{"a":""}\n')
QUOTE, BACKSLASH, COLON, COMMA, TAB, CR, LF = b'"\\:,\t\r\n'
OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY = b"{}[]"
MINUS, PLUS, POINT, DIGIT_0, DIGIT_9, SMALL_E, CAPITAL_E, SMALL_U = b"-+.09eEu"
HIGH_SURROGATES, LOW_SURROGATES, SURROGATE_MASK = 0xD800, 0xDC00, 0xFC00
_ESCAPES = np.array([dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True)).get(byte, 0) for byte in range(256)])
_HEX = np.array([int(chr(byte), 16) if byte in b"0123456789abcdefABCDEF" else -1 << 16 for byte in range(256)])
_TRUE, _FALSE, _NULL = (np.frombuffer(word, np.uint8) for word in (b"true", b"false", b"null"))


def extract_field(block: bytes | bytearray, name: bytes) -> tuple[Ragged, Array, int] | None:
    """Return each record's field `name`, where each starts, and the number of newlines. None if any is not ordinary."""
    if is_small_work(read_lines, len(block)):
        return None
    text = read_only(np.frombuffer(block, np.uint8))
    key = read_only(np.frombuffer(name, np.uint8))
    output = np.empty(len(text) + WINDOW, np.uint8)
    offsets = np.empty(len(text) // SHORTEST_LINE + 2, np.int64)
    starts = np.empty(len(offsets), np.int64)
    rows, newlines = read_lines(text, key, output, offsets, starts)
    if rows == GIVE_UP:
        return None
    return Ragged(output[: offsets[rows]], offsets[: rows + 1]), starts[:rows], newlines


@inline
def _peek(text: Array, at: int) -> int:
    return byte_at(text, at) if 0 <= at < len(text) else 0


@inline
def _skip_blanks(text: Array, at: int) -> int:
    while _peek(text, at) in (BLANK, TAB):
        at += 1
    return at


@helper
def _holds(text: Array, at: int, word: Array) -> bool:
    same = at + len(word) <= len(text)
    for i in range(len(word)):
        same = same and text[at + i] == word[i]
    return same


@helper
def _digits_end(text: Array, at: int) -> int:
    """Return the end of one digit or more."""
    start = at
    while DIGIT_0 <= _peek(text, at) <= DIGIT_9:
        at += 1
    return at if at > start else GIVE_UP


@helper
def _scalar_end(text: Array, at: int) -> int:
    """Return the end of a number, true, false or null."""
    if _holds(text, at, _TRUE) or _holds(text, at, _NULL):
        return at + 4
    if _holds(text, at, _FALSE):
        return at + 5
    at += _peek(text, at) == MINUS
    at = at + 1 if _peek(text, at) == DIGIT_0 else _digits_end(text, at)
    if _peek(text, at) == POINT:
        at = _digits_end(text, at + 1)
    if _peek(text, at) in (SMALL_E, CAPITAL_E):
        at = _digits_end(text, at + 1 + (_peek(text, at + 1) in (PLUS, MINUS)))
    return at


@inline
def _code_unit(text: Array, at: int) -> int:
    r"""Return the value of `\uXXXX`, or a negative number."""
    if at + 6 > len(text) or byte_at(text, at) != BACKSLASH or byte_at(text, at + 1) != SMALL_U:
        return -1
    code = 0
    for i in range(2, 6):
        code = code << 4 | _HEX[text[np.uint64(at + i)]]
    return code


@inline
def _read_unicode_escape(text: Array, at: int, output: Array, out: int) -> tuple[int, int]:
    code = _code_unit(text, at)
    if code < 0 or code & SURROGATE_MASK == LOW_SURROGATES:
        return GIVE_UP, out
    if code & SURROGATE_MASK == HIGH_SURROGATES:
        at += 6
        low = _code_unit(text, at)
        if low < 0 or low & SURROGATE_MASK != LOW_SURROGATES:
            return GIVE_UP, out
        code = 0x10000 + (code - HIGH_SURROGATES << 10 | low - LOW_SURROGATES)
    tails = np.int64(code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    output[out] = code >> 6 * tails | (0xFF80 >> tails if tails else 0)
    for i in range(tails):
        output[out + tails - i] = 0x80 | code >> 6 * i & 0x3F
    return at + 6, out + tails + 1


@helper
def _read_string(text: Array, at: int, output: Array, out: int) -> tuple[int, int]:
    """Decode the string whose quote is at `at` to `output[out:]`. Returns where it ends in both."""
    at += 1
    while 0 < at < len(text):
        if at + WINDOW <= len(text) and byte_at(text, at) != BACKSLASH:
            plain = first_bit(equal(text, at, QUOTE) | equal(text, at, BACKSLASH) | between(text, at, 0, BLANK - 1))
            copy(output, out, text, at, WINDOW)
            at += plain
            out += plain
            if plain == WINDOW:
                continue
        byte = byte_at(text, at)
        if byte == BACKSLASH:
            escaped = _ESCAPES[np.uint64(_peek(text, at + 1))]
            if escaped:
                output[np.uint64(out)] = escaped
                at += 2
                out += 1
            else:
                at, out = _read_unicode_escape(text, at, output, out)
        elif byte == QUOTE:
            return at + 1, out
        elif byte < BLANK:
            break
        else:
            output[out] = byte
            at += 1
            out += 1
    return GIVE_UP, out


@helper
def _read_record(text: Array, at: int, key: Array, output: Array, out: int) -> tuple[int, int]:
    """Check one object, and leave its text at `output[out:]`. Other strings are decoded behind that, and forgotten."""
    depth = 0
    objects = 0  # a bit for each open bracket, the innermost lowest: 1 for an object, 0 for an array
    found = 0
    while True:
        is_wanted = False
        if objects & 1:
            if _peek(text, at) != QUOTE:
                return GIVE_UP, out
            at, stop = _read_string(text, at, output, out)
            is_wanted = depth == 1 and stop - out == len(key) and _holds(output, out, key)
            at = _skip_blanks(text, at)
            at = _skip_blanks(text, at + 1) if _peek(text, at) == COLON else GIVE_UP
        byte = _peek(text, at)
        if byte == QUOTE:
            at, stop = _read_string(text, at, output, out)
            if is_wanted:
                out = stop
                found += 1
        elif is_wanted or at == GIVE_UP or depth == MAX_DEPTH:
            return GIVE_UP, out
        elif byte in (OPEN_OBJECT, OPEN_ARRAY):
            depth += 1
            objects = objects << 1 | (byte == OPEN_OBJECT)
            at = _skip_blanks(text, at + 1)
            if _peek(text, at) not in (CLOSE_OBJECT, CLOSE_ARRAY):
                continue
        else:
            at = _scalar_end(text, at)
        at = _skip_blanks(text, at)
        while _peek(text, at) == (CLOSE_OBJECT if objects & 1 else CLOSE_ARRAY):
            depth -= 1
            objects >>= 1
            at = _skip_blanks(text, at + 1)
            if depth == 0:
                return (at if found == 1 else GIVE_UP), out
        if _peek(text, at) != COMMA:
            return GIVE_UP, out
        at = _skip_blanks(text, at + 1)


@kernel
def read_lines(text: Array, key: Array, output: Array, offsets: Array, starts: Array) -> tuple[int, int]:
    at = np.int64(0)
    rows = np.int64(0)
    newlines = np.int64(0)
    offsets[0] = 0
    while at < len(text):
        at = _skip_blanks(text, at)
        if _peek(text, at) == OPEN_OBJECT:
            start = starts[rows] = at
            at, out = _read_record(text, at, key, output, offsets[rows])
            if at == GIVE_UP or not is_utf8(text, start, at):
                return GIVE_UP, 0
            rows += 1
            offsets[rows] = out
        at += _peek(text, at) == CR
        if at < len(text):
            if byte_at(text, at) != LF:
                return GIVE_UP, 0
            at += 1
            newlines += 1
    return rows, newlines
