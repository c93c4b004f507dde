"""The last step of encoding records each document's origin, cuts the splits into shards, and stages their files.

Ids that are in memory are written by this process as they arrive. Then a checkpoint after each chunk lets a stopped
run go on. Ids that are still spilled are read and written by the workers, a whole shard each, where they can be.
"""

import collections
import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np

from ..corpus.batch import Batch
from ..errors import TokenmillError
from ..executors.base import Advance, Executor
from ..formats import FORMATS
from ..formats.bin import BinFormat, Shard
from ..formats.documents import read_documents
from ..formats.writing import GrowingFile, Position, ShardWriter, shard_writer
from ..kernels.ragged import Ragged
from ..storage.job import CHECKPOINT_FILE, Job
from ..storage.manifests import SPLITS, ListedFile, ListedShard, TokenManifest
from ..storage.network import thread_map
from ..storage.publishing import Inbox
from ..storage.store import OVERLAPPED_CALLS, Store
from ..storage.work import read_sealed, write_sealed
from .origin_writer import FileTable, OriginWriter
from .spill import Spilled, ids_bytes, load

logger = logging.getLogger(__name__)
State = TypeVar("State", bound=msgspec.Struct)
Placed = tuple[int, Batch]  # a shard's number, and documents for it
Listing = dict[str, list[ListedShard]]  # by split
JOURNAL_FILE = "shards.jsonl"  # a line for each finished shard, so that a checkpoint's cost does not grow with them
# A checkpoint takes milliseconds, and on many cores so does a chunk. Past its first chunks, a job makes few.
ALWAYS_NOTED_CHUNKS = 32
CHECKPOINT_SECONDS = 0.5
MAX_SENDING = 3  # finished shards on their way to a bucket; the writer waits with the next


class Layout(NamedTuple):
    """How the shards are named and laid out."""

    spec: TokenManifest
    tokenizer_name: str = ""  # for a format that says where the tokenizer can be loaded from

    @property
    def kind(self) -> BinFormat:
        return FORMATS[self.spec.format]

    def shard_name(self, split: str, number: int) -> str:
        return self.kind.shard_name(split, number if self.spec.shard_tokens else None)

    def shard(self, folder: Store, name: str, counts: Position | ListedShard) -> Shard:
        rows = (counts.num_rows or 0) if self.spec.packing else None
        return Shard(
            folder, name, np.dtype(self.spec.dtype), counts.num_tokens, counts.num_documents, self.spec.has_mask, rows
        )


class Checkpoint(msgspec.Struct):
    chunks: int = 0  # that are wholly written
    state: Any = None  # of the steps before the writer
    open_shards: dict[str, Position] = {}  # by split
    files: dict[str, tuple[int, str]] = {}  # the size and the digest of the journal and of the origins, by name


class Written(NamedTuple):
    shards: Listing
    origins: ListedFile
    documents: dict[str, dict[str, int]]  # that were written, by source and split


