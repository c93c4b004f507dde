"""Read gzip, zstd, bzip2 and xz to their very end."""

import bz2
import io
import lzma
import re
import sys
from collections.abc import Callable
from typing import IO, Any

from isal import igzip_lib

from ..errors import TokenmillError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["SUFFIXES", "compression_of", "damaged", "decompressed", "zstd"]
SUFFIXES = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_MAGIC = re.compile(
    rb"(?P<gz>\x1f\x8b\x08)|(?P<zst>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
)
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gz": lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP),  # twice as fast as zlib
    "bz2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ),
    "zst": lambda: zstd.ZstdDecompressor(options=_LONG_WINDOW),
}
_ERRORS: tuple[Any, ...] = (OSError, EOFError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)
_INPUT_BYTES = 1 << 17
_SKIP_BYTES = 1 << 20


def compression_of(head: bytes) -> str | None:
    """Name the compression of data that starts with `head`: gz, zst, bz2 or xz."""
    magic = _MAGIC.match(head)
    return magic.lastgroup if magic else None


def decompressed(stored: IO[bytes], compression: str, path: str) -> IO[bytes]:
    """Open what `stored` holds. It can seek, but going back means starting again. `path` is for errors."""
    return io.BufferedReader(_Decompressed(stored, compression, path))


def damaged(path: str, cause: object) -> TokenmillError:
    return TokenmillError(f"{path} is cut off or damaged ({cause}). Fetch or compress it again.")


class _Decompressed(io.RawIOBase):
    """This reads any number of streams, with or without zeros between and after them. Anything else is an error.

    `lzma.open` and `bz2.open` will not do: they stop without a word at padding, or at a damaged later stream.
    """

    def __init__(self, stored: IO[bytes], compression: str, path: str) -> None:
        self._stored = stored
        self._new_decompressor = _DECOMPRESSORS[compression]
        self._path = path
        self._rewind()

    def _rewind(self) -> None:
        self._stored.seek(0)
        self._decompressor = self._new_decompressor()
        self._position = 0
        self._is_finished = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self.seek(sys.maxsize)
        if whence != io.SEEK_SET:
            offset += self._position
        if offset < self._position:
            self._rewind()
        while self._position < offset and not self._is_finished:
            self._next_output(min(offset - self._position, _SKIP_BYTES))
        return self._position

    def readinto(self, buffer: Any) -> int:
        output = self._next_output(len(buffer))
        buffer[: len(output)] = output
        return len(output)

    def _next_output(self, limit: int) -> bytes:
        """Return up to `limit` bytes; none only at the end."""
        output = b""
        while not output and not self._is_finished:
            if self._decompressor.eof:
                output = self._start_next_stream(limit)
            elif self._decompressor.needs_input:
                data = self._stored.read(_INPUT_BYTES)
                output = self._decompress(data, limit)
                if not (data or output or self._decompressor.eof):
                    raise damaged(self._path, "it ends inside a stream")
            else:
                output = self._decompress(b"", limit)
        self._position += len(output)
        return output

    def _start_next_stream(self, limit: int) -> bytes:
        data = self._decompressor.unused_data or self._stored.read(_INPUT_BYTES)
        while data.startswith(b"\0"):
            data = data.lstrip(b"\0") or self._stored.read(_INPUT_BYTES)
        if not data:
            self._is_finished = True
            return b""
        self._decompressor = self._new_decompressor()
        return self._decompress(data, limit)

    def _decompress(self, data: bytes, limit: int) -> bytes:
        try:
            return self._decompressor.decompress(data, limit)
        except _ERRORS as error:
            raise damaged(self._path, error) from None
