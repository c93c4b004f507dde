"""Remote files are read in ranges that are asked for before they are needed, and kept in caches on this machine."""

import functools
import hashlib
import io
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, cast

import filelock

from .clients import read_range
from .fingerprints import fingerprint
from .network import BadReplyError, background

SPAN_BYTES = 1 << 22  # of one request
MIN_SPAN_BYTES = 1 << 16
SPANS_IN_MEMORY = 32  # a Parquet file's footer is read for each of its chunks
AHEAD_BYTES = 4 * SPAN_BYTES
HELD_BYTES = 2 * AHEAD_BYTES
# A copy gets this time once it is checked. Writing to it changes the time, and so has it checked again.
CHECKED_TIME = 1_000_000_000
Fetch = Callable[[int, int], bytes]  # exactly the bytes from a start to an end


class RangeFile(io.RawIOBase):
    """This is a file of `size` bytes, which a function fetches. A read gives all that it asks for, up to the end."""

    def __init__(self, fetch: Fetch, size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        place = offset + (0, self._place, self._size)[whence]
        if place < 0:
            raise OSError("a seek to before the start of the file")
        self._place = place
        return place

    def read(self, size: int | None = -1) -> bytes:
        end = self._size if size is None or size < 0 else min(self._place + size, self._size)
        data = self._fetch(self._place, end) if self._place < end else b""
        self._place += len(data)
        return data

    readall = read  # the inherited one reads 8 kB at a time

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Ranges:
    """This holds the spans of a remote file that have lately been asked for, and asks for the next ones ahead."""

    def __init__(self, fetch: Fetch, size: int, expected: Iterable[range] = ()) -> None:
        """The `expected` ranges will be read in that order. The first of them are asked for at once."""
        self._size = size
        self._fetch = fetch
        self._spans: dict[range, Future[bytes]] = {}  # oldest first
        self._expected = [
            span
            for each in (range(each.start, min(each.stop, size)) for each in expected)
            for span in cut_evenly(each, max(round(len(each) / SPAN_BYTES), 1))
        ]
        self._reached = 0  # the place in `_expected` of what was read last
        self._in_order = range(0)  # what has been read since the last jump
        self._lock = threading.Lock()
        self._ask_for_expected()

    def open(self) -> IO[bytes]:
        return cast(IO[bytes], RangeFile(self._read, self._size))

    def _read(self, start: int, end: int) -> bytes:
        with self._lock:
            self._in_order = range(self._in_order.start if start == self._in_order.stop else start, end)
            if self._is_expected(start):
                self._ask_for_expected()
            else:
                self._ask_for_more(start, end, start - self._in_order.start)
            self._ask_for(start, end)
            needed = []
            while start < end and (span := self._span_at(start)):
                needed.append((self._spans[span], start - span.start, end - span.start))
                start = span.stop
            while len(self._spans) > 1 and sum(map(len, self._spans)) > HELD_BYTES:
                del self._spans[next(iter(self._spans))]
        return b"".join(memoryview(future.result())[first:last] for future, first, last in needed)

    def _is_expected(self, place: int) -> bool:
        numbers = itertools.chain(range(self._reached, len(self._expected)), range(self._reached))
        found = next((number for number in numbers if place in self._expected[number]), None)
        self._reached = self._reached if found is None else found
        return found is not None

    def _ask_for_expected(self) -> None:
        ahead = 0
        for span in itertools.islice(self._expected, self._reached, None):
            if ahead >= AHEAD_BYTES:
                break
            self._ask_for(span.start, span.stop, span_bytes=len(span))
            ahead += max(len(span), SPAN_BYTES // 8)

    def _ask_for_more(self, start: int, end: int, read_in_order: int) -> None:
        """The more has been read in order, the more is asked for. Stopping early wastes at most as much again."""
        if read_in_order >= 2 * SPAN_BYTES and not self._expected:
            ahead = min(read_in_order // 2, AHEAD_BYTES)
            self._ask_for(start, (end + ahead) // SPAN_BYTES * SPAN_BYTES)
        elif not self._span_at(end - 1):
            self._ask_for(start, end + max(min(read_in_order, SPAN_BYTES), MIN_SPAN_BYTES - (end - start)))

    def _ask_for(self, start: int, end: int, span_bytes: int = 0) -> None:
        """Ask for whatever is not yet held or on its way."""
        end = min(end, self._size)
        while start < end:
            span = self._span_at(start)
            if not span:
                next_held = min((each.start for each in self._spans if each.start > start), default=end)
                span = range(start, min(start + (span_bytes or SPAN_BYTES), next_held, end))
                self._spans[span] = background().submit(self._fetch, span.start, span.stop)
            start = span.stop

    def _span_at(self, place: int) -> range | None:
        return next((span for span in self._spans if place in span), None)


def cut_evenly(whole: range, count: int) -> list[range]:
    """Cut a range into that many parts of about the same size: range(10), 3 -> 0:3, 3:6, 6:10."""
    edges = [whole.start + len(whole) * number // count for number in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def fetch_ranges(url: str, size: int, expected: Iterable[range] = (), *, keep_in: Path | None = None) -> Ranges:
    """Start to fetch the `expected` ranges of a remote file. `keep_in` is a cache for a file that cannot change."""
    if keep_in is None and not re.search(r"@[0-9a-f]{40}/", url):
        return Ranges(functools.partial(read_range, url), size, expected)
    return Ranges(functools.partial(_fetch_pinned, url, keep_in and keep_in / fingerprint(url)[:32]), size, expected)


@functools.lru_cache(SPANS_IN_MEMORY)
def _fetch_pinned(url: str, kept: Path | None, start: int, end: int) -> bytes:
    """`kept` has a file `START-END` for each span that any run has fetched. Only the gaps between those are fetched."""
    if kept is None:
        return read_range(url, start, end)
    names = os.listdir(kept) if kept.is_dir() else []
    spans = [range(*map(int, name.split("-"))) for name in names if name.replace("-", "", 1).isdigit()]
    parts = []
    while start < end:
        gap_end = min((other.start for other in spans if start < other.start < end), default=end)
        span = next((span for span in spans if start in span), range(start, gap_end))
        download = functools.partial(_download_span, url, span)
        with cached_file(kept / f"{span.start}-{span.stop}", download, len(span)).open("rb") as file:
            file.seek(start - span.start)
            parts.append(file.read(min(end, span.stop) - start))
        start = span.stop
    return b"".join(parts)


def _download_span(url: str, span: range, file: IO[bytes]) -> None:
    file.write(read_range(url, span.start, span.stop))


def cached_file(path: Path, download: Callable[[IO[bytes]], object], expected: str | int) -> Path:
    """Return `path` once it holds a whole download. One process fetches the file, and the others wait for it.

    `download` fills an empty file. `expected` is the file's SHA-256, or else its size. A copy that differs is fetched
    again, and a download that differs raises `BadReplyError`.
    """
    if _is_checked(path, expected):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        if not _is_checked(path, expected) and not _check(path, expected):
            try:
                with partial.open("wb") as file:
                    download(file)
                if not _check(partial, expected):
                    raise BadReplyError("the download is not the file that was asked for")
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path


def _is_checked(path: Path, expected: str | int) -> bool:
    if not path.is_file():
        return False
    return path.stat().st_size == expected if isinstance(expected, int) else path.stat().st_mtime == CHECKED_TIME


def _check(path: Path, expected: str | int) -> bool:
    """Say whether a file is as expected. One with the right SHA-256 is synced and marked, so it is read only once."""
    if isinstance(expected, str) and path.is_file():
        with path.open("r+b") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                return False
            os.fsync(file.fileno())
        os.utime(path, (CHECKED_TIME, CHECKED_TIME))
    return _is_checked(path, expected)
