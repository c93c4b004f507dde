"""The arithmetic of shards holds for more tokens than a test can write."""

import contextlib

import numpy as np
import pytest

from tokenmill.corpus.batch import Batch
from tokenmill.encoding.shards import cut_into_shards
from tokenmill.encoding.spill import Spilled
from tokenmill.formats.shard import Shard
from tokenmill.formats.trainers import in_metric
from tokenmill.formats.writing import Position, ShardWriter
from tokenmill.kernels.ragged import Ragged
from tokenmill.storage.store import Store


def test_shards_are_planned_past_2_to_the_32():
    batch = Batch({"ids": Spilled(None, "", np.dtype("<u2"), np.arange(5), np.full(5, 2**31 + 2))})
    placed = cut_into_shards([batch], 2**32 + 5, {})
    assert [(number, len(documents)) for number, documents in placed] == [(0, 3), (1, 2)]


def test_the_writer_counts_past_2_to_the_32(tmp_path):
    class Huge:
        """Says that it has 2^32 ids, and writes none."""

        data = memoryview(b"")

        def __len__(self):
            return 2**32

        def astype(self, dtype, copy):
            return self

    batches = [Ragged(np.zeros(3, np.uint16), np.array([0, size])) for size in (2**32, 3)]
    object.__setattr__(batches[0], "values", Huge())
    shard = Shard(Store(tmp_path), "a.bin", np.dtype("<u2"), 0, 0)
    with contextlib.closing(ShardWriter(shard, Position(None))) as writer:
        for batch in batches:
            writer.append(batch)
        assert writer.finish("").num_tokens == np.fromfile(tmp_path / "a.bin.index", "<u8")[1] == 2**32 + 3


@pytest.mark.parametrize(("count", "text"), [(7, "7.00 T"), (999, "999 T"), (12_345, "12.3 kT"), (10**9, "1.00 GT")])
def test_token_counts_in_metric(count, text):
    assert in_metric(count) == text
