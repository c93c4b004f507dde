"""Replace single bytes by short strings, as when each space becomes "▁"."""

from collections.abc import Mapping

import numpy as np

from .chars import byte_at
from .intrinsics import store64
from .jit import kernel
from .ragged import Array, Ragged

MAX_REPLACEMENT_BYTES = 7  # an entry of the table has them in its low bytes, and their number in its top byte


def translation_table(replacements: Mapping[int, bytes]) -> Array:
    spelled = [replacements.get(byte, bytes([byte])) for byte in range(256)]
    return np.array([int.from_bytes(text, "little") | len(text) << 56 for text in spelled], np.uint64)


def translate(texts: Ragged, table: Array) -> Ragged:
    longest = int(table.max()) >> 56
    output = np.empty(len(texts.values) * longest + 8, np.uint8)
    offsets = np.zeros(len(texts) + 1, np.int64)
    _translate(texts.values, texts.offsets, table, output, offsets)
    return Ragged(output[: offsets[-1]], offsets)


@kernel
def _translate(text: Array, offsets: Array, table: Array, output: Array, new_offsets: Array) -> None:
    out = 0
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            entry = table[np.uint64(byte_at(text, at))]
            store64(output, out, entry)  # the next one overwrites what was too much
            out += np.int64(entry >> np.uint64(56))
        new_offsets[row + 1] = out
