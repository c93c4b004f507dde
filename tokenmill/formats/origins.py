"""origins.parquet has a row for each document of the token files, which says where it came from.

The train split's documents come first, in their order, and then the val split's.
"""

import bisect
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import TokenmillError
from ..storage.manifests import SPLITS, TokenManifest
from ..storage.store import Store

ORIGINS_FILE = "origins.parquet"
COLUMNS = ["source", "file", "line", "id"]


@dataclass(frozen=True)
class Origin:
    """An origin says where a document came from. What the files do not record is None."""

    document: int  # as `TokenSplit.document` takes it
    source: str | None = None
    file: str | None = None
    line: int | None = None  # from 1; in a table or a dataset, the row
    id: str | int | None = None  # its field that `id_column` named


class RowGroup(NamedTuple):
    rows: range  # its place in the file
    table: Any


class Origins:
    """This reads the origins of one split, a row group at a time."""

    def __init__(self, folder: Store, manifest: TokenManifest, split: str) -> None:
        self._folder = folder
        self._listed = manifest.origins
        self._version = self._listed and folder.version(self._listed.path)
        self._first_row = sum(manifest.splits[name].num_documents for name in SPLITS[: SPLITS.index(split)])
        self._sources = list(manifest.sources)
        counts = [getattr(source, split).documents for source in manifest.sources.values()]
        is_in_order = manifest.shuffle_seed is None or sum(map(bool, counts)) == 1
        self._source_ends = list(itertools.accumulate(counts)) if is_in_order else []
        self._last_group: RowGroup | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_group": None}

    def of(self, document: int) -> Origin:
        if self._listed is None:  # from the first release, whose counts still tell the source unless they are mixed
            place = bisect.bisect_right(self._source_ends, document)
            return Origin(document, self._sources[place] if place < len(self._source_ends) else None)
        row = self._first_row + document
        group = self._last_group
        if group is None or row not in group.rows:
            group = self._last_group = self._read_group(self._listed.path, row)
        return Origin(document, **{name: group.table[name][row - group.rows.start].as_py() for name in COLUMNS})

    def sources_from(self, document: int) -> np.ndarray:
        """Return the source, by its place in meta.json, of this document and of some that follow it."""
        if self._listed is None:
            raise TokenmillError(f"{self._folder} does not record its documents' sources. Encode it again.")
        row = self._first_row + document
        group = self._read_group(self._listed.path, row, ["source"])
        column = group.table["source"].combine_chunks()
        numbers = np.array([self._sources.index(name) for name in column.dictionary.to_pylist()], np.int32)
        places = np.frombuffer(column.indices.buffers()[1], np.int32, len(column))  # `to_numpy` would import pandas
        return numbers[places[row - group.rows.start :]]

    def _read_group(self, name: str, row: int, columns: list[str] = COLUMNS) -> RowGroup:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with self._folder.open(name) as file:
                parquet = pq.ParquetFile(file, read_dictionary=["source"])
                sizes = (parquet.metadata.row_group(number).num_rows for number in range(parquet.num_row_groups))
                firsts = [0, *itertools.accumulate(sizes)]
                number = bisect.bisect_right(firsts, row) - 1
                rows = range(firsts[number], firsts[number + 1])
                table = parquet.read_row_group(number, columns, use_threads=False)
        except (OSError, IndexError, pa.ArrowException):
            table = None
        if table is None or table.column_names != columns or self._folder.version(name) != self._version:
            raise TokenmillError(
                f"{self._folder / name} is missing or damaged, or has changed since the folder was opened. "
                "Open the folder anew, or run the encoding again."
            )
        return RowGroup(rows, table)
