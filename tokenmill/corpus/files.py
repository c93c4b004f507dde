"""A file to read, on disk, in a store or in an archive: what it holds, and how to get at its bytes."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator
from typing import IO

from msgspec import Struct, structs

from ..errors import TokenmillError
from ..storage.locations import shown
from ..storage.ranges import Ranges
from . import filesystem, records
from .compression import compression_of, decompressed
from .detection import detect_format
from .filesystem import HEAD_BYTES, Stamp
from .spec import Reading
from .streams import read_ahead, transcode

SKIPPED_KINDS = ("binary", "empty", "link")
MAX_COMPRESSIONS = 3  # a download is sometimes compressed twice; a file that holds itself would never end
MAX_FETCHED_FOR_A_MESSAGE = 1 << 26
LOCAL_BATCHES = 2  # are read at once, where reading too far costs no download, and may then travel as one
Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


class InputFile(Struct, frozen=True):
    path: str  # for messages: as the user wrote it, and then the name in an archive
    stamp: Stamp  # of the stored file, which for a member is its archive
    size: int  # as stored
    kind: str = "binary"  # this and the next three are a `detection.Format`
    encoding: str = "utf-8"
    bom_bytes: int = 0
    lines_end_in_cr: bool = False
    compression: tuple[str, ...] = ()  # outermost first
    # While it is being read: a member's opener, all the bytes of a small file, or what is fetched of a remote one.
    opener: Opener | None = None
    content: bytes | None = None
    ranges: Ranges | None = None

    @property
    def is_seekable(self) -> bool:
        """Whether an offset in the file is an offset in its UTF-8 text."""
        return not self.compression and self.encoding == "utf-8" and not self.lines_end_in_cr

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, decompressed."""
        try:
            with self.opener() if self.opener else filesystem.open_stamped(self.stamp, self.ranges) as stream:
                for compression in self.compression:
                    stream = decompressed(stream, compression, self.path)
                yield stream
        except OSError as error:
            raise filesystem.unreadable(self.path, error) from None

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The text as UTF-8, not yet checked. Only a seekable file takes a range."""
        if self.content is not None:
            return iter([self.content[self.bom_bytes :]])
        if end is None:
            end = sys.maxsize if self.compression else self.size
        stored = self._read(max(start, self.bom_bytes), end)
        # A member shares its archive's stream, which only one thread may move.
        is_worth_a_thread = self.compression and self.size > records.BATCH_BYTES and not self.opener
        chunks = read_ahead(stored) if is_worth_a_thread else stored
        if self.encoding != "utf-8":
            chunks = transcode(chunks, self.encoding)
        if self.lines_end_in_cr:
            chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
        return chunks

    def _read(self, start: int, end: int) -> Generator[bytes, None, None]:
        with self.open() as stream:
            if start:
                stream.seek(start)
            left = end - start
            chunk_bytes = records.BATCH_BYTES * (1 if self.stamp.is_remote or self.opener else LOCAL_BATCHES)
            while left > 0:
                chunk = stream.read(min(chunk_bytes, left))
                if not chunk and self.compression:
                    return
                if not chunk:
                    raise TokenmillError(f"{self.path} is cut off, or changed during the run. Run again.")
                left -= len(chunk)
                yield chunk

    def place(self, start: int, line: int) -> str:
        """Names the line that lies `line` lines after byte `start`."""
        if self.stamp.is_remote and start > MAX_FETCHED_FOR_A_MESSAGE:
            return f"{self.path}, line {line + 1:,} after byte {start:,}"
        before = sum(chunk.count(b"\n") for chunk in self.chunks(0, start)) if start else 0
        return f"{self.path}, line {before + line + 1:,}"


def inspect_file(path: str, reading: Reading, absolute_path: str = "") -> InputFile:
    """Stamp a stored file, and find out what it holds."""
    stamp, head = filesystem.stamp_file(path, absolute_path)
    return identify(InputFile(shown(path), stamp, stamp.size), head, reading)


def identify(file: InputFile, head: bytes, reading: Reading) -> InputFile:
    """The same file with its compression and format filled in. `head` is its first bytes as stored."""
    while compression := compression_of(head):
        if len(file.compression) == MAX_COMPRESSIONS:
            raise TokenmillError(f"{file.path} is compressed more than {MAX_COMPRESSIONS} times over. Unpack it.")
        file = structs.replace(file, compression=(*file.compression, compression))
        with file.open() as stream:
            head = stream.read(HEAD_BYTES)
    found = detect_format(file.path, head, reading, was_compressed=bool(file.compression))
    return InputFile(file.path, file.stamp, file.size, *found, file.compression, file.opener)
