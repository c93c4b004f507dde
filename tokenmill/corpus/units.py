"""A work unit, and how its documents are read."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..arguments.data import Source
from ..kernels.chars import blank_rows
from ..kernels.ragged import Ragged
from . import records
from .pieces import Piece
from .records import BadRecord, Tally


@dataclass(frozen=True)
class Unit:
    """Consecutive pieces of one source. Their size does not depend on the number of workers."""

    number: int  # in the whole run
    source: Source
    pieces: tuple[Piece, ...]
    is_validation: bool = False  # from validation_file or validation_split
    max_documents: int | None = None

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


def read_unit(unit: Unit, tally: Tally) -> Iterator[Ragged]:
    """Batches of documents, none of them blank. What is read and what is skipped goes into `tally`."""
    wanted = unit.max_documents
    for batch in _batches(unit):
        if isinstance(batch, BadRecord):
            if unit.source.on_bad_record == "error":
                raise batch.error()
            tally.skipped_bad_records += 1
            tally.first_bad_record = tally.first_bad_record or str(batch)
            continue
        kept = np.flatnonzero(~blank_rows(batch))[:wanted]
        seen = int(kept[-1]) + 1 if len(kept) == wanted else len(batch)
        documents = batch if len(kept) == len(batch) else batch.take(kept)
        tally.skipped_empty += seen - len(kept)
        tally.documents += len(kept)
        tally.bytes += len(documents.values)
        if len(kept):
            yield documents
        if wanted is not None and (wanted := wanted - len(kept)) == 0:
            return


def _batches(unit: Unit) -> Iterator[Ragged | BadRecord]:
    """The unit's records in order, with single documents gathered and large tables cut to the batch size."""
    singles: list[bytes] = []
    size = 0
    for piece in unit.pieces:
        for record in piece.read(unit.source):
            if isinstance(record, bytes):
                singles.append(record)
                size += len(record) + 1
                if size < records.BATCH_BYTES:
                    continue
            if singles:
                yield Ragged.from_bytes(singles)
                singles, size = [], 0
            if isinstance(record, Ragged):
                yield from record.batches(2 * records.BATCH_BYTES)
            elif isinstance(record, BadRecord):
                yield record
    if singles:
        yield Ragged.from_bytes(singles)
