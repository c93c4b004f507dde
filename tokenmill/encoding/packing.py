"""Pack whole documents into rows, by best fit, a window of consecutive documents at a time.

A window's edges depend on the documents' lengths alone, so the rows are the same however the work was shared.
"""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..corpus.batch import Batch
from ..kernels.ragged import Array

WINDOW_TOKENS = 1 << 22
MIN_WINDOW_ROWS = 64  # for very long rows
PAIRS_TRIED = 256  # for the last two places of a row
Rows = list[list[int]]  # the numbers of each row's documents


def pack(batches: Iterable[Batch], length: int) -> Iterator[Batch]:
    """Yield the same documents, none longer than `length`, in whole rows. The column `ends_row` marks each row's last.

    Where a column `epoch` says which pass over its source gave a document, a row holds documents of one epoch. Copies
    of a document have the same length, so best fit would otherwise put them side by side.
    """
    window_tokens = max(WINDOW_TOKENS, MIN_WINDOW_ROWS * length)
    held: dict[str, list[Batch]] = {}
    held_tokens: dict[str, int] = {}
    for batch in batches:
        split = batch.split
        while len(batch):
            totals = held_tokens.get(split, 0) + np.cumsum(batch["tokens"])
            count = min(int(totals.searchsorted(window_tokens)) + 1, len(batch))
            held.setdefault(split, []).append(batch.slice(0, count))
            held_tokens[split] = int(totals[count - 1])
            batch = batch.slice(count, len(batch))
            if held_tokens[split] >= window_tokens:
                documents = replace(Batch.join(held.pop(split)), split=split)
                epochs = _rows_of_each_epoch(documents, length)
                # Each epoch's last row has the leftovers, which get another chance, as far as the next window has room.
                leftovers = [number for rows in epochs[-(window_tokens // length // 2) :] for number in rows.pop()]
                held[split] = [documents.take(np.sort(leftovers))]
                held_tokens[split] = int(held[split][0]["tokens"].sum())
                yield _in_rows(documents, epochs)
    for split in sorted(held):
        documents = replace(Batch.join(held[split]), split=split)
        yield _in_rows(documents, _rows_of_each_epoch(documents, length))


def _rows_of_each_epoch(documents: Batch, length: int) -> list[Rows]:
    lengths = documents["tokens"]
    if "epoch" not in documents.columns:
        return [fill_rows(lengths, length)]
    order = np.argsort(documents["epoch"], kind="stable")
    epochs = np.split(order, np.flatnonzero(np.diff(documents["epoch"][order])) + 1)
    return [[numbers[row].tolist() for row in fill_rows(lengths[numbers], length)] for numbers in epochs]


def _in_rows(documents: Batch, epochs: list[Rows]) -> Batch:
    """Rows go by where their longest document stood, so that a trainer does not meet them sorted by length."""
    rows = sorted(row for rows in epochs for row in rows)
    order = np.array([number for row in rows for number in sorted(row)], np.int64)
    ends_row = np.zeros(len(order), np.bool_)
    ends_row[np.cumsum(list(map(len, rows))) - 1] = True
    return documents.without("epoch").take(order).with_columns(ends_row=ends_row)


def fill_rows(lengths: Array, capacity: int) -> Rows:
    """Return the documents of each row, its longest first: [3, 7, 4, 6], 10 -> [[1, 0], [3, 2]].

    Each row takes the longest document that fits, until none does, as in best-fit decreasing. That leaves a gap
    wherever the room that remains is under the shortest document's length, so the last two are chosen together.
    """
    stock = _Stock(lengths)
    rows = []
    while stock.lengths:
        row: list[int] = []
        room = capacity
        while place := bisect.bisect_right(stock.lengths, room):
            length = stock.lengths[place - 1]
            if row and 0 < room - length < length:
                length = stock.first_of_pair(room, place) or length
            row.append(stock.take(length))
            room -= length
        rows.append(row)
    return rows


class _Stock:
    """A stock holds the documents that are in no row yet."""

    def __init__(self, lengths: Array) -> None:
        order = np.argsort(lengths, kind="stable")
        distinct, firsts = np.unique(lengths[order], return_index=True)
        self.lengths: list[int] = distinct.tolist()  # ascending
        groups = np.split(order, firsts[1:]) if len(order) else []
        self._waiting = {length: group[::-1].tolist() for length, group in zip(self.lengths, groups, strict=True)}

    def take(self, length: int) -> int:
        """Take the earliest document of that length."""
        waiting = self._waiting[length]
        if len(waiting) == 1:
            del self._waiting[length]
            del self.lengths[bisect.bisect_left(self.lengths, length)]
        return waiting.pop()

    def first_of_pair(self, room: int, fitting: int) -> int | None:
        """Return the longer of two lengths that fill `room` exactly. The first `fitting` lengths fit in it."""
        for length in reversed(self.lengths[max(fitting - PAIRS_TRIED, 0) : fitting]):
            other = room - length
            if other > length:
                break
            if len(self._waiting.get(other, ())) > (other == length):
                return length
        return None
