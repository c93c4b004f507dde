"""Readers fill a `BatchBuilder`, which makes batches of their documents and counts what it leaves out."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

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
        self._waiting: list[tuple[bytes | None, int, int, Id]] = []  # each document's text, file, line and id
        self._size = 0

    def add(self, text: bytes | None, line: int, document_id: Id = b"") -> Iterable[Batch]:
        """Take a document that is valid UTF-8, and the line where it starts. None is one that `filters` leave out."""
        self._waiting.append((text, self.file, line, document_id))
        self._size += len(text or b"") + 1
        return self.flush() if self._size >= BATCH_BYTES else ()

    def add_many(
        self,
        texts: Ragged | list[bytes],
        lines: Sequence[int] | Array,
        ids: list[Id] | None = None,
        filtered: Array | None = None,
    ) -> Iterator[Batch]:
        """Take several documents that are valid UTF-8. `filtered` marks the empty ones that `filters` leave out.

        A few wait for more, as those of small files must. Many make batches of their own, with no copy.
        """
        if isinstance(texts, list) or (len(texts.values) + len(texts) < BATCH_BYTES // 64 and not np.any(filtered)):
            listed = texts if isinstance(texts, list) else texts.to_bytes()
            self._waiting += zip(listed, itertools.repeat(self.file), lines, ids or itertools.repeat(b""), strict=False)
            self._size += sum(map(len, listed)) + len(listed)
            yield from self.flush() if self._size >= BATCH_BYTES else ()
            return
        yield from self.flush()
        lines = np.arange(lines.start, lines.stop) if isinstance(lines, range) else lines
        rows = slice(0, 0)
        for some in texts.batches(3 * BATCH_BYTES):
            rows = slice(rows.stop, rows.stop + len(some))
            batch = self._batch(some, np.full(len(some), self.file), lines[rows], ids and ids[rows])
            yield from self._without_blanks(batch, () if filtered is None else filtered[rows], ())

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
        if not self._waiting:
            return []
        texts, files, lines, ids = zip(*self._waiting, strict=True)
        self._waiting = []
        self._size = 0
        batch = self._batch(Ragged.from_bytes([text or b"" for text in texts]), files, lines, ids)
        return self._without_blanks(batch, [text is None for text in texts], [type(text) is Repaired for text in texts])

    def finish(self) -> Iterator[Batch]:
        """Yield the last documents, and an empty batch for any counts that are left over."""
        yield from self.flush()
        if self.tally != Tally():
            yield replace(self._batch(Ragged.from_bytes([]), (), (), ()), tally=self.tally)
            self.tally = Tally()

    def _batch(self, texts: Ragged, files: ArrayLike, lines: ArrayLike, ids: Sequence[Id] | None) -> Batch:
        columns = {"text": texts, "file": np.asarray(files, np.int32), "line": np.asarray(lines, np.int64)}
        if self.reading.id_column:
            ids = ids or [b""] * len(texts)
            columns["id"] = Ragged.from_bytes([b"%d" % each if isinstance(each, int) else each for each in ids])
            columns["id_is_integer"] = np.array([isinstance(each, int) for each in ids], np.int16)
        return Batch(columns)

    def _without_blanks(self, batch: Batch, filtered: Any, repaired: Any) -> list[Batch]:
        """Keep the wanted rows that are not blank. The tally counts them, and the rows before the last of them.

        `filtered` and `repaired` have a truth value for each row, or nothing if no row is.
        """
        kept = np.flatnonzero(~blank_rows(batch["text"]))[: self.wanted]
        seen = int(kept[-1]) + 1 if len(kept) == self.wanted else len(batch)
        left_out = int(np.count_nonzero(filtered[:seen]))
        tally = self.tally
        tally.skipped_filtered += left_out
        tally.skipped_empty += seen - len(kept) - left_out
        tally.repaired_documents += int(np.count_nonzero(repaired[:seen]))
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
