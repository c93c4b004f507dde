"""Read tar and zip archives as the folders that they hold. Nothing is written to disk."""

import contextlib
import io
import logging
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from msgspec import Struct, structs

from ..errors import TokenmillError
from .batch import Batch
from .builder import BatchBuilder
from .chunks import Chunk
from .compression import damaged, zstd
from .detection import ARCHIVE_KINDS, identify, named_kind, split_suffixes
from .discovery import Parts, Walker
from .input_file import HEAD_BYTES, SKIPPED_KINDS, InputFile, Opener, group_sizes, unchanged
from .readers import reader_of
from .source import Reading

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
    """This is the stream as `tarfile` sees it, which would read a header of any size into memory."""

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
    """This is a tar member's bytes, as a file. `tarfile` can give this only after reading all the headers before it."""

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


logger = logging.getLogger(__name__)
MAX_DEPTH = 3  # of archives in archives
# Text shrinks 3 to 30 times. Past both limits an archive is taken for a bomb, and refused by its headers alone.
MAX_EXPANSION = 500
ALWAYS_ALLOWED_BYTES = 1 << 30
MAX_PASSES = 8  # over a compressed tar, to put its members in order
_ENTRY_BYTES = 4096  # what listing one entry costs, as bytes of text
# A zip that has one of these is a document or a program, and as binary as a picture.
_PACKAGE_MARKS = ("[Content_Types].xml", "mimetype", "META-INF", "AndroidManifest.xml", "EGG-INFO")
_DENSE_KINDS = ("parquet", *ARCHIVE_KINDS)  # they hold more text than their size says


class Member(Struct, frozen=True):
    """This is one entry of an archive."""

    entry: Entry
    file: InputFile
    members: tuple["Member", ...] = ()  # if it is an archive itself, in the order of reading


def files_in(members: Iterable[Member]) -> Iterator[InputFile]:
    """Yield all that these members hold, at any depth."""
    for member in members:
        yield from files_in(member.members) if member.file.kind in ARCHIVE_KINDS else [member.file]


def with_files(members: Iterable[Member], files: Mapping[tuple[str, str], InputFile]) -> tuple[Member, ...]:
    """Keep the members whose keys are in `files`, with those in their place."""
    kept = []
    for member in members:
        if inner := with_files(member.members, files):
            kept.append(structs.replace(member, members=inner))
        elif member.file.key in files:
            kept.append(structs.replace(member, file=files[member.file.key]))
    return tuple(kept)


def cut_archive(
    archive: InputFile, members: tuple[Member, ...], number: int, reading: Reading, size: int
) -> list[Chunk]:
    """Cut an archive into chunks of about `size` bytes. Its files are numbered from `number`."""
    if archive.compression:
        runs = _passes(members)
    else:
        if archive.kind == "zip":  # each chunk has to read the whole list of entries
            size = max(size, _ENTRY_BYTES * len(members))
        runs = [members[start:end] for start, end in group_sizes([member.entry.size for member in members], size)]
    chunks: list[Chunk] = []
    for run in runs:
        chunks.append(
            ArchiveChunk(
                reading=reading,
                size=sum(member.entry.size for member in run),
                size_is_of_text=all(each.file.is_seekable and each.file.kind not in _DENSE_KINDS for each in run),
                first_file=number,
                archive=archive,
                members=run,
            )
        )
        number += len(list(files_in(run)))
    return chunks


@dataclass(frozen=True, kw_only=True)
class ArchiveChunk(Chunk):
    """This is some members of an archive."""

    archive: InputFile
    members: tuple[Member, ...]

    def fill(self, out: BatchBuilder) -> Iterator[Batch]:
        with unchanged(self.archive.stamp):
            for out.file, file in enumerate(open_members(self.archive, self.members), self.first_file):
                yield from reader_of(file.kind).read(file, out)

    def place(self, file: int, line: int) -> str:
        return f"{list(files_in(self.members))[file - self.first_file].path}, line {line:,}"


def open_members(file: InputFile, members: tuple[Member, ...]) -> Iterator[InputFile]:
    """Yield the files that these members hold. Each can be opened until the next is asked for."""
    with open_container(file) as container:
        held = {}
        if file.compression and not _is_in_stored_order(members):
            entries = sorted((member.entry for member in members), key=lambda entry: entry.position)
            for entry in entries:
                if entry.position not in held:  # hard links share their bytes
                    held[entry.position] = opener_of(container, entry, hold=True)
        for member in members:
            reader_seeks = member.file.kind not in ("text", "jsonl", "json")
            opener = held.get(member.entry.position) or opener_of(container, member.entry, hold=reader_seeks)
            inner = structs.replace(member.file, opener=opener)
            if inner.kind in ARCHIVE_KINDS:
                for run in _passes(member.members):
                    yield from open_members(inner, run)
            else:
                yield inner


def _is_in_stored_order(members: tuple[Member, ...]) -> bool:
    positions = [member.entry.position for member in members]
    return positions == sorted(positions)


def _passes(members: tuple[Member, ...]) -> list[tuple[Member, ...]]:
    """Group members by what one pass over a compressed archive gives: those that lie in order, or fit in memory."""
    runs: list[list[Member]] = []
    size = 0
    is_in_order = True
    for member in members:
        size += member.entry.size
        if runs:
            is_in_order &= member.entry.position >= runs[-1][-1].entry.position
        if not runs or (size > HELD_BYTES and not is_in_order):
            runs.append([])
            size = member.entry.size
            is_in_order = True
        runs[-1].append(member)
    return [tuple(run) for run in runs]


