"""A `dataset_name`, cut into pieces. A piece holds no data: each process loads the dataset for itself, once."""

import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import datasets

from ..errors import TokenmillError
from ..storage.spec import fingerprint
from .arrow_dataset import BATCH_ROWS, row_ranges, tables_in
from .filesystem import is_folder
from .hub_errors import explained
from .hub_loading import Loaded, load
from .pieces import Piece, group_sizes
from .readers.arrow import RowGroup
from .readers.tables import TableReader
from .records import Record, RuledOut
from .spec import DatasetSplit, Reading

_NOMINAL_SHARD_BYTES = 1 << 30  # a stream does not tell its size; this keeps each shard a unit of its own


class Shard(NamedTuple):
    """One of a stream's shards; or of a Parquet file on disk, a run of its row groups."""

    number: int
    groups: range | None = None
    first_row: int = 0


@dataclass(frozen=True)
class DatasetPiece:
    spec: DatasetSplit
    version: str  # so that another machine can tell that it has opened the same data
    size: int
    place: range | Shard  # the rows of a prepared dataset, or a part of a stream
    size_is_of_text: bool = True
    counts_from_its_start = False

    @property
    def file_number(self) -> int:
        return self.place.number if isinstance(self.place, Shard) else 0

    def read(self, reading: Reading) -> Iterator[Record]:
        opened = _reopened(self.spec, reading, self.version)
        with explained(self.spec):
            if isinstance(self.place, Shard):
                yield from _read_shard(opened, self.place, reading)
            else:
                table = TableReader(opened.dataset.data.schema, reading, _where(self.spec))
                yield from table.records(tables_in(opened.dataset, self.place), self.place.start)


def _read_shard(opened: "NamedDataset", shard: Shard, reading: Reading) -> Iterator[Record]:
    where = opened.file_names[shard.number]
    dataset = opened.dataset.shard(opened.dataset.num_shards, shard.number)
    if shard.groups is None or opened.row_groups is None:
        yield from _read_stream(dataset, reading, where, first_row=0)
        return
    by_group = dataset.reshard()
    row = shard.first_row
    for number in shard.groups:
        group = opened.row_groups[shard.number][number]
        if group.is_ruled_out:
            yield RuledOut(group.rows)
        elif group.rows:
            yield from _read_stream(by_group.shard(by_group.num_shards, number), reading, where, first_row=row)
        row += group.rows


def _read_stream(dataset: Any, reading: Reading, where: str, *, first_row: int) -> Iterator[Record]:
    row = first_row
    for table in dataset.with_format("arrow").iter(BATCH_ROWS):  # whose types may differ from one to the next
        yield from TableReader(table.schema, reading, where).records([table], row)
        row += len(table)


def _where(spec: DatasetSplit) -> str:
    """Also a document's origin, so a local dataset goes by its folder's own name."""
    path = os.path.expanduser(spec.name)
    name = os.path.basename(os.path.abspath(path)) if is_folder(path) else spec.name
    return f"{name} ({spec.split})"


class NamedDataset:
    """The needed columns of a loaded dataset."""

    def __init__(self, spec: DatasetSplit, reading: Reading, loaded: Loaded) -> None:
        self._spec = spec
        self.row_groups = loaded.row_groups
        self.dataset = loaded.dataset
        self.stamps = loaded.stamps
        self.identity = loaded.identity
        self.version = fingerprint([self.stamps, self.identity])
        where = _where(spec)
        self.file_names = [where]
        if isinstance(self.dataset, datasets.IterableDataset):
            self.file_names = [f"{where}, shard {number + 1}" for number in range(self.dataset.num_shards)]
        if self.row_groups is not None:
            self.size = sum(group.size for groups in self.row_groups for group in groups)
        elif isinstance(self.dataset, datasets.IterableDataset):
            self.size = self.dataset.num_shards * _NOMINAL_SHARD_BYTES
        else:
            columns = TableReader(self.dataset.features.arrow_schema, reading, where).column_names
            with explained(spec):
                self.dataset = self.dataset.select_columns(columns).with_format("arrow")
            self.size = self.dataset.data.nbytes

    def cut(self, piece_bytes: int) -> list[Piece]:
        if self.row_groups is not None:
            files = enumerate(self.row_groups)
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
        rows = [group.rows for group in groups]
        sizes = [group.size for group in groups]
        first_row = 0
        for start, end in group_sizes(sizes, piece_bytes) if any(rows) else []:
            shard = Shard(number, range(start, end), first_row)
            yield DatasetPiece(self._spec, self.version, sum(sizes[start:end]), shard)
            first_row += sum(rows[start:end])


_opened: dict[tuple[DatasetSplit, Reading], NamedDataset] = {}  # in this process: the latest version of each
_opening = threading.Lock()


def open_dataset(
    spec: DatasetSplit, reading: Reading, *, show_progress: bool, flag: str = "dataset_split"
) -> NamedDataset:
    """Load it afresh. `flag` is the argument that named the split."""
    _opened[spec, reading] = NamedDataset(spec, reading, load(spec, reading, show_progress=show_progress, flag=flag))
    return _opened[spec, reading]


def _reopened(spec: DatasetSplit, reading: Reading, version: str) -> NamedDataset:
    with _opening:
        opened = _opened.get((spec, reading))
        if opened is None or opened.version != version:
            opened = open_dataset(spec, reading, show_progress=False)
    if opened.version != version:
        raise TokenmillError(
            f"{_where(spec)} changed during the run, or differs between machines. Pass --dataset_revision."
        )
    return opened
