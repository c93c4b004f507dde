"""An `InputFile` gives a file's bytes or text, whether it lies on disk, behind a URL or in an archive."""

import codecs
import collections
import contextlib
import errno
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qsl, urlsplit

import xxhash
from msgspec import Struct, structs

from ..errors import TokenmillError
from ..storage.downloads import fetch_ranges
from ..storage.fingerprints import fingerprint
from ..storage.locations import is_url, shown
from ..storage.store import Store
from . import builder
from .compression import decompressed

HEAD_BYTES = 1 << 16
SAMPLED_BLOCKS = 32
SAMPLED_BLOCK_BYTES = 4096
SEARCH_BYTES = 1 << 16  # read at a time to find where a record ends
SKIPPED_KINDS = ("binary", "empty", "link")
MAX_FETCHED_FOR_A_MESSAGE = 1 << 26
LOCAL_BATCHES = 2  # are read at once, where reading too far costs no download, and may then travel as one
WHOLE_BATCHES = 12  # a local range up to this size is one read, so that its records need no regrouping
BLOCKS_AHEAD = 4  # that a decompressor's thread makes
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)  # a pipe would wait for a writer
_SIGNATURE_KEY = re.compile(
    r"x-.*|.*(?:sig|token|expire|key|auth|policy|credential|secret).*|s[eprtv]|sk.+|spr", re.IGNORECASE
)
_UNDECODED = "\udcff"
codecs.register_error("tokenmill.mark", lambda error: (_UNDECODED, error.end))

Block = bytes | bytearray
Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


class Stamp(Struct, frozen=True, array_like=True, gc=False):
    """A stamp tells whether a file has changed, without reading all of it. Stored results go by these."""

    path: str  # absolute, or a URL with whatever credential it needs
    size: int
    modified_ns: int  # for a URL, a hash of its ETag; 0 for a small local file
    digest: str  # of the head; and of blocks spread over the rest, unless there is an ETag

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    @property
    def is_small(self) -> bool:
        """A small local file is always read whole, and its digest covers all of it."""
        return self.size <= HEAD_BYTES and "://" not in self.path

    def for_key(self) -> "Stamp":
        """Leave out what may change while the file does not: a URL's signature or commit."""
        if not self.is_remote:
            return self
        path = re.sub(r"@[0-9a-f]{40}/", "/", shown(self.path))
        query = [pair for pair in parse_qsl(urlsplit(self.path).query) if not _SIGNATURE_KEY.fullmatch(pair[0])]
        return structs.replace(self, path=f"{path}?{fingerprint(query)[:16]}" if query else path)


