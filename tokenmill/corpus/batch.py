"""A batch of documents: what every step takes and gives, from a reader to a writer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

from ..kernels.ragged import Array


class Tally(msgspec.Struct, kw_only=True):
    """Counts of what was read, and of what was skipped or lost on the way. Tallies add up with `+`."""

    documents: int = 0
    bytes: int = 0
    skipped_empty: int = 0
    skipped_bad_records: int = 0
    first_bad_record: str = ""
    repaired_documents: int = 0  # by encoding_errors
    # What encoding lost, or what would surprise.
    bytes_without_token: int = 0
    unknown_tokens: int = 0
    special_token_texts: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        """Of two examples, the first is kept."""
        total = {}
        for name, ours in msgspec.structs.asdict(self).items():
            theirs = getattr(other, name)
            total[name] = (ours or theirs) if isinstance(ours, str) else ours + theirs
        return Tally(**total)

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        return sum(tallies, cls())


@dataclass(frozen=True)
class Batch:
    """Documents as named columns, each with one row for each document.

    A column is a NumPy array, or a `Ragged` where its rows differ in length. Readers give `text`, which is
    valid UTF-8. Encoding gives `ids`, with `bytes` and `hash` in place of the text.

        batch["text"].to_strings()  ->  ["one document", "another"]
    """

    columns: Mapping[str, Any]
    tally: Tally = field(default_factory=Tally)  # of the making of this batch; choosing rows does not change it

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def take(self, rows: Array) -> Self:
        """The documents that an array of indices, or a boolean mask, selects."""
        if rows.dtype == bool:
            if rows.all():
                return self
            rows = rows.nonzero()[0]
        return replace(self, columns={name: column.take(rows) for name, column in self.columns.items()})

    def __repr__(self) -> str:
        return f"Batch({len(self):,} documents: {', '.join(self.columns)})"
