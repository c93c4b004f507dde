"""Deal the parts' documents into the two splits, within each source's quota, and write them."""

import contextlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ..arguments.data import names_held_out
from ..formats.writing import SplitWriter
from ..kernels.ragged import Array
from .budgets import Quota, is_validation
from .delimiters import Delimiters
from .parts import Part, PartTally
from .shuffle import Shuffler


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

    def deal(self, part: Part, rows: Array, tokens: Array, fraction: float) -> dict[str, Array]:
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


def assemble(
    parts: Iterable[Part],
    ledgers: dict[str, Ledger],
    writers: dict[str, SplitWriter],
    shufflers: dict[str, Shuffler],
    *,
    fraction: float,
    delimiters: Delimiters,
    dtype: np.dtype[Any],
) -> dict[str, Any]:
    """Returns `splits` for meta.json. A split goes through its shuffler if it has one."""
    with contextlib.ExitStack() as stack:
        for writer in writers.values():
            stack.enter_context(writer)
        for part in parts:
            ledger = ledgers[part.unit.source.name]
            ledger.tallies.append(part.tally)
            for rows, documents in part.documents():
                for split, chosen in ledger.deal(part, rows, documents.lengths + delimiters.count, fraction).items():
                    if chosen.any():
                        shufflers.get(split, writers[split]).write(delimiters.wrap(documents, chosen, dtype))
        for split, shuffler in shufflers.items():
            for documents in shuffler.shuffled():
                writers[split].write(documents)
        return {split: writer.finish() for split, writer in writers.items()}


def count_shared_documents(parts: list[Part]) -> int:
    """The training documents that also stand in validation data named outright."""
    held_out = [rows["hash"] for part in parts if part.unit.is_validation for rows in part.rows()]
    if not held_out:
        return 0
    known = np.unique(np.concatenate(held_out))
    named = (part for part in parts if not part.unit.is_validation)
    hashes = (rows["hash"] for part in named for rows in part.rows())
    return sum(int((known[known.searchsorted(some) % len(known)] == some).sum()) for some in hashes)
