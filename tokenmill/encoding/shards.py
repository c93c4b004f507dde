"""Arrange and write: cut each split into shards, and stage their files."""

import contextlib
import functools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from ..corpus.batch import Batch
from ..executors.base import Advance, Executor
from ..formats.bin import Shard
from ..formats.documents import read_documents
from ..formats.writing import Position, ShardWriter
from ..storage.folder import Folder
from ..storage.manifests import SPLITS, ListedShard
from .spec import EncodeSpec
from .spill import ids_bytes, load

Placed = tuple[int, Batch]  # a shard's number, and documents for it
Positions = dict[str, list[Position]]  # of each split's shards
Listing = dict[str, list[ListedShard]]


def cut_into_shards(batches: Iterable[Batch], shard_tokens: int | None, written: Positions) -> Iterator[Placed]:
    """A shard ends with the document, or packed row, that brings it to `shard_tokens`.

    The batches follow what is `written`.
    """
    numbers = {split: max(len(positions) - 1, 0) for split, positions in written.items()}
    filled = {split: positions[-1].num_tokens if positions else 0 for split, positions in written.items()}
    for batch in batches:
        split = batch.split
        while len(batch):
            if shard_tokens and filled[split] >= shard_tokens:
                numbers[split] += 1
                filled[split] = 0
            ends = filled[split] + np.cumsum(batch["ids"].lengths)
            count = min(int(ends.searchsorted(shard_tokens)) + 1, len(batch)) if shard_tokens else len(batch)
            if "ends_row" in batch.columns:
                count += int(batch["ends_row"][count - 1 :].argmax())
            filled[split] = int(ends[count - 1])
            yield numbers[split], batch.slice(0, count)
            batch = batch.slice(count, len(batch))


class StreamWriter:
    """Writes shards in this process as their batches arrive. Use it as a context manager."""

    def __init__(self, spec: EncodeSpec, staging: Folder) -> None:
        self._spec = spec
        self._staging = staging
        self._open: dict[str, ShardWriter] = {}  # each split's last shard
        self._finished: Listing = {split: [] for split in SPLITS}
        self._finished_positions: Positions = {split: [] for split in SPLITS}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        with contextlib.ExitStack() as stack:
            for writer in self._open.values():
                stack.push(writer)

    def resume(self, written: Positions) -> bool:
        """Take up the staged files of a stopped run. Returns whether they hold what they should."""
        for split, positions in written.items():
            for position in positions:
                self._start_shard(split, position)
        return self.positions() == written

    def positions(self) -> Positions:
        positions = {split: list(finished) for split, finished in self._finished_positions.items()}
        for split, writer in self._open.items():
            positions[split].append(writer.position())
        return positions

    def write(self, placed: Iterable[Placed]) -> Listing:
        for number, batch in placed:
            if batch.split not in self._open or number > len(self._finished[batch.split]):
                self._start_shard(batch.split, Position())
            _append(self._open[batch.split], batch)
        for split in list(self._open):
            self._finish_shard(split)
        return self._finished

    def _start_shard(self, split: str, position: Position) -> None:
        if split in self._open:
            self._finish_shard(split)
        name = self._spec.layout.shard_name(split, len(self._finished[split]))
        shard = _shard(self._spec, self._staging, name, position)
        self._open[split] = ShardWriter(self._spec.layout.kind, shard)

    def _finish_shard(self, split: str) -> None:
        with self._open.pop(split) as writer:
            self._finished_positions[split].append(writer.position())
            self._finished[split].append(writer.finish(self._spec.layout.tokenizer_name))


def write_on_workers(
    placed: Iterable[Placed], spec: EncodeSpec, staging: Folder, scratch: Path, executor: Executor
) -> Listing:
    """Write shards side by side. The batches are spilled, so a worker is sent only where its documents lie."""
    listing: Listing = {split: [] for split in SPLITS}
    task = functools.partial(_write_whole_shard, spec, staging, scratch)
    with executor.progress("Writing") as progress:
        for (_, batches), entry in executor.map(task, _whole_shards(placed), progress, lead=2):
            listing[batches[0].split].append(entry)
    return listing


def _whole_shards(placed: Iterable[Placed]) -> Iterator[tuple[int, list[Batch]]]:
    gathering: dict[str, tuple[int, list[Batch]]] = {}
    for number, batch in placed:
        if batch.split in gathering and gathering[batch.split][0] != number:
            yield gathering.pop(batch.split)
        gathering.setdefault(batch.split, (number, []))[1].append(batch)
    yield from gathering.values()


def _write_whole_shard(
    spec: EncodeSpec, staging: Folder, scratch: Path, shard: tuple[int, list[Batch]], advance: Advance
) -> ListedShard:
    """Its files enter `staging` only once they are whole, since a worker given up for lost may write them too."""
    number, batches = shard
    layout = spec.layout
    folder = Folder(Path(tempfile.mkdtemp(dir=scratch)))
    name = layout.shard_name(batches[0].split, number)
    with ShardWriter(layout.kind, _shard(spec, folder, name, Position())) as writer:
        for batch in batches:
            _append(writer, batch)
            advance(ids_bytes(batch))
        entry = writer.finish(layout.tokenizer_name)
    for name in (entry.path, *(companion.path for companion in entry.companions)):
        folder.sync(name)
        folder.move(name, staging)
    return entry


def join_small_last_shard(shards: list[ListedShard], spec: EncodeSpec, staging: Folder) -> list[ListedShard]:
    """Where the format asks for it, a last shard under half the size goes on the end of the one before."""
    kind = spec.layout.kind
    if not kind.avoids_small_last_shard or len(shards) < 2:
        return shards
    before, last = (_shard(spec, staging, entry.path, entry) for entry in shards[-2:])
    if last.num_tokens >= (spec.layout.shard_tokens or 0) // 2:
        return shards
    with ShardWriter(kind, before) as writer:
        row_ends = kind.open_row_ends(last)[:] if last.num_rows else np.empty(0, np.int64)
        start = 0
        for documents in read_documents(kind, last, range(last.num_documents)):
            writer.append(documents, ends_row=np.isin(start + documents.offsets[1:], row_ends))
            start += len(documents.values)
        return [*shards[:-2], writer.finish(spec.layout.tokenizer_name)]


def _append(writer: ShardWriter, batch: Batch) -> None:
    columns = load(batch).columns
    writer.append(columns["ids"], columns.get("mask"), columns.get("ends_row"))


def _shard(spec: EncodeSpec, folder: Folder, name: str, counts: Position | ListedShard) -> Shard:
    encoding = spec.encoding
    return Shard(
        folder,
        name,
        np.dtype(encoding.dtype),
        counts.num_tokens,
        counts.num_documents,
        has_mask=encoding.has_mask,
        num_rows=(counts.num_rows or 0) if encoding.packing else None,
    )
