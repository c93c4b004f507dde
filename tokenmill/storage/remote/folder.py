"""A folder behind a URL. Nothing is renamed there, and a file appears whole or not at all."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from ..locations import is_web, join
from ..ranges import RangeFile, Ranges
from ..store import CHUNK_BYTES, Info, Item, Result, Store
from ..threads import for_each, thread_map
from . import store

MAX_COPIES = 16
OVERLAPPED_CALLS = 8  # each may hold a few megabytes


@dataclass(frozen=True)
class RemoteStore(Store):
    location: str
    spool: Path | None = None  # where files are written before they are uploaded, on the machines that have it
    listed: dict[str, Info] | None = field(default=None, compare=False, repr=False)  # a snapshot's files
    is_remote = True

    def __repr__(self) -> str:
        return f"RemoteStore({str(self)!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A listing can be large, so a worker asks about the few files that it needs."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"listed": None}

    def __truediv__(self, name: str) -> "RemoteStore":
        return RemoteStore(self._address(name), self.spool)

    def _address(self, name: str) -> str:
        return join(self.location, name)

    def _info(self, name: str) -> Info | None:
        """Of a file."""
        return store.file_info(self._address(name)) if self.listed is None else self.listed.get(name)

    @functools.cached_property
    def _listed_folders(self) -> set[str]:
        return {"", *(parent.as_posix() for name in self.listed or () for parent in Path(name).parents)}

    def _file_info(self, name: str) -> Info:
        info = self._info(name)
        if info is None:
            raise store.not_found(self._address(name))
        return info

    def pinned(self) -> "RemoteStore":
        return replace(self, location=store.pin(self.location))

    def info(self, name: str = "") -> Info | None:
        return store.info(self._address(name))

    def entries(self) -> dict[str, Info]:
        return store.list_folder(self.location)

    def tree(self) -> dict[str, Info]:
        return store.list_files(self.location)

    def snapshot(self) -> "RemoteStore":
        """One listing answers for all files. A web server gives none."""
        return self if is_web(self.location) else replace(self, listed=store.list_files(self.location))

    def overlapped(self, call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return thread_map(call, items, OVERLAPPED_CALLS)

    def exists(self, name: str = "") -> bool:
        return self.is_file(name) or self.is_folder(name)

    def is_file(self, name: str) -> bool:
        return self._info(name) is not None

    def is_folder(self, name: str) -> bool:
        return bool((self / name).names()) if self.listed is None else name in self._listed_folders

    def names(self) -> list[str]:
        return sorted(store.list_folder(self.location))

    def files(self) -> list[str]:
        return sorted(store.list_files(self.location) if self.listed is None else self.listed)

    def may_have_changed(self, name: str, since: str) -> bool:
        """A store does not let a file decay, so one that is older need not be downloaded to be checked."""
        ours, theirs = (self._file_info(each).modified for each in (name, since))
        return ours is None or theirs is None or ours >= theirs

    def size(self, name: str) -> int:
        return self._file_info(name).size

    def version(self, name: str) -> object:
        info = self._info(name)
        return info and [info.size, info.version]

    def open(self, name: str) -> IO[bytes]:
        ranges = Ranges(functools.partial(store.read, self._address(name)), self.size(name))
        return cast(IO[bytes], RangeFile(ranges))

    def read_bytes(self, name: str, start: int = 0, size: int = -1) -> bytes:
        if self.listed is not None and name not in self.listed:
            raise store.not_found(self._address(name))
        if size < 0:
            return store.read_whole(self._address(name))[start:]
        return self.read_range(name, start, min(start + size, self.size(name)))

    def read_range(self, name: str, start: int, end: int) -> bytes:
        return store.read(self._address(name), start, end)

    def map(self, name: str, dtype: Any, start: int = 0) -> np.ndarray:
        """Of a temporary copy."""
        info = self._file_info(name)
        if info.size == start:
            return np.empty(0, dtype)
        return _mapped_copy(replace(self, listed={name: info}), name, info)[start:].view(dtype)

    def download(self, name: str, file: IO[bytes]) -> None:
        size = self.size(name)
        with RangeFile(Ranges(functools.partial(store.read, self._address(name)), size, [range(size)])) as stored:
            while chunk := stored.read(CHUNK_BYTES):
                file.write(chunk)
        file.flush()

    @contextlib.contextmanager
    def writing(self, name: str, partial_suffix: str = "partial") -> Iterator[IO[bytes]]:
        local = self.local_scratch()
        try:
            with (local.path / "file").open("wb") as file:
                yield file
            self.upload(local.path / "file", name)
        finally:
            local.clear()

    def write_bytes(self, name: str, data: bytes) -> None:
        store.write(self._address(name), data)

    def upload(self, path: Path, name: str) -> None:
        store.upload(path, self._address(name))

    def create(self, path: Path, name: str) -> bool:
        return store.create(path, self._address(name))

    def copy(self, name: str, target: "RemoteStore") -> None:
        store.copy(self._address(name), target._address(name))

    def _move_in(self, path: Path, name: str) -> None:
        self.upload(path, name)
        path.unlink()

    def local_scratch(self) -> Store:
        return Store(Path(tempfile.mkdtemp(dir=self.spool if self.spool and self.spool.is_dir() else None)))

    def clear(self) -> None:
        for_each(self.remove, self.files())

    def remove(self, name: str) -> None:
        store.remove(self._address(name))

    def remove_empty_parents(self, name: str) -> None:
        """A store has no folder without a file."""

    def sync(self, name: str = "") -> None:
        """What a store has taken is safe."""


@functools.lru_cache(maxsize=MAX_COPIES)
def _mapped_copy(folder: RemoteStore, name: str, version: Info) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        folder.download(name, file)
        return np.memmap(file, np.uint8, "r")
