"""These put faults into the package, or watch it, for tests of guards that no input can trip.

With limits.py, this is the only place outside kernels/ that knows the package from inside.
"""

import struct

import numpy as np

from tokenmill.corpus.batch import Batch
from tokenmill.encoding.shards import Writer
from tokenmill.formats.trainers import MegatronShard
from tokenmill.formats.writing import ShardWriter
from tokenmill.kernels.ragged import Ragged, offsets_of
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
