"""What readers yield, and what they share: the limit on a document, and how invalid text is refused or repaired."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..errors import TokenmillError
from ..kernels.ragged import Ragged
from ..kernels.utf8 import invalid_rows
from .spec import EncodingErrors

MAX_DOCUMENT_BYTES = 300_000_000  # as stored: a JSON record's escapes and other fields count too
BATCH_BYTES = 1 << 20
REPAIR_REMEDY = "Pass --encoding_errors replace to repair it"
ENCODING_REMEDY = (
    "If the file has another encoding, pass it: --text_encoding cp1252. "
    "If only a few bytes are wrong, pass --encoding_errors replace"
)
_HALF_PAIRS = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the surrogates between these stand for undecoded bytes


@dataclass(frozen=True)
class BadRecord:
    place: Callable[[], str]  # called only for records that get reported, since it may have to count lines
    problem: str
    remedy: str = "Mend it"

    def __str__(self) -> str:
        return f"{self.place()}: {self.problem}"

    def error(self) -> TokenmillError:
        return TokenmillError(f"{self}. {self.remedy}, or pass --on_bad_record skip to count and skip such records.")


class UnreadableError(Exception):
    """Raised with a `BadRecord`'s problem and remedy, by code that does not know the place."""


class Repaired(bytes):
    """A document that `encoding_errors` has changed."""


# One document, several, or an unreadable one. Documents are valid UTF-8, and a null one is empty.
Record = bytes | list[bytes] | Ragged | BadRecord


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


def only_utf8(texts: Ragged, errors: EncodingErrors, bad_row: Callable[[int], BadRecord]) -> Iterator[Record]:
    """The rows in order. Each that is not UTF-8 is repaired, or gives way to `bad_row(its index)`."""
    start = 0
    for row in np.flatnonzero(invalid_rows(texts)).tolist():
        if row > start:
            yield texts.rows(start, row)
        yield bad_row(row) if errors == "strict" else repair(texts[row].tobytes(), errors)
        start = row + 1
    yield texts.rows(start, len(texts))
