"""A `Batch` of documents is what every step takes and gives, from a reader to a writer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec
import numpy as np

from ..errors import TokenmillError
from ..kernels.ragged import Array, Ragged


class Tally(msgspec.Struct, kw_only=True):
    """These are counts of what a reader found, and of what the later steps did with it. Tallies add up with `+`.

    Each step counts for itself, under a name of its own choosing in one of the last two fields.
    """

    documents: int = 0  # that the reader gave
    bytes: int = 0
    skipped_empty: int = 0
    skipped_bad_records: int = 0
    first_bad_record: str = ""
    repaired_documents: int = 0  # by encoding_errors
    skipped_filtered: int = 0
    lines: int = 0  # that a range of a file held, for `LineCounter`
    held_out: int = 0
    trained_documents: int = 0
    trained_bytes: int = 0
    shortened: int = 0
    batches_with_newline: int = 0
    left_out: dict[str, int] = {}  # of the documents, by the reason
    counts: dict[str, int] = {}  # anything else

    def __add__(self, other: "Tally") -> "Tally":
        """Add each count. Of two bad records, the first is kept."""
        total: dict[str, Any] = {}
        for name, ours in msgspec.structs.asdict(self).items():
            theirs = getattr(other, name)
            if isinstance(ours, dict):
                total[name] = ours | {key: ours.get(key, 0) + count for key, count in theirs.items()}
            else:
                total[name] = (ours or theirs) if isinstance(ours, str) else ours + theirs
        return Tally(**total)

    def __getitem__(self, name: str) -> int:
        """Return what a step has counted under that name."""
        return self.left_out.get(name, 0) + self.counts.get(name, 0)

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        return sum(tallies, cls())

    def require_balance(self, source: str, kept: int) -> None:
        """Stop unless each document that was read, repeated or split off is among the `kept` or counted as left out."""
        came = self.documents + self["repeats"] + self["added_pieces"]
        left_out = sum(self.left_out.values())
        if came != kept + left_out:
            raise TokenmillError(
                f"{source}: {came:,} documents were read, but {kept:,} were kept and {left_out:,} left out, so nothing "
                "was published. If something removed work files during the run, run it again; or else report this bug."
            )


@dataclass(frozen=True)
class Batch:
    """This holds documents as named columns, each with one row for each document.

    A column is a NumPy array, or a `Ragged` where its rows differ in length. Readers give `text`, which is
    valid UTF-8. Encoding gives `ids`, with `bytes` and `hash` in place of the text.

        batch["text"].to_strings()  ->  ["one document", "another"]
    """

    columns: Mapping[str, Any]
    tally: Tally = field(default_factory=Tally)  # of the making of this batch; choosing rows does not change it
    source: str = ""  # the source's name; empty once sources are mixed
    split: str = "train"  # or val

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def take(self, rows: Array) -> Self:
        """Return the documents that an array of indices, or a boolean mask, selects."""
        if rows.dtype == bool:
            if rows.all():
                return self
            rows = rows.nonzero()[0]
        return replace(self, columns={name: column.take(rows) for name, column in self.columns.items()})

    def drop(self, mask: Array, reason: str) -> Self:
        """Leave out the documents that a boolean mask marks, and count them under `reason`."""
        if not mask.any():
            return self
        return replace(self.take(~mask), tally=self.tally + Tally(left_out={reason: int(mask.sum())}))

    def counting(self, **counts: int) -> Self:
        """Return the same documents, with these counts added to their tally."""
        return replace(self, tally=self.tally + Tally(counts=counts))

    def slice(self, start: int, stop: int) -> Self:
        """Return consecutive documents, without a copy."""
        columns = {
            name: column[start:stop] if isinstance(column, np.ndarray) else column.rows(start, stop)
            for name, column in self.columns.items()
        }
        return replace(self, columns=columns)

    def with_columns(self, **columns: Any) -> Self:
        return replace(self, columns={**self.columns, **columns})

    def without(self, *names: str) -> Self:
        return replace(self, columns={name: column for name, column in self.columns.items() if name not in names})

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """Put the columns of several batches end to end."""
        columns = {}
        for name, first in batches[0].columns.items():
            join: Any = Ragged.join if isinstance(first, Ragged) else np.concatenate
            columns[name] = join([batch[name] for batch in batches])
        return cls(columns)

    def __repr__(self) -> str:
        return f"Batch({len(self):,} documents: {', '.join(self.columns)})"
