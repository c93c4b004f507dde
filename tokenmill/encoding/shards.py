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

import msgspec
import numpy as np

from ..corpus.batch import Batch
from ..corpus.chunks import LineCounter
from ..errors import TokenmillError
from ..executors.base import Advance, Executor
from ..formats import FORMATS, shard_name, shard_of
from ..formats.trainers import ParquetShard
from ..formats.writing import GrowingFile, Position, ShardWriter
from ..storage.job import CHECKPOINT_FILE, Job
from ..storage.manifests import SPLITS, ListedFile, ListedShard, ListedSplit, TokenManifest
from ..storage.network import thread_map
from ..storage.publishing import Inbox
from ..storage.store import OVERLAPPED_CALLS, Store
from ..storage.work import read_sealed, write_sealed
from .origin_writer import FileTable, OriginWriter
from .select import Selected
from .spill import Spilled, ids_bytes, load

logger = logging.getLogger(__name__)
Placed = tuple[int, Batch]  # a shard's number, and documents for it
JOURNAL_FILE = "shards.jsonl"  # a line for each finished shard, so that a checkpoint's cost does not grow with them
# A checkpoint takes milliseconds, and on many cores so does a chunk. Past its first chunks, a job makes few.
ALWAYS_NOTED_CHUNKS = 32
CHECKPOINT_SECONDS = 0.5
MAX_SENDING = 3  # finished shards on their way to a bucket; the writer waits with the next


class Checkpoint(msgspec.Struct):
    """A checkpoint says how far a run has come. The steps before the writer keep `selected` and `lines` up to date."""

    chunks: int = 0  # that are wholly written
    selected: dict[str, Selected] = {}  # by source
    lines: LineCounter = msgspec.field(default_factory=LineCounter)
    open_shards: dict[str, Position] = {}  # by split
    files: dict[str, tuple[int, str]] = {}  # the size and the digest of the journal and of the origins, by name


class Writer:
    """A writer stands at the end of the staged output. `open_writer` makes one.

    The documents follow those of the `earlier` output in the job's folder, whose full shards stay as they are. For a
    new output, that is the spec. `tokenizer_name` is for a format that says where the tokenizer can be loaded from.
    """

    def __init__(self, job: Job, key: str, earlier: TokenManifest, tokenizer_name: str, state: Checkpoint) -> None:
        self.state = state
        self._next_checkpoint = 0.0
        self._job = job
        self._key = key
        self._spec = earlier
        self._kind = FORMATS[earlier.format]
        self._tokenizer_name = tokenizer_name
        self._inbox = job.inbox  # now, since asking for it begins the run's turn in a bucket
        self._files: dict[str, GrowingFile] = {}
        self._journal = self.open_file(JOURNAL_FILE)
        self._origins = OriginWriter(job.staging, self.open_file)
        self._open: dict[str, ShardWriter] = {}  # each split's last shard
        self._kept = {split: full_shards(earlier, split) for split in SPLITS}
        self._finished = {split: list(kept) for split, kept in self._kept.items()}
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
            split: (len(listed), self._open[split].entry.num_tokens if split in self._open else 0)
            for split, listed in self._finished.items()
        }
        placed = cut_into_shards(batches, self._spec.shard_tokens, ends)
        if on_workers:
            self._write_on_workers(placed, executor)
        else:
            self._write_here(placed)

    def checkpoint(self) -> None:
        """Note that one more chunk is written. All of its batches, and none of the next, must have reached `write`."""
        self.state.chunks += 1
        if self.state.chunks > ALWAYS_NOTED_CHUNKS and time.monotonic() < self._next_checkpoint:
            return
        write_sealed(self._job.staging, CHECKPOINT_FILE, self._position(), self._key)
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
        self._resumable = {split: len(self._finished[split]) for split in self._open}
        self._send()

    def finish(self, table: FileTable) -> tuple[dict[str, ListedSplit], dict[str, int]]:
        """Finish the last shards and the origins. Return the splits, and how many documents each source has added.

        It is an error if the shards lack a document that they were given.
        """
        for split in list(self._open):
            self._finish_shard(split)
        self._wait_for_uploads()  # what is unsent goes with the manifest
        documents = self._origins.finish(table, self._job.folder, self._spec)
        splits = {}
        for split, kept in self._kept.items():
            splits[split] = ListedSplit.of(kept + self._join_small_last_shard(self._finished[split][len(kept) :]))
            given = self._spec.splits[split].num_documents + int(documents[split].sum())
            if (held := splits[split].num_documents) != given:
                raise TokenmillError(
                    f"The {split} shards hold {held:,} of the {given:,} documents that were written to them, so "
                    "nothing is published. Run again, and keep other programs out of the output and work folders."
                )
        return splits, dict(zip(table.sources, (documents["train"] + documents["val"]).tolist(), strict=True))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for close in [each.close for opened in (self._open, self._files) for each in opened.values()]:
                stack.callback(close)
            stack.callback(self._uploader.shutdown, cancel_futures=True)

    def reopen(self) -> None:
        """Copy each last shard of the earlier output that is not full, so that the new documents can follow in it."""
        for split, kept in self._kept.items():
            for entry in self._spec.splits[split].files[len(kept) :]:
                self._start_shard(split).append_shard(shard_of(self._spec, self._job.folder, entry))

    def resume(self) -> bool:
        """Take up the files of a stopped run, and return whether they hold what its checkpoint says."""
        for name in self.state.files.keys() - self._files.keys():
            self.open_file(name)
        if self._position().files != self.state.files:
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
        for split, position in self.state.open_shards.items():
            self._start_shard(split, position)
            self._resumable[split] = len(self._finished[split])
        return self._position().open_shards == self.state.open_shards

    def open_file(self, name: str) -> GrowingFile:
        """Open a staged file that grows with the shards, and that a checkpoint covers too."""
        if name not in self._files:
            self._files[name] = GrowingFile(self._job.staging.path / name, self.state.files.get(name, (0, ""))[0])
        return self._files[name]

    def _position(self) -> Checkpoint:
        open_shards = {split: writer.position() for split, writer in self._open.items()}
        files = {name: (file.size, file.flush()) for name, file in self._files.items()}
        return msgspec.structs.replace(self.state, open_shards=open_shards, files=files)

    def _write_here(self, placed: Iterable[Placed]) -> None:
        for number, batch in placed:
            if batch.split in self._open and number > len(self._finished[batch.split]):
                self._finish_shard(batch.split)
                self._send()
            _append(self._open.get(batch.split) or self._start_shard(batch.split), batch)

    def _start_shard(self, split: str, position: Position | None = None) -> ShardWriter:
        position = position or _start_of(self._spec, split, len(self._finished[split]))
        self._open[split] = _shard_writer(self._spec, self._job.staging, position)
        return self._open[split]

    def _finish_shard(self, split: str) -> None:
        with contextlib.closing(self._open.pop(split)) as writer:
            entry = writer.finish(self._tokenizer_name)
        self._journal.append(memoryview(msgspec.json.encode((split, entry)) + b"\n"))
        self._unsent[split, len(self._finished[split])] = list(writer.files)
        self._finished[split].append(entry)

    def _send(self) -> None:
        """Hand the finished shards to the inbox in the background, but for those that may be appended to again."""
        for split, number in list(self._unsent):
            is_last = number == len(self._finished[split]) - 1
            may_be_joined = is_last and self._kind.avoids_small_last_shard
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
        if not self._spec.shard_tokens or self.state.chunks or self._open:
            return False
        if self._job.folder.is_remote:
            return not self._kind.avoids_small_last_shard
        return executor.is_local or not self._job.scratch.is_remote  # or else they may not see the output folder

    def _write_on_workers(self, placed: Iterable[Placed], executor: Executor) -> None:
        spool = self._job.work if self._job.work.is_remote else self._job.scratch
        spec = msgspec.structs.replace(self._spec, splits={}, inputs={})  # workers get a copy
        task = functools.partial(_write_whole_shard, spec, self._tokenizer_name, self._inbox, spool)
        with executor.progress("Writing") as progress:
            for (_, batches), entry in executor.map(task, _whole_shards(placed), progress, lead=2):
                self._finished[batches[0].split].append(entry)

    def _join_small_last_shard(self, shards: list[ListedShard]) -> list[ListedShard]:
        """Where the format asks for it, a last shard under half the size goes on the end of the one before."""
        is_small = len(shards) > 1 and shards[-1].num_tokens < (self._spec.shard_tokens or 0) // 2
        if not (is_small and self._kind.avoids_small_last_shard):
            return shards
        *others, before, last = shards
        with contextlib.closing(_shard_writer(self._spec, self._job.staging, Position(before))) as writer:
            writer.append_shard(shard_of(self._spec, self._job.staging, last))
            return [*others, writer.finish(self._tokenizer_name)]


