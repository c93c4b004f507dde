"""Turn the records of a chunk's pieces into runs of about a batch's size, each document with its origin."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..kernels.ragged import Array, Ragged
from . import records
from .batch import Batch, Tally
from .pieces import Piece
from .records import LEFT_OUT, BadRecord, Document, Documents, Id, LineCount, NextFile, Repaired, RuledOut
from .spec import Reading

PLAIN, REPAIRED, FILTERED = range(3)  # the values of a run's `mark` column
Run = Batch | BadRecord | RuledOut


class Gatherer:
    """A run is a `Batch` with the columns of `read_chunk` and `mark`. It still holds blank and filtered documents."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._file = 0
        self._lines_before = 0  # of this file, in the chunk's earlier pieces
        self._sign = 1  # -1 in a file that began in an earlier chunk: see `LineCounter`
        self._line_count: int | None = None  # of the current piece, if it is a range of lines
        self._clear()

    def _clear(self) -> None:
        """Single documents wait in these lists."""
        self._texts: list[bytes] = []
        self._files: list[int] = []
        self._lines: list[int] = []
        self._ids: list[Id] = []
        self._marks: dict[int, int] = {}  # by row
        self._size = 0

    def runs(self, pieces: Iterable[Piece]) -> Iterator[Run]:
        for number, piece in enumerate(pieces):
            self._start(piece, is_first=number == 0)
            for record in piece.read(self._reading):
                if isinstance(record, Document):
                    self._add(record)
                elif isinstance(record, Documents) and _is_small(record):
                    self._extend(record)
                elif isinstance(record, NextFile):
                    self._file += 1
                elif isinstance(record, LineCount):
                    self._line_count = record.lines
                else:
                    yield from self._flush()
                    yield from self._cut(record) if isinstance(record, Documents) else [record]
                if self._size >= records.BATCH_BYTES:
                    yield from self._flush()
        yield from self._flush()

    def lines_passed(self) -> Tally:
        """What `LineCounter` needs to know, once all runs have been taken."""
        if self._line_count is None:
            return Tally()
        return Tally(cut_files=int(self._sign > 0), cut_file_lines=self._lines_before + self._line_count)

    def _start(self, piece: Piece, *, is_first: bool) -> None:
        self._file = piece.file_number
        if not piece.counts_from_its_start:
            self._sign = 1
            self._lines_before = 0
        elif is_first:
            self._sign = -1
        else:
            self._lines_before += self._line_count or 0
        self._line_count = None

    def _add(self, document: Document) -> None:
        text = document.text
        if type(text) is not bytes:
            self._marks[len(self._texts)] = FILTERED if text is LEFT_OUT else REPAIRED * isinstance(text, Repaired)
        self._texts.append(text)
        self._files.append(self._file)
        self._lines.append(self._sign * (self._lines_before + document.line))
        self._ids.append(document.id)
        self._size += len(text) + 1

    def _extend(self, documents: Documents) -> None:
        texts = documents.texts if isinstance(documents.texts, list) else documents.texts.to_bytes()
        if documents.left_out is not None:
            rows = np.flatnonzero(documents.left_out) + len(self._texts)
            self._marks |= dict.fromkeys(rows.tolist(), FILTERED)
        is_from_file_start = self._sign > 0 and not self._lines_before
        is_ready = is_from_file_start and isinstance(documents.lines, range)
        self._texts += texts
        self._files += [self._file] * len(texts)
        self._lines += documents.lines if is_ready else self._chunk_lines(documents.lines).tolist()
        self._ids += documents.ids or [b""] * len(texts)
        self._size += sum(map(len, texts)) + len(texts)

    def _chunk_lines(self, lines: range | Array) -> Array:
        numbers = np.arange(lines.start, lines.stop) if isinstance(lines, range) else lines
        return self._sign * (self._lines_before + numbers.astype(np.int64))

    def _flush(self) -> Iterator[Batch]:
        if self._texts:
            marks = np.zeros(len(self._texts), np.uint8)
            marks[list(self._marks)] = list(self._marks.values())
            texts = Ragged.from_bytes(self._texts)
            files = np.array(self._files, np.int32)
            run = self._run(texts, files, np.array(self._lines, np.int64), self._ids, marks)
            self._clear()
            yield run

    def _cut(self, documents: Documents) -> Iterator[Batch]:
        assert isinstance(documents.texts, Ragged)
        start = 0
        for texts in documents.texts.batches(3 * records.BATCH_BYTES):
            part = documents.slice(start, start + len(texts))
            start += len(texts)
            marks = np.zeros(len(texts), np.uint8) if part.left_out is None else FILTERED * part.left_out
            files = np.full(len(texts), self._file, np.int32)
            yield self._run(texts, files, self._chunk_lines(part.lines), part.ids, marks)

    def _run(self, texts: Ragged, files: Array, lines: Array, ids: list[Id] | None, marks: Array) -> Batch:
        columns = {"text": texts, "file": files, "line": lines, "mark": marks}
        if self._reading.id_column:
            ids = ids or [b""] * len(texts)
            columns["id"] = Ragged.from_bytes([b"%d" % each if isinstance(each, int) else each for each in ids])
            columns["id_is_integer"] = np.array([isinstance(each, int) for each in ids], np.int16)
        return Batch(columns)

    def empty_run(self) -> Batch:
        return self._run(Ragged.from_bytes([]), np.zeros(0, np.int32), np.zeros(0, np.int64), [], np.zeros(0, np.uint8))


def _is_small(documents: Documents) -> bool:
    """As from a small file, or a few rows between bad ones."""
    texts = documents.texts
    return isinstance(texts, list) or len(texts.values) + len(texts) < records.BATCH_BYTES // 64
