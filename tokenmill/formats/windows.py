"""Find the tokens of a training window, in a whole split or among the documents of one of its sources."""

import bisect
import functools

import numpy as np

from .split import TokenSplit

MAX_CACHED_BLOCKS = 64  # of up to a megabyte each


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
        """Each block's first document, and for each source its tokens before each block."""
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
