"""A stretch names documents on disk without holding them, so the driver can plan files that workers write."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..corpus.split import held_out
from ..kernels.ragged import Array, offsets_of

ROW = np.dtype([("tokens", "<u4"), ("bytes", "<u4"), ("hash", "<u8")])
CHUNK_ROWS = 1 << 18
CHUNK_TOKENS = 1 << 20


def read_rows(path: Path, start: int = 0, stop: int = 2**62) -> Iterator[Array]:
    with path.open("rb") as file:
        file.seek(start * ROW.itemsize)
        while len(rows := np.fromfile(file, ROW, min(CHUNK_ROWS, stop - start))):
            start += len(rows)
            yield rows


class Spans(NamedTuple):
    """Document i is `ids[starts[i] : starts[i] + lengths[i]]`."""

    ids: Array
    starts: Array
    lengths: Array


@dataclass(frozen=True)
class Stretch:
    """Of rows `start` to `stop` of a part, those that `fraction` holds out, or those that it does not."""

    ids_path: Path
    rows_path: Path
    dtype: str
    stop: int
    documents: int
    ids: int  # in those documents, which have no delimiters yet
    fraction: float = 0
    is_held_out: bool = False
    start: int = 0
    first_id: int = 0  # where row `start` begins in the ids file

    def tokens(self, delimiters: int) -> int:
        return self.ids + delimiters * self.documents

    def _rows(self) -> Iterator[tuple[int, Array, Array]]:
        """Chunks of rows: the first one's number, where each begins and the last ends, and which are ours."""
        row, at = self.start, self.first_id
        for rows in read_rows(self.rows_path, self.start, self.stop):
            bounds = offsets_of(rows["tokens"]) + at
            yield row, bounds, np.flatnonzero(held_out(rows["hash"], self.fraction) == self.is_held_out)
            row, at = row + len(rows), int(bounds[-1])

    def read(self) -> Iterator[Spans]:
        """A bounded amount at a time. The ids are mapped, so those of the other split are never read."""
        for _, bounds, ours in self._rows():
            edges = np.flatnonzero(np.diff(bounds[ours] // CHUNK_TOKENS)) + 1
            for some in filter(len, np.split(ours, edges)):
                first, size = int(bounds[some[0]]), int(bounds[some[-1] + 1] - bounds[some[0]])
                offset = first * np.dtype(self.dtype).itemsize
                ids = np.memmap(self.ids_path, self.dtype, "r", offset, (size,)) if size else np.empty(0, self.dtype)
                yield Spans(np.asarray(ids), bounds[some] - first, bounds[some + 1] - bounds[some])

    def cut(self, tokens: int, delimiters: int) -> tuple["Stretch", "Stretch"]:
        """In two, after the document that brings the first to `tokens`. It must have that many."""
        documents = ids = 0
        for row, bounds, ours in self._rows():
            lengths = np.diff(bounds)[ours]
            last = int(np.cumsum(lengths + delimiters).searchsorted(tokens - ids - delimiters * documents))
            documents, ids = documents + len(lengths[: last + 1]), ids + int(lengths[: last + 1].sum())
            if last < len(ours):
                after = int(ours[last]) + 1
                rest = replace(self, documents=self.documents - documents, ids=self.ids - ids)
                head = replace(self, stop=row + after, documents=documents, ids=ids)
                return head, replace(rest, start=head.stop, first_id=int(bounds[after]))
        raise AssertionError(f"{self} has under {tokens} tokens")


def cut_into(stretches: list[Stretch], tokens: int | None, delimiters: int) -> list[list[Stretch]]:
    """Groups that each end with the document that brings them to `tokens`; with None, one group."""
    groups: list[list[Stretch]] = [[]]
    filled = 0
    for stretch in stretches:
        while tokens and filled + stretch.tokens(delimiters) >= tokens:
            head, stretch = stretch.cut(tokens - filled, delimiters)
            groups[-1].append(head)
            groups.append([])
            filled = 0
        if stretch.documents:
            groups[-1].append(stretch)
            filled += stretch.tokens(delimiters)
    return [group for group in groups if group]