class Writer(Generic[State]):
    """A writer stands at the end of the staged output. `open_writer` makes one.

    The caller skips the `chunks` that are written already, and keeps in `state` what it needs to go on from there.
    """

    def __init__(
        self,
        job: Job,
        key: str,
        layout: Layout,
        table: FileTable,
        state: State,
        start: Checkpoint,
        earlier: TokenManifest | None,
    ) -> None:
        self.chunks = start.chunks
        self.state = state
        self._next_checkpoint = 0.0
        self._job = job
        self._key = key
        self._layout = layout
        self._table = table
        self._start = start
        self._inbox = job.inbox
        self._files: dict[str, GrowingFile] = {}
        self._journal = self.open_file(JOURNAL_FILE)
        self._origins = OriginWriter(job.staging, self.open_file)
        self._open: dict[str, ShardWriter] = {}  # each split's last shard
        self._earlier = earlier
        self._kept = {split: full_shards(earlier, split) if earlier else [] for split in SPLITS}
        self._finished: Listing = {split: list(kept) for split, kept in self._kept.items()}
        self._resumable: dict[str, int] = {}  # the number of the shard that the last checkpoint would open again
        self._unsent: dict[tuple[str, int], list[str]] = {}  # the files that each finished shard grew in
        self._uploader = ThreadPoolExecutor(MAX_SENDING, "tokenmill-upload")
        self._sending: collections.deque[Future[None]] = collections.deque()

    def write(self, batches: Iterable[Batch], executor: Executor) -> None:
        """Write batches of one split each, whose `file` column the `FileTable` has numbered."""
        batches = map(self._origins.record, batches)
        first = list(itertools.islice(batches, 1))
        ids = first[0]["ids"] if first else None
        batches = itertools.chain(first, batches)
        del first
        on_workers = isinstance(ids, Spilled) and self._can_write_on_workers(executor)
        if isinstance(ids, Spilled) and not on_workers:
            batches = thread_map(load, batches, OVERLAPPED_CALLS)  # which leaves this thread only the writing
        ends = {
            split: (len(listed), self._open[split].position().num_tokens if split in self._open else 0)
            for split, listed in self._finished.items()
        }
        placed = cut_into_shards(batches, self._layout.spec.shard_tokens, ends)
        if on_workers:
            self._write_on_workers(placed, executor)
        else:
            self._write_here(placed)

    def checkpoint(self) -> None:
        """Note that one more chunk is written. All of its batches, and none of the next, must have reached `write`."""
        self.chunks += 1
        if self.chunks > ALWAYS_NOTED_CHUNKS and time.monotonic() < self._next_checkpoint:
            return
        write_sealed(self._job.staging, CHECKPOINT_FILE, self._position(), self._key)
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
        self._resumable = {split: len(self._finished[split]) for split in self._open}
        self._send()

    def finish(self) -> Written:
        """Finish the last shards and the origins. It is an error if the shards lack a document that they were given."""
        for split in list(self._open):
            self._finish_shard(split)
        self._wait_for_uploads()  # what is unsent goes with the manifest
        origins, documents = self._origins.finish(self._table, self._job.folder, self._earlier)
        shards = {
            split: kept + self._join_small_last_shard(self._finished[split][len(kept) :])
            for split, kept in self._kept.items()
        }
        for split, listed in shards.items():
            given = sum(counts[split] for counts in documents.values())
            given += self._earlier.splits[split].num_documents if self._earlier else 0
            if (held := sum(shard.num_documents for shard in listed)) != given:
                raise TokenmillError(
                    f"The {split} shards hold {held:,} of the {given:,} documents that were written to them, so "
                    "nothing is published. Run again, and keep other programs out of the output and work folders."
                )
        return Written(shards, origins, documents)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for writer in self._open.values():
                stack.push(writer)
            for file in self._files.values():
                stack.callback(file.close)
            stack.callback(self._uploader.shutdown, cancel_futures=True)

    def reopen(self) -> None:
        """Copy each last shard of the earlier output that is not full, so that the new documents can follow in it."""
        for split, kept in self._kept.items():
            for entry in self._earlier.splits[split].files[len(kept) :] if self._earlier else ():
                self._start_shard(split, Position())
                _copy_documents(
                    self._layout.kind, self._layout.shard(self._job.folder, entry.path, entry), self._open[split]
                )

    def resume(self) -> bool:
        """Take up the files of a stopped run, and return whether they hold what its checkpoint says."""
        for name in self._start.files.keys() - self._files.keys():
            self.open_file(name)
        if self._position().files != self._start.files:
            return False
        staging = self._job.staging
        uploaded = self._inbox.held() if self._job.folder.is_remote else set()
        for line in staging.read_bytes(JOURNAL_FILE).splitlines():
            split, entry = msgspec.json.decode(line, type=tuple[str, ListedShard])
            for file in (ListedFile(entry.path, entry.sha256), *entry.companions):
                is_here = staging.is_file(file.path)
                if not (staging.sha256(file.path) == file.sha256 if is_here else file.path in uploaded):
                    return False
            self._unsent[split, len(self._finished[split])] = []
            self._finished[split].append(entry)
        for split, position in self._start.open_shards.items():
            self._start_shard(split, position)
            self._resumable[split] = len(self._finished[split])
        return self._position().open_shards == self._start.open_shards

    def open_file(self, name: str) -> GrowingFile:
        """Open a staged file that grows with the shards, and that a checkpoint covers too."""
        if name not in self._files:
            self._files[name] = GrowingFile(self._job.staging.path / name, self._start.files.get(name, (0, ""))[0])
        return self._files[name]

    def _position(self) -> Checkpoint:
        open_shards = {split: writer.position() for split, writer in self._open.items()}
        files = {name: (file.size, file.flush()) for name, file in self._files.items()}
        return Checkpoint(self.chunks, self.state, open_shards, files)

    def _write_here(self, placed: Iterable[Placed]) -> None:
        for number, batch in placed:
            if batch.split in self._open and number > len(self._finished[batch.split]):
                self._finish_shard(batch.split)
                self._send()
            if batch.split not in self._open:
                self._start_shard(batch.split, Position())
            _append(self._open[batch.split], batch)

    def _start_shard(self, split: str, position: Position) -> None:
        layout = self._layout
        shard = layout.shard(self._job.staging, layout.shard_name(split, len(self._finished[split])), position)
        self._open[split] = shard_writer(layout.kind, shard, position)

    def _finish_shard(self, split: str) -> None:
        with self._open.pop(split) as writer:
            entry = writer.finish(self._layout.tokenizer_name)
        self._journal.append(memoryview(msgspec.json.encode((split, entry)) + b"\n"))
        self._unsent[split, len(self._finished[split])] = list(writer.files)
        self._finished[split].append(entry)

    def _send(self) -> None:
        """Hand the finished shards to the inbox in the background, but for those that may be appended to again."""
        for split, number in list(self._unsent):
            is_last = number == len(self._finished[split]) - 1
            may_be_joined = is_last and self._layout.kind.avoids_small_last_shard
            if not may_be_joined and number != self._resumable.get(split):
                self._wait_for_uploads(until_left=MAX_SENDING - 1)
                grown = self._unsent.pop((split, number))
                self._sending.append(self._uploader.submit(self._send_shard, self._finished[split][number], grown))

    def _send_shard(self, entry: ListedShard, grown: list[str]) -> None:
        staging = self._job.staging
        published = files_of(entry)
        if names := list(filter(staging.is_file, published)):  # a stopped run may have sent some
            self._inbox.put(staging, names)
        for name in set(grown).difference(published):
            staging.remove(name)

    def _wait_for_uploads(self, until_left: int = 0) -> None:
        while len(self._sending) > until_left:
            self._sending.popleft().result()

    def _can_write_on_workers(self, executor: Executor) -> bool:
        """Workers need several shards to write, whose files this process will not touch again."""
        layout = self._layout
        if not layout.spec.shard_tokens or self.chunks or self._open:
            return False
        if self._job.folder.is_remote:
            return not layout.kind.avoids_small_last_shard
        return executor.is_local or not self._job.scratch.is_remote  # or else they may not see the output folder

    def _write_on_workers(self, placed: Iterable[Placed], executor: Executor) -> None:
        spool = self._job.work if self._job.work.is_remote else self._job.scratch
        task = functools.partial(_write_whole_shard, self._layout, self._inbox, spool)
        with executor.progress("Writing") as progress:
            for (_, batches), entry in executor.map(task, _whole_shards(placed), progress, lead=2):
                self._finished[batches[0].split].append(entry)

    def _join_small_last_shard(self, shards: list[ListedShard]) -> list[ListedShard]:
        """Where the format asks for it, a last shard under half the size goes on the end of the one before."""
        layout = self._layout
        kind = layout.kind
        if not kind.avoids_small_last_shard or len(shards) < 2:
            return shards
        before, last = (layout.shard(self._job.staging, entry.path, entry) for entry in shards[-2:])
        if last.num_tokens >= (layout.spec.shard_tokens or 0) // 2:
            return shards
        with ShardWriter(kind, before) as writer:
            _copy_documents(kind, last, writer)
            return [*shards[:-2], writer.finish(layout.tokenizer_name)]


