"""What readers yield, and what they share: the limit on a document, and how invalid text is refused or repaired."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from ..errors import Remedy, Setting, TokenmillError
from ..kernels.ragged import Array, Ragged
from ..kernels.utf8 import invalid_rows
from .fields import UnreadableError
from .spec import EncodingErrors

MAX_DOCUMENT_BYTES = 300_000_000  # as stored: a JSON record's escapes and other fields count too
BATCH_BYTES = 1 << 20
REPAIR_REMEDY = Setting("encoding_errors", "replace", "to repair it")
ENCODING_REMEDY = (
    Setting("text_encoding", "cp1252", "if the file has that encoding"),
    Setting("encoding_errors", "replace", "if only a few bytes are wrong"),
)
_HALF_PAIRS = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the surrogates between these stand for undecoded bytes


@dataclass(frozen=True)
class BadRecord:
    place: Callable[[], str]  # called only for records that get reported, since it may have to count lines
    problem: str
    remedy: Remedy = "Mend it"

    def __str__(self) -> str:
        return f"{self.place()}: {self.problem}"

    def error(self) -> TokenmillError:
        return TokenmillError(
            str(self), self.remedy, Setting("on_bad_record", "skip", "to count and skip such records")
        )


class Repaired(bytes):
    """A document that `encoding_errors` has changed."""


class _LeftOut(bytes):
    pass


LEFT_OUT = _LeftOut()  # the text of a record that `filters` do not keep
Id = bytes | int


class Document(Struct, gc=False):
    """Its text is valid UTF-8, and empty for a null."""

    text: bytes
    line: int  # where it starts, from 1; in a table, the row
    id: Id = b""


class Documents(Struct):
    """Several documents of one file, as columns. None of them was repaired."""

    texts: Ragged | list[bytes]
    lines: range | Array
    ids: list[Id] | None = None
    left_out: Array | None = None  # which of them `filters` do not keep

    def slice(self, start: int, stop: int) -> "Documents":
        return Documents(
            texts=self.texts.rows(start, stop) if isinstance(self.texts, Ragged) else self.texts[start:stop],
            lines=self.lines[start:stop],
            ids=self.ids and self.ids[start:stop],
            left_out=None if self.left_out is None else self.left_out[start:stop],
        )


class RuledOut(Struct):
    """Rows that `filters` do not keep, and that were not even read."""

    rows: int


class NextFile(Struct):
    """Follows each member of an archive."""


class LineCount(Struct):
    """Ends a range of a file whose lines were counted from the start of that range."""

    lines: int


Record = Document | Documents | BadRecord | RuledOut | NextFile | LineCount


def too_large(place: str, remedy: str = "") -> TokenmillError:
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
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        if errors != "strict":
            return repair(text, errors)
        problem = f"the text holds half of a surrogate pair ({text[error.start]!a})"
        raise UnreadableError(problem, REPAIR_REMEDY) from None


def only_utf8(documents: Documents, errors: EncodingErrors, bad_row: Callable[[int], BadRecord]) -> Iterator[Record]:
    """The documents in order. Each that is not UTF-8 is repaired, or gives way to `bad_row(its index)`."""
    texts = documents.texts
    assert isinstance(texts, Ragged)
    start = 0
    for row in np.flatnonzero(invalid_rows(texts)).tolist():
        if row > start:
            yield documents.slice(start, row)
        if errors == "strict":
            yield bad_row(row)
        else:
            document_id = documents.ids[row] if documents.ids else b""
            yield Document(repair(texts[row].tobytes(), errors), int(documents.lines[row]), document_id)
        start = row + 1
    yield documents.slice(start, len(texts)) if start else documents
