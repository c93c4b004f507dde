"""Seeded orders that can be looked into at any place, with no table and no state."""

from collections.abc import Sequence
from fractions import Fraction

import xxhash

ROUNDS = 8


def permuted(index: int, count: int, key: str) -> int:
    """Item number `index` in the order of `range(count)` that `key` picks.

    It is a Feistel network over the next power of four, applied again while the result is out of range.
    """
    half_bits = max((count - 1).bit_length() + 1, 4) // 2
    mask = (1 << half_bits) - 1
    seed = xxhash.xxh3_64_intdigest(key.encode())
    while True:
        left, right = divmod(index, mask + 1)
        for number in range(ROUNDS):
            scrambled = xxhash.xxh3_64_intdigest((right << 8 | number).to_bytes(8, "little"), seed)
            left, right = right, left ^ (scrambled & mask)
        index = left << half_bits | right
        if index < count:
            return index


class Blend:
    """Interleaves streams by weight, so that every stretch has each stream's share to within a few items."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = list(map(Fraction, weights))
        # Each stream's share of what the streams before it have left.
        self._shares = [(weight / sum(exact[place:])).as_integer_ratio() for place, weight in enumerate(exact)]

    def locate(self, position: int) -> tuple[int, int]:
        """The stream that has this position, and how many items that stream has given before it."""
        for stream, (numerator, denominator) in enumerate(self._shares):
            before = position * numerator // denominator
            if (position + 1) * numerator // denominator > before:
                return stream, before
            position -= before
        raise AssertionError("the last stream takes all that is left")
