"""An output folder. Every read and write of stored output goes through here, and through fsspec.

Scratch and work files do not: they are always local, and are plain paths.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from fsspec.implementations.local import LocalFileSystem

from .syncing import sync

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Folder:
    """Files go by their names relative to `path`, with `/` between the parts."""

    path: Path
    filesystem = LocalFileSystem()

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path / name)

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

    def size(self, name: str) -> int:
        return int(self.filesystem.size(self._address(name)))

    def version(self, name: str) -> tuple[int, float] | None:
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

    def read_json(self, name: str) -> dict[str, Any] | None:
        """The object in a file; None if the file is missing or holds anything else."""
        try:
            value = json.loads(self.read_bytes(name)) if self.is_file(name) else None
        except (ValueError, RecursionError):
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

    def move(self, name: str, target: "Folder") -> None:
        """Move a file to the same name in another folder."""
        destination = target._address(name)
        self.filesystem.makedirs(os.path.dirname(destination), exist_ok=True)
        self.filesystem.mv(self._address(name), destination)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.rm_file(self._address(name))

    def remove_empty_parents(self, name: str) -> None:
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):  # not empty
                self.filesystem.rmdir(self._address(str(parent)))

    def sync(self, name: str = "") -> None:
        sync(Path(self._address(name)))


def to_json(value: object) -> bytes:
    # A file name that is not UTF-8 holds lone surrogates, which this writes as JSON escapes.
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def is_inside(name: str) -> bool:
    """Whether a name from a manifest stays within its folder."""
    path = Path(name)
    return not path.is_absolute() and ".." not in path.parts and bool(path.parts)
