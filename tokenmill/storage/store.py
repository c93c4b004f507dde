"""A `Store` is a folder of input, output or work files, on a disk or behind a URL.

Behind a URL nothing is renamed, and a file appears whole or not at all. `clients.py` makes the requests.
"""

import contextlib
import errno
import functools
import hashlib
import json
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self

from . import clients
from .clients import Info as Info
from .clients import copy_temporarily, request, temporary_copy
from .downloads import Ranges
from .locations import Location, is_web, join, parent, shown
from .network import Item, Result, for_each, not_found, thread_map

if TYPE_CHECKING:  # loading a tokenizer takes a Store, and no NumPy
    import numpy as np

READ_BYTES = 1 << 20
OVERLAPPED_CALLS = 8  # each may hold a few megabytes


@dataclass(frozen=True, repr=False)
class Store:
    """Files go by their names relative to the folder, with `/` between the parts. The name "" is the folder itself."""

    location: Location
    spool: Path | None = None  # where files are written before they are uploaded, on the machines that have it
    listed: dict[str, Info] | None = field(default=None, compare=False)  # a snapshot's files

    def __repr__(self) -> str:
        return f"Store({str(self)!r})"

    def __str__(self) -> str:
        return shown(str(self.location))

    def __truediv__(self, name: str) -> "Store":
        return Store(self._address(name) if self.is_remote else self.path / name, self.spool)

    def __getstate__(self) -> dict[str, Any]:
        """A listing can be large, so a worker asks about the few files that it needs."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"listed": None}

    @property
    def is_remote(self) -> bool:
        return isinstance(self.location, str)

    @property
    def path(self) -> Path:
        """Only a local folder has a path."""
        assert isinstance(self.location, Path)
        return self.location

    @property
    def name(self) -> str:
        return os.path.basename(str(self).rstrip("/"))

    @property
    def parent(self) -> "Store":
        """A bucket is its own parent, as a root folder is."""
        if not self.is_remote:
            return Store(self.path.parent)
        url = parent(self._address().rstrip("/"))
        return Store(url, self.spool) if "://" in url else self

    def _address(self, name: str = "") -> str:
        return join(self.location, name) if isinstance(self.location, str) else str(self.location / name)

    def _request(self, name: str, done: str, call: Callable[[clients.Client, str], Result]) -> Result:
        url = self._address(name)
        return request(url, done, lambda client: call(client, url))

    def pinned(self) -> Self:
        """Return this store at a commit that cannot change, where it has commits."""
        if not str(self).startswith("hf://"):
            return self
        return replace(self, location=self._request("", "read", lambda client, url: client.pin(url)))

    def snapshot(self) -> "Store":
        """Return the same folder, with one listing that answers many questions about what it holds now."""
        return replace(self, listed=self.tree()) if self.is_remote and not is_web(str(self)) else self

    def overlapped(self, call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Map a call that reads or writes here. Where that means waiting, later calls start meanwhile."""
        return thread_map(call, items, OVERLAPPED_CALLS) if self.is_remote else map(call, items)

    # Looking

    def info(self, name: str = "") -> Info | None:
        """Describe a file or a folder, or return None if nothing is there."""
        if self.is_remote:
            return self._request(name, "read", lambda client, url: client.info(url))
        try:
            status = os.stat(self._address(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Info(stat.S_ISDIR(status.st_mode), status.st_size, str(status.st_mtime_ns), status.st_mtime)

    def file_info(self, name: str = "") -> Info | None:
        """Describe a file, or return None if there is none. In a bucket this takes one request."""
        if self.listed is not None:
            return self.listed.get(name)
        if self.is_remote:
            return self._request(name, "read", lambda client, url: client.file_info(url))
        return self.info(name) if os.path.isfile(self._address(name)) else None

    def entries(self) -> dict[str, Info]:
        """Describe what lies directly in the folder, by name. In a bucket, the key folder//a has the name /a."""
        if self.is_remote:
            return {name: info for name, info in self._list(recursive=False).items() if "/" not in name.lstrip("/")}
        names = os.listdir(self.path) if self.path.is_dir() else []
        return {name: info for name in names if (info := self.info(name))}

    def tree(self) -> dict[str, Info]:
        """Describe all files below the folder, by their paths from it."""
        if self.listed is not None:
            return self.listed
        if self.is_remote:
            return {name: info for name, info in self._list(recursive=True).items() if not info.is_folder}
        names = (path.relative_to(self.path).as_posix() for path in self.path.rglob("*"))
        return {name: info for name in names if (info := self.file_info(name))}

    def _list(self, *, recursive: bool) -> dict[str, Info]:
        try:
            return self._request("", "listed", lambda client, url: client.list(url, recursive=recursive))
        except FileNotFoundError:
            return {}

    def names(self) -> list[str]:
        return sorted(self.entries())

    def files(self) -> list[str]:
        return sorted(self.tree())

    def exists(self, name: str = "") -> bool:
        return (self.is_file(name) or self.is_folder(name)) if self.is_remote else os.path.lexists(self._address(name))

    def is_file(self, name: str) -> bool:
        return self.file_info(name) is not None

    def is_folder(self, name: str) -> bool:
        if self.listed is not None:
            return name in self._listed_folders
        return bool((self / name).entries()) if self.is_remote else os.path.isdir(self._address(name))

    @functools.cached_property
    def _listed_folders(self) -> set[str]:
        return {"", *(each.as_posix() for name in self.listed or () for each in Path(name).parents)}

    def require_file(self, name: str = "") -> Info:
        """Describe a file, or raise `FileNotFoundError`."""
        info = self.file_info(name)
        if info is None:
            raise not_found(self._address(name))
        return info

    def size(self, name: str) -> int:
        return self.require_file(name).size

    def version(self, name: str) -> object:
        """Return a value that changes when the file is replaced, or None if there is no such file."""
        info = self.file_info(name)
        return info and (info.size, info.version)

    def may_have_changed(self, name: str, since: str) -> bool:
        """Say whether a file may have changed after the file `since` was written. Only a disk lets a file decay."""
        ours, theirs = (self.require_file(each).modified for each in (name, since))
        return not self.is_remote or ours is None or theirs is None or ours >= theirs

    # Reading

    def open(self, name: str, *, whole: bool = False) -> IO[bytes]:
        """Open a file for reading. Of one that will be read `whole`, several ranges are asked for at once."""
        if not self.is_remote:
            return open(self._address(name), "rb")
        size = self.size(name)
        fetch = functools.partial(clients.read_range, self._address(name))
        return Ranges(fetch, size, [range(size)] if whole else []).open()

    def read_bytes(self, name: str, start: int = 0, size: int = -1) -> bytes:
        """Return up to `size` bytes from `start`, and by default the whole file."""
        if not self.is_remote:
            with self.open(name) as file:
                file.seek(start)
                return file.read(size)
        if size >= 0:
            return self.read_range(name, start, min(start + size, self.size(name)))
        if self.listed is not None:
            self.require_file(name)
        return self._request(name, "read", lambda client, url: client.read_whole(url))[start:]

    def read_range(self, name: str, start: int, end: int) -> bytes:
        """Return bytes that the caller knows to be there. A file that ends before them is an error."""
        if self.is_remote:
            return clients.read_range(self._address(name), start, end)
        data = self.read_bytes(name, start, end - start)
        if len(data) != end - start:
            raise OSError(errno.EIO, "It was cut short during the run", self._address(name))
        return data

    def read_json(self, name: str) -> dict[str, Any] | None:
        """Return the object in a file, or None if the file is missing or holds anything else."""
        try:
            value = json.loads(self.read_bytes(name)) if self.is_remote or self.is_file(name) else None
        except (ValueError, RecursionError, FileNotFoundError):
            return None
        return value if isinstance(value, dict) else None

    def download(self, name: str, file: IO[bytes]) -> None:
        with self.open(name, whole=True) as stored:
            shutil.copyfileobj(stored, file, READ_BYTES)

    def map(self, name: str, dtype: Any, start: int = 0) -> "np.ndarray":
        """Map a file from byte `start` on, or a temporary copy of a remote one. The array holds a file descriptor."""
        import numpy as np

        info = self.require_file(name)
        if info.size == start:
            return np.empty(0, dtype)
        if not self.is_remote:
            return np.memmap(self._address(name), dtype, "r", start)
        key = (self._address(name), info)
        if (copy := temporary_copy(key)) is None:
            copy = copy_temporarily(key, functools.partial(replace(self, listed={name: info}).download, name))
        return copy[start:].view(dtype)

    def sha256(self, name: str, advance: Callable[[int], None] = lambda size: None) -> str:
        digest = hashlib.sha256()
        with self.open(name, whole=True) as file:
            while chunk := file.read(READ_BYTES):
                digest.update(chunk)
                advance(len(chunk))
        return digest.hexdigest()

    # Writing

    @contextlib.contextmanager
    def writing(self, name: str, partial_suffix: str = "partial") -> Iterator[IO[bytes]]:
        """Write a file under another name, and then rename or upload it, so that it is never seen in part."""
        if self.is_remote:
            partial = self._spool_folder() / unique_name()
        else:
            partial = (self.path / name).with_name(f".{Path(name).name}.{partial_suffix}")
            partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
            self.take(partial, name)
        finally:
            partial.unlink(missing_ok=True)

    def write_bytes(self, name: str, data: bytes) -> None:
        if self.is_remote:
            self._request(name, "written", lambda client, url: client.write(url, data))
            return
        with self.writing(name) as file:
            file.write(data)

    def write_json(self, name: str, value: object) -> None:
        self.write_bytes(name, to_json(value))

    def take(self, path: Path, name: str) -> None:
        """Move a local file into this folder."""
        if self.is_remote:
            self._request(name, "written", lambda client, url: client.upload(path, url))
            path.unlink()
        else:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, self._address(name))

    def move(self, name: str, target: "Store") -> None:
        """Move a file of this local folder to the same name in another folder."""
        target.take(self.path / name, name)

    def local_scratch(self) -> "Store":
        """Make a new folder on this machine, for files that will be moved here."""
        local = (self._spool_folder() if self.is_remote else self.path) / unique_name()
        local.mkdir(0o700 if self.is_remote else 0o777, parents=True)
        return Store(local)

    def _spool_folder(self) -> Path:
        return self.spool if self.spool and self.spool.is_dir() else Path(tempfile.gettempdir())

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.is_remote:
                self._request(name, "removed", lambda client, url: client.remove(url))
            else:
                os.remove(self._address(name))

    def clear(self) -> None:
        """Remove the folder, with all that it holds."""
        if self.is_remote:
            for_each(self.remove, self.files())
        else:
            shutil.rmtree(self.path, ignore_errors=True)

    # A local folder alone needs these.

    def remove_empty_parents(self, name: str) -> None:
        for folder in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):  # not empty
                (self.path / folder).rmdir()

    def sync(self, name: str = "") -> None:
        """Wait until a file's bytes, or a folder's entries, are on the disk."""
        if os.name == "nt" and self.is_folder(name):
            return  # Windows cannot open a folder
        descriptor = os.open(self.path / name, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    # A remote folder alone has these.

    def write_if(self, name: str, data: bytes, version: str | None) -> bool:
        """Write a file if its `Info.version` is that, or for None if it is missing. Return whether it was written."""
        return self._request(name, "written", lambda client, url: client.write_if(url, data, version))

    def create(self, path: Path, name: str) -> bool:
        """Upload a file unless one is there. Return False if one is, or if the store cannot be asked for that."""
        return self._request(name, "written", lambda client, url: client.create(path, url))

    def copy(self, name: str, target: "Store") -> None:
        """Copy a file to the same name in another folder of the same store, at once. A disk links it, if it can."""
        if self.is_remote:
            target._request(name, "written", lambda client, url: client.copy(self._address(name), url))
            return
        copy = self.path / f"{name}.copy"
        copy.unlink(missing_ok=True)
        try:
            copy.hardlink_to(self.path / name)
        except OSError:
            shutil.copyfile(self.path / name, copy)
        (target.path / name).parent.mkdir(parents=True, exist_ok=True)
        copy.replace(target.path / name)

    def abort_uploads(self, is_ours: Callable[[str], bool] = lambda name: True) -> None:
        """Free the parts that stopped uploads have left below the folder, which a store would go on billing."""
        self._request("", "listed", lambda client, url: client.abort_uploads(url, is_ours))


def unique_name() -> str:
    """Name a scratch file, which a worker that was given up for lost may be making too."""
    return secrets.token_hex(8)


def to_json(value: object) -> bytes:
    # A file name that is not UTF-8 holds lone surrogates, which this writes as JSON escapes.
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def is_inside(name: str) -> bool:
    """Say whether a name from a manifest stays within its folder."""
    path = Path(name)
    return not path.is_absolute() and ".." not in path.parts and bool(path.parts)
