"""Choose the window that each position of a training run gets, and find its tokens in the split."""

import bisect
import functools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import xxhash

from .split import TokenSplit

MAX_CACHED_BLOCKS = 64  # of up to a megabyte each
ROUNDS = 8  # of the permutation


class Windows:
    """These are the windows of `tokens` consecutive tokens from `start`, or the rows of a packed split."""

    def __init__(self, split: TokenSplit, start: int, tokens: int) -> None:
        self.split = split
        self.tokens = tokens
        self._start = start

    def count(self, seq_len: int) -> int:
        return self.split.num_rows or self.tokens // seq_len

    def slices(self, number: int, seq_len: int) -> list[slice]:
        """Return the stretches of the split that make up a window."""
        start = self._start + number * seq_len
        return [self.split.row(number) if self.split.pack_length else slice(start, start + seq_len)]


class Blocks:
    """This divides a split whose sources are mixed into blocks of documents, as the origins are stored.

    The first use reads each document's source and length once, and keeps only the blocks' totals.
    """

    def __init__(self, split: TokenSplit, sources: int) -> None:
        self.split = split
        self._sources = sources
        self._cached: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}

    @functools.cached_property
    def table(self) -> tuple[list[int], list[list[int]]]:
        """Return each block's first document, and for each source its tokens before each block."""
        firsts = [0]
        totals = [np.zeros(self._sources)]
        while firsts[-1] < self.split.num_documents:
            sources, bounds = self._read(firsts[-1])
            totals.append(totals[-1] + np.bincount(sources, np.diff(bounds), self._sources))
            firsts.append(firsts[-1] + len(sources))
        return firsts, np.array(totals, np.int64).T.tolist()

    def documents(self, block: int, source: int) -> tuple[np.ndarray, np.ndarray]:
        """Return where a source's documents in a block end: in the split, and among the source's own tokens."""
        if (found := self._cached.get((block, source))) is None:
            if len(self._cached) >= MAX_CACHED_BLOCKS:
                self._cached.clear()
            firsts, totals = self.table
            sources, bounds = self._read(firsts[block])
            rows = np.flatnonzero(sources == source)
            found = bounds[rows + 1], totals[source][block] + np.cumsum(bounds[rows + 1] - bounds[rows])
            self._cached[block, source] = found
        return found

    def _read(self, first: int) -> tuple[np.ndarray, np.ndarray]:
        sources = self.split.origins.sources_from(first)[: self.split.num_documents - first]
        return sources, self.split.bounds(first, first + len(sources))


class ScatteredWindows(Windows):
    """These are the windows of a source's documents, end to end, where other sources' documents lie between them."""

    def __init__(self, blocks: Blocks, source: int, tokens: int) -> None:
        super().__init__(blocks.split, 0, tokens)
        self._blocks = blocks
        self._source = source

    def slices(self, number: int, seq_len: int) -> list[slice]:
        at, stop = number * seq_len, (number + 1) * seq_len
        slices = []
        while at < stop:
            block = bisect.bisect_right(self._blocks.table[1][self._source], at) - 1
            in_split, in_source = self._blocks.documents(block, self._source)
            row = in_source.searchsorted(at, "right")
            start = int(in_split[row] - in_source[row]) + at
            size = min(int(in_source[row]), stop) - at
            slices.append(slice(start, start + size))
            at += size
        return slices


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
