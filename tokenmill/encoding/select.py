"""Put each of a source's documents in the train split, in the val split or in neither, and count where they went."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.hashing import held_out, random_keys
from ..kernels.ragged import Array
from ..storage.manifests import SPLITS, Amount, Selection

MAX_PASSED_OVER = 1000  # documents that do not fit a split's limit, after which the split counts as full
Batches = Generator[Batch, None, None]


class Selected(msgspec.Struct):
    """Where one source's documents have gone so far."""

    train: Amount = msgspec.field(default_factory=Amount)
    val: Amount = msgspec.field(default_factory=Amount)
    val_surplus: Amount = msgspec.field(default_factory=Amount)  # held out, but past the quota
    passed_over: dict[str, int] = msgspec.field(default_factory=lambda: dict.fromkeys(SPLITS, 0))
    tally: Tally = msgspec.field(default_factory=Tally)


@dataclass
class Selector:
    """This chooses one source's documents by its selection, and keeps `so_far` up to date.

    The pieces of a document that was split to fit a packed row are chosen together.
    """

    selection: Selection
    val_fraction: float  # for a source that is held out by hash
    seed: int  # of the samples
    so_far: Selected = field(default_factory=Selected)
    gives_places: bool = False  # as the column `place`
    on_overlap: Callable[[Batch], object] = lambda batch: None  # gets the documents that `decontaminate` leaves out

    def select(self, read: Callable[[str], Batches]) -> Iterator[Batch]:
        """Yield batches of one split each. `read` gives the batches of the train or the val input, from its start.

        Held-out documents come once. An epoch that is not whole takes that share of the others, from the start.
        """
        whole, fraction = divmod(self.selection.epochs, 1)
        documents = yield from self._pass(read("train"), epoch=0, most=math.inf if whole else 0)
        left = max(int(whole) - 1, 0) * documents + round(fraction * documents)
        epoch = 0
        end = self.selection.train_sample[-1] if self.selection.train_sample else math.inf
        while left and not self._is_full("train") and (epoch + 1 < end or not whole):
            epoch += 1
            left -= yield from self._pass(read("train"), epoch, most=left)
        if self.selection.held_out_by == "name" and not self._is_full("val"):
            yield from self._pass(read("val"), epoch=0, most=0)

    def _pass(self, batches: Batches, epoch: int, most: float) -> Generator[Batch, None, int]:
        """Go through an input once, and offer `most` of its training documents. Return how many of those it saw."""
        seen = 0
        seen_in_train = 0
        with contextlib.closing(batches):
            for batch in batches:
                is_first = ~batch["is_piece"] if "is_piece" in batch.columns else np.ones(len(batch), np.bool_)
                in_val = self._in_val(batch)[is_first]
                in_train = ~in_val & (batch["overlap"][is_first] < 0) if "overlap" in batch.columns else ~in_val
                offered = in_train & (seen_in_train + np.cumsum(in_train) <= most)
                places = self._places(batch, epoch, seen, len(in_val))
                seen += len(in_val)
                seen_in_train += int((offered if epoch else in_train).sum())
                yield from self._choose(batch, epoch, is_first, {"train": offered, "val": in_val & (not epoch)}, places)
                if (seen_in_train == most or self._is_full("train")) if epoch else self._has_enough_of(batch):
                    break
        return seen_in_train

    def _choose(
        self, batch: Batch, epoch: int, is_first: Array, offered: dict[str, Array], places: Array
    ) -> Iterator[Batch]:
        """`offered` marks the documents that each split may have, and `is_first` the first row of each."""
        document_of = np.cumsum(is_first) - 1
        tokens = batch["tokens"] if is_first.all() else np.add.reduceat(batch["tokens"], np.flatnonzero(is_first))
        train, train_end = self._fill("train", tokens, offered["train"], places)
        val, val_end = self._fill("val", tokens, offered["val"], places)
        if self._val_follows_train:
            val_end = train_end
            val[val_end:] = False
        chosen = {"train": train[document_of], "val": val[document_of]}
        for split, rows in chosen.items():
            _count(getattr(self.so_far, split), batch, rows)
        if not epoch:
            is_read = document_of < (
                len(tokens) if self._reads_all_of(batch) else max(train_end, val_end * bool(self._fraction))
            )
            self._count_left_out(
                batch, is_read, chosen["train"] | chosen["val"], *(offered[split][document_of] for split in SPLITS)
            )
        elif self.selection.epochs < 1:  # the first pass had counted these as left out
            self.so_far.tally += Tally(left_out={"past_epochs": -int(chosen["train"].sum())})
        else:
            self.so_far.tally += Tally(counts={"repeats": int(chosen["train"].sum())})
            batch = batch.with_columns(epoch=np.full(len(batch), epoch, np.int32))
        if self.gives_places:
            batch = batch.with_columns(place=places[document_of])
        for split, rows in chosen.items():
            if rows.any():
                yield replace(batch.without("hash", "bytes", "is_piece", "overlap").take(rows), split=split)

    def _count_left_out(self, batch: Batch, is_read: Array, is_chosen: Array, in_train: Array, in_val: Array) -> None:
        """What lies past the end of both splits counts as unread, so the figures do not depend on where batches end."""
        rest = is_read & ~is_chosen
        _count(self.so_far.val_surplus, batch, rest & in_val)
        overlaps = rest & ~in_val & (batch["overlap"] >= 0) if "overlap" in batch.columns else np.zeros_like(rest)
        if overlaps.any():
            self.on_overlap(batch.take(overlaps & ~batch["is_piece"] if "is_piece" in batch.columns else overlaps))
        masks = {
            "unread": ~is_read,
            "past_quota": rest & in_train,
            "val_surplus": rest & in_val,
            "contaminated": overlaps,
            "past_epochs": rest & ~in_train & ~in_val & ~overlaps,
        }
        self.so_far.tally += batch.tally + Tally(
            left_out={reason: int(mask.sum()) for reason, mask in masks.items() if mask.any()}
        )

    def _fill(self, split: str, tokens: Array, offered: Array, places: Array) -> tuple[Array, int]:
        """Mark the documents that a split takes. Also return how many of the batch's came before it was full."""
        quota, limit, sample = (getattr(self.selection, f"{split}_{name}") for name in ("quota", "limit", "sample"))
        taken = offered.copy() if sample is None else offered & (np.searchsorted(sample, places, "right") % 2 == 1)
        if self._is_full(split):
            return np.zeros_like(taken), 0
        if quota is None:
            return taken, len(tokens)
        have = getattr(self.so_far, split).tokens
        end, passed = fill(
            tokens, taken, quota - have, None if limit is None else limit - have, self.so_far.passed_over[split]
        )
        self.so_far.passed_over[split] = passed
        return taken, end

    def _places(self, batch: Batch, epoch: int, first: int, count: int) -> Array:
        """Return each document's seeded place, which depends on its number alone."""
        if self.selection.train_sample is None and self.selection.val_sample is None:
            return np.zeros(count)
        keys = random_keys(self.seed, f"{batch.source} {batch.split} sample", first, count)
        return (epoch if self.selection.epochs >= 1 else 0) + keys / 2.0**64

    @property
    def _fraction(self) -> float:
        return 0 if self.selection.held_out_by == "name" else self.val_fraction

    @property
    def _val_follows_train(self) -> bool:
        """With no budget of its own, the hash split ends where train does."""
        return bool(self._fraction) and self.selection.val_quota is None

    def _in_val(self, batch: Batch) -> Array:
        return held_out(batch["hash"], self._fraction) if self._fraction else np.full(len(batch), batch.split == "val")

    def _is_full(self, split: str) -> bool:
        quota = getattr(self.selection, f"{split}_quota")
        has_quota = quota is not None and getattr(self.so_far, split).tokens >= quota
        return has_quota or self.so_far.passed_over[split] >= MAX_PASSED_OVER

    def _reads_all_of(self, batch: Batch) -> bool:
        return self.selection.reads_whole or batch.split == "val"

    def _has_enough_of(self, batch: Batch) -> bool:
        """Whether the first pass may stop. Every source is read up to its first document."""
        val_is_full = not self._fraction or self._val_follows_train or self._is_full("val")
        return (
            bool(self.so_far.tally.documents)
            and not self._reads_all_of(batch)
            and self._is_full("train")
            and val_is_full
        )


