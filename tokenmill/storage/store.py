"""A folder of output or of work files, through fsspec. This one is local; `remote.folder` has the kind behind a URL."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, TypeVar

import numpy as np
from fsspec.implementations.local import LocalFileSystem

from .locations import Location, shown
from .syncing import sync

Item = TypeVar("Item")
Result = TypeVar("Result")
CHUNK_BYTES = 1 << 20


class Info(NamedTuple):
    """What a listing says of a file or a folder."""

    is_folder: bool
    size: int = 0  # in a bucket a file may have a folder's name, and that folder then has the file's size
    version: str = ""  # the store's ETag, or whatever else changes when the file does
    modified: float | None = None


@dataclass(frozen=True)
class Store:
    """Files go by their names relative to the folder, with `/` between the parts."""

    location: Location
    filesystem = LocalFileSystem()
    is_remote = False

    def __new__(cls, location: Location = Path(), *args: Any, **options: Any) -> Any:
        if cls is Store and isinstance(location, str):
            from .remote.folder import RemoteStore

            return object.__new__(RemoteStore)
        return object.__new__(cls)

    def pinned(self) -> Self:
        """Return this store at a commit that cannot change, where it has commits."""
        return self

    def info(self, name: str = "") -> Info | None:
        """Describe a file or a folder, or return None if nothing is there."""
        try:
            status = os.stat(self.path / name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Info(stat.S_ISDIR(status.st_mode), status.st_size, str(status.st_mtime_ns), status.st_mtime)

    def entries(self) -> dict[str, Info]:
        """Describe what lies directly in the folder, by name."""
        return {name: info for name in self.names() if (info := self.info(name))}

    def tree(self) -> dict[str, Info]:
        """Describe all files below the folder, by their paths from it."""
        return {name: info for name in self.files() if (info := self.info(name))}

    @property
    def path(self) -> Path:
        """Only a local folder has one."""
        assert isinstance(self.location, Path)
        return self.location

    @property
    def name(self) -> str:
        return os.path.basename(str(self).rstrip("/"))

    def __str__(self) -> str:
        return shown(str(self.location))

    def __truediv__(self, name: str) -> "Store":
        return Store(self.path / name)

    def _address(self, name: str) -> str:
        return os.path.join(self._absolute, name)

    @cached_property
    def _absolute(self) -> str:
        return str(self.path.absolute())

    def exists(self, name: str = "") -> bool:
        return bool(self.filesystem.lexists(self._address(name)))

    def is_file(self, name: str) -> bool:
        return bool(self.filesystem.isfile(self._address(name)))

    def is_folder(self, name: str) -> bool:
        return bool(self.filesystem.isdir(self._address(name)))

    def names(self) -> list[str]:
        """What lies directly in the folder, if it exists."""
        listed = self.filesystem.ls(self._address(""), detail=False) if self.is_folder("") else []
        return sorted(map(os.path.basename, listed))

    def files(self) -> list[str]:
        """All files below the folder."""
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file())

    def snapshot(self) -> "Store":
        """The same folder, for many questions about what it holds now."""
        return self

    def overlapped(self, call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """`map`, for a call that reads or writes here. Where that means waiting, later calls start meanwhile."""
        return map(call, items)

    def may_have_changed(self, name: str, since: str) -> bool:
        """Whether a file may have been changed after the file `since` was written."""
        return True

    def size(self, name: str) -> int:
        return int(self.filesystem.size(self._address(name)))

    def version(self, name: str) -> object:
        """Changes when the file is replaced. None if there is no such file."""
        try:
            info = self.filesystem.info(self._address(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return info["size"], info["mtime"]

    def open(self, name: str) -> IO[bytes]:
        return self.filesystem.open(self._address(name), "rb")

    def read_bytes(self, name: str, start: int = 0, size: int = -1) -> bytes:
        with self.open(name) as file:
            file.seek(start)
            return file.read(size)

    def read_range(self, name: str, start: int, end: int) -> bytes:
        """Bytes that the caller knows to be there."""
        return self.read_bytes(name, start, end - start)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """The object in a file; None if the file is missing or holds anything else."""
        try:
            value = json.loads(self.read_bytes(name)) if self.is_remote or self.is_file(name) else None
        except (ValueError, RecursionError, FileNotFoundError):
            return None
        return value if isinstance(value, dict) else None

    def map(self, name: str, dtype: Any, start: int = 0) -> np.ndarray:
        """The file from byte `start` on, as a read-only array. It holds a file descriptor for as long as it lives."""
        if self.size(name) == start:
            return np.empty(0, dtype)
        return np.memmap(self._address(name), dtype, "r", start)

    def sha256(self, name: str, advance: Callable[[int], None] = lambda size: None) -> str:
        digest = hashlib.sha256()
        with self.open(name) as file:
            while chunk := file.read(CHUNK_BYTES):
                digest.update(chunk)
                advance(len(chunk))
        return digest.hexdigest()

    @contextlib.contextmanager
    def writing(self, name: str, partial_suffix: str = "partial") -> Iterator[IO[bytes]]:
        """Write under a hidden name, then rename, so that the file is never seen in part."""
        partial = str(Path(name).with_name(f".{Path(name).name}.{partial_suffix}"))
        self.filesystem.makedirs(os.path.dirname(self._address(name)), exist_ok=True)
        try:
            with self.filesystem.open(self._address(partial), "wb") as file:
                yield file
            self.filesystem.mv(self._address(partial), self._address(name))
        finally:
            self.remove(partial)

    def write_bytes(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    def write_json(self, name: str, value: object) -> None:
        self.write_bytes(name, to_json(value))

    def move(self, name: str, target: "Store") -> None:
        """Move a local file to the same name in another folder."""
        target._move_in(Path(self._address(name)), name)

    def _move_in(self, path: Path, name: str) -> None:
        self.filesystem.makedirs(os.path.dirname(self._address(name)), exist_ok=True)
        self.filesystem.mv(str(path), self._address(name))

    def local_scratch(self) -> "Store":
        """A new folder on this machine, for files that will be moved here."""
        local = self / unique_name()
        local.path.mkdir(parents=True)
        return local

    def clear(self) -> None:
        """Remove the folder, with all that it holds."""
        shutil.rmtree(self.path, ignore_errors=True)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.rm_file(self._address(name))

    def remove_empty_parents(self, name: str) -> None:
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):  # not empty
                self.filesystem.rmdir(self._address(str(parent)))

    def sync(self, name: str = "") -> None:
        sync(Path(self._address(name)))


def unique_name() -> str:
    """For a scratch file, which a worker that was given up for lost may be making too."""
    return secrets.token_hex(8)


def to_json(value: object) -> bytes:
    # A file name that is not UTF-8 holds lone surrogates, which this writes as JSON escapes.
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def is_inside(name: str) -> bool:
    """Whether a name from a manifest stays within its folder."""
    path = Path(name)
    return not path.is_absolute() and ".." not in path.parts and bool(path.parts)
