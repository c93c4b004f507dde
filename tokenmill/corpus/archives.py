"""Read tar and zip archives as the folders that they hold. Nothing is written to disk.

Listing an archive gives an `InputFile` for each file in it, at any depth. `open_members` lets readers open those.
"""

import contextlib
import io
import itertools
import logging
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import IO, cast

from msgspec import structs

from ..errors import TokenmillError
from ..storage.downloads import RangeFile
from .compression import damaged, zstd
from .detection import ARCHIVE_KINDS, identify, named_kind, split_suffixes
from .discovery import Parts, Walker
from .input_file import HEAD_BYTES, SKIPPED_KINDS, InputFile, Opener, group_sizes
from .source import Reading

logger = logging.getLogger(__name__)
HELD_BYTES = 1 << 27  # how much of an archive a worker may hold in memory
MAX_DEPTH = 3  # of archives in archives
# Text shrinks 3 to 30 times. Past both limits an archive is taken for a bomb, and refused by its headers alone.
MAX_EXPANSION = 500
ALWAYS_ALLOWED_BYTES = 1 << 30
MAX_PASSES = 8  # over a compressed tar, to put its members in order
_ENTRY_BYTES = 4096  # what listing one member costs, as bytes of text
_REWIND_BYTES = 1 << 22  # a reader may look this far into a larger member and go back, at no cost
_MAX_HEADER_BYTES = 1 << 20
# A zip that has one of these is a document or a program, and as binary as a picture.
_PACKAGE_MARKS = ("[Content_Types].xml", "mimetype", "META-INF", "AndroidManifest.xml", "EGG-INFO")
_ZIP_ENCRYPTED = 0x1
_ZIP_UTF8_NAME = 0x800
_UNPACKING_ERRORS = (zlib.error, lzma.LZMAError, zstd.ZstdError, EOFError, UnicodeError, NotImplementedError)

Member = tuple[InputFile, list[InputFile]]  # an entry of an archive, and its files: itself, unless it is an archive too


class Tar:
    """This is an open tar archive. `tarfile` reads its headers through it, so that they can be checked."""

    def __init__(self, archive: InputFile, stream: IO[bytes]) -> None:
        self._archive = archive
        self._stream = stream
        self._last_read = b""
        self.seek = stream.seek
        self.tell = stream.tell

    def read(self, size: int) -> bytes:
        """Give `tarfile` a header. It would read one of any size into memory."""
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise damaged(self._archive.path, "a header is too large")
        self._last_read = self._stream.read(size)
        return self._last_read

    def members(self) -> Iterator[tuple[Parts, InputFile]]:
        """Yield the members as stored. `tarfile` takes a bad or missing header for the end, so this checks it."""
        path = self._archive.path
        seen: dict[Parts, InputFile] = {}
        try:
            for info in tarfile.TarFile(fileobj=cast(IO[bytes], self), encoding="utf-8"):
                if info.issparse():
                    raise TokenmillError(f"{path}/{info.name} is stored as a sparse file. Unpack the archive first.")
                if info.size < 0:
                    raise damaged(path, "a member has a negative size")
                if info.isdir():
                    continue
                parts, member = _member(self._archive, info.name, info.offset_data, info.size, is_link=not info.isreg())
                if info.islnk() and (original := seen.get(_parts(info.linkname))):  # a hard link shares its bytes
                    member = structs.replace(original, path=member.path)
                seen[parts] = member
                yield parts, member
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise damaged(path, error) from None
        if self._last_read != bytes(tarfile.BLOCKSIZE):
            raise damaged(path, "a header or the end mark is missing")
        while rest := self._stream.read(_REWIND_BYTES):
            if rest.strip(b"\0"):
                raise damaged(path, "it goes on after its end mark; joined tar archives must be passed apart")

    def open(self, member: InputFile) -> IO[bytes]:
        """Open a member. `tarfile` can do that only after reading all the headers before it."""

        def fetch(start: int, end: int) -> bytes:
            self._stream.seek(member.position + start)
            if len(data := self._stream.read(end - start)) < end - start:
                raise damaged(self._archive.path, "it ends inside a member")
            return data

        return io.BufferedReader(RangeFile(fetch, member.size), min(max(member.size, 1), _REWIND_BYTES))


