"""A `dataset_name`, cut into pieces. A piece holds no data: each process loads the dataset for itself, once."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import datasets
import numpy as np

from ..errors import TokenmillError
from ..kernels.ragged import Ragged
from ..storage.spec import fingerprint
from .arrow_dataset import BATCH_ROWS, row_ranges, texts_in
from .hub_errors import explained
from .hub_loading import Loaded, load
from .pieces import Piece
from .readers.arrow import RowGroup
from .readers.columns import checked_records, column_texts, find_column
from .records import Record
from .spec import DatasetSplit, Reading

_NOMINAL_SHARD_BYTES = 1 << 30  # a stream does not tell its size; this keeps each shard a unit of its own


class Shard(NamedTuple):
    """One of a stream's shards; or of a Parquet file's row groups cut into `parts` runs, one run."""

    number: int
    part: int = 0
    parts: int = 1
    first_row: int = 0


@dataclass(frozen=True)
class DatasetPiece:
    spec: DatasetSplit
    version: str  # so that another machine can tell that it has opened the same data
    size: int
    place: range | Shard  # the rows of a prepared dataset, or a part of a stream
    size_is_of_text: bool = True

    def read(self, reading: Reading) -> Iterator[Record]:
        where = _where(self.spec)
        dataset = _reopened(self.spec, reading, self.version)
        with explained(self.spec):
            if isinstance(self.place, range):
                path = find_column(dataset.data.schema, reading.text_column, where)
                texts = texts_in(dataset, path, self.place)
                first_row = self.place.start
            else:
                where += f", shard {self.place.number + 1}"
                texts = _streamed_texts(dataset, self.place, reading.text_column, where)
                first_row = self.place.first_row
            yield from checked_records(texts, where, first_row, reading.encoding_errors)


def _streamed_texts(dataset: Any, shard: Shard, column: str, where: str) -> Iterator[Ragged]:
    dataset = dataset.shard(dataset.num_shards, shard.number)
    if shard.parts > 1:
        dataset = dataset.reshard().shard(shard.parts, shard.part, contiguous=True)
    for table in dataset.with_format("arrow").iter(BATCH_ROWS):
        yield from column_texts([table], find_column(table.schema, column, where))


def _where(spec: DatasetSplit) -> str:
    return f"{spec.name} ({spec.split})"


class NamedDataset:
    """The text column of a loaded dataset."""

    def __init__(self, spec: DatasetSplit, reading: Reading, loaded: Loaded) -> None:
        self._spec = spec
        self._row_groups = loaded.row_groups
        self.dataset = loaded.dataset
        self.stamps = loaded.stamps
        self.identity = loaded.identity
        self.version = fingerprint([self.stamps, self.identity])
        if self._row_groups is not None:
            self.size = sum(group.size for groups in self._row_groups for group in groups)
        elif isinstance(self.dataset, datasets.IterableDataset):
            self.size = self.dataset.num_shards * _NOMINAL_SHARD_BYTES
        else:
            column = find_column(self.dataset.features.arrow_schema, reading.text_column, _where(spec))[0]
            with explained(spec):
                self.dataset = self.dataset.select_columns(column).with_format("arrow")
            self.size = self.dataset.data.nbytes

    def cut(self, piece_bytes: int) -> list[Piece]:
        if self._row_groups is not None:
            files = enumerate(self._row_groups)
            return [piece for number, groups in files for piece in self._cut_file(number, groups, piece_bytes)]
        if isinstance(self.dataset, datasets.IterableDataset):
            return [
                DatasetPiece(self._spec, self.version, _NOMINAL_SHARD_BYTES, Shard(number), size_is_of_text=False)
                for number in range(self.dataset.num_shards)
            ]
        total = len(self.dataset)
        ranges = row_ranges(total, self.size, piece_bytes)
        return [DatasetPiece(self._spec, self.version, self.size * len(rows) // total, rows) for rows in ranges]

    def _cut_file(self, number: int, groups: list[RowGroup], piece_bytes: int) -> Iterator[Piece]:
        if not any(group.rows for group in groups):
            return
        parts = min(max(sum(group.size for group in groups) // piece_bytes, 1), len(groups))
        first_row = 0
        for part, run in enumerate(np.array_split(np.array(groups), parts)):  # as `IterableDataset.shard` cuts
            rows, size = run.sum(axis=0).tolist()
            yield DatasetPiece(self._spec, self.version, size, Shard(number, part, parts, first_row))
            first_row += rows


_opened: dict[tuple[DatasetSplit, Reading], NamedDataset] = {}  # in this process: the latest version of each
_opening = threading.Lock()


def open_dataset(
    spec: DatasetSplit, reading: Reading, *, show_progress: bool, flag: str = "dataset_split"
) -> NamedDataset:
    """Load it afresh. `flag` is the argument that named the split."""
    _opened[spec, reading] = NamedDataset(spec, reading, load(spec, reading, show_progress=show_progress, flag=flag))
    return _opened[spec, reading]


def _reopened(spec: DatasetSplit, reading: Reading, version: str) -> Any:
    with _opening:
        opened = _opened.get((spec, reading))
        if opened is None or opened.version != version:
            opened = open_dataset(spec, reading, show_progress=False)
    if opened.version != version:
        raise TokenmillError(
            f"{_where(spec)} changed during the run, or differs between machines. Pass --dataset_revision."
        )
    return opened.dataset
