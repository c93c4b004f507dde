"""Write one split's documents as shards of any format."""

import hashlib
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from ..kernels.ragged import Ragged
from ..storage.files import sha256_of
from .bare import INDEX_DTYPE, BinFormat, Shard, chunks_of


class _ShardWriter:
    def __init__(self, path: Path, kind: BinFormat, dtype: np.dtype[Any]) -> None:
        self.path, self._kind, self._dtype = path, kind, dtype
        self.num_tokens = self.num_documents = 0
        self._header_bytes = len(kind.header(dtype, 0))
        self._digest = hashlib.sha256()
        self._ends_path = path.with_name(f"{path.name}.ends")
        path.parent.mkdir(exist_ok=True)
        self._ids, self._ends = path.open("w+b"), self._ends_path.open("w+b")
        self._ids.seek(self._header_bytes)

    def write(self, ids: np.ndarray, ends: np.ndarray) -> None:
        """`ends` counts from the first of `ids`."""
        self._ends.write((ends + self.num_tokens).astype(INDEX_DTYPE).data)
        self.num_documents += len(ends)
        self._ids.write(ids.data)
        self.num_tokens += len(ids)
        if not self._header_bytes:  # a header comes first in the checksum, but is known last
            self._digest.update(ids.data)

    def absorb(self, other: "_ShardWriter") -> None:
        other.close()
        for chunk in chunks_of(other.num_documents):
            ends = np.fromfile(other._ends_path, "<i8", chunk.stop - chunk.start, offset=8 * chunk.start)
            self.write(np.empty(0, self._dtype), ends)
        for chunk in chunks_of(other.num_tokens):
            offset = self._header_bytes + chunk.start * self._dtype.itemsize
            self.write(np.fromfile(other.path, self._dtype, chunk.stop - chunk.start, offset=offset), np.empty(0))
        other.path.unlink()
        other._ends_path.unlink()

    def close(self) -> None:
        try:
            self._ids.close()
        finally:
            self._ends.close()

    def finish(self, folder: Path, tokenizer_name: str) -> dict[str, Any]:
        """Returns the shard's entry in meta.json."""
        self._ids.seek(0)
        self._ids.write(self._kind.header(self._dtype, self.num_tokens))
        self.close()
        shard = Shard(self.path, self._dtype, self.num_tokens, self.num_documents)
        self._kind.write_companions(shard, self._ends_path, tokenizer_name)
        return {
            "path": self.path.relative_to(folder).as_posix(),
            "num_tokens": self.num_tokens,
            "num_documents": self.num_documents,
            "sha256": sha256_of(self.path) if self._header_bytes else self._digest.hexdigest(),
            "companions": [listed(path, folder) for path in self._kind.companions(self.path)],
        }


def listed(path: Path, folder: Path) -> dict[str, str]:
    return {"path": path.relative_to(folder).as_posix(), "sha256": sha256_of(path)}


class SplitWriter:
    """A shard ends with the document that brings it to `shard_tokens`. An empty split has no files."""

    def __init__(
        self,
        folder: Path,
        split: str,
        kind: BinFormat,
        dtype: np.dtype[Any],
        shard_tokens: int | None,
        tokenizer_name: str,
    ) -> None:
        self._folder, self._split, self._kind, self._dtype = folder, split, kind, dtype
        self._tokenizer_name = tokenizer_name
        self._shard_tokens = shard_tokens or kind.max_shard_tokens
        self._files: list[dict[str, Any]] = []
        self._open: list[_ShardWriter] = []  # the current shard, and the one before while it may yet take it in

    def __enter__(self) -> "SplitWriter":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        for shard in self._open:
            shard.close()

    def write(self, documents: Ragged) -> None:
        start = 0
        while start < len(documents):
            shard, stop = self._shard_with_room(), len(documents)
            if self._shard_tokens:
                full_at = int(documents.offsets[start]) + self._shard_tokens - shard.num_tokens
                stop = min(int(documents.offsets.searchsorted(full_at)), stop)
            rows = documents.rows(start, stop)
            shard.write(rows.values, rows.offsets[1:])
            start = stop

    def finish(self) -> dict[str, Any]:
        """Returns the split's entry in meta.json."""
        if len(self._open) == 2 and self._open[1].num_tokens < (self._shard_tokens or 0) // 2:
            self._open[0].absorb(self._open.pop())
        self._finish_shards(keep=0)
        totals = {key: sum(file[key] for file in self._files) for key in ("num_tokens", "num_documents")}
        return totals | {"files": self._files}

    def _shard_with_room(self) -> _ShardWriter:
        if not self._open or (self._shard_tokens and self._open[-1].num_tokens >= self._shard_tokens):
            self._finish_shards(keep=int(self._kind.avoids_small_last_shard))
            number = len(self._files) + len(self._open) if self._shard_tokens else None
            self._open.append(
                _ShardWriter(self._folder / self._kind.shard_name(self._split, number), self._kind, self._dtype)
            )
        return self._open[-1]

    def _finish_shards(self, keep: int) -> None:
        while len(self._open) > keep:
            self._files.append(self._open[0].finish(self._folder, self._tokenizer_name))
            del self._open[0]