class Zip:
    """This is an open zip archive."""

    def __init__(self, archive: InputFile, stream: IO[bytes]) -> None:
        self._archive = archive
        self._zip = zipfile.ZipFile(stream)

    def members(self) -> Iterator[tuple[Parts, InputFile]]:
        """Yield the members as stored. `zipfile` reads only the last of joined archives, and lets members overlap."""
        path = self._archive.path
        stored = sorted(enumerate(self._zip.infolist()), key=lambda pair: pair[1].header_offset)
        if stored and stored[0][1].header_offset > len(b"PK\x07\x08"):
            raise damaged(path, "data lies before its first member; joined zip archives must be passed apart")
        end = 0
        for number, info in stored:
            if info.header_offset < end:
                raise damaged(path, "its members overlap")
            end = info.header_offset + info.compress_size
            name = info.filename
            if not info.flag_bits & _ZIP_UTF8_NAME:  # as unzip would name it
                name = info.orig_filename.encode("cp437").decode(errors="surrogateescape")
            name = name.replace("\\", "/")
            if not name.endswith("/"):
                yield _member(
                    self._archive, name, number, info.file_size, is_link=stat.S_ISLNK(info.external_attr >> 16)
                )

    def open(self, member: InputFile) -> IO[bytes]:
        info = self._zip.infolist()[member.position]
        if info.flag_bits & _ZIP_ENCRYPTED:
            raise TokenmillError(f"{member.path} is encrypted. Unpack the archive, and pass the folder.")
        try:
            return self._zip.open(info)
        except NotImplementedError:
            method = zipfile.compressor_names.get(info.compress_type, "a method")  # type: ignore[attr-defined]
            raise TokenmillError(
                f"{member.path} is packed with {method}, which tokenmill cannot read. Unpack the archive first."
            ) from None


def _parts(name: str) -> Parts:
    return tuple(part for part in name.split("/") if part not in ("", ".", ".."))


def _member(archive: InputFile, name: str, position: int, size: int, *, is_link: bool) -> tuple[Parts, InputFile]:
    """Describe a member. A link is anything without bytes of its own, such as a device."""
    parts = _parts(name)
    member = InputFile("/".join((archive.path, *parts)), archive.stamp, size, archive.root, position=position)
    member.kind = "link" if is_link else "binary"
    member.archives = (*archive.archives, archive)
    return parts, member


@contextlib.contextmanager
def _unpacking(archive: InputFile) -> Iterator[Tar | Zip]:
    with archive.open() as stream:
        try:
            yield (Tar if archive.kind == "tar" else Zip)(structs.replace(archive, opener=None), stream)
        except (zipfile.BadZipFile, *_UNPACKING_ERRORS) as error:
            raise damaged(archive.path, str(error) or "it ends inside a member") from None


def _opener(container: Tar | Zip, member: InputFile, *, hold: bool) -> Opener:
    """Return what opens a member as often as a reader likes. With `hold`, one that fits is read into memory now."""
    stream = container.open(member)
    if hold and member.size <= HELD_BYTES:
        data = stream.read()
        return lambda: io.BytesIO(data)

    def rewound() -> contextlib.AbstractContextManager[IO[bytes]]:
        stream.seek(0)
        return contextlib.nullcontext(stream)

    return rewound


def list_archive(archive: InputFile, reading: Reading) -> list[InputFile]:
    """Return the files in an archive, in the order of reading. For a compressed tar, that takes a pass over it all."""
    bytes_left = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.size)

    def spend(size: int) -> None:
        """The archives inside this one share its limit."""
        nonlocal bytes_left
        bytes_left -= size
        if bytes_left < 0:
            raise TokenmillError(
                f"{archive.path} would unpack to over {MAX_EXPANSION} times its size, which is the limit. "
                "If it is sound, unpack it and pass the folder."
            )

    return _list(archive, reading, spend)


def _list(archive: InputFile, reading: Reading, spend: Callable[[int], None]) -> list[InputFile]:
    depth = len(archive.archives) + 1
    if depth > MAX_DEPTH:
        raise TokenmillError(f"{archive.path} is an archive more than {MAX_DEPTH} deep in others. Unpack them first.")
    if archive.kind == "zip" and _is_package(archive):
        return [structs.replace(archive, kind="binary", opener=None)]
    members = {}
    # Only at the end is it known which members are data, so a member's error waits until then.
    contents: dict[int, list[InputFile] | TokenmillError] = {}
    with _unpacking(archive) as container:
        for parts, member in container.members():
            spend(member.size + _ENTRY_BYTES)
            members[parts] = member  # as in unpacking, a later member replaces one of the same name
            try:
                # Going back for a hard link starts the decompression again, so only an error is worth that.
                if not isinstance(contents.get(member.position), list):
                    contents[member.position] = _files_of(container, member, reading, spend)
            except TokenmillError as error:
                contents[member.position] = error
        spend(0)
        wanted = _data_members(archive.path, container, members)
    files = []
    for member in wanted:
        if isinstance(found := contents[member.position], TokenmillError):
            raise found
        files += [
            structs.replace(file, path=member.path if len(file.archives) == depth else file.path) for file in found
        ]
    readable = _members_at(depth, (file for file in files if file.kind not in SKIPPED_KINDS))
    if archive.compression and len(_passes(readable)) > MAX_PASSES:
        logger.info("%s is too large to sort, so its files are read as stored, not by name.", archive.path)
        files.sort(key=lambda file: (*file.archives, file)[depth].position)
    return files


