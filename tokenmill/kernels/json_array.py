r"""Rewrite a JSON array, or a run of indented objects, as one value for each line, a chunk at a time.

The file's own line ends become CR, which JSON also takes for a space, so that
errors can still name their line:

    [{"a":\n1},\n{"a":2}]   ->   \n{"a":\r1}\n\r{"a":2}\n

ijson is about as fast, but it turns half of a surrogate pair into "?" without a word, refuses the NaN that Python
writes, and cannot go on after a bad record.
"""

import numpy as np

from .intrinsics import WINDOW, copy, equal, first_bit
from .jit import kernel
from .ragged import Array

QUOTE, BACKSLASH, COMMA, CR, LF, BLANK = b'"\\,\r\n '
OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT = b"[]{}"
DEPTH, IN_ARRAY, IN_STRING, ESCAPED = range(4)


class ArrayToLines:
    """This rewrites consecutive chunks of one file, and remembers where in the JSON it is."""

    def __init__(self) -> None:
        self._state = np.zeros(4, np.int64)

    def rewrite(self, chunk: bytes) -> bytes:
        return self._run(chunk, one_array=False)[0]

    def rewrite_one_array(self, chunk: bytes) -> tuple[bytes, int]:
        """Rewrite up to the array's closing bracket. Returns the lines, and how many bytes they took."""
        return self._run(chunk, one_array=True)

    def _run(self, chunk: bytes, *, one_array: bool) -> tuple[bytes, int]:
        lines = np.empty(2 * len(chunk), np.uint8)
        size, taken = _rewrite(np.frombuffer(chunk, np.uint8), self._state, lines, one_array)
        return lines[:size].tobytes(), taken

    @property
    def is_in_array(self) -> bool:
        return bool(self._state[IN_ARRAY])

    @property
    def lacks_closing_bracket(self) -> bool:
        """Return whether the text so far stops between two elements of an array."""
        return bool(self._state[IN_ARRAY] and not self._state[DEPTH] and not self._state[IN_STRING])


@kernel
def _rewrite(chunk: Array, state: Array, lines: Array, one_array: bool) -> tuple[int, int]:
    depth = state[DEPTH]  # inside the current value
    in_array = state[IN_ARRAY]
    in_string = state[IN_STRING]
    escaped = state[ESCAPED]
    size = 0
    taken = 0
    while taken < len(chunk):
        if in_string and not escaped and taken + WINDOW < len(chunk):
            # A backslash matters only where it may escape a quote.
            may_escape = equal(chunk, taken + 1, QUOTE) | equal(chunk, taken + 1, BACKSLASH)
            plain = first_bit(
                equal(chunk, taken, QUOTE) | equal(chunk, taken, LF) | equal(chunk, taken, BACKSLASH) & may_escape
            )
            copy(lines, size, chunk, taken, WINDOW)
            size += plain
            taken += plain
            if plain == WINDOW:
                continue
        byte = chunk[taken]
        lines[size] = byte
        if byte == LF:
            lines[size] = CR
        elif byte == CR and not in_string:
            lines[size] = BLANK
        size += 1
        taken += 1
        if in_string:
            in_string = np.int64(escaped or byte != QUOTE)
            escaped = np.int64(byte == BACKSLASH and not escaped)
        elif byte == QUOTE:
            in_string = 1
        elif depth == 0 and (byte in (COMMA, CLOSE_ARRAY) if in_array else byte == OPEN_ARRAY):
            in_array = np.int64(byte != CLOSE_ARRAY)
            lines[size - 1] = LF
            if one_array and not in_array:
                break
        elif byte in (OPEN_ARRAY, OPEN_OBJECT):
            depth += 1
        elif byte in (CLOSE_ARRAY, CLOSE_OBJECT) and depth:
            depth -= 1
            if depth == 0 and not in_array:
                lines[size] = LF
                size += 1
    state[DEPTH] = depth
    state[IN_ARRAY] = in_array
    state[IN_STRING] = in_string
    state[ESCAPED] = escaped
    return size, taken
