"""Deal the parts' documents into the two splits, within each source's quota. Only their rows are read."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ..arguments.data import names_held_out
from ..corpus.split import count_known
from ..kernels.ragged import Array
from .budgets import Quota, is_validation
from .parts import Part, PartTally
from .stretches import Stretch


@dataclass
class Amount:
    documents: int = 0
    bytes: int = 0
    tokens: int = 0  # delimiters included

    def add(self, rows: Array, tokens: Array, chosen: Array) -> None:
        self.documents += int(chosen.sum())
        self.bytes += int(rows["bytes"][chosen].sum(dtype=np.int64))
        self.tokens += int(tokens[chosen].sum())


@dataclass
class Ledger:
    """Where one source's documents went."""

    quota: Quota
    train: Amount = field(default_factory=Amount)
    val: Amount = field(default_factory=Amount)
    val_surplus: Amount = field(default_factory=Amount)  # held out, but past val_tokens
    tallies: list[PartTally] = field(default_factory=list)

    def deal(self, part: Part, fraction: float, delimiters: int) -> dict[str, Stretch]:
        """The part's documents for each split that gets any."""
        self.tallies.append(part.tally)
        by_hash, first = not names_held_out(part.unit.source), 0
        empty = Stretch(part.ids_path, part.rows_path, part.dtype, 0, 0, 0, fraction=fraction * by_hash)
        stretches = {"train": empty, "val": replace(empty, is_held_out=by_hash)}
        for rows in part.rows():
            ids = rows["tokens"].astype(np.int64)
            for split, chosen in self._choose(part, rows, ids + delimiters, fraction).items():
                if len(taken := np.flatnonzero(chosen)):  # a split that is full stays full, so these have no gap
                    so_far = stretches[split]
                    totals = {"documents": so_far.documents + len(taken), "ids": so_far.ids + int(ids[taken].sum())}
                    stretches[split] = replace(so_far, stop=first + int(taken[-1]) + 1, **totals)  # type: ignore[arg-type]
            first += len(rows)
        return {split: stretch for split, stretch in stretches.items() if stretch.documents}

    def _choose(self, part: Part, rows: Array, tokens: Array, fraction: float) -> dict[str, Array]:
        """Which of the next documents go to each split."""
        in_val = is_validation(part, rows, fraction)
        train_open = self.train.tokens + _before_each(tokens * ~in_val) < self.quota.train
        val_open = self.val.tokens + _before_each(tokens * in_val) < self.quota.val
        if self.quota.val == np.inf and not names_held_out(part.unit.source):
            val_open = train_open  # with no budget of its own, val ends where train does
        chosen = {"train": ~in_val & train_open, "val": in_val & val_open}
        self.train.add(rows, tokens, chosen["train"])
        self.val.add(rows, tokens, chosen["val"])
        self.val_surplus.add(rows, tokens, in_val & ~val_open & (train_open | part.unit.is_validation))
        return chosen

    def describe(self) -> dict[str, Any]:
        train, val = asdict(self.train), asdict(self.val)
        totals = {key: train[key] + val[key] for key in train}
        return totals | {"train": train, "val": val, "val_surplus": asdict(self.val_surplus)}


def _before_each(tokens: Array) -> Array:
    return np.cumsum(tokens) - tokens


def count_shared_documents(parts: list[Part]) -> int:
    """The training documents that also stand in validation data named outright."""
    held_out = [rows["hash"] for part in parts if part.unit.is_validation for rows in part.rows()]
    if not held_out:
        return 0
    known = np.unique(np.concatenate(held_out))
    named = (part for part in parts if not part.unit.is_validation)
    return sum(count_known(rows["hash"], known) for part in named for rows in part.rows())