def list_archive(file: InputFile, reading: Reading) -> tuple[InputFile, tuple[Member, ...]]:
    """Return an archive and its members. For a compressed tar, that takes a pass over all of it."""
    return _Lister(file, reading).list(file, depth=1)


class _Lister:
    """This lists one archive and those inside it, which share its limit on size."""

    def __init__(self, outermost: InputFile, reading: Reading) -> None:
        self._outermost = outermost
        self._reading = reading
        self._bytes_left = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * outermost.size)

    def list(self, file: InputFile, depth: int) -> tuple[InputFile, tuple[Member, ...]]:
        if depth > MAX_DEPTH:
            raise TokenmillError(f"{file.path} is an archive more than {MAX_DEPTH} deep in others. Unpack them first.")
        if file.kind == "zip" and _is_package(file):
            return structs.replace(file, kind="binary", opener=None), ()
        with open_container(file) as container:
            found = self._inspect_all(file, container, depth)
            wanted = _data_entries(file.path, container, {parts: entry for parts, (entry, _) in found.items()})
        members = []
        for parts in wanted:
            member = found[parts][1]
            if isinstance(member, TokenmillError):
                raise member
            members.append(member)
        if (
            file.compression
            and len(_passes(tuple(each for each in members if each.file.kind not in SKIPPED_KINDS))) > MAX_PASSES
        ):
            logger.info("%s is too large to sort, so its files are read as stored, not by name.", file.path)
            members.sort(key=lambda member: member.entry.position)
        return structs.replace(file, opener=None), tuple(members)

    def _inspect_all(
        self, file: InputFile, container: Tar | Zip, depth: int
    ) -> dict[Parts, tuple[Entry, Member | TokenmillError]]:
        """Only at the end is it known which entries are data, so an entry's error waits until then."""
        found: dict[Parts, tuple[Entry, Member | TokenmillError]] = {}
        for entry in container.entries():
            if entry.same_as in found:
                entry = found[entry.same_as][0]._replace(parts=entry.parts, same_as=entry.same_as)
            self._bytes_left -= entry.size + _ENTRY_BYTES
            self._require_within_limit()
            try:
                # As in unpacking, a later entry replaces one of the same name.
                found[entry.parts] = entry, self._inspect(file, container, entry, found, depth)
            except TokenmillError as error:
                found[entry.parts] = entry, error
        self._require_within_limit()
        return found

    def _inspect(
        self,
        archive: InputFile,
        container: Tar | Zip,
        entry: Entry,
        found: dict[Parts, tuple[Entry, Member | TokenmillError]],
        depth: int,
    ) -> Member:
        path = "/".join((archive.path, *entry.parts))
        if entry.is_link:
            return Member(entry, InputFile(path, archive.stamp, 0, "link"))
        original = found[entry.same_as][1] if entry.same_as else None
        if isinstance(original, Member):  # going back for its bytes would start the decompression again
            return Member(entry, structs.replace(original.file, path=path), original.members)
        opener = opener_of(container, entry, hold=bool(archive.compression))
        with opener() as stream:
            head = stream.read(HEAD_BYTES)
        file = identify(InputFile(path, archive.stamp, entry.size, opener=opener), head, self._reading)
        if file.kind not in ARCHIVE_KINDS:
            return Member(entry, structs.replace(file, opener=None))
        if not archive.compression:
            file = structs.replace(file, opener=opener_of(container, entry, hold=True))
        return Member(entry, *self.list(file, depth + 1))

    def _require_within_limit(self) -> None:
        if self._bytes_left < 0:
            raise TokenmillError(
                f"{self._outermost.path} would unpack to over {MAX_EXPANSION} times its size, which is the limit. "
                "If it is sound, unpack it and pass the folder."
            )


def _is_package(file: InputFile) -> bool:
    """Whether a zip is really an Office file, a JAR, a wheel, a checkpoint or the like."""
    if file.path.lower().endswith(".zip"):
        return False
    try:
        with open_container(file) as container:
            paths = [entry.parts for entry in container.entries() if entry.parts]
    except TokenmillError:
        if named_kind(file.path) or not split_suffixes(file.path)[0]:
            raise
        return True
    is_package = any(
        parts[0] in _PACKAGE_MARKS or parts[0].endswith(".dist-info") or parts[-1] == "data.pkl" for parts in paths
    )
    if is_package and file.path.lower().endswith((".csv", ".tsv", ".txt")):
        raise TokenmillError(f"{file.path} is an Office file under another name. Export it as CSV or plain text.")
    return is_package


def _data_entries(path: str, container: Tar | Zip, entries: dict[Parts, Entry]) -> list[Parts]:
    """Return the entries that a walk of the unpacked folder would take, in its order."""
    listings: defaultdict[Parts, set[tuple[str, str]]] = defaultdict(set)
    for parts in entries:
        for depth, name in enumerate(parts):
            listings[parts[:depth]].add((name, "folder" if depth + 1 < len(parts) else "file"))
    walker = Walker(
        name_of=lambda parts: "/".join((path, *parts)),
        list_folder=lambda parts: listings.get(parts, ()),
        read=lambda parts: container.open(entries[parts]).read(HELD_BYTES),
    )
    return [parts for parts, _ in walker.walk()]
