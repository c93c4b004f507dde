"""A work unit, and how its documents are read."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..kernels.chars import blank_rows
from ..kernels.ragged import Ragged
from . import records
from .batch import Batch, Tally
from .pieces import Piece
from .records import BadRecord, Repaired
from .spec import Reading


@dataclass(frozen=True)
class Unit:
    """Consecutive pieces of one input, which one worker reads. Their size does not depend on the number of workers."""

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
        """False where `size` says little about the amount of text, as for a compressed file."""
        return self.max_documents is None and all(piece.size_is_of_text for piece in self.pieces)


def read_unit(unit: Unit) -> Iterator[Batch]:
    """The unit's documents in order, none of them blank, about `BATCH_BYTES` at a time.

    Each batch's tally covers all that was read since the batch before. So the last may hold no document.
    """
    wanted = unit.max_documents
    tally = Tally()
    for run in _runs(unit):
        if isinstance(run, BadRecord):
            if unit.reading.on_bad_record == "error":
                raise run.error()
            tally.skipped_bad_records += 1
            tally.first_bad_record = tally.first_bad_record or str(run)
            continue
        texts, repaired_rows = run
        kept = np.flatnonzero(~blank_rows(texts))[:wanted]
        seen = int(kept[-1]) + 1 if len(kept) == wanted else len(texts)
        tally.skipped_empty += seen - len(kept)
        tally.repaired_documents += sum(row < seen for row in repaired_rows)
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


Run = tuple[Ragged, list[int]]  # consecutive texts, and which of them were repaired


@dataclass
class _Pending:
    """Single documents that wait to become a batch."""

    texts: list[bytes] = field(default_factory=list)
    repaired_rows: list[int] = field(default_factory=list)
    size: int = 0

    def add(self, text: bytes) -> None:
        if type(text) is Repaired:
            self.repaired_rows.append(len(self.texts))
        self.texts.append(text)
        self.size += len(text) + 1

    def extend(self, texts: list[bytes]) -> None:
        """None of these was repaired."""
        self.texts += texts
        self.size += sum(map(len, texts)) + len(texts)

    def flush(self) -> Iterator[Run]:
        if self.texts:
            yield Ragged.from_bytes(self.texts), self.repaired_rows
        self.texts = []
        self.repaired_rows = []
        self.size = 0


def _runs(unit: Unit) -> Iterator[Run | BadRecord]:
    """The unit's records in order, with small ones gathered and large tables cut to the batch size."""
    pending = _Pending()
    for piece in unit.pieces:
        for record in piece.read(unit.reading):
            if isinstance(record, bytes):
                pending.add(record)
            elif isinstance(record, list):
                pending.extend(record)
            elif isinstance(record, BadRecord):
                yield from pending.flush()
                yield record
            elif len(record.values) + len(record) < records.BATCH_BYTES // 64:  # a small file, or a few rows
                pending.extend(record.to_bytes())
            else:
                yield from pending.flush()
                yield from ((texts, []) for texts in record.batches(2 * records.BATCH_BYTES))
            if pending.size >= records.BATCH_BYTES:
                yield from pending.flush()
    yield from pending.flush()
