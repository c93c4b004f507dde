"""`megatron`: bare ids in `.bin`, and an `.idx` with one sequence for each document.

After its header, `.idx` holds int32 lengths in tokens, int64 offsets in bytes, and each document's first
sequence as int64, closed by their number.
"""

import struct
from pathlib import Path
from typing import ClassVar

import numpy as np

from .bare import BinFormat, DamagedFileError, Ends, Shard, chunks_of, require_size, require_start

DTYPE_CODES = {"uint16": 8, "int32": 4}


class MegatronFormat(BinFormat):
    name = "megatron"
    capacity: ClassVar = {"uint16": 65499, "int32": 2**31}  # Megatron's own rule

    def companions(self, path: Path) -> list[Path]:
        return [path.with_suffix(".idx")]

    def write_companions(self, shard: Shard, ends: Path, tokenizer_name: str) -> None:
        def bounds(documents: slice) -> np.ndarray:
            """The start of each of these documents, and the end of the last."""
            first = max(documents.start - 1, 0)
            stored = np.fromfile(ends, "<i8", documents.stop - first, offset=8 * first)
            return stored if documents.start else np.concatenate(([0], stored))

        with self.companions(shard.path)[0].open("wb") as index:
            index.write(_header(shard))
            for chunk in chunks_of(shard.num_documents):
                index.write(np.diff(bounds(chunk)).astype("<i4").data)
            for chunk in chunks_of(shard.num_documents):
                index.write((bounds(chunk)[:-1] * shard.dtype.itemsize).astype("<i8").data)
            for chunk in chunks_of(shard.num_documents + 1):
                index.write(np.arange(chunk.start, chunk.stop, dtype="<i8").data)
        ends.unlink()

    def check_companions(self, shard: Shard) -> None:
        index = self.companions(shard.path)[0]
        require_size(index, len(_header(shard)) + 20 * shard.num_documents + 8)
        require_start(index, _header(shard))

    def open_ends(self, shard: Shard) -> Ends:
        return _Index(self.companions(shard.path)[0], shard)


def _header(shard: Shard) -> bytes:
    count = shard.num_documents
    return b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, DTYPE_CODES[shard.dtype.name], count, count + 1)


class _Index:
    def __init__(self, path: Path, shard: Shard) -> None:
        start, count = len(_header(shard)), shard.num_documents
        self._path, self._itemsize = path, shard.dtype.itemsize
        stored = np.memmap(path, np.uint8, "r", start)
        self._lengths = stored[: 4 * count].view("<i4")
        self._offsets, self._first_sequences = np.split(stored[4 * count :].view("<i8"), [count])

    def __getitem__(self, documents: slice, /) -> np.ndarray:
        """The index says everything twice, so this also checks that it agrees with itself."""
        start, stop, _ = documents.indices(len(self._lengths))
        ends = self._offsets[start:stop] + self._lengths[start:stop].astype(np.int64) * self._itemsize
        following = self._offsets[start + 1 : stop + 1]
        in_order = np.array_equal(self._first_sequences[start : stop + 1], np.arange(start, stop + 1))
        if self._offsets[0] or not in_order or not np.array_equal(ends[: len(following)], following):
            raise DamagedFileError(self._path, "has lengths, offsets and document numbers that disagree")
        return np.asarray(ends // self._itemsize)
