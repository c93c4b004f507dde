"""Write one shard of any format on a local disk, in files that a later run can take up where a checkpoint says."""

import contextlib
import hashlib
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from ..kernels.ragged import Array, Ragged
from ..storage.manifests import ListedFile, ListedShard
from ..storage.store import READ_BYTES
from .shard import INDEX_DTYPE, Columns, Shard

SYNC_STEP_BYTES = 1 << 25
MAX_PENDING = 16  # pieces that wait to be hashed or written


class GrowingFile:
    """A growing file is appended to, and keeps a digest of all that follows its header.

    Of the large file of ids, one thread takes the digest and another writes, while the caller makes the next batch.
    """

    def __init__(self, path: Path, size: int, header_bytes: int = 0, *, is_large: bool = False) -> None:
        """Anything past `size` bytes after the header is cut off. Of a large file with none, the digest is SHA-256."""
        path.parent.mkdir(exist_ok=True)
        path.touch()
        self.size = 0
        self._file = path.open("r+b")
        self._digest: Any = hashlib.sha256() if is_large and not header_bytes else xxhash.xxh3_64()
        self._threads = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)] if is_large else []
        self._pending: deque[Future[None]] = deque()
        self._synced_bytes = 0
        self._file.truncate(header_bytes + size)
        self._file.seek(header_bytes)
        while chunk := self._file.read(READ_BYTES):
            self.size += len(chunk)
            self._digest.update(chunk)

    def append(self, data: memoryview) -> None:
        self.size += data.nbytes
        calls = (self._digest.update, self._write)
        if self._threads:
            self._pending.extend(thread.submit(call, data) for thread, call in zip(self._threads, calls, strict=True))
            self._wait(until_left=MAX_PENDING)
        else:
            for call in calls:
                call(data)

    def _write(self, data: memoryview) -> None:
        self._file.write(data)
        if self._file.tell() > self._synced_bytes + SYNC_STEP_BYTES and hasattr(os, "posix_fadvise"):
            # This has the system begin to write the bytes out, so that the last fsync has little to wait for.
            os.posix_fadvise(self._file.fileno(), self._synced_bytes, 0, os.POSIX_FADV_DONTNEED)
            self._synced_bytes = self._file.tell()

    def _wait(self, until_left: int = 0) -> None:
        while len(self._pending) > until_left:
            self._pending.popleft().result()

    def flush(self) -> str:
        """Return the digest, once the file holds that much even if the process is killed."""
        self._wait()
        self._file.flush()
        return self._digest.hexdigest()

    def write_header(self, header: bytes) -> None:
        """Write the header. Call this after the last append, since it holds the token count."""
        self._wait()
        self._file.seek(0)
        self._file.write(header)
        self._file.flush()

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()
        self._file.close()


class Position(msgspec.Struct):
    """A position says how far a shard has been written."""

    entry: ListedShard  # with its name and its counts
    files: dict[str, tuple[int, str]] = {}  # the size and the digest of each file that it grows in
    waiting: tuple[bytes, ...] = ()  # of Parquet: the ids, mask, ends and row ends that no row group holds yet


class ShardWriter:
    """This writer appends documents to a shard, after those that `shard` says it has. Any others are cut off."""

    def __init__(self, shard: Shard, start: Position) -> None:
        self._shard = shard
        # A header is known last, so `finish` must read a file that has one again.
        self._header_bytes = len(shard.header())
        self.files: dict[str, GrowingFile] = {}  # by name, whether they are published or not
        for name, size in self._sizes(start).items():
            header_bytes = self._header_bytes if name == shard.name else 0
            self.files[name] = GrowingFile(shard.folder.path / name, size, header_bytes, is_large=name == shard.name)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for file in self.files.values():
                stack.callback(file.close)

    def _sizes(self, start: Position) -> dict[str, int]:
        """Return the size that each growing file has at the start, by its name."""
        shard = self._shard
        sizes = {shard.name: shard.num_tokens * shard.dtype.itemsize}
        sizes[shard.index_name] = shard.num_documents * INDEX_DTYPE.itemsize
        if shard.has_mask:
            sizes[shard.mask_name] = shard.num_tokens
        if shard.num_rows is not None:
            sizes[shard.rows_name] = shard.num_rows * INDEX_DTYPE.itemsize
        return sizes

    def append(self, documents: Ragged, mask: Ragged | None = None, ends_row: Array | None = None) -> None:
        """Append documents. `mask` has a byte for each id, and `ends_row` marks each packed row's last document."""
        shard = self._shard
        ends = (documents.offsets[1:] + shard.num_tokens).astype(INDEX_DTYPE)
        row_ends = ends if ends_row is None else ends[np.flatnonzero(ends_row)]
        self._shard = replace(
            shard,
            num_tokens=shard.num_tokens + len(documents.values),
            num_documents=shard.num_documents + len(documents),
            num_rows=None if shard.num_rows is None else shard.num_rows + len(row_ends),
        )
        ids = documents.values.astype(shard.dtype, copy=False)
        self._write(Columns(ids, np.empty(0, np.uint8) if mask is None else mask.values, ends, row_ends))

    def append_shard(self, other: Shard) -> None:
        """Append all documents of another shard with the same settings."""
        row_ends = other.open().row_ends[:] if other.num_rows else None
        start = 0
        for ids, mask in other.documents():
            self.append(ids, mask, None if row_ends is None else np.isin(start + ids.offsets[1:], row_ends))
            start += len(ids.values)

    def _write(self, columns: Columns) -> None:
        shard = self._shard
        names = (shard.name, shard.mask_name, shard.index_name, shard.rows_name)
        for name, column in zip(names, columns, strict=True):
            if name in self.files:
                self.files[name].append(column.data)

    @property
    def entry(self) -> ListedShard:
        """This is the shard's entry in meta.json so far, with no checksums."""
        shard = self._shard
        return ListedShard(
            path=shard.name, num_tokens=shard.num_tokens, num_documents=shard.num_documents, num_rows=shard.num_rows
        )

    def position(self) -> Position:
        """Return the position, once the files hold that much even if the process is killed."""
        return Position(self.entry, {name: (file.size, file.flush()) for name, file in self.files.items()})

    def finish(self, tokenizer_name: str) -> ListedShard:
        """Write the header and the companions, and return the shard's entry in meta.json."""
        shard = self._shard
        self.files[shard.name].write_header(shard.header())
        entry = self.position().entry
        shard.write_companions(tokenizer_name)
        entry.sha256 = shard.folder.sha256(shard.name) if self._header_bytes else self.files[shard.name].flush()
        entry.companions = [ListedFile(name, shard.folder.sha256(name)) for name in shard.companions()]
        return entry
