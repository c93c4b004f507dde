"""Make every document fit a packed row. It comes before selection, so budgets count only what will be written."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..corpus.batch import Batch, Tally
from ..kernels.ragged import Array, Ragged, offsets_of
from ..storage.manifests import OnOverlong, Overlong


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
    """The first `pieces[i]` pieces of each document i. Its `bytes` go with the first."""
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