@contextlib.contextmanager
def open_writer(
    job: Job, key: str, layout: Layout, table: FileTable, state: State, earlier: TokenManifest | None = None
) -> Iterator[Writer[State]]:
    """Go on from what a stopped run with the same key had staged, or else start with this `state`.

    The documents follow those of the `earlier` output in the job's folder, whose full shards stay as they are.
    """
    if stored := read_sealed(job.staging, CHECKPOINT_FILE, Checkpoint, key):
        stored_state = msgspec.convert(stored.state, type(state))
        with contextlib.closing(Writer(job, key, layout, table, stored_state, stored, earlier)) as writer:
            if writer.resume():
                logger.info("Resuming: %s chunk(s) are already written.", f"{stored.chunks:,}")
                yield writer
                return
    if job.staging.exists(CHECKPOINT_FILE):
        logger.info("Discarding unfinished work that is damaged, or from other inputs or arguments.")
    job.clear_staging()
    with contextlib.closing(Writer(job, key, layout, table, state, Checkpoint(), earlier)) as writer:
        writer.reopen()
        yield writer


def cut_into_shards(
    batches: Iterable[Batch], shard_tokens: int | None, ends: dict[str, tuple[int, int]]
) -> Iterator[Placed]:
    """Give each document a shard, which ends with the document or packed row that brings it to `shard_tokens`.

    Where a split has been begun, `ends` has the number and the tokens of the shard that the batches go on with.
    """
    ends = dict(ends)
    for batch in batches:
        number, filled = ends.get(batch.split, (0, 0))
        while len(batch):
            if shard_tokens and filled >= shard_tokens:
                number, filled = number + 1, 0
            totals = filled + np.cumsum(batch["ids"].lengths)
            count = min(int(totals.searchsorted(shard_tokens)) + 1, len(batch)) if shard_tokens else len(batch)
            if "ends_row" in batch.columns:
                count += int(batch["ends_row"][count - 1 :].argmax())
            filled = int(totals[count - 1])
            yield number, batch.slice(0, count)
            batch = batch.slice(count, len(batch))
        ends[batch.split] = (number, filled)


