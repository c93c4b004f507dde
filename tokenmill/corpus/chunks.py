"""A chunk, and how its documents are read."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..kernels.chars import blank_rows
from .batch import Batch, Tally
from .fetching import fetched_ahead, fetching
from .gathering import FILTERED, REPAIRED, Gatherer, Run
from .pieces import Piece
from .records import BadRecord, RuledOut
from .spec import Reading

MANY_PIECES = 256
_turn = threading.Lock()


@dataclass(frozen=True)
class Chunk:
    """Consecutive pieces of one input, which one worker reads. Their size does not depend on the number of workers."""

    source: str
    reading: Reading
    pieces: tuple[Piece, ...]
    is_validation: bool = False  # from validation_file or validation_split
    max_documents: int | None = None  # what the chunks before it have left of the source's limit

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def size_is_of_text(self) -> bool:
        """False where `size` says little about the amount of text, as for a compressed file."""
        return self.max_documents is None and all(piece.size_is_of_text for piece in self.pieces)

    def fetching(self) -> Self:
        """The same chunk, for this process to read soon. If its first bytes are remote, they are now on their way."""
        return replace(self, pieces=(fetching(self.pieces[0]), *self.pieces[1:]))


def read_chunk(chunk: Chunk) -> Iterator[Batch]:
    """The chunk's documents in order, none of them blank, about `BATCH_BYTES` at a time.

    The columns are `text`; `file`, an index into `Input.file_names`; `line`, which `LineCounter` completes; and with
    `id_column`, `id` and `id_is_integer`. Each batch's tally covers all that was read since the batch before. So
    the last may hold no document.
    """
    wanted = chunk.max_documents
    tally = Tally()
    gatherer = Gatherer(chunk.reading)
    runs = gatherer.runs(fetched_ahead(chunk.pieces))
    for run in _in_turns(runs) if len(chunk.pieces) > MANY_PIECES else runs:
        if isinstance(run, RuledOut):
            tally.skipped_filtered += run.rows
        elif isinstance(run, BadRecord):
            if chunk.reading.on_bad_record == "error":
                raise run.error()
            tally.skipped_bad_records += 1
            tally.first_bad_record = tally.first_bad_record or str(run)
        elif len(batch := _documents_of(run, wanted, tally)):
            yield batch
            tally = Tally()
            if wanted is not None:
                wanted -= len(batch)
                if not wanted:
                    return
    tally += gatherer.lines_passed()
    if tally != Tally():
        yield replace(gatherer.empty_run().without("mark"), tally=tally)


def _in_turns(runs: Iterator[Run]) -> Iterator[Run]:
    """Threads that read small files side by side pass the GIL to and fro at every system call, which takes longer."""
    while True:
        with _turn:
            run = next(runs, None)
        if run is None:
            return
        yield run


def _documents_of(run: Batch, wanted: int | None, tally: Tally) -> Batch:
    """The first `wanted` rows that are not blank. They, and the rows before the last of them, go into `tally`."""
    kept = np.flatnonzero(~blank_rows(run["text"]))[:wanted]
    seen = int(kept[-1]) + 1 if len(kept) == wanted else len(run)
    marks = run["mark"][:seen]
    filtered = int(np.count_nonzero(marks == FILTERED))
    tally.skipped_filtered += filtered
    tally.skipped_empty += seen - len(kept) - filtered
    tally.repaired_documents += int(np.count_nonzero(marks == REPAIRED))
    batch = run.without("mark")
    if len(kept) < len(run):
        batch = batch.take(kept)
    tally.documents = len(batch)
    tally.bytes = len(batch["text"].values)
    return replace(batch, tally=tally)