@contextlib.contextmanager
def open_writer(job: Job, key: str, earlier: TokenManifest, tokenizer_name: str) -> Iterator[Writer]:
    """Go on from what a stopped run with the same key had staged, or else start afresh."""
    if stored := read_sealed(job.staging, CHECKPOINT_FILE, Checkpoint, key):
        with contextlib.closing(Writer(job, key, earlier, tokenizer_name, stored)) as writer:
            if writer.resume():
                logger.info("Resuming: %s chunk(s) are already written.", f"{stored.chunks:,}")
                yield writer
                return
    if job.staging.exists(CHECKPOINT_FILE):
        logger.info("Discarding unfinished work that is damaged, or from other inputs or arguments.")
    job.clear_staging()
    with contextlib.closing(Writer(job, key, earlier, tokenizer_name, Checkpoint())) as writer:
        writer.reopen()
        yield writer


def _start_of(spec: TokenManifest, split: str, number: int) -> Position:
    return Position(ListedShard(path=shard_name(spec, split, number), num_tokens=0, num_documents=0))


def _shard_writer(spec: TokenManifest, folder: Store, start: Position) -> ShardWriter:
    shard = shard_of(spec, folder, start.entry)
    if isinstance(shard, ParquetShard):
        from ..formats.parquet_writing import ParquetShardWriter  # pyarrow is slow to import

        return ParquetShardWriter(shard, start)
    return ShardWriter(shard, start)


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
    spec: TokenManifest,
    tokenizer_name: str,
    inbox: Inbox,
    spool: Store,
    shard: tuple[int, list[Batch]],
    advance: Advance,
) -> ListedShard:
    """Its files reach the inbox only once they are whole, since a worker given up for lost may write them too."""
    number, batches = shard
    folder = spool.local_scratch()
    start = _start_of(spec, batches[0].split, number)
    try:
        with contextlib.closing(_shard_writer(spec, folder, start)) as writer:
            for batch in spool.overlapped(load, batches):
                _append(writer, batch)
                advance(ids_bytes(batch))
            entry = writer.finish(tokenizer_name)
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
