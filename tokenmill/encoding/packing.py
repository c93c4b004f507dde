"""Pack whole documents into rows, by best fit, a window of consecutive documents at a time.

A window's edges depend on the documents' lengths alone, so the rows are the same however the work was shared.
"""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..corpus.batch import Batch, Tally
from ..kernels.ragged import Array, Ragged, offsets_of
from ..storage.manifests import OnOverlong, Overlong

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


# Make every document fit a packed row. It comes before selection, so budgets count only what will be written.


def fit(batch: Batch, length: int, action: OnOverlong) -> Batch:
    """Split, truncate or drop the documents of over `length` ids, and count them.

    Each piece of a split document is a row from here on, and `is_piece` marks all but its first. All have its origin
    and its hash, and so its split.
    """
    lengths = batch["ids"].lengths
    is_overlong = lengths > length
    if not is_overlong.any():
        return batch
    if action == "split":
        pieces = np.maximum(-(-lengths // length), 1)
        tally = Tally(counts={"overlong_split": int(is_overlong.sum()), "added_pieces": int(pieces.sum()) - len(batch)})
        return _cut(batch, pieces, length, tally)
    is_kept = ~is_overlong
    if action == "truncate":
        is_kept |= _starts_with_loss(batch, length)
    tally = Tally(
        left_out={"overlong_dropped": int((~is_kept).sum())},
        counts={
            "overlong_truncated": int((is_overlong & is_kept).sum()),
            "overlong_lost_tokens": int(lengths.sum() - np.minimum(lengths, length)[is_kept].sum()),
        },
    )
    return _cut(batch, is_kept.astype(np.int64), length, tally)


def overlong_of(tally: Tally, action: OnOverlong) -> Overlong:
    """The counts, as meta.json has them."""
    return Overlong(
        action=action,
        split=tally["overlong_split"],
        truncated=tally["overlong_truncated"],
        dropped=tally["overlong_dropped"],
        lost_tokens=tally["overlong_lost_tokens"],
    )


def _starts_with_loss(batch: Batch, length: int) -> Array:
    """Whether any of each document's first `length` tokens is learned."""
    if "mask" not in batch.columns:
        return np.ones(len(batch), np.bool_)
    mask = batch["mask"]
    learned = offsets_of(mask.values)
    starts = mask.offsets[:-1]
    return learned[starts + np.minimum(mask.lengths, length)] > learned[starts]


def _cut(batch: Batch, pieces: Array, length: int, tally: Tally) -> Batch:
    """Return the first `pieces[i]` pieces of each document i. Its `bytes` go with the first."""
    rows = np.repeat(np.arange(len(batch)), pieces)
    skipped = (np.arange(len(rows)) - offsets_of(pieces)[rows]) * length
    starts = batch["ids"].offsets[rows] + skipped
    lengths = np.minimum(batch["ids"].lengths[rows] - skipped, length)
    by_token = [name for name in ("ids", "mask") if name in batch.columns]
    cut = batch.without(*by_token).take(rows)
    columns: dict[str, Any] = {name: Ragged.from_ranges(batch[name].values, starts, lengths) for name in by_token}
    documents = np.cumsum(~batch["is_piece"])[rows] if "is_piece" in batch.columns else rows
    columns["is_piece"] = np.diff(documents, prepend=-1) == 0
    columns["bytes"] = cut["bytes"] * (skipped == 0)
    return replace(batch, columns={**batch.columns, **cut.columns, **columns}, tally=batch.tally + tally)
