"""Chunks of text: turned into UTF-8, and regrouped in blocks that end where a record does."""

import codecs
from collections.abc import Callable, Iterable, Iterator

from . import records

Block = bytes | bytearray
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
