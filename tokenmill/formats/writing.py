"""Write one shard of any format on a local disk, in files that a later run can take up where a checkpoint says."""

import contextlib
import hashlib
import os
import struct
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import xxhash

from ..cores import usable_cores
from ..kernels.ragged import Array, Ragged
from ..storage.manifests import ListedFile, ListedShard
from ..storage.store import READ_BYTES
from .bin import INDEX_DTYPE, BinFormat, Shard
from .parquet import ParquetFormat

SYNC_STEP_BYTES = 1 << 25
HASHED_BEHIND = 16  # appends that may still be waiting to be hashed
_GROUP_HEAD = struct.Struct("<4q")  # a Parquet row group's tokens, documents and rows, and the size of its footer


class GrowingFile:
    """A growing file is appended to, and keeps a digest of all that follows its header.

    That is a quick one, or a SHA-256, which a second thread takes while the caller makes the next batch.
    """

    def __init__(self, path: Path, size: int, *, header_bytes: int = 0, has_sha256: bool = False) -> None:
        """Anything past `size` bytes after the header is cut off."""
        path.parent.mkdir(exist_ok=True)
        path.touch()
        self.size = 0
        self._file = path.open("r+b")
        self._digest: Any = hashlib.sha256() if has_sha256 else xxhash.xxh3_64()
        self._hasher = ThreadPoolExecutor(1) if has_sha256 else None
        self._hashing: deque[Future[None]] = deque()
        self._synced_bytes = 0
        self._file.truncate(header_bytes + size)
        self._file.seek(header_bytes)
        while chunk := self._file.read(READ_BYTES):
            self._note(memoryview(chunk))
            self._wait_for_hashes(1)

    def append(self, data: memoryview) -> None:
        self._note(data)
        self._file.write(data)
        if self.size > self._synced_bytes + SYNC_STEP_BYTES and hasattr(os, "posix_fadvise"):
            # This has the system begin to write the bytes out, so that the last fsync has little to wait for.
            os.posix_fadvise(self._file.fileno(), self._synced_bytes, 0, os.POSIX_FADV_DONTNEED)
            self._synced_bytes = self.size

    def _note(self, data: memoryview) -> None:
        self.size += data.nbytes
        if self._hasher:
            self._hashing.append(self._hasher.submit(self._digest.update, data))
            self._wait_for_hashes(HASHED_BEHIND)
        else:
            self._digest.update(data)

    def _wait_for_hashes(self, until_left: int) -> None:
        while len(self._hashing) > until_left:
            self._hashing.popleft().result()

    def flush(self) -> str:
        """Return the digest, once the file holds that much even if the process is killed."""
        self._file.flush()
        self._wait_for_hashes(0)
        return self._digest.hexdigest()

    def write_header(self, header: bytes) -> None:
        """Write the header. Call this after the last append, since it holds the token count."""
        self._file.seek(0)
        self._file.write(header)
        self._file.flush()

    def close(self) -> None:
        if self._hasher:
            self._hasher.shutdown()
        self._file.close()


class Position(msgspec.Struct, frozen=True):
    """A position says how far a shard has been written."""

    num_tokens: int = 0
    num_documents: int = 0
    num_rows: int | None = None
    digest: str = ""  # of all its files up to there
    # Of Parquet, the sizes of its two files, and the ids, mask, ends and row ends that no row group holds yet.
    sizes: tuple[int, int] = (0, 0)
    waiting: tuple[bytes, ...] = (b"", b"", b"", b"")