def fill(tokens: Array, taken: Array, quota: int, limit: int | None, passed_over: int) -> tuple[int, int]:
    """Unmark the `taken` documents after the one that reaches the quota, and any that would go past the limit.

    Return how many documents came before that end, and how many have now been passed over.
    """
    while passed_over < MAX_PASSED_OVER:
        totals = np.cumsum(tokens * taken)
        last = int(totals.searchsorted(quota))
        if last == len(tokens):
            return last, passed_over
        if limit is None or totals[last] <= limit:
            break
        taken[last] = False
        passed_over += 1
    taken[last + 1 :] = False
    return last + 1, passed_over


def _count(amount: Amount, batch: Batch, rows: Array) -> None:
    amount.documents += int(rows.sum())
    amount.bytes += int(batch["bytes"][rows].sum())
    amount.tokens += int(batch["tokens"][rows].sum())


def first_documents(batches: Batches, tokens: float) -> Batches:
    """Yield documents up to the one that brings them to `tokens`. The rest of its batch counts as unread."""
    with contextlib.closing(batches):
        for batch in batches:
            starts = np.cumsum(batch["tokens"]) - batch["tokens"]
            if "is_piece" in batch.columns:
                starts = np.maximum.accumulate(starts * ~batch["is_piece"])
            yield batch.drop(starts >= tokens, "unread")
            tokens -= int(batch["tokens"].sum())
            if tokens <= 0:
                return