def _whole_shards(placed: Iterable[Placed]) -> Iterator[tuple[int, list[Batch]]]:
    gathering: dict[str, tuple[int, list[Batch]]] = {}
    for number, batch in placed:
        if batch.split in gathering and gathering[batch.split][0] != number:
            yield gathering.pop(batch.split)
        gathering.setdefault(batch.split, (number, []))[1].append(batch)
    yield from gathering.values()


def _write_whole_shard(
    layout: Layout, inbox: Inbox, spool: Store, shard: tuple[int, list[Batch]], advance: Advance
) -> ListedShard:
    """Its files reach the inbox only once they are whole, since a worker given up for lost may write them too."""
    number, batches = shard
    folder = spool.local_scratch()
    name = layout.shard_name(batches[0].split, number)
    try:
        with shard_writer(layout.kind, layout.shard(folder, name, Position()), Position()) as writer:
            for batch in spool.overlapped(load, batches):
                _append(writer, batch)
                advance(ids_bytes(batch))
            entry = writer.finish(layout.tokenizer_name)
        inbox.put(folder, files_of(entry))
    finally:
        folder.clear()
    return entry


def files_of(entry: ListedShard) -> list[str]:
    """Return the names of a shard's files."""
    return [entry.path, *(companion.path for companion in entry.companions)]


def _append(writer: ShardWriter, batch: Batch) -> None:
    columns = batch.columns
    writer.append(columns["ids"], columns.get("mask"), columns.get("ends_row"))


def full_shards(manifest: TokenManifest, split: str) -> list[ListedShard]:
    """Return the shards of a split that no further document would go into."""
    listed = manifest.splits[split].files
    is_full = listed and manifest.shard_tokens and listed[-1].num_tokens >= manifest.shard_tokens
    return listed if is_full and not FORMATS[manifest.format].avoids_small_last_shard else listed[:-1]


def _copy_documents(kind: BinFormat, shard: Shard, writer: ShardWriter) -> None:
    row_ends = kind.open_row_ends(shard)[:] if shard.num_rows else np.empty(0, np.int64)
    start = 0
    for documents in read_documents(kind, shard, range(shard.num_documents)):
        stop = start + len(documents.values)
        mask = Ragged(kind.read_mask(shard, start, stop), documents.offsets) if shard.has_mask else None
        writer.append(documents, mask, np.isin(start + documents.offsets[1:], row_ends) if shard.num_rows else None)
        start = stop
