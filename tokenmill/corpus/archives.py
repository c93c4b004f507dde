"""Tar and zip archives, read as the folders that they hold."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct, structs

from ..errors import TokenmillError
from . import containers
from .bookkeeping import find_bookkeeping
from .containers import Entry, Tar, Zip, open_container, opener_of
from .detection import ARCHIVE_KINDS, names_data
from .files import SKIPPED_KINDS, InputFile, identify
from .filesystem import HEAD_BYTES, require_local_unchanged
from .pieces import Piece, group_sizes, read_file
from .records import NextFile, Record
from .spec import Reading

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
Parts = tuple[str, ...]


class Member(Struct, frozen=True):
    entry: Entry
    file: InputFile
    members: tuple["Member", ...] = ()  # if it is an archive itself


class Archive(Struct, frozen=True):
    file: InputFile
    members: tuple[Member, ...]  # in the order of reading

    def files(self) -> Iterator[InputFile]:
        """All that it holds, at any depth."""
        if self.file.kind not in ARCHIVE_KINDS:
            yield self.file
        for member in self.members:
            yield from Archive(member.file, member.members).files()

    def cut(self, first_number: int, piece_bytes: int) -> list[Piece]:
        """Its readable files are numbered from `first_number`."""
        members = _readable(self.members)
        if self.file.compression:
            runs = _passes(members)
        else:
            if self.file.kind == "zip":  # each piece has to read the whole list of entries
                piece_bytes = max(piece_bytes, _ENTRY_BYTES * len(self.members))
            groups = group_sizes([member.entry.size for member in members], piece_bytes)
            runs = [members[start:end] for start, end in groups]
        pieces: list[Piece] = []
        number = first_number
        for run in runs:
            pieces.append(ArchivePiece(self.file, number, run))
            number += sum(file.kind not in SKIPPED_KINDS for file in Archive(self.file, run).files())
        return pieces


class ArchivePiece(Struct, frozen=True):
    """Some members of an archive."""

    file: InputFile
    file_number: int
    members: tuple[Member, ...]
    counts_from_its_start: ClassVar[bool] = False

    @property
    def size(self) -> int:
        return sum(member.entry.size for member in self.members)

    @property
    def size_is_of_text(self) -> bool:
        return all(member.file.is_seekable and member.file.kind not in _DENSE_KINDS for member in self.members)

    def read(self, reading: Reading) -> Iterator[Record]:
        require_local_unchanged(self.file.stamp)
        yield from _read_members(self.file, self.members, reading)
        require_local_unchanged(self.file.stamp)


def _read_members(file: InputFile, members: tuple[Member, ...], reading: Reading) -> Iterator[Record]:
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
                for run in _passes(_readable(member.members)):
                    yield from _read_members(inner, run, reading)
            else:
                yield from read_file(inner, reading)
                yield NextFile()


def _readable(members: tuple[Member, ...]) -> tuple[Member, ...]:
    return tuple(member for member in members if member.file.kind not in SKIPPED_KINDS)


def _is_in_stored_order(members: tuple[Member, ...]) -> bool:
    positions = [member.entry.position for member in members]
    return positions == sorted(positions)


def _passes(members: tuple[Member, ...]) -> list[tuple[Member, ...]]:
    """Runs of members that one pass over a compressed archive can give: those that lie in order, or fit in memory."""
    runs: list[list[Member]] = []
    size = 0
    is_in_order = True
    for member in members:
        size += member.entry.size
        if runs:
            is_in_order &= member.entry.position >= runs[-1][-1].entry.position
        if not runs or (size > containers.HELD_BYTES and not is_in_order):
            runs.append([])
            size = member.entry.size
            is_in_order = True
        runs[-1].append(member)
    return [tuple(run) for run in runs]


def list_archive(file: InputFile, reading: Reading) -> Archive:
    """Find out what an archive holds. For a compressed tar, that takes a pass over all of it."""
    return _Lister(file, reading).list(file, depth=1)


class _Lister:
    """Lists one archive and those inside it, which share its limit on size."""

    def __init__(self, outermost: InputFile, reading: Reading) -> None:
        self._outermost = outermost
        self._reading = reading
        self._bytes_left = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * outermost.size)

    def list(self, file: InputFile, depth: int) -> Archive:
        if depth > MAX_DEPTH:
            raise TokenmillError(f"{file.path} is an archive more than {MAX_DEPTH} deep in others. Unpack them first.")
        if file.kind == "zip" and _is_package(file):
            return Archive(structs.replace(file, kind="binary", opener=None), ())
        with open_container(file) as container:
            found = self._inspect_all(file, container, depth)
            wanted = _without_bookkeeping(file.path, container, {parts: entry for parts, (entry, _) in found.items()})
        members = []
        for parts in sorted(wanted):
            member = found[parts][1]
            if isinstance(member, TokenmillError):
                raise member
            members.append(member)
        if file.compression and len(_passes(_readable(tuple(members)))) > MAX_PASSES:
            logger.warning("%s is too large to sort, so its files are read as stored, not by name.", file.path)
            members.sort(key=lambda member: member.entry.position)
        return Archive(structs.replace(file, opener=None), tuple(members))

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
        inner = self.list(file, depth + 1)
        return Member(entry, inner.file, inner.members)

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
        if names_data(file.path):
            raise
        return True
    is_package = any(
        parts[0] in _PACKAGE_MARKS or parts[0].endswith(".dist-info") or parts[-1] == "data.pkl" for parts in paths
    )
    if is_package and file.path.lower().endswith((".csv", ".tsv", ".txt")):
        raise TokenmillError(f"{file.path} is an Office file under another name. Export it as CSV or plain text.")
    return is_package


def _without_bookkeeping(path: str, container: Tar | Zip, entries: dict[Parts, Entry]) -> list[Parts]:
    """The entries that a walk of the unpacked folder would take."""
    visible = [parts for parts in entries if parts and not any(part.startswith(".") for part in parts)]
    files: defaultdict[Parts, set[str]] = defaultdict(set)
    folders: defaultdict[Parts, set[str]] = defaultdict(set)
    for parts in visible:
        files[parts[:-1]].add(parts[-1])
        for depth in range(len(parts) - 1):
            folders[parts[:depth]].add(parts[depth])

    def bookkeeping_in(folder: Parts) -> set[Parts]:
        names = find_bookkeeping(
            "/".join((path, *folder)),
            files=files[folder],
            folders=folders[folder],
            list_files=lambda name: files[(*folder, name)],
            read=lambda name: container.open(entries[(*folder, *name.split("/"))]).read(containers.HELD_BYTES),
        )
        return {(*folder, *name.split("/")) for name in names}

    left_out = set().union(*map(bookkeeping_in, files.keys() | folders.keys()))
    return [parts for parts in visible if not any(parts[: end + 1] in left_out for end in range(len(parts)))]
