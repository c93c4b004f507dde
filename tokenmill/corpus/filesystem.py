"""The one place where inputs are opened, listed and stamped. It goes through fsspec."""

import functools
import glob
import os
import re
import stat
from collections.abc import Iterable
from typing import IO, Any, NamedTuple, cast

import xxhash
from fsspec.implementations.local import LocalFileSystem

from ..errors import TokenmillError
from ..storage.locations import is_url, locate, shown
from ..storage.ranges import RangeFile, Ranges
from ..storage.remote import store

HEAD_BYTES = 1 << 16
SAMPLED_BLOCKS = 32
SAMPLED_BLOCK_BYTES = 4096
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Stamp(NamedTuple):
    """Tells whether a file has changed, without reading all of it. Stored results are recognised by these."""

    path: str  # absolute, or a URL with whatever credential it needs
    size: int
    modified_ns: int  # for a URL, a hash of its ETag
    digest: str  # of the head; and of blocks spread over the rest, unless there is an ETag

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    def for_key(self) -> "Stamp":
        """Without what may change while the file does not: a URL's signature, or a commit to another file."""
        return self._replace(path=re.sub(r"@[0-9a-f]{40}/", "/", shown(self.path))) if self.is_remote else self


class Entry(NamedTuple):
    name: str
    is_folder: bool  # or a link to one
    is_link: bool


