"""Select: put each document in the train split, the val split or neither, and count where each source's went."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk
from ..corpus.split import count_known, hash_documents, held_out
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array
from ..storage.manifests import Amount


@dataclass(frozen=True)
class Selection:
    """Which of a source's documents go where. A split takes the document that reaches its quota, and no more."""

    val_fraction: float | None  # None where the source names its held-out data
    train_tokens: float = math.inf
    val_tokens: float = math.inf
    epochs: float = 1

    def in_val(self, batch: Batch) -> Array:
        if self.val_fraction:
            return held_out(batch["hash"], self.val_fraction)
        return np.full(len(batch), batch.split == "val")


class Selected(msgspec.Struct):
    """Where one source's documents have gone so far."""

    train: Amount = msgspec.field(default_factory=Amount)
    val: Amount = msgspec.field(default_factory=Amount)
    val_surplus: Amount = msgspec.field(default_factory=Amount)  # held out, but past the quota
    in_both_splits: int = 0  # train documents that also stand in held-out data named outright
    tally: Tally = msgspec.field(default_factory=Tally)


def select(
    batches: Iterable[Batch],
    selections: Mapping[str, Selection],
    selected: Mapping[str, Selected],
    named_val: Array | None = None,
) -> Iterator[Batch]:
    """Batches of one split each, none of them empty. Both mappings go by source, and `selected` is kept up to date.

    `named_val` is what `hash_named_val` returns.
    """
    for batch in batches:
        selection = selections[batch.source]
        so_far = selected[batch.source]
        if is_full(selection, so_far, batch.split):
            continue  # it was read ahead, by an amount that must leave no trace in the figures
        so_far.tally += batch.tally
        for split, chosen in _choose(batch, selection, so_far).items():
            if split == "train" and named_val is not None and len(named_val):
                so_far.in_both_splits += count_known(batch["hash"][chosen], named_val)
            if chosen.any():
                yield replace(batch.without("hash", "bytes", "tokens").take(chosen), split=split)


def is_full(selection: Selection, so_far: Selected, split: str) -> bool:
    """Whether no more is wanted of the source's input for that split. Every source is read up to its first document."""
    if not so_far.tally.documents:
        return False
    train_is_full = so_far.train.tokens >= selection.train_tokens
    val_is_full = so_far.val.tokens >= selection.val_tokens
    if not selection.val_fraction:
        return val_is_full if split == "val" else train_is_full
    return train_is_full and (val_is_full or selection.val_tokens == math.inf)


def _choose(batch: Batch, selection: Selection, so_far: Selected) -> dict[str, Array]:
    """A mask of the batch's documents for each split."""
    tokens = batch["tokens"]
    in_val = selection.in_val(batch)
    train_is_open = so_far.train.tokens + _sum_before(tokens * ~in_val) < selection.train_tokens
    val_is_open = so_far.val.tokens + _sum_before(tokens * in_val) < selection.val_tokens
    if selection.val_fraction and selection.val_tokens == math.inf:
        val_is_open = train_is_open  # with no budget of its own, val ends where train does
    chosen = {"train": ~in_val & train_is_open, "val": in_val & val_is_open}
    surplus = in_val & ~val_is_open & (train_is_open | (batch.split == "val"))
    for amount, mask in ((so_far.train, chosen["train"]), (so_far.val, chosen["val"]), (so_far.val_surplus, surplus)):
        amount.documents += int(mask.sum())
        amount.bytes += int(batch["bytes"][mask].sum())
        amount.tokens += int(tokens[mask].sum())
    return chosen


def _sum_before(tokens: Array) -> Array:
    """[2, 3, 4] -> [0, 2, 5]"""
    return np.cumsum(tokens) - tokens


def hash_named_val(chunks: Iterable[Chunk], seed: int, executor: Executor) -> Array:
    """The sorted hashes of the held-out documents that are named outright."""
    results = executor.map(functools.partial(_hash_chunk, seed), chunks)
    return np.sort(np.concatenate([np.empty(0, np.uint64), *(each for _, hashes in results for each in hashes)]))


def _hash_chunk(seed: int, chunk: Chunk, advance: Advance) -> list[Array]:
    return [hash_documents(batch["text"], seed) for batch in chunk.read()]
