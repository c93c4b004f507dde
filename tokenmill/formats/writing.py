"""Write one shard of any format, on a local disk."""

import contextlib
import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

import msgspec
import numpy as np

from ..kernels.ragged import Array, Ragged
from ..storage.appending import GrowingFile
from ..storage.manifests import ListedFile, ListedShard
from .bin import INDEX_DTYPE, BinFormat, Shard


class Position(msgspec.Struct, frozen=True):
    """How far a shard has been written."""

    num_tokens: int = 0
    num_documents: int = 0
    digest: str = ""  # of all its files up to there
    num_rows: int | None = None


class ShardWriter:
    """Appends documents to a shard, after those that `shard` says it has. Anything past those is cut off.

    Use it as a context manager. A second thread takes the checksum while the caller makes the next batch.
    """

    def __init__(self, kind: BinFormat, shard: Shard) -> None:
        self._kind = kind
        self._shard = shard
        self._header_bytes = len(kind.header(shard.dtype, 0))
        self._sha256 = hashlib.sha256()
        self._hasher = ThreadPoolExecutor(1)
        self._hashing: Future[None] | None = None
        folder = shard.folder.path
        self._is_hashed_as_written = not self._header_bytes and kind.ids_name(shard) == shard.name
        self._ids = GrowingFile(
            folder / kind.ids_name(shard),
            shard.num_tokens * shard.dtype.itemsize,
            header_bytes=self._header_bytes,
            on_data=self._hash,
        )
        self._index = GrowingFile(folder / shard.index_name, shard.num_documents * INDEX_DTYPE.itemsize)
        self._mask = GrowingFile(folder / kind.mask_name(shard), shard.num_tokens) if shard.has_mask else None
        self._rows = None
        if shard.num_rows is not None:
            self._rows = GrowingFile(folder / shard.rows_name, shard.num_rows * INDEX_DTYPE.itemsize)
        self._files = [file for file in (self._ids, self._index, self._mask, self._rows) if file]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._hasher.shutdown()
        with contextlib.ExitStack() as stack:
            for file in self._files:
                stack.callback(file.close)

    def append(self, documents: Ragged, mask: Ragged | None = None, ends_row: Array | None = None) -> None:
        """`mask` has a byte for each id, and `ends_row` says of each document whether it is its row's last."""
        ends = (documents.offsets[1:] + self._shard.num_tokens).astype(INDEX_DTYPE)
        self._ids.append(documents.values.data)
        self._index.append(ends.data)
        if self._mask:
            assert mask is not None
            self._mask.append(mask.values.data)
        if self._rows:
            assert ends_row is not None
            self._rows.append(ends[np.flatnonzero(ends_row)].data)
        self._shard = replace(
            self._shard,
            num_tokens=self._shard.num_tokens + len(documents.values),
            num_documents=self._shard.num_documents + len(documents),
            num_rows=self._rows.size // INDEX_DTYPE.itemsize if self._rows else None,
        )

    def _hash(self, data: memoryview) -> None:
        if not self._is_hashed_as_written:  # a header is known last, so `finish` reads the file again
            return
        if self._hashing:
            self._hashing.result()
        self._hashing = self._hasher.submit(self._sha256.update, data)

    def position(self) -> Position:
        """Once this returns, the files hold that much even if the process is killed."""
        digest = "".join(file.digest() for file in self._files)
        return Position(self._shard.num_tokens, self._shard.num_documents, digest, self._shard.num_rows)

    def finish(self, tokenizer_name: str) -> ListedShard:
        """Write the header and the companions. Returns the shard's entry in meta.json."""
        shard = self._shard
        self._ids.write_header(self._kind.header(shard.dtype, shard.num_tokens))
        self.position()
        self._hasher.shutdown()
        self._kind.write_companions(shard, tokenizer_name)
        return ListedShard(
            path=shard.name,
            num_tokens=shard.num_tokens,
            num_documents=shard.num_documents,
            num_rows=shard.num_rows,
            sha256=self._sha256.hexdigest() if self._is_hashed_as_written else shard.folder.sha256(shard.name),
            companions=[ListedFile(name, shard.folder.sha256(name)) for name in self._kind.companions(shard)],
        )