class InputFile(Struct, gc=False):
    """This is one file to read. Planning fills in what it learns of the contents."""

    path: str  # for messages: as the user wrote it, and then the name in an archive
    stamp: Stamp  # of the stored file, which for a member is its outermost archive
    size: int  # as stored
    root: str = ""  # the folder that was searched for it; or if it was named outright, its own path
    kind: str = "binary"  # a key of `READERS`, tar or zip, or one of `SKIPPED_KINDS`
    encoding: str = "utf-8"
    bom_bytes: int = 0  # of a UTF-8 mark; the other decoders drop their own
    compression: tuple[str, ...] = ()  # outermost first
    layout: str = "line"  # what a document is, if this is plain text: see `readers.text`
    role: str = "train"  # or val, test or description
    has_text_field: bool = False  # its first records have the field that the arguments name
    objection: tuple[Any, ...] = ()  # the arguments of the error to raise, unless the file is read as one document
    archives: tuple["InputFile", ...] = ()  # that it lies in, outermost first
    position: int = 0  # in the innermost of those: in a tar where its bytes start, and in a zip its number
    opener: Opener | None = None  # while a member is being read, or a remote file is being fetched

    @property
    def is_seekable(self) -> bool:
        """An offset in a seekable file is an offset in its UTF-8 text."""
        return not self.compression and self.encoding == "utf-8"

    def fetching(self, expected: Iterable[range], keep_in: Path | None = None) -> "InputFile":
        """Return the same remote file, with the `expected` ranges on their way. `keep_in` is a cache for them."""
        return structs.replace(self, opener=fetch_ranges(self.stamp.path, self.size, expected, keep_in=keep_in).open)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file's bytes, decompressed."""
        try:
            with self.opener() if self.opener else _open_stamped(self.stamp) as stream:
                for compression in self.compression:
                    stream = decompressed(stream, compression, self.path)
                yield stream
        except OSError as error:
            raise unreadable(self.path, error) from None

    def text(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield the text as UTF-8, a megabyte or two at a time, not yet checked. Only a seekable file takes a range."""
        start = max(start, self.bom_bytes)
        if self.stamp.is_small and self.size <= builder.BATCH_BYTES and self.is_seekable and not self.opener:
            return iter([_read_small(self.stamp)[start:end]])
        if end is None:
            end = sys.maxsize if self.compression else self.size
        stored = self._read(start, end)
        # A member shares its archive's stream, which only one thread may move.
        is_worth_a_thread = self.compression and self.size > builder.BATCH_BYTES and not self.archives
        parts = _read_ahead(stored) if is_worth_a_thread else stored
        return parts if self.encoding == "utf-8" else transcode(parts, self.encoding)

    def head(self) -> bytes:
        """Return the start of the text, as UTF-8."""
        with self.open() as stream:
            stored = stream.read(HEAD_BYTES)[self.bom_bytes :]
        return stored if self.encoding == "utf-8" else b"".join(transcode([stored], self.encoding))

    def _read(self, start: int, end: int) -> Generator[bytes, None, None]:
        with self.open() as stream:
            if start:
                stream.seek(start)
            left = end - start
            step = builder.BATCH_BYTES * (1 if self.stamp.is_remote or self.archives else LOCAL_BATCHES)
            if not self.stamp.is_remote and left <= builder.BATCH_BYTES * WHOLE_BATCHES:
                step = left
            while left > 0:
                part = stream.read(min(step, left))
                if not part and self.compression:
                    return
                if not part:
                    raise TokenmillError(f"{self.path} is cut off, or changed during the run. Run again.")
                left -= len(part)
                yield part

    def place(self, start: int, line: int) -> str:
        """Name the line that lies `line` lines after byte `start`."""
        if self.stamp.is_remote and start > MAX_FETCHED_FOR_A_MESSAGE:
            return f"{self.path}, line {line + 1:,} after byte {start:,}"
        before = sum(part.count(b"\n") for part in self.text(0, start)) if start else 0
        return f"{self.path}, line {before + line + 1:,}"


class RecordTooLargeError(Exception):
    """A record is over the limit. The reader that knows its place turns this into a message."""


def transcode(parts: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Yield the same text in UTF-8. What cannot be decoded becomes 0xFF, so only its own record is invalid.

    webencodings' `iter_decode` does not know UTF-32 or most of Python's encodings, and reads latin1 as cp1252.
    """
    mark = _UNDECODED.encode(errors="surrogatepass")
    for text in codecs.iterdecode(parts, encoding, "tokenmill.mark"):
        yield text.encode(errors="surrogatepass").replace(mark, b"\xff")


def _read_ahead(parts: Generator[bytes, None, None]) -> Iterator[bytes]:
    """Yield the same parts, each made by another thread while the caller works on the one before.

    Decompressors release the GIL, so one compressed file keeps two cores busy.
    """
    with contextlib.closing(parts), ThreadPoolExecutor(1, "tokenmill-inflate") as pool:
        coming = collections.deque(pool.submit(next, parts, b"") for _ in range(BLOCKS_AHEAD))
        while part := coming.popleft().result():
            coming.append(pool.submit(next, parts, b""))
            yield part


def after_last_newline(data: Block, new_from: int) -> int:
    return data.rfind(b"\n", new_from) + 1


def blocks(parts: Iterable[bytes], cut: Callable[[Block, int], int] = after_last_newline) -> Iterator[Block]:
    """Regroup text into blocks of whole records. `cut(data, new_from)` says where the last one ends, or gives 0."""
    pending = bytearray()
    for part in parts:
        if not pending and 0 < cut(part, 0) == len(part):  # as a chunk's range is, which then needs no copy
            yield part
            continue
        new_from = len(pending)
        pending += part
        if end := cut(pending, new_from):
            block = pending
            pending = block[end:]
            del block[end:]
            yield block
        elif len(pending) > builder.MAX_DOCUMENT_BYTES:
            raise RecordTooLargeError
    if pending:
        yield pending


def unreadable(path: str, error: OSError) -> TokenmillError:
    if error.errno == errno.ESPIPE:
        return TokenmillError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    if os.path.islink(path) and "annex/objects/" in os.readlink(path):
        return TokenmillError(f"{path} is a git-annex link whose data is not here. Run `git annex get`.")
    return TokenmillError(f"{path} cannot be read ({error.strerror or error}). Mend that, or leave it out.")


def stamp_file(path: str) -> tuple[Stamp, bytes]:
    """Return the stamp of the file at an absolute path or a URL, and its first bytes."""
    if "://" in path:
        size, version = _version_of(path)
        head = Store(path).read_range("", 0, min(HEAD_BYTES, size))
        is_sampled = size > HEAD_BYTES and version == xxhash.xxh3_64_intdigest(b"")  # it has no ETag
    else:
        head = _read_start(path)
        is_sampled = len(head) > HEAD_BYTES
        size, version = _version_of(path) if is_sampled else (len(head), 0)
        head = head[:HEAD_BYTES]
    sample = head
    if is_sampled:
        with _open_stamped(Stamp(path, size, version, "")) as file:
            for block in range(1, SAMPLED_BLOCKS + 1):
                file.seek((size - SAMPLED_BLOCK_BYTES) * block // SAMPLED_BLOCKS)
                sample += file.read(SAMPLED_BLOCK_BYTES)
    return Stamp(path, size, version, xxhash.xxh3_64_hexdigest(sample)), head


def _read_start(path: str, size: int | None = None) -> bytes:
    """Read a small file whole, and of a large one a little more than `HEAD_BYTES`. `size` is the one that it had.

    This makes fewer system calls than `open` does, which counts where there are many small files.
    """
    descriptor = os.open(path, _READ_ONLY)
    try:
        if size is None:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.ESPIPE, os.strerror(errno.ESPIPE))
            size = min(status.st_size, HEAD_BYTES + 1)
        data = os.read(descriptor, size + 1)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def _version_of(path: str) -> tuple[int, int]:
    """Return a file's size, and its modification time or a hash of its ETag."""
    if not is_url(path):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    info = Store(path).require_file()
    return info.size, xxhash.xxh3_64_intdigest(info.version.encode())


@contextlib.contextmanager
def _open_stamped(stamp: Stamp) -> Iterator[IO[bytes]]:
    """Open a stored file. A local one must be unchanged, and a remote one is asked about before publishing."""
    if stamp.is_remote:
        yield fetch_ranges(stamp.path, stamp.size).open()
    elif stamp.is_small:
        yield io.BytesIO(_read_small(stamp))
    else:
        require_unchanged(stamp)
        with open(stamp.path, "rb", buffering=0) as file:
            yield file
        require_unchanged(stamp)


def _read_small(stamp: Stamp) -> bytes:
    try:
        data = _read_start(stamp.path, stamp.size)
    except OSError as error:
        raise _lost(stamp, error) from None
    if xxhash.xxh3_64_hexdigest(data) != stamp.digest:
        raise _changed(stamp)
    return data


def require_unchanged(stamp: Stamp) -> None:
    """Stop if a file is no longer as it was when it was stamped."""
    try:
        if stamp.is_small:
            _read_small(stamp)
        elif _version_of(stamp.path) != (stamp.size, stamp.modified_ns):
            raise _changed(stamp)
    except OSError as error:
        raise _lost(stamp, error) from None


def _lost(stamp: Stamp, error: OSError) -> TokenmillError:
    if not isinstance(error, FileNotFoundError):
        return unreadable(stamp.path, error)
    return TokenmillError(
        f"{shown(stamp.path)} is gone, or this worker does not see it. Put it where every machine does, and run again."
    )


def _changed(stamp: Stamp) -> TokenmillError:
    return TokenmillError(f"{shown(stamp.path)} changed during the run. Run again once nothing is writing to it.")


def group_sizes(sizes: list[int], target: int) -> Iterator[tuple[int, int]]:
    """Group consecutive items, as near to `target` as they come: [3, 3, 9, 1], 6 -> 0:2, 2:3, 3:4."""
    start = 0
    total = 0
    for i, size in enumerate(sizes):
        if i > start and total + size / 2 > target:
            yield start, i
            start = i
            total = 0
        total += size
    if sizes:
        yield start, len(sizes)