def _files_of(
    container: Tar | Zip, member: InputFile, reading: Reading, spend: Callable[[int], None]
) -> list[InputFile]:
    """Find out what a member holds. Return it, or if it is an archive too, the files in it."""
    if member.kind == "link":
        return [member]
    is_streamed = bool(member.archives[-1].compression)
    file = structs.replace(member, opener=_opener(container, member, hold=is_streamed))
    with file.open() as stream:
        identify(file, stream.read(HEAD_BYTES), reading)
    if file.kind not in ARCHIVE_KINDS:
        return [structs.replace(file, opener=None)]
    if not is_streamed:
        file.opener = _opener(container, member, hold=True)
    return _list(file, reading, spend)


def _is_package(file: InputFile) -> bool:
    """Say whether a zip is really an Office file, a JAR, a wheel, a checkpoint or the like."""
    if file.path.lower().endswith(".zip"):
        return False
    try:
        with _unpacking(file) as container:
            paths = [parts for parts, _ in container.members() if parts]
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


def _data_members(path: str, container: Tar | Zip, members: dict[Parts, InputFile]) -> list[InputFile]:
    """Return the members that a walk of the unpacked folder would take, in its order."""
    listings: defaultdict[Parts, dict[tuple[str, str], None]] = defaultdict(dict)
    for parts in members:
        for depth, name in enumerate(parts):
            listings[parts[:depth]][name, "folder" if depth + 1 < len(parts) else "file"] = None
    walker = Walker(path, listings.__getitem__, lambda parts: container.open(members[parts]).read(HELD_BYTES))
    return [members[parts] for parts, _ in walker.walk()]


def _members_at(depth: int, files: Iterable[InputFile]) -> list[Member]:
    """Group files by the entry that holds them, that many archives deep. At depth 0 the entries are stored files."""
    groups = itertools.groupby(files, lambda file: (*file.archives, file)[depth])
    return [(entry, list(own)) for entry, own in groups]


def _passes(members: list[Member]) -> list[list[Member]]:
    """Group members by what one pass over a compressed archive gives: those that lie in order, or fit in memory."""
    runs: list[list[Member]] = []
    size = 0
    is_in_order = True
    for entry, files in members:
        size += entry.size
        if runs:
            is_in_order &= entry.position >= runs[-1][-1][0].position
        if not runs or (size > HELD_BYTES and not is_in_order):
            runs.append([])
            size = entry.size
            is_in_order = True
        runs[-1].append((entry, files))
    return runs


def cut_archive(files: list[InputFile], size: int) -> list[list[Member]]:
    """Group the files of one stored archive into runs of members, each of about `size` bytes if it can be cut."""
    archive = files[0].archives[0]
    members = _members_at(1, files)
    if archive.compression:
        return _passes(members)
    if archive.kind == "zip":  # each chunk has to read the whole list of members
        size = max(size, _ENTRY_BYTES * len(members))
    return [members[start:end] for start, end in group_sizes([entry.size for entry, _ in members], size)]


def open_members(files: Iterable[InputFile]) -> Iterator[InputFile]:
    """Yield these files, which lie in archives. Each can be opened until the next is asked for."""
    for archive, own in _members_at(0, files):
        yield from _open_in(archive, own)


def _open_in(archive: InputFile, files: list[InputFile]) -> Iterator[InputFile]:
    members = _members_at(len(archive.archives) + 1, files)
    for run in _passes(members) if archive.compression else [members]:
        with _unpacking(archive) as container:
            entries = {entry.position: entry for entry, _ in run}
            positions = [entry.position for entry, _ in run]
            held = {}
            if archive.compression and positions != sorted(positions):
                held = {position: _opener(container, entries[position], hold=True) for position in sorted(entries)}
            for entry, own in run:
                reader_seeks = entry.kind not in ("text", "jsonl", "json")
                opener = held.get(entry.position) or _opener(container, entry, hold=reader_seeks)
                opened = structs.replace(entry, opener=opener)
                yield from _open_in(opened, own) if entry.kind in ARCHIVE_KINDS else [opened] * len(own)
