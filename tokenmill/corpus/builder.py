"""Readers fill a `BatchBuilder`, which makes batches of their documents and counts what it leaves out."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..errors import Remedy, Setting, TokenmillError
from ..kernels.chars import blank_rows
from ..kernels.ragged import Array, Ragged
from ..kernels.utf8 import invalid_rows
from .batch import Batch, Tally
from .fields import UnreadableError
from .source import EncodingErrors, Reading

MAX_DOCUMENT_BYTES = 300_000_000  # as stored: a JSON record's escapes and other fields count too
BATCH_BYTES = 1 << 20
REPAIR_REMEDY = Setting("encoding_errors", "replace", "to repair it")
ENCODING_REMEDY = (
    Setting("text_encoding", "cp1252", "if the file has that encoding"),
    Setting("encoding_errors", "replace", "if only a few bytes are wrong"),
)
_HALF_PAIRS = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the surrogates between these stand for undecoded bytes
_PLAIN, _REPAIRED, _FILTERED = range(3)
Id = bytes | int


class Repaired(bytes):
    """This is the text of a document that `encoding_errors` has changed."""


class BatchBuilder:
    """This gathers documents into batches of about `BATCH_BYTES`, with none that is blank.

    Each method returns the batches that are now ready, so a reader passes them on:

        yield from builder.add(b"a document", line=1)

    A batch has the columns `text`, `file` and `line`, and with `id_column` also `id` and `id_is_integer`. Its tally
    covers all that was read since the batch before, so the last one may hold no document.
    """

    def __init__(self, reading: Reading, max_documents: int | None = None) -> None:
        self.reading = reading
        self.file = 0  # the number of the file that is being read, in `Input.file_names`
        self.tally = Tally()
        self.wanted = max_documents  # how many more
        self._clear()

    def _clear(self) -> None:
        self._texts: list[bytes] = []
        self._files: list[int] = []
        self._lines: list[int] = []
        self._ids: list[Id] = []
        self._marks: dict[int, int] = {}  # by row
        self._size = 0

    def add(self, text: bytes | None, line: int, document_id: Id = b"") -> Iterable[Batch]:
        """Take a document that is valid UTF-8, and the line where it starts. None is one that `filters` leave out."""
        if type(text) is not bytes:
            self._marks[len(self._texts)] = _FILTERED if text is None else _REPAIRED * isinstance(text, Repaired)
            text = text or b""
        self._texts.append(text)
        self._files.append(self.file)
        self._lines.append(line)
        self._ids.append(document_id)
        self._size += len(text) + 1
        return self.flush() if self._size >= BATCH_BYTES else ()

    def add_many(
        self,
        texts: Ragged | list[bytes],
        lines: Sequence[int] | Array,
        ids: list[Id] | None = None,
        filtered: Array | None = None,
    ) -> Iterator[Batch]:
        """Take several documents that are valid UTF-8. `filtered` marks the empty ones that `filters` leave out."""
        if isinstance(texts, Ragged) and len(texts.values) + len(texts) >= BATCH_BYTES // 64:
            yield from self.flush()
            lines = np.arange(lines.start, lines.stop) if isinstance(lines, range) else np.asarray(lines, np.int64)
            marks = np.zeros(len(texts), np.uint8) if filtered is None else _FILTERED * filtered
            rows = slice(0, 0)
            for some in texts.batches(3 * BATCH_BYTES):
                rows = slice(rows.stop, rows.stop + len(some))
                files = np.full(len(some), self.file, np.int32)
                yield from self._without_blanks(self._batch(some, files, lines[rows], ids and ids[rows]), marks[rows])
            return
        if filtered is not None:
            self._marks |= dict.fromkeys((np.flatnonzero(filtered) + len(self._texts)).tolist(), _FILTERED)
        listed = texts if isinstance(texts, list) else texts.to_bytes()
        self._texts += listed
        self._files += [self.file] * len(listed)
        self._lines.extend(lines)
        self._ids += ids or [b""] * len(listed)
        self._size += sum(map(len, listed)) + len(listed)
        if self._size >= BATCH_BYTES:
            yield from self.flush()

    def add_unchecked(
        self,
        texts: Ragged,
        lines: Sequence[int] | Array,
        reject_row: Callable[[int], Iterable[Batch]],
        ids: list[Id] | None = None,
        filtered: Array | None = None,
    ) -> Iterator[Batch]:
        """Take documents that may not be UTF-8. Each that is not is repaired, or its index goes to `reject_row`."""
        start = 0
        for row in [*np.flatnonzero(invalid_rows(texts)).tolist(), len(texts)]:
            if row > start:
                marks = None if filtered is None else filtered[start:row]
                yield from self.add_many(texts.rows(start, row), lines[start:row], ids and ids[start:row], marks)
            if row < len(texts) and self.reading.encoding_errors == "strict":
                yield from reject_row(row)
            elif row < len(texts):
                repaired = repair(texts[row].tobytes(), self.reading.encoding_errors)
                yield from self.add(repaired, int(lines[row]), ids[row] if ids else b"")
            start = row + 1

    def reject(self, place: Callable[[], str], problem: str, remedy: Remedy = "Mend it") -> Iterator[Batch]:
        """Stop at a bad record, or count it. `place` is called only if it is reported, since it may count lines."""
        yield from self.flush()  # whoever wants no more than those documents never meets this record
        self.tally += bad_record(self.reading, place, problem, remedy, is_first=not self.tally.first_bad_record)

    def flush(self) -> list[Batch]:
        """Make a batch of the documents that are waiting."""
        if not self._texts:
            return []
        marks = np.zeros(len(self._texts), np.uint8)
        marks[list(self._marks)] = list(self._marks.values())
        batch = self._waiting()
        self._clear()
        return self._without_blanks(batch, marks)

    def finish(self) -> Iterator[Batch]:
        """Yield the last documents, and an empty batch for any counts that are left over."""
        yield from self.flush()
        if self.tally != Tally():
            yield replace(self._waiting(), tally=self.tally)
            self.tally = Tally()

    def _waiting(self) -> Batch:
        texts = Ragged.from_bytes(self._texts)
        return self._batch(texts, np.array(self._files, np.int32), np.array(self._lines, np.int64), self._ids)

    def _batch(self, texts: Ragged, files: Array, lines: Array, ids: list[Id] | None) -> Batch:
        columns = {"text": texts, "file": files, "line": lines}
        if self.reading.id_column:
            ids = ids or [b""] * len(texts)
            columns["id"] = Ragged.from_bytes([b"%d" % each if isinstance(each, int) else each for each in ids])
            columns["id_is_integer"] = np.array([isinstance(each, int) for each in ids], np.int16)
        return Batch(columns)

    def _without_blanks(self, batch: Batch, marks: Array) -> list[Batch]:
        """Keep the wanted rows that are not blank. The tally counts them, and the rows before the last of them."""
        kept = np.flatnonzero(~blank_rows(batch["text"]))[: self.wanted]
        seen = int(kept[-1]) + 1 if len(kept) == self.wanted else len(batch)
        filtered = int(np.count_nonzero(marks[:seen] == _FILTERED))
        tally = self.tally
        tally.skipped_filtered += filtered
        tally.skipped_empty += seen - len(kept) - filtered
        tally.repaired_documents += int(np.count_nonzero(marks[:seen] == _REPAIRED))
        if not len(kept):
            return []
        if len(kept) < len(batch):
            batch = batch.take(kept)
        if self.wanted is not None:
            self.wanted -= len(batch)
        tally.documents = len(batch)
        tally.bytes = len(batch["text"].values)
        self.tally = Tally()
        return [replace(batch, tally=tally)]


def bad_record(reading: Reading, place: Callable[[], str], problem: str, remedy: Remedy, *, is_first: bool) -> Tally:
    """Raise the error for a bad record, or under `on_bad_record skip` return the tally that counts it."""
    if reading.on_bad_record == "error":
        skipping = Setting("on_bad_record", "skip", "to count and skip such records")
        raise TokenmillError(f"{place()}: {problem}", remedy, skipping)
    return Tally(skipped_bad_records=1, first_bad_record=f"{place()}: {problem}" if is_first else "")


def too_large(place: str, remedy: str = "") -> TokenmillError:
    """Word the error for a document that is over `MAX_DOCUMENT_BYTES`."""
    remedy = remedy or "in plain text, --sample_by line, --sample_by paragraph or --document_separator can do that"
    limit = MAX_DOCUMENT_BYTES // 10**6
    return TokenmillError(
        f"{place}: a document is larger than the limit of {limit} MB. Cut it into smaller ones; {remedy}."
    )


def repair(text: bytes | str, errors: EncodingErrors) -> Repaired:
    """Replace or drop what is not Unicode: invalid bytes, or in a str, lone surrogates."""
    if isinstance(text, str):
        text = _HALF_PAIRS.sub("\udcff", text).encode(errors="surrogateescape")
    return Repaired(text.decode(errors=errors).encode())


def to_utf8(text: str, errors: EncodingErrors) -> bytes:
    """Encode a text, repairing it if `errors` allows."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        if errors != "strict":
            return repair(text, errors)
        problem = f"the text holds half of a surrogate pair, or a byte that is not UTF-8 ({text[error.start]!a})"
        raise UnreadableError(problem, REPAIR_REMEDY) from None
