"""These put faults into the package, or watch it, for tests of guards that no input can trip.

With limits.py, this is the only place outside kernels/ that knows the package from inside.
"""

import pickle
import struct

import numpy as np

from tokenmill.corpus.batch import Batch
from tokenmill.corpus.chunks import Chunk, FileChunk
from tokenmill.encoding.shards import Writer
from tokenmill.executors.base import Executor
from tokenmill.executors.processes import Driver
from tokenmill.formats.trainers import MegatronShard
from tokenmill.formats.writing import ShardWriter
from tokenmill.kernels.ragged import Ragged, offsets_of
from tokenmill.storage.clients import client_for
from tokenmill.storage.downloads import _fetch_pinned
from tokenmill.storage.store import Store
from tokenmill.tokenizer.backend import Backend


class Stopped(Exception):  # noqa: N818
    """A fault has ended the run."""


def stop_before_publishing(monkeypatch):
    def stop(*args):
        raise Stopped

    monkeypatch.setattr("tokenmill.encoding.run.describe_output", stop)


def after_each_checkpoint(monkeypatch, call):
    checkpoint = Writer.checkpoint
    monkeypatch.setattr(Writer, "checkpoint", lambda writer: checkpoint(writer) or call())


def before_each_batch(monkeypatch, call):
    """Call a function with the texts of each batch that is about to be encoded."""
    encode = Backend.encode_documents
    monkeypatch.setattr(
        Backend, "encode_documents", lambda self, texts: [call(texts.to_strings()), encode(self, texts)][1]
    )


def change_ids(monkeypatch, change, *, unnoticed=False):
    """Have the native engine give `change(text, ids)`, which samples miss if it is `unnoticed`."""
    encode = Backend.encode_documents

    def wrong(self, texts):
        ids = encode(self, texts)
        rows = [change(text, ids[row].tolist()) for row, text in enumerate(texts.to_strings())]
        return Ragged(np.array([each for row in rows for each in row], np.uint16), offsets_of(list(map(len, rows))))

    monkeypatch.setattr(Backend, "encode_documents", wrong)
    if unnoticed:
        monkeypatch.setattr("tokenmill.encoding.encoder.cross_check", lambda *args, **more: None)
        monkeypatch.setattr("tokenmill.validation.round_trip.RoundTrip.compare_engines", lambda self: 0)


def lose_documents_in_a_step(monkeypatch):
    take = Batch.take

    def losing(batch, rows):
        return take(batch, rows).slice(0, 100) if rows.dtype == bool and rows.sum() > 100 else take(batch, rows)

    monkeypatch.setattr(Batch, "take", losing)


def lose_documents_in_a_shard(monkeypatch):
    append = ShardWriter.append
    monkeypatch.setattr(ShardWriter, "append", lambda writer, ids, *more: append(writer, ids.rows(1, len(ids))))


def spill_every_chunk(monkeypatch):
    monkeypatch.setattr("tokenmill.executors.processes.Local.shares_memory", False)


def forbid_spilling(monkeypatch):
    monkeypatch.setattr("tokenmill.storage.work.WorkFile.store", None)


def huge_megatron_files(folder):
    """Sparse files whose last document, [7, 8, 9], starts past 2^32 tokens."""
    ends = np.cumsum([2**30] * 5 + [3])
    shard = MegatronShard(Store(folder), "train.bin", np.dtype("<u2"), int(ends[-1]), len(ends))
    with (folder / "train.bin").open("wb") as file:
        file.seek(2 * int(ends[-2]))
        file.write(struct.pack("<3H", 7, 8, 9))
    ends.tofile(folder / "train.bin.index")
    shard.write_companions("")
    return shard


def before_each_chunk(monkeypatch, call):
    """Call a function with the number in its file of each chunk that is about to be read."""

    def read(chunk):
        call(round(chunk.part.start / chunk.size) if chunk.part else 0)
        return Chunk.read(chunk)

    monkeypatch.setattr(FileChunk, "read", read)


def stop_after_chunk(monkeypatch, last=None):
    """Make a run fail after that chunk. Return a list that gets the numbers of those that it reads."""
    started = []

    def note(number):
        if last is not None and number > last:
            raise Stopped
        started.append(number)

    before_each_chunk(monkeypatch, note)
    return started


def watch_workers(monkeypatch):
    """Return a set that gets the name of each worker process that answers."""
    workers, receive = set(), Driver._receive
    monkeypatch.setattr(Driver, "_receive", lambda *args: workers.add(args[1].worker) or receive(*args))
    return workers


def watch_sent_items(monkeypatch):
    """Return a list that gets the size that each item would have on its way to another process."""
    sizes, mapped = [], Executor.map

    def map_and_measure(self, task, items, *more, **options):
        return mapped(self, task, (sizes.append(len(pickle.dumps(item))) or item for item in items), *more, **options)

    monkeypatch.setattr(Executor, "map", map_and_measure)
    return sizes


def pose_as_another_release(monkeypatch):
    """Only this process does, and not the workers that it starts."""
    monkeypatch.setattr("tokenmill.executors.processes.__version__", "0.0.1")


def forget_downloads():
    """Forget what a new process would not know of remote files."""
    _fetch_pinned.cache_clear()
    client_for.cache_clear()
