"""A file's bytes: decompressed, as UTF-8, and in blocks that end where a record does."""

import bz2
import codecs
import contextlib
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from ..errors import TokenmillError
from . import records

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Block = bytes | bytearray
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes
_OPENERS: dict[str, Callable[[str], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda path: zstd.open(path, options=_LONG_WINDOW),
}
# Undecodable bytes become a lone surrogate, which makes the record that holds them invalid UTF-8.
codecs.register_error("tokenmill.mark", lambda error: ("\udcff", error.end))


class RecordTooLargeError(Exception):
    """The reader that knows the place turns this into a message."""


@contextlib.contextmanager
def open_bytes(path: str, compression: str | None, buffering: int = -1) -> Iterator[IO[bytes]]:
    try:
        with _OPENERS[compression](path) if compression else open(path, "rb", buffering) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if isinstance(error, OSError) and (error.errno or not compression):
            raise TokenmillError(f"{path} cannot be read ({error.strerror}). Mend that, or leave it out.") from None
        raise TokenmillError(f"{path} is cut off or damaged ({error}). Fetch or compress it again.") from None


def read_chunks(path: str, compression: str | None, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    with open_bytes(path, compression, buffering=0) as file:
        if start:
            file.seek(start)
        left = sys.maxsize if end is None else end - start
        while left > 0 and (chunk := file.read(min(records.BATCH_BYTES, left))):
            left -= len(chunk)
            yield chunk


def transcode(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("tokenmill.mark")
    for chunk in chunks:
        yield decoder.decode(chunk).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def after_last_newline(data: bytearray, new_from: int) -> int:
    return data.rfind(b"\n", new_from) + 1


def blocks(chunks: Iterable[bytes], cut: Callable[[bytearray, int], int] = after_last_newline) -> Iterator[Block]:
    """Regroup chunks. `cut(data, new_from)` says where the last whole record ends, or 0 if none does."""
    pending = bytearray()
    for chunk in chunks:
        new_from = len(pending)
        pending += chunk
        if end := cut(pending, new_from):
            block, pending = pending, pending[end:]
            del block[end:]
            yield block
        elif len(pending) > records.MAX_DOCUMENT_BYTES:
            raise RecordTooLargeError
    if pending:
        yield pending
