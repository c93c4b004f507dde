"""Write one shard of any format, on a local disk."""

import contextlib
import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

import msgspec

from ..kernels.ragged import Ragged
from ..storage.appending import GrowingFile
from ..storage.manifests import ListedFile, ListedShard
from .bin import INDEX_DTYPE, BinFormat, Shard


class Position(msgspec.Struct, frozen=True):
    """How far a shard has been written."""

    num_tokens: int = 0
    num_documents: int = 0
    digest: str = ""  # of the ids and the index up to there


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
        self._ids = GrowingFile(
            shard.folder.path / shard.name,
            shard.num_tokens * shard.dtype.itemsize,
            header_bytes=self._header_bytes,
            on_data=self._hash,
        )
        self._index = GrowingFile(shard.folder.path / shard.index_name, shard.num_documents * INDEX_DTYPE.itemsize)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._hasher.shutdown()
        with contextlib.closing(self._index):
            self._ids.close()

    def append(self, documents: Ragged) -> None:
        self._ids.append(documents.values.data)
        self._index.append((documents.offsets[1:] + self._shard.num_tokens).astype(INDEX_DTYPE).data)
        self._shard = replace(
            self._shard,
            num_tokens=self._shard.num_tokens + len(documents.values),
            num_documents=self._shard.num_documents + len(documents),
        )

    def _hash(self, data: memoryview) -> None:
        if self._header_bytes:  # the header comes first and is known last, so `finish` reads the file again
            return
        if self._hashing:
            self._hashing.result()
        self._hashing = self._hasher.submit(self._sha256.update, data)

    def position(self) -> Position:
        """Once this returns, the files hold that much even if the process is killed."""
        digest = self._ids.digest() + self._index.digest()
        return Position(self._shard.num_tokens, self._shard.num_documents, digest)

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
            sha256=shard.folder.sha256(shard.name) if self._header_bytes else self._sha256.hexdigest(),
            companions=[ListedFile(name, shard.folder.sha256(name)) for name in self._kind.companions(shard)],
        )
