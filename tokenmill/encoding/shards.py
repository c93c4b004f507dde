"""Arrange and write: cut each split into shards, and stage their files."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from ..corpus.batch import Batch
from ..executors.base import Advance, Executor
from ..formats.bin import Shard
from ..formats.documents import read_documents
from ..formats.writing import Position, ShardWriter
from ..storage.job import Job
from ..storage.manifests import SPLITS, ListedShard
from ..storage.remote.commit import Inbox
from ..storage.remote.outbox import Outbox
from ..storage.store import Store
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
    """Writes shards in this process as their batches arrive. Use it as a context manager.

    Where the output is remote, a finished shard is uploaded, and its local files are removed.
    """

    def __init__(self, spec: EncodeSpec, output: Job) -> None:
        self._spec = spec
        self._staging = output.staging
        self._outbox = Outbox(output.inbox, output.staging) if output.inbox else None
        self._open: dict[str, ShardWriter] = {}  # each split's last shard
        self._finished: Listing = {split: [] for split in SPLITS}
        self._finished_positions: Positions = {split: [] for split in SPLITS}
        self._unsent: list[tuple[str, int]] = []  # a split, and a shard's number
        self._resumable: dict[str, int] = {}  # the shards that the last checkpoint would take up again

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        with contextlib.ExitStack() as stack:
            for writer in self._open.values():
                stack.push(writer)
            if self._outbox:
                stack.push(self._outbox)

    def resume(self, written: Positions, finished: Listing) -> bool:
        """Take up the files of a stopped run. Returns whether they hold what they should."""
        uploaded = self._outbox.inbox.held() if self._outbox else set()
        self._resumable = {split: len(positions) - 1 for split, positions in written.items()}
        for split, positions in written.items():
            for position, entry in itertools.zip_longest(positions, finished.get(split, ())):
                if split in self._open:
                    self._finish_shard(split)
                if entry and uploaded.issuperset(_files_of(entry)):
                    self._finished[split].append(entry)
                    self._finished_positions[split].append(position)
                else:
                    self._start_shard(split, position)
                    if self._open[split].position() != position:
                        return False
        return True

    def positions(self) -> Positions:
        positions = {split: list(finished) for split, finished in self._finished_positions.items()}
        for split, writer in self._open.items():
            positions[split].append(writer.position())
        return positions

    def finished_shards(self) -> Listing:
        """The shards that a later run may find uploaded, and no longer here."""
        return self._finished if self._outbox else {}

    def note_checkpoint(self) -> None:
        self._resumable = {split: len(self._finished[split]) for split in self._open}
        self._send()

    def write(self, placed: Iterable[Placed]) -> Listing:
        for number, batch in placed:
            if batch.split in self._open and number > len(self._finished[batch.split]):
                self._finish_shard(batch.split)
                self._send()
            if batch.split not in self._open:
                self._start_shard(batch.split, Position())
            _append(self._open[batch.split], batch)
        for split in list(self._open):
            self._finish_shard(split)
        if self._outbox:
            self._outbox.wait()  # the rest is uploaded with the manifest
        return self._finished

    def _start_shard(self, split: str, position: Position) -> None:
        name = self._spec.layout.shard_name(split, len(self._finished[split]))
        shard = _shard(self._spec, self._staging, name, position)
        self._open[split] = ShardWriter(self._spec.layout.kind, shard)

    def _finish_shard(self, split: str) -> None:
        self._unsent.append((split, len(self._finished[split])))
        with self._open.pop(split) as writer:
            self._finished_positions[split].append(writer.position())
            self._finished[split].append(writer.finish(self._spec.layout.tokenizer_name))

    def _send(self) -> None:
        """All finished shards, but for those that may be appended to again."""
        if self._outbox is None:
            return
        kind = self._spec.layout.kind
        for split, number in list(self._unsent):
            may_be_joined = kind.avoids_small_last_shard and number == len(self._finished[split]) - 1
            if not may_be_joined and number != self._resumable.get(split):
                self._unsent.remove((split, number))
                entry = self._finished[split][number]
                shard = _shard(self._spec, self._staging, entry.path, entry)
                self._outbox.send(_files_of(entry), spent=kind.growing_files(shard))


def write_on_workers(placed: Iterable[Placed], spec: EncodeSpec, output: Job, executor: Executor) -> Listing:
    """Write shards side by side. The batches are spilled, so a worker is sent only where its documents lie."""
    listing: Listing = {split: [] for split in SPLITS}
    spool = output.work if output.work.is_remote else output.scratch
    task = functools.partial(_write_whole_shard, spec, output.inbox or output.staging, spool)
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
    spec: EncodeSpec, target: Inbox | Store, spool: Store, shard: tuple[int, list[Batch]], advance: Advance
) -> ListedShard:
    """Its files reach `target` only once they are whole, since a worker given up for lost may write them too."""
    number, batches = shard
    layout = spec.layout
    folder = spool.local_scratch()
    name = layout.shard_name(batches[0].split, number)
    try:
        with ShardWriter(layout.kind, _shard(spec, folder, name, Position())) as writer:
            for batch in spool.overlapped(load, batches):
                _append(writer, batch)
                advance(ids_bytes(batch))
            entry = writer.finish(layout.tokenizer_name)
        if isinstance(target, Inbox):
            target.upload(folder, _files_of(entry))
        else:
            for name in _files_of(entry):
                folder.sync(name)
                folder.move(name, target)
    finally:
        folder.clear()
    return entry


def _files_of(entry: ListedShard) -> list[str]:
    return [entry.path, *(companion.path for companion in entry.companions)]


def join_small_last_shard(shards: list[ListedShard], spec: EncodeSpec, staging: Store) -> list[ListedShard]:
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
    columns = batch.columns
    writer.append(columns["ids"], columns.get("mask"), columns.get("ends_row"))


def _shard(spec: EncodeSpec, folder: Store, name: str, counts: Position | ListedShard) -> Shard:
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
