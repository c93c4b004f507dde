"""List the entries of a tar or zip archive, and open one of them. Nothing is written to disk."""

import contextlib
import io
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from ..errors import TokenmillError
from .compression import damaged, zstd
from .input_file import InputFile, Opener

HELD_BYTES = 1 << 27  # how much of an archive a worker may hold in memory
_REWIND_BYTES = 1 << 22  # a reader may look this far into a larger member and go back, at no cost
_MAX_HEADER_BYTES = 1 << 20
_ZIP_ENCRYPTED = 0x1
_ZIP_UTF8_NAME = 0x800
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    EOFError,
    UnicodeError,
    NotImplementedError,
)


class Entry(NamedTuple):
    parts: tuple[str, ...]  # of its path
    position: int  # in a tar, where its bytes start; in a zip, its number
    size: int
    is_link: bool = False  # or a device: anything without bytes of its own
    same_as: tuple[str, ...] = ()  # for a hard link


def _parts(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split("/") if part not in ("", ".", ".."))


class Tar:
    def __init__(self, file: InputFile, stream: IO[bytes]) -> None:
        self._path = file.path
        self._stream = stream

    def entries(self) -> Iterator[Entry]:
        """Yield the entries as stored. `tarfile` takes a bad or missing header for the end, so this checks it."""
        headers: Any = _HeaderReader(self._stream, self._path)
        try:
            with tarfile.open(fileobj=headers, mode="r:", encoding="utf-8") as archive:
                for info in archive:
                    if not info.isdir():
                        yield self._entry(info)
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise damaged(self._path, error) from None
        if headers.last_read != bytes(tarfile.BLOCKSIZE):
            raise damaged(self._path, "a header or the end mark is missing")
        while rest := self._stream.read(_REWIND_BYTES):
            if rest.strip(b"\0"):
                raise damaged(self._path, "it goes on after its end mark; joined tar archives must be passed apart")

    def _entry(self, info: tarfile.TarInfo) -> Entry:
        if info.issparse():
            raise TokenmillError(f"{self._path}/{info.name} is stored as a sparse file. Unpack the archive first.")
        if info.size < 0:
            raise damaged(self._path, "a member has a negative size")
        same_as = _parts(info.linkname) if info.islnk() else ()
        return Entry(_parts(info.name), info.offset_data, info.size, not info.isreg(), same_as)

    def open(self, entry: Entry) -> IO[bytes]:
        window = _Window(self._stream, entry, self._path)
        return io.BufferedReader(window, min(max(entry.size, 1), _REWIND_BYTES))


class Zip:
    def __init__(self, file: InputFile, stream: IO[bytes]) -> None:
        self._path = file.path
        self._archive = zipfile.ZipFile(stream)
        self._infos = self._archive.infolist()

    def entries(self) -> Iterator[Entry]:
        """Yield the entries as stored. `zipfile` reads only the last of joined archives, and lets members overlap."""
        stored = sorted(enumerate(self._infos), key=lambda pair: pair[1].header_offset)
        if stored and stored[0][1].header_offset > len(b"PK\x07\x08"):
            raise damaged(self._path, "data lies before its first member; joined zip archives must be passed apart")
        end = 0
        for number, info in stored:
            if info.header_offset < end:
                raise damaged(self._path, "its members overlap")
            end = info.header_offset + info.compress_size
            name = info.filename
            if not info.flag_bits & _ZIP_UTF8_NAME:  # as unzip would name it
                name = info.orig_filename.encode("cp437").decode(errors="surrogateescape")
            name = name.replace("\\", "/")
            if not name.endswith("/"):
                yield Entry(_parts(name), number, info.file_size, stat.S_ISLNK(info.external_attr >> 16))

    def open(self, entry: Entry) -> IO[bytes]:
        info = self._infos[entry.position]
        path = "/".join((self._path, *entry.parts))
        if info.flag_bits & _ZIP_ENCRYPTED:
            raise TokenmillError(f"{path} is encrypted. Unpack the archive with its password, and pass the folder.")
        try:
            return self._archive.open(info)
        except NotImplementedError:
            method = zipfile.compressor_names.get(info.compress_type, "a method")  # type: ignore[attr-defined]
            raise TokenmillError(
                f"{path} is packed with {method} that tokenmill cannot read. Unpack the archive, and pass the folder."
            ) from None


@contextlib.contextmanager
def open_container(file: InputFile) -> Iterator[Tar | Zip]:
    with file.open() as stream:
        try:
            yield Tar(file, stream) if file.kind == "tar" else Zip(file, stream)
        except _ZIP_ERRORS as error:
            raise damaged(file.path, str(error) or "it ends inside a member") from None


def opener_of(container: Tar | Zip, entry: Entry, *, hold: bool) -> Opener:
    """Return what opens a member as often as a reader likes. With `hold`, one that fits is read into memory now."""
    if hold and entry.size <= HELD_BYTES:
        data = container.open(entry).read()
        return lambda: io.BytesIO(data)
    stream = container.open(entry)

    def rewound() -> contextlib.AbstractContextManager[IO[bytes]]:
        stream.seek(0)
        return contextlib.nullcontext(stream)

    return rewound


class _HeaderReader:
    """The stream as `tarfile` sees it, which would read a header of any size into memory."""

    def __init__(self, stream: IO[bytes], path: str) -> None:
        self._stream = stream
        self._path = path
        self.last_read = b""
        self.seek = stream.seek
        self.tell = stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise damaged(self._path, "a header is too large")
        self.last_read = self._stream.read(size)
        return self.last_read


class _Window(io.RawIOBase):
    """A tar member's bytes, as a file. `tarfile` can give this only after reading all the headers before it."""

    def __init__(self, stream: IO[bytes], entry: Entry, path: str) -> None:
        self._stream = stream
        self._entry = entry
        self._path = path
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._entry.size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._entry.size - self._position)
        if wanted <= 0:
            return 0
        self._stream.seek(self._entry.position + self._position)
        data = self._stream.read(wanted)
        if not data:
            raise damaged(self._path, "it ends inside a member")
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
