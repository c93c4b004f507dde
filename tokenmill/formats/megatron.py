"""`megatron`: bare ids in `.bin`, and an `.idx` with one sequence for each document.

After its header, `.idx` holds int32 lengths in tokens, int64 offsets in bytes, and each document's first
sequence as int64, closed by their number.
"""

import bisect
import struct
from typing import ClassVar

import numpy as np

from ..storage.store import Store
from .bin import INDEX_DTYPE, BinFormat, DamagedFileError, Ends, Shard, chunks_of, require_layout

DTYPE_CODES = {"uint16": 8, "int32": 4}


class MegatronFormat(BinFormat):
    name = "megatron"
    capacity: ClassVar = {"uint16": 65499, "int32": 2**31}  # Megatron's own rule
    holds_mask = False
    trainer_ignores_rows = True

    def own_companions(self, shard: Shard) -> list[str]:
        return [_index_name(shard)]

    def write_companions(self, shard: Shard, tokenizer_name: str) -> None:
        ends = shard.folder.path / shard.index_name

        def bounds(documents: slice) -> np.ndarray:
            """The start of each of these documents, and the end of the last."""
            first = max(documents.start - 1, 0)
            stored = np.fromfile(ends, INDEX_DTYPE, documents.stop - first, offset=8 * first)
            return stored if documents.start else np.concatenate(([0], stored))

        with (shard.folder.path / _index_name(shard)).open("wb") as index:
            index.write(_header(shard))
            for chunk in chunks_of(shard.num_documents):
                index.write(np.diff(bounds(chunk)).astype("<i4").data)
            for chunk in chunks_of(shard.num_documents):
                index.write((bounds(chunk)[:-1] * shard.dtype.itemsize).astype("<i8").data)
            for chunk in chunks_of(shard.num_documents + 1):
                index.write(np.arange(chunk.start, chunk.stop, dtype="<i8").data)

    def stale_caches(self, folder: Store, shard_name: str) -> list[str]:
        """GPTDataset keeps its indices in PREFIX/cache/, under a key that knows nothing of the files' contents."""
        cache = f"{shard_name.removesuffix(self.extension)}/cache"
        folders = [f"{cache}/{name}" for name in (folder / cache).names() if name.endswith("_indices")]
        return [f"{each}/{name}" for each in folders for name in (folder / each).names()]

    def check_companions(self, shard: Shard) -> None:
        size = len(_header(shard)) + 20 * shard.num_documents + 8
        require_layout(shard.folder, _index_name(shard), size=size, header=_header(shard))

    def open_ends(self, shard: Shard) -> Ends:
        return _Index(shard)


def _index_name(shard: Shard) -> str:
    return f"{shard.name.removesuffix('.bin')}.idx"


def _header(shard: Shard) -> bytes:
    count = shard.num_documents
    return b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, DTYPE_CODES[shard.dtype.name], count, count + 1)


class _Index:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._itemsize = shard.dtype.itemsize
        count = shard.num_documents
        stored = shard.folder.map(_index_name(shard), np.uint8, start=len(_header(shard))).view(np.ndarray)
        self._lengths = stored[: 4 * count].view("<i4")
        self._offsets, self._first_sequences = np.split(stored[4 * count :].view("<i8"), [count])

    def searchsorted(self, token: int, /) -> int:
        """By bisection, since NumPy would first copy an array that is not aligned."""
        later_starts = bisect.bisect_left(self._offsets, token * self._itemsize, lo=1) - 1
        return later_starts + (token > self._shard.num_tokens)

    def __getitem__(self, documents: slice, /) -> np.ndarray:
        """The index says everything twice, so this also checks that it agrees with itself."""
        start, stop, _ = documents.indices(len(self._lengths))
        ends = self._offsets[start:stop] + self._lengths[start:stop].astype(np.int64) * self._itemsize
        following = self._offsets[start + 1 : stop + 1]
        in_order = np.array_equal(self._first_sequences[start : stop + 1], np.arange(start, stop + 1))
        if self._offsets[0] or not in_order or not np.array_equal(ends[: len(following)], following):
            raise DamagedFileError(
                self._shard.folder, _index_name(self._shard), "has lengths, offsets and document numbers that disagree"
            )
        return np.asarray(ends // self._itemsize)
