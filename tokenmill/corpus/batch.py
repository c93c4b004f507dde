"""A batch of documents: what every step takes and gives, from a reader to a writer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np

from ..kernels.ragged import Array, Ragged

if TYPE_CHECKING:
    import pyarrow as pa


class Tally(msgspec.Struct, kw_only=True):
    """Counts of what was read, and of what was skipped or lost on the way. Tallies add up with `+`."""

    documents: int = 0
    bytes: int = 0
    skipped_empty: int = 0
    skipped_bad_records: int = 0
    first_bad_record: str = ""
    repaired_documents: int = 0  # by encoding_errors
    skipped_filtered: int = 0
    # For `origins.LineCounter`, of the file in which a chunk ends: 1 if it began there too, and its lines there.
    cut_files: int = 0
    cut_file_lines: int = 0
    duplicates: int = 0  # left out by deduplicate, and among `documents` too
    # What encoding lost, or what would surprise.
    bytes_without_token: int = 0
    unknown_tokens: int = 0
    special_tokens_as_text: int = 0
    refused: int = 0  # by the chat template; among `documents` and `skipped_bad_records` too
    emptied_turns: int = 0  # learned turns of which the chat template prints nothing
    # Documents that are longer than a packed row.
    overlong_split: int = 0
    overlong_truncated: int = 0
    overlong_dropped: int = 0
    overlong_lost_tokens: int = 0
    added_pieces: int = 0  # by splitting
    # What training made of the documents. Stored word counts hold these names.
    held_out: int = 0
    trained_documents: int = 0
    trained_bytes: int = 0
    shortened: int = 0  # trained documents that max_document_chars cut
    batches_with_newline: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        """Of two examples, the first is kept."""
        total: dict[str, Any] = {}
        for name, ours in msgspec.structs.asdict(self).items():
            theirs = getattr(other, name)
            total[name] = (ours or theirs) if isinstance(ours, str) else ours + theirs
        return Tally(**total)

    @property
    def encoded_documents(self) -> int:
        """Those that come out of encoding, where each piece of a split one counts."""
        return self.documents - self.duplicates - self.refused - self.overlong_dropped + self.added_pieces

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
    source: str = ""  # the source's name; empty once sources are mixed
    split: str = "train"  # or val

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

    def slice(self, start: int, stop: int) -> Self:
        """Consecutive documents, without a copy."""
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
        """The columns of several batches, end to end."""
        columns = {}
        for name, first in batches[0].columns.items():
            join: Any = Ragged.join if isinstance(first, Ragged) else np.concatenate
            columns[name] = join([batch[name] for batch in batches])
        return cls(columns)

    def to_arrow(self) -> "pa.RecordBatch":
        """The columns, without a copy."""
        import pyarrow as pa

        return pa.RecordBatch.from_arrays([_to_arrow(column) for column in self.columns.values()], list(self.columns))

    def __repr__(self) -> str:
        return f"Batch({len(self):,} documents: {', '.join(self.columns)})"


# This goes by buffers, because pyarrow's own conversion from NumPy imports pandas, which takes half a second.


def _to_arrow(column: Array | Ragged) -> "pa.Array":
    import pyarrow as pa

    if not isinstance(column, Ragged):
        return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), [None, pa.py_buffer(column)])
    offsets = pa.py_buffer(column.offsets)
    if column.values.dtype == np.uint8:
        return pa.Array.from_buffers(pa.large_binary(), len(column), [None, offsets, pa.py_buffer(column.values)])
    values = _to_arrow(column.values)
    return pa.Array.from_buffers(pa.large_list(values.type), len(column), [None, offsets], children=[values])
