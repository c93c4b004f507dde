"""Orders that can be looked into at any place, with no state: a seeded permutation, and a blend of streams."""

import bisect
from collections.abc import Sequence
from fractions import Fraction

import xxhash

ROUNDS = 8


def permuted(index: int, count: int, key: str) -> int:
    """Return item number `index` in the order of `range(count)` that `key` picks.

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
    """A blend interleaves streams by weight, so that every stretch has each stream's share to within a few items.

    Each of its `phases` has the position at which it starts, and a weight for each stream.
    """

    def __init__(self, phases: Sequence[tuple[int, Sequence[float]]]) -> None:
        self._starts: list[int] = []
        self._given: list[list[int]] = []  # by each stream, before each phase
        self._shares: list[list[tuple[int, int]]] = []  # each stream's, of what the streams before it have left
        for start, weights in phases:
            exact = list(map(Fraction, weights))
            self._given.append(self.counts(start) if self._starts else [0] * len(exact))
            self._starts.append(start)
            self._shares.append([(each and each / sum(exact[n:])).as_integer_ratio() for n, each in enumerate(exact)])

    def counts(self, position: int) -> list[int]:
        """Return how many items each stream has given before this position."""
        phase = bisect.bisect_right(self._starts, position) - 1
        position -= self._starts[phase]
        counts = []
        for given, (numerator, denominator) in zip(self._given[phase], self._shares[phase], strict=True):
            own = position * numerator // denominator
            counts.append(given + own)
            position -= own
        return counts

    def locate(self, position: int) -> tuple[int, int]:
        """Return the stream that has this position, and how many items that stream has given before it."""
        pairs = enumerate(zip(self.counts(position), self.counts(position + 1), strict=True))
        return next((stream, before) for stream, (before, after) in pairs if after > before)