class _LocalFiles(LocalFileSystem):
    """fsspec's local file system, where that breaks a promise or is slow over many small files.

    Its `info` rounds the time that stamps hold, its `glob` takes in hidden files and does not follow links to
    folders, and its other methods make system calls for each file that nothing here needs.
    """

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        status = os.stat(path)
        kind = _TYPES.get(stat.S_IFMT(status.st_mode), "other")
        return {"name": path, "type": kind, "size": status.st_size, "mtime_ns": status.st_mtime_ns}

    def glob(self, path: str, **options: Any) -> list[str]:
        return glob.glob(path, recursive=True)

    def ls(self, path: str, **options: Any) -> list[dict[str, Any]]:
        with os.scandir(path) as listing:
            return [
                {"name": entry.path, "type": "directory" if entry.is_dir() else "file", "islink": entry.is_symlink()}
                for entry in listing
            ]

    def cat_file(self, path: str, start: int = 0, end: int = 0, **options: Any) -> bytes:
        descriptor = os.open(path, _READ_ONLY)
        try:
            if start:
                os.lseek(descriptor, start, os.SEEK_SET)
            data = os.read(descriptor, end - start)
            while len(data) < end - start and (more := os.read(descriptor, end - start - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)

    def open(self, path: str, **options: Any) -> IO[bytes]:
        return open(path, "rb", buffering=0)


_files = _LocalFiles()


def resolve(pattern: str, flag: str) -> str:
    """The path or glob that the user means. `flag` is the argument that gave it."""
    pattern = pattern.removeprefix("file://")
    location = None if ":/" not in pattern or exists(pattern) else locate(pattern, f"--{flag}")
    return location if isinstance(location, str) else os.path.expanduser(pattern)


def exists(path: str) -> bool:
    """True for a broken link too, so that reading it gives the message."""
    return _files.lexists(path)


def is_folder(path: str) -> bool:
    return _files.isdir(os.path.abspath(path))


def is_link(path: str) -> bool:
    return os.path.islink(path.rstrip(os.sep))


def real_path(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def absolute_paths(paths: list[str]) -> list[str]:
    """`os.path.abspath` of each, which would ask for the working folder every time."""
    if os.name == "nt" or any(map(is_url, paths)):
        return [path if is_url(path) else os.path.abspath(path) for path in paths]
    prefix = "" if all(path.startswith("/") for path in paths) else os.path.join(os.getcwd(), "")
    return [os.path.normpath(path if path.startswith("/") else prefix + path) for path in paths]


def match_glob(pattern: str) -> list[str]:
    return _files.glob(pattern)


def list_folder(folder: str) -> list[Entry]:
    """Sorted by name."""
    try:
        listing = _files.ls(folder, detail=True)
    except OSError as error:
        raise unreadable(folder, error) from None
    name_start = len(os.path.join(folder, ""))
    return sorted(Entry(info["name"][name_start:], info["type"] == "directory", info["islink"]) for info in listing)


def open_file(path: str) -> IO[bytes]:
    return _files.open(path)


def open_stamped(stamp: Stamp, ranges: Ranges | None = None) -> IO[bytes]:
    """`ranges` holds what has been fetched of a remote file."""
    if not stamp.is_remote:
        return open_file(stamp.path)
    return cast(IO[bytes], RangeFile(ranges or start_fetching(stamp, ())))


def start_fetching(stamp: Stamp, expected: Iterable[range]) -> Ranges:
    return Ranges(functools.partial(store.read, stamp.path), stamp.size, expected)


def read_file(path: str) -> bytes:
    """A small file, whole."""
    try:
        with open_file(path) as file:
            return file.read()
    except OSError as error:
        raise unreadable(path, error) from None


def unreadable(path: str, error: OSError) -> TokenmillError:
    if os.path.islink(path) and "annex/objects/" in os.readlink(path):
        return TokenmillError(f"{path} is a git-annex link whose data is not here. Run `git annex get`.")
    return TokenmillError(f"{path} cannot be read ({error.strerror or error}). Mend that, or leave it out.")


def stamp_file(path: str, absolute_path: str = "") -> tuple[Stamp, bytes]:
    """A file's stamp, and its first bytes. `absolute_path` saves working that out."""
    if is_url(path):
        return _stamp_remote(path)
    try:
        info = _files.info(path)
        if info["type"] != "file":
            raise TokenmillError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
        size = info["size"]
        head = _files.cat_file(path, 0, min(HEAD_BYTES, size))
        stamp = Stamp(absolute_path or os.path.abspath(path), size, info["mtime_ns"], xxhash.xxh3_64_hexdigest(head))
        return _with_sampled_blocks(stamp, head) if size > HEAD_BYTES else stamp, head
    except OSError as error:
        raise unreadable(path, error) from None


def _stamp_remote(url: str) -> tuple[Stamp, bytes]:
    try:
        info = store.file_info(url)
        if info is None:
            raise store.not_found(url)
        head = store.read(url, 0, min(HEAD_BYTES, info.size))
        stamp = Stamp(url, info.size, _hash_of_version(info), xxhash.xxh3_64_hexdigest(head))
        return _with_sampled_blocks(stamp, head) if info.size > HEAD_BYTES and not info.version else stamp, head
    except OSError as error:
        raise unreadable(shown(url), error) from None


def _hash_of_version(info: store.Info) -> int:
    return xxhash.xxh3_64_intdigest(info.version.encode())


def _with_sampled_blocks(stamp: Stamp, head: bytes) -> Stamp:
    digest = xxhash.xxh3_64(head)
    with open_stamped(stamp) as file:
        for block in range(1, SAMPLED_BLOCKS + 1):
            file.seek((stamp.size - SAMPLED_BLOCK_BYTES) * block // SAMPLED_BLOCKS)
            digest.update(file.read(SAMPLED_BLOCK_BYTES))
    return stamp._replace(digest=digest.hexdigest())


def read_stamped(stamp: Stamp) -> bytes:
    """A local file of at most `HEAD_BYTES`, whole. Its stamp's digest covers all of it, and so shows a change."""
    try:
        data = _files.cat_file(stamp.path, 0, stamp.size)
    except OSError as error:
        require_unchanged(stamp)
        raise unreadable(stamp.path, error) from None
    if xxhash.xxh3_64_hexdigest(data) != stamp.digest:
        raise _changed(stamp)
    return data


def require_unchanged(stamp: Stamp) -> None:
    try:
        now = _remote_version(stamp.path) if stamp.is_remote else _local_version(stamp.path)
    except FileNotFoundError:
        raise TokenmillError(
            f"{shown(stamp.path)} is gone, or this worker does not see it. "
            "Put it where every machine does, and run again."
        ) from None
    if now != (stamp.size, stamp.modified_ns):
        raise _changed(stamp)


def require_local_unchanged(stamp: Stamp) -> None:
    """Around each piece. A remote file is asked about only once, before the output is published."""
    if not stamp.is_remote:
        require_unchanged(stamp)


def _local_version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _remote_version(url: str) -> tuple[int, int]:
    info = store.file_info(url)
    if info is None:
        raise store.not_found(url)
    return info.size, _hash_of_version(info)


def _changed(stamp: Stamp) -> TokenmillError:
    return TokenmillError(f"{shown(stamp.path)} changed during the run. Run again once nothing is writing to it.")
