"""What readers yield, and the tally of it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..errors import TokenmillError
from ..kernels.ragged import Ragged
from ..kernels.utf8 import invalid_rows

MAX_DOCUMENT_BYTES = 300_000_000  # as stored: a JSON record's escapes and other fields count too
BATCH_BYTES = 1 << 20
NOT_UTF8_REMEDY = "If the file has another encoding, pass it: --text_encoding cp1252"


@dataclass(frozen=True)
class BadRecord:
    place: Callable[[], str]  # called only for records that get reported, since it may have to count lines
    problem: str
    remedy: str = "Mend it"

    def __str__(self) -> str:
        return f"{self.place()}: {self.problem}"

    def error(self) -> TokenmillError:
        return TokenmillError(f"{self}. {self.remedy}, or pass --on_bad_record skip to count and skip such records.")


# One document, several, or an unreadable one. Documents are valid UTF-8, and a null one is empty.
Record = bytes | Ragged | BadRecord


def too_large(place: str) -> TokenmillError:
    return TokenmillError(
        f"{place}: a document is larger than the limit of {MAX_DOCUMENT_BYTES // 10**6} MB. Cut it into smaller ones; "
        "in plain text, --sample_by line, --sample_by paragraph or --document_separator can do that."
    )


def only_utf8(texts: Ragged, bad_row: Callable[[int], BadRecord]) -> Iterator[Record]:
    """The rows in order, with a bad record in place of each that is not UTF-8."""
    start = 0
    for row in np.flatnonzero(invalid_rows(texts)).tolist():
        yield texts.rows(start, row)
        yield bad_row(row)
        start = row + 1
    yield texts.rows(start, len(texts))


def match_name(wanted: str, names: Iterable[str]) -> str | None:
    """The name that is `wanted`, or else the only one that differs from it by letter case or outer spaces."""
    names = list(names)
    if wanted in names:
        return wanted
    near = [name for name in names if name.strip(" \t\xa0\ufeff").casefold() == wanted.strip().casefold()]
    return near[0] if len(near) == 1 else None


def match_path(wanted: str, names: Iterable[str]) -> tuple[str, str] | None:
    """The first step of a dotted name, and the rest: "meta.body" -> ("meta", "body"). A name may hold dots."""
    names, parts = list(names), wanted.split(".")
    for length in range(len(parts), 0, -1):
        if (name := match_name(".".join(parts[:length]), names)) is not None:
            return name, ".".join(parts[length:])
    return None


def no_such_field(wanted: str, names: Iterable[str], noun: str) -> tuple[str, str]:
    """The problem and the remedy for a missing text column, given the names that could be meant."""
    found = [name[:40] for name in names if name.strip()]
    likely = [name for name in found if name.rpartition(".")[2].lower() in ("text", "content", "body", "code")]
    listing = ", ".join(found[:12]) + (", ..." if len(found) > 12 else "")
    return f'no "{wanted}" {noun} (found: {listing or "none"})', f"Pass --text_column {[*likely, 'NAME'][0]}"
