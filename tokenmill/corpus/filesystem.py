"""The one place where inputs are opened, listed and stamped. It goes through fsspec, so far to local files only."""

import glob
import os
import stat
from typing import IO, Any, NamedTuple

import xxhash
from fsspec.implementations.local import LocalFileSystem

from ..errors import TokenmillError

HEAD_BYTES = 1 << 16
SAMPLED_BLOCKS = 32
SAMPLED_BLOCK_BYTES = 4096
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Stamp(NamedTuple):
    """Tells whether a file has changed, without reading all of it. Stored results are recognised by these."""

    path: str  # absolute
    size: int
    modified_ns: int
    digest: str  # of the head and of blocks spread over the rest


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
    if "://" in pattern and not exists(pattern):
        # The address itself may hold a password or a signature.
        raise TokenmillError(
            f"--{flag} takes local paths, not {pattern.partition('://')[0]}:// addresses. "
            "Download the data first, or for a Hub dataset use --dataset_name."
        )
    return os.path.expanduser(pattern)


def exists(path: str) -> bool:
    """True for a broken link too, so that reading it gives the message."""
    return _files.lexists(path)


def is_folder(path: str) -> bool:
    return _files.isdir(os.path.abspath(path))


def is_link(path: str) -> bool:
    return os.path.islink(path.rstrip(os.sep))


def real_path(path: str) -> str:
    return os.path.realpath(path)


def absolute_paths(paths: list[str]) -> list[str]:
    """`os.path.abspath` of each, which would ask for the working folder every time."""
    if os.name == "nt":
        return list(map(os.path.abspath, paths))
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
    try:
        info = _files.info(path)
        if info["type"] != "file":
            raise TokenmillError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
        size = info["size"]
        head = _files.cat_file(path, 0, min(HEAD_BYTES, size))
        digest = xxhash.xxh3_64_hexdigest(head + _sampled_blocks(path, size) if size > HEAD_BYTES else head)
    except OSError as error:
        raise unreadable(path, error) from None
    return Stamp(absolute_path or os.path.abspath(path), size, info["mtime_ns"], digest), head


def _sampled_blocks(path: str, size: int) -> bytes:
    blocks = []
    with open_file(path) as file:
        for block in range(1, SAMPLED_BLOCKS + 1):
            file.seek((size - SAMPLED_BLOCK_BYTES) * block // SAMPLED_BLOCKS)
            blocks.append(file.read(SAMPLED_BLOCK_BYTES))
    return b"".join(blocks)


def read_stamped(stamp: Stamp) -> bytes:
    """A file of at most `HEAD_BYTES`, whole. Its stamp's digest covers all of it, so that tells if it has changed."""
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
        info = _files.info(stamp.path)
    except FileNotFoundError:
        raise TokenmillError(
            f"{stamp.path} is gone, or this worker does not see it. Put it where every machine does, and run again."
        ) from None
    if info["size"] != stamp.size or info["mtime_ns"] != stamp.modified_ns:
        raise _changed(stamp)


def _changed(stamp: Stamp) -> TokenmillError:
    return TokenmillError(f"{stamp.path} changed during the run. Run again once nothing is writing to it.")
