"""Write one shard of any format, on a local disk."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import IO, Self

import msgspec
import xxhash

from ..kernels.ragged import Ragged
from ..storage.folder import CHUNK_BYTES
from ..storage.manifests import ListedFile, ListedShard
from ..storage.syncing import start_sync
from .bin import INDEX_DTYPE, BinFormat, Shard

SYNC_STEP_BYTES = 1 << 25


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
        self._ids_digest = xxhash.xxh3_64()
        self._index_digest = xxhash.xxh3_64()
        self._hasher = ThreadPoolExecutor(1)
        self._hashing: Future[None] | None = None
        self._ids = self._open(shard.name, self._header_bytes + shard.num_tokens * shard.dtype.itemsize)
        self._index = self._open(shard.index_name, shard.num_documents * INDEX_DTYPE.itemsize)
        self._ids.seek(self._header_bytes)
        while chunk := self._ids.read(CHUNK_BYTES):
            self._ids_digest.update(chunk)
            self._hash(chunk)
        while chunk := self._index.read(CHUNK_BYTES):
            self._index_digest.update(chunk)
        self._synced_bytes = 0

    def _open(self, name: str, size: int) -> IO[bytes]:
        path = self._shard.folder.path / name
        path.parent.mkdir(exist_ok=True)
        path.touch()
        file = path.open("r+b")
        file.truncate(size)
        return file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._hasher.shutdown()
        with self._ids, self._index:
            pass

    def append(self, documents: Ragged) -> None:
        ids = documents.values.data
        ends = (documents.offsets[1:] + self._shard.num_tokens).astype(INDEX_DTYPE).data
        self._hash(ids)
        self._ids.write(ids)
        self._ids_digest.update(ids)
        self._index.write(ends)
        self._index_digest.update(ends)
        self._shard = replace(
            self._shard,
            num_tokens=self._shard.num_tokens + len(documents.values),
            num_documents=self._shard.num_documents + len(documents),
        )
        if self._ids.tell() > self._synced_bytes + SYNC_STEP_BYTES:
            start_sync(self._ids, self._synced_bytes)
            self._synced_bytes = self._ids.tell()

    def _hash(self, data: bytes | memoryview) -> None:
        if self._header_bytes:  # the header comes first and is known last, so `finish` reads the file again
            return
        if self._hashing:
            self._hashing.result()
        self._hashing = self._hasher.submit(self._sha256.update, data)

    def position(self) -> Position:
        """Once this returns, the files hold that much even if the process is killed."""
        self._ids.flush()
        self._index.flush()
        digest = self._ids_digest.hexdigest() + self._index_digest.hexdigest()
        return Position(self._shard.num_tokens, self._shard.num_documents, digest)

    def finish(self, tokenizer_name: str) -> ListedShard:
        """Write the header and the companions. Returns the shard's entry in meta.json."""
        shard = self._shard
        self._ids.seek(0)
        self._ids.write(self._kind.header(shard.dtype, shard.num_tokens))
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
