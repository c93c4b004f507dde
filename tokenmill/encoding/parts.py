"""A part is one unit, encoded: its ids with no delimiters, and a row for each document.

Parts know nothing of splits, budgets or formats, so they survive a change to any of those.
"""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..corpus.records import Tally
from ..corpus.split import hash_documents
from ..corpus.units import Unit, read_unit
from ..executors.threads import Advance, map_units
from ..kernels.ragged import Array, Ragged, offsets_of
from ..progress import Progress
from ..storage.work import WorkFolder
from .encoder import CHECK_EVERY_BYTES, Encoder

ROW = np.dtype([("tokens", "<u4"), ("bytes", "<u4"), ("hash", "<u8")])
KINDS = ("ids", "rows")
CHUNK_ROWS = 1 << 18
CHUNK_TOKENS = 1 << 21


@dataclass
class PartTally(Tally):
    tokens: int = 0
    unspellable_bytes: int = 0


@dataclass(frozen=True)
class Part:
    unit: Unit
    tally: PartTally
    stopped_at: int | None  # the token limit that ended it before the unit's end
    ids_path: Path
    rows_path: Path
    dtype: np.dtype[Any]

    def rows(self) -> Iterator[Array]:
        with self.rows_path.open("rb") as file:
            while len(rows := np.fromfile(file, ROW, CHUNK_ROWS)):
                yield rows

    def documents(self) -> Iterator[tuple[Array, Ragged]]:
        """Rows with their ids, a bounded amount at a time."""
        with self.ids_path.open("rb") as file:
            for rows in self.rows():
                offsets = offsets_of(rows["tokens"])
                edges = np.unique(offsets.searchsorted(np.arange(CHUNK_TOKENS, offsets[-1], CHUNK_TOKENS)))
                for some in filter(len, np.split(rows, edges)):
                    bounds = offsets_of(some["tokens"])
                    yield some, Ragged(np.fromfile(file, self.dtype, bounds[-1]), bounds)

    def serves(self, limit: int | None) -> bool:
        """Whether encoding the unit afresh under `limit` would give this very part."""
        return self.stopped_at == limit or (self.stopped_at is None and self.tally.tokens < (limit or 0))


class PartStore:
    """Hands out parts, encoding those that are not on disk yet."""

    def __init__(
        self, encoder: Encoder, work: WorkFolder, progress: Progress, *, vocab_size: int, split_seed: int, workers: int
    ) -> None:
        self._encoder, self._work, self._progress = encoder, work, progress
        self._split_seed, self._workers = split_seed, workers
        self._dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
        self._verified: dict[int, Part] = {}

    def parts(self, units: Sequence[Unit], limit: int | None = None) -> Generator[Part, None, None]:
        """In order. With a `limit`, a unit stops at the batch that brings it to that many tokens."""

        def obtain(unit: Unit, advance: Advance) -> Part:
            part = self._verified.get(unit.number)
            if part is None and (figures := self._work.figures(unit.number, KINDS)):
                part = self._part(unit, PartTally(**figures["tally"]), figures["stopped_at"])
            if part is None or not part.serves(limit):
                self._verified.pop(unit.number, None)
                part = self._encode(unit, limit, advance)
            self._verified[unit.number] = part
            return part

        results = map_units(obtain, units, self._workers, self._progress, lead=4 if limit is None else 1)
        with contextlib.closing(results):
            yield from (part for _, part in results)

    def _part(self, unit: Unit, tally: PartTally, stopped_at: int | None) -> Part:
        ids_path, rows_path = (self._work.path(unit.number, kind) for kind in KINDS)
        return Part(unit, tally, stopped_at, ids_path, rows_path, self._dtype)

    def _encode(self, unit: Unit, limit: int | None, advance: Advance) -> Part:
        tally, stopped_at, next_check = PartTally(), None, 0
        with self._work.writing(unit.number, KINDS) as files:
            for documents in read_unit(unit, tally):
                ids = self._encoder.encode(documents)
                rows = np.empty(len(documents), ROW)
                rows["tokens"], rows["bytes"] = ids.lengths, documents.lengths
                rows["hash"] = hash_documents(documents, self._split_seed)
                if tally.bytes >= next_check:
                    self._encoder.cross_check(documents, ids, rows["hash"], f"Source {unit.source.name}")
                    next_check = tally.bytes + CHECK_EVERY_BYTES
                files.append("ids", ids.values.astype(self._dtype, copy=False))
                files.append("rows", rows)
                tally.tokens += len(ids.values)
                tally.unspellable_bytes += self._encoder.count_unspellable(documents)
                advance(len(documents.values))
                if limit is not None and tally.tokens >= limit:
                    stopped_at = limit
                    break
            files.figures = {"tally": asdict(tally), "stopped_at": stopped_at}
        return self._part(unit, tally, stopped_at)
