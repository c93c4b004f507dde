"""A part is one unit, encoded: its ids with no delimiters, and a row for each document.

Parts know nothing of splits, budgets or formats, so they survive a change to any of those.
"""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..corpus.records import Tally
from ..corpus.split import hash_documents
from ..corpus.units import Unit, read_unit
from ..executors.base import Advance, Executor, Task
from ..kernels.ragged import Array
from ..progress import Progress
from ..storage.work import WorkFolder
from ..tokenizer.tokenizer import Tokenizer
from .stretches import ROW, read_rows

KINDS = ("ids", "rows")
# The reference is some fifty times slower, so checking this much of each unit adds a few percent.
CHECKED_BYTES = 1 << 13
CHECK_EVERY_BYTES = 1 << 24


@dataclass
class PartTally(Tally):
    tokens: int = 0
    unspellable_bytes: int = 0


class Outcome(NamedTuple):
    tally: PartTally
    stopped_at: int | None  # the token limit that ended the part before the unit's end

    def serves(self, limit: int | None) -> bool:
        """Whether encoding the unit afresh under `limit` would give this very part."""
        return self.stopped_at == limit or (self.stopped_at is None and self.tally.tokens < (limit or 0))


class Order(NamedTuple):
    unit: Unit
    limit: int | None  # the unit stops at the batch that brings it to this many tokens
    known: Outcome | None  # of a part that this run has already made or verified

    @property
    def size(self) -> int:
        return self.unit.size


@dataclass(frozen=True)
class Part:
    unit: Unit
    tally: PartTally
    stopped_at: int | None
    ids_path: Path
    rows_path: Path
    dtype: str

    def rows(self) -> Iterator[Array]:
        return read_rows(self.rows_path)


@dataclass(frozen=True)
class EncodeUnit(Task):
    """Makes a unit's part, unless it is on disk already."""

    tokenizer: Tokenizer
    split_seed: int
    dtype: str
    work: WorkFolder

    def __call__(self, order: Order, advance: Advance) -> Outcome:
        unit, limit, known = order
        if known is None and (figures := self.work.figures(unit.number, KINDS)):
            known = Outcome(PartTally(**figures["tally"]), figures["stopped_at"])
        return known if known and known.serves(limit) else self._encode(unit, limit, advance)

    def _encode(self, unit: Unit, limit: int | None, advance: Advance) -> Outcome:
        tally, stopped_at, next_check = PartTally(), None, 0
        with self.work.writing(unit.number, KINDS) as files:
            for documents in read_unit(unit, tally):
                ids = self.tokenizer.encode_documents(documents)
                rows = np.empty(len(documents), ROW)
                rows["tokens"], rows["bytes"] = ids.lengths, documents.lengths
                rows["hash"] = hash_documents(documents, self.split_seed)
                if tally.bytes >= next_check:
                    where = f"Source {unit.source.name}"
                    self.tokenizer.cross_check(documents, ids, rows["hash"], max_bytes=CHECKED_BYTES, where=where)
                    next_check = tally.bytes + CHECK_EVERY_BYTES
                files.append("ids", ids.values.astype(self.dtype, copy=False))
                files.append("rows", rows)
                tally.tokens += len(ids.values)
                tally.unspellable_bytes += self.tokenizer.count_surprises(documents, ids).bytes_without_token
                advance(len(documents.values))
                if limit is not None and tally.tokens >= limit:
                    stopped_at = limit
                    break
            files.figures = {"tally": asdict(tally), "stopped_at": stopped_at}
        return Outcome(tally, stopped_at)


class PartStore:
    """Hands out parts, and remembers which it has seen."""

    def __init__(self, task: EncodeUnit, executor: Executor, progress: Progress) -> None:
        self._task, self._executor, self._progress = task, executor, progress
        self._known: dict[int, Outcome] = {}

    def parts(self, units: Sequence[Unit], limit: int | None = None) -> Generator[Part, None, None]:
        """In order. See `Order` for `limit`."""
        # What is known of a unit is forgotten while it is under way, since its files may be replaced.
        orders = (Order(unit, limit, self._known.pop(unit.number, None)) for unit in units)
        results = self._executor.map(self._task, orders, self._progress, lead=4 if limit is None else 1)
        with contextlib.closing(results):
            for order, outcome in results:
                self._known[order.unit.number] = outcome
                ids_path, rows_path = (self._task.work.path(order.unit.number, kind) for kind in KINDS)
                yield Part(order.unit, *outcome, ids_path, rows_path, self._task.dtype)