class ShardWriter:
    """This writer appends documents to a shard, after those that `shard` says it has. Anything past those is cut off.

    Use it as a context manager.
    """

    def __init__(self, kind: BinFormat, shard: Shard) -> None:
        self._kind = kind
        self._shard = shard
        self._header_bytes = len(kind.header(shard.dtype, 0))
        self.files: dict[str, GrowingFile] = {}  # by name, whether they are published or not
        for name, size in self._sizes().items():
            path = shard.folder.path / name
            if name == shard.name:
                # A header is known last, so `finish` must read a file that has one again.
                self.files[name] = GrowingFile(
                    path, size, header_bytes=self._header_bytes, has_sha256=not self._header_bytes
                )
            else:
                self.files[name] = GrowingFile(path, size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        with contextlib.ExitStack() as stack:
            for file in self.files.values():
                stack.callback(file.close)

    def _sizes(self) -> dict[str, int]:
        """Return the size that each growing file has at the start, by its name."""
        shard = self._shard
        sizes = {shard.name: shard.num_tokens * shard.dtype.itemsize}
        sizes[shard.index_name] = shard.num_documents * INDEX_DTYPE.itemsize
        if shard.has_mask:
            sizes[self._kind.mask_name(shard)] = shard.num_tokens
        if shard.num_rows is not None:
            sizes[shard.rows_name] = shard.num_rows * INDEX_DTYPE.itemsize
        return sizes

    def append(self, documents: Ragged, mask: Ragged | None = None, ends_row: Array | None = None) -> None:
        """`mask` has a byte for each id, and `ends_row` says of each document whether it is its row's last."""
        shard = self._shard
        ends = (documents.offsets[1:] + shard.num_tokens).astype(INDEX_DTYPE)
        row_ends = ends if ends_row is None else ends[np.flatnonzero(ends_row)]
        self._shard = replace(
            shard,
            num_tokens=shard.num_tokens + len(documents.values),
            num_documents=shard.num_documents + len(documents),
            num_rows=None if shard.num_rows is None else shard.num_rows + len(row_ends),
        )
        self._write(documents.values, np.empty(0, np.uint8) if mask is None else mask.values, ends, row_ends)

    def _write(self, ids: Array, mask: Array, ends: Array, row_ends: Array) -> None:
        shard = self._shard
        columns = {
            shard.name: ids,
            shard.index_name: ends,
            self._kind.mask_name(shard): mask,
            shard.rows_name: row_ends,
        }
        for name, file in self.files.items():
            file.append(columns[name].data)

    def position(self) -> Position:
        """Return the position, once the files hold that much even if the process is killed."""
        digest = "".join(file.flush() for file in self.files.values())
        return Position(self._shard.num_tokens, self._shard.num_documents, self._shard.num_rows, digest)

    def finish(self, tokenizer_name: str) -> ListedShard:
        """Write the header and the companions, and return the shard's entry in meta.json."""
        shard = self._shard
        self.files[shard.name].write_header(self._kind.header(shard.dtype, shard.num_tokens))
        self.position()
        self._kind.write_companions(shard, tokenizer_name)
        return ListedShard(
            path=shard.name,
            num_tokens=shard.num_tokens,
            num_documents=shard.num_documents,
            num_rows=shard.num_rows,
            sha256=shard.folder.sha256(shard.name) if self._header_bytes else self.files[shard.name].flush(),
            companions=[ListedFile(name, shard.folder.sha256(name)) for name in self._kind.companions(shard)],
        )


class ParquetShardWriter(ShardWriter):
    """This writer appends each row group once it is full, so no id is on the disk twice.

    Groups are encoded on all cores. Each one's own footer waits in a second file, until `finish` joins them.
    """

    def __init__(self, kind: BinFormat, shard: Shard, position: Position) -> None:
        self._start = position
        self._footers_name = f"{shard.name}.footers"
        dtypes: tuple[Any, ...] = (shard.dtype, np.uint8, INDEX_DTYPE, INDEX_DTYPE)
        self._waiting = [np.frombuffer(data, dtype) for data, dtype in zip(position.waiting, dtypes, strict=True)]
        self._threads = usable_cores()
        self._encoders = ThreadPoolExecutor(self._threads)
        self._encoding: deque[tuple[tuple[int, int, int], Future[tuple[bytes, bytes]]]] = deque()
        super().__init__(kind, shard)

    def __exit__(self, *details: object) -> None:
        self._encoders.shutdown(cancel_futures=True)
        super().__exit__(*details)

    def _sizes(self) -> dict[str, int]:
        return dict(zip((self._shard.name, self._footers_name), self._start.sizes, strict=True))

    def _write(self, ids: Array, mask: Array, ends: Array, row_ends: Array) -> None:
        from .parquet_files import ROW_GROUP_TOKENS  # pyarrow is slow to import

        new = (ids, mask.view(np.uint8), ends, row_ends)
        self._waiting = [np.concatenate(pair) for pair in zip(self._waiting, new, strict=True)]
        while len(self._waiting[0]) >= ROW_GROUP_TOKENS:
            start = self._shard.num_tokens - len(self._waiting[0])
            self._start_row_group(int(self._waiting[3].searchsorted(start + ROW_GROUP_TOKENS)) + 1)

    def _start_row_group(self, rows: int) -> None:
        from .parquet_files import encode_row_group

        ids, mask, ends, row_ends = self._waiting
        start = self._shard.num_tokens - len(ids)
        tokens = int(row_ends[rows - 1]) - start
        documents = rows if self._shard.num_rows is None else int(ends.searchsorted(start + tokens, "right"))
        group = (ids[:tokens], mask[:tokens], ends[:documents] - start, row_ends[:rows] - start)
        self._encoding.append(((tokens, documents, rows), self._encoders.submit(encode_row_group, self._shard, *group)))
        self._waiting = [ids[tokens:], mask[tokens:], ends[documents:], row_ends[rows:]]
        self._append_row_groups(2 * self._threads)

    def _append_row_groups(self, left: int) -> None:
        """Wait for the row groups that are being encoded, but for the last `left`, and append them."""
        from .parquet_files import MAGIC, moved_footer

        file = self.files[self._shard.name]
        while len(self._encoding) > left:
            sizes, encoding = self._encoding.popleft()
            data, footer = encoding.result()
            if not file.size:
                file.append(memoryview(MAGIC))
            footer = moved_footer(footer, file.size)
            file.append(memoryview(data))
            self.files[self._footers_name].append(memoryview(_GROUP_HEAD.pack(*sizes, len(footer)) + footer))

    def position(self) -> Position:
        self._append_row_groups(0)
        sizes = tuple(file.size for file in self.files.values())
        waiting = tuple(column.tobytes() for column in self._waiting)
        return msgspec.structs.replace(super().position(), sizes=sizes, waiting=waiting)

    def finish(self, tokenizer_name: str) -> ListedShard:
        from .parquet_files import join_footers

        if rows := len(self._waiting[3]):
            self._start_row_group(rows)
        self.position()
        groups = []
        with self._shard.folder.open(self._footers_name) as file:
            while head := file.read(_GROUP_HEAD.size):
                *sizes, footer_bytes = _GROUP_HEAD.unpack(head)
                groups.append((sizes, file.read(footer_bytes)))
        self.files[self._shard.name].append(memoryview(join_footers(self._shard, groups)))
        return super().finish(tokenizer_name)


def shard_writer(kind: BinFormat, shard: Shard, position: Position) -> ShardWriter:
    """Open the format's writer at a position, whose counts are the shard's."""
    return ParquetShardWriter(kind, shard, position) if isinstance(kind, ParquetFormat) else ShardWriter(kind, shard)
