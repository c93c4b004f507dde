"""A work unit, and how its documents are read."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..kernels.chars import blank_rows
from ..kernels.ragged import Ragged
from . import records
from .batch import Batch, Tally
from .pieces import Piece
from .records import BadRecord
from .spec import Reading


@dataclass(frozen=True)
class Unit:
    """Consecutive pieces of one input, which one worker reads. Their size does not depend on the number of workers."""

    number: int  # in the whole run
    source: str
    reading: Reading
    pieces: tuple[Piece, ...]
    is_validation: bool = False  # from validation_file or validation_split
    max_documents: int | None = None  # what the units before it have left of the source's limit

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def size_is_of_text(self) -> bool:
        """False where `size` says little about the amount of text, as for an archive."""
        return self.max_documents is None and all(piece.size_is_of_text for piece in self.pieces)


def read_unit(unit: Unit) -> Iterator[Batch]:
    """The unit's documents in order, none of them blank, about `BATCH_BYTES` at a time.

    Each batch's tally covers all that was read since the batch before. So the last may hold no document.
    """
    wanted = unit.max_documents
    tally = Tally()
    for texts in _gathered(unit):
        if isinstance(texts, BadRecord):
            if unit.reading.on_bad_record == "error":
                raise texts.error()
            tally.skipped_bad_records += 1
            tally.first_bad_record = tally.first_bad_record or str(texts)
            continue
        kept = np.flatnonzero(~blank_rows(texts))[:wanted]
        seen = int(kept[-1]) + 1 if len(kept) == wanted else len(texts)
        tally.skipped_empty += seen - len(kept)
        if not len(kept):
            continue
        documents = texts if len(kept) == len(texts) else texts.take(kept)
        tally.documents = len(documents)
        tally.bytes = len(documents.values)
        yield Batch({"text": documents}, tally)
        tally = Tally()
        if wanted is not None:
            wanted -= len(documents)
            if not wanted:
                return
    if tally != Tally():
        yield Batch({"text": Ragged.from_bytes([])}, tally)


def _gathered(unit: Unit) -> Iterator[Ragged | BadRecord]:
    """The unit's records in order, with single documents gathered and large tables cut to the batch size."""
    singles: list[bytes] = []
    size = 0
    for piece in unit.pieces:
        for record in piece.read(unit.reading):
            if isinstance(record, bytes):
                singles.append(record)
                size += len(record) + 1
                if size < records.BATCH_BYTES:
                    continue
            if singles:
                yield Ragged.from_bytes(singles)
                singles = []
                size = 0
            if isinstance(record, Ragged):
                yield from record.batches(2 * records.BATCH_BYTES)
            elif isinstance(record, BadRecord):
                yield record
    if singles:
        yield Ragged.from_bytes(singles)
