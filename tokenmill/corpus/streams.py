"""Chunks of text: turned into UTF-8, and regrouped in blocks that end where a record does."""

import codecs
import collections
import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from . import records

Block = bytes | bytearray
_CHUNKS_AHEAD = 4
_MARK = "\udcff"
codecs.register_error("tokenmill.mark", lambda error: (_MARK, error.end))


class RecordTooLargeError(Exception):
    """The reader that knows the place turns this into a message."""


def transcode(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """The same text in UTF-8. What cannot be decoded becomes the byte 0xFF, so only its own record is invalid.

    webencodings' `iter_decode` does not know UTF-32 or most of Python's encodings, and reads latin1 as cp1252.
    """
    mark = _MARK.encode(errors="surrogatepass")
    for text in codecs.iterdecode(chunks, encoding, "tokenmill.mark"):
        yield text.encode(errors="surrogatepass").replace(mark, b"\xff")


def read_ahead(chunks: Generator[bytes, None, None]) -> Iterator[bytes]:
    """The same chunks, each made by another thread while the caller works on the one before.

    Decompressors release the GIL, so one compressed file keeps two cores busy.
    """
    with contextlib.closing(chunks), ThreadPoolExecutor(1, "tokenmill-inflate") as pool:
        coming = collections.deque(pool.submit(next, chunks, b"") for _ in range(_CHUNKS_AHEAD))
        while chunk := coming.popleft().result():
            coming.append(pool.submit(next, chunks, b""))
            yield chunk


def after_last_newline(data: bytearray, new_from: int) -> int:
    return data.rfind(b"\n", new_from) + 1


def blocks(chunks: Iterable[bytes], cut: Callable[[bytearray, int], int] = after_last_newline) -> Iterator[Block]:
    """Regroup chunks. `cut(data, new_from)` says where the last whole record ends, or 0 if none does."""
    pending = bytearray()
    for chunk in chunks:
        new_from = len(pending)
        pending += chunk
        if end := cut(pending, new_from):
            block = pending
            pending = block[end:]
            del block[end:]
            yield block
        elif len(pending) > records.MAX_DOCUMENT_BYTES:
            raise RecordTooLargeError
    if pending:
        yield pending
