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


def pack(batches: Iterable[Batch], length: int) -> Iterator[Batch]:
    """The same documents, none longer than `length`, in whole rows. The column `ends_row` marks each row's last."""
    window_tokens = max(WINDOW_TOKENS, MIN_WINDOW_ROWS * length)
    held: dict[str, list[Batch]] = {}
    held_tokens: dict[str, int] = {}
    for batch in batches:
        split = batch.split
        while len(batch):
            totals = held_tokens.get(split, 0) + np.cumsum(batch["ids"].lengths)
            count = min(int(totals.searchsorted(window_tokens)) + 1, len(batch))
            held.setdefault(split, []).append(batch.slice(0, count))
            held_tokens[split] = int(totals[count - 1])
            batch = batch.slice(count, len(batch))
            if held_tokens[split] >= window_tokens:
                documents = replace(Batch.join(held.pop(split)), split=split)
                rows = fill_rows(documents["ids"].lengths, length)
                held[split] = [documents.take(np.sort(rows.pop()))]  # the leftovers get another chance
                held_tokens[split] = len(held[split][0]["ids"].values)
                yield _in_rows(documents, rows)
    for split in sorted(held):
        documents = replace(Batch.join(held[split]), split=split)
        yield _in_rows(documents, fill_rows(documents["ids"].lengths, length))


def _in_rows(documents: Batch, rows: list[list[int]]) -> Batch:
    """Rows go by where their longest document stood, so that a trainer does not meet them sorted by length."""
    rows = sorted(rows)
    order = np.array([number for row in rows for number in sorted(row)], np.int64)
    ends_row = np.zeros(len(order), np.bool_)
    ends_row[np.cumsum(list(map(len, rows))) - 1] = True
    return documents.take(order).with_columns(ends_row=ends_row)


def fill_rows(lengths: Array, capacity: int) -> list[list[int]]:
    """The documents of each row, its longest first: [3, 7, 4, 6], 10 -> [[1, 0], [3, 2]].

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
    """The documents that are in no row yet."""

    def __init__(self, lengths: Array) -> None:
        order = np.argsort(lengths, kind="stable")
        distinct, firsts = np.unique(lengths[order], return_index=True)
        self.lengths: list[int] = distinct.tolist()  # ascending
        groups = np.split(order, firsts[1:]) if len(order) else []
        self._waiting = {length: group[::-1].tolist() for length, group in zip(self.lengths, groups, strict=True)}

    def take(self, length: int) -> int:
        """The earliest document of that length."""
        waiting = self._waiting[length]
        if len(waiting) == 1:
            del self._waiting[length]
            del self.lengths[bisect.bisect_left(self.lengths, length)]
        return waiting.pop()

    def first_of_pair(self, room: int, fitting: int) -> int | None:
        """The longer of two lengths that fill `room` exactly. The first `fitting` lengths are no more than it."""
        for length in reversed(self.lengths[max(fitting - PAIRS_TRIED, 0) : fitting]):
            other = room - length
            if other > length:
                break
            if len(self._waiting.get(other, ())) > (other == length):
                return length
        return None
