"""Local copies of remote files, which all processes of a machine share, or of a cluster if it shares the cache."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from ...errors import TokenmillError
from ..locations import is_web
from ..retries import StoreError
from ..store import Info, Store
from .folder import RemoteStore

# A copy gets this time once it is checked. Writing to it changes the time, and so has it checked again.
CHECKED_TIME = 1_000_000_000


@dataclass(frozen=True, repr=False, kw_only=True)
class CachedStore(RemoteStore):
    """A manifest's files, each fetched when it is first read. A copy is named for its SHA-256, and must have it.

    So the files are the manifest's own or an error, whatever happens to the folder.
    """

    checksums: dict[str, str] = field(compare=False)
    cache: Path
    places: tuple[str, ...]  # where the files may be: during a commit they move

    @classmethod
    def of(cls, folder: RemoteStore, committed: Store, checksums: dict[str, str], cache: Path) -> "CachedStore":
        places = tuple(dict.fromkeys((str(committed.location), folder.location)))
        return cls(folder.location, checksums=checksums, cache=cache, places=places)

    def missing(self) -> list[str]:
        """The manifest's files that are not there, as far as a listing tells."""
        if is_web(self.location):
            return []
        return sorted(set(self.checksums).difference(*(RemoteStore(place).files() for place in self.places)))

    def _info(self, name: str) -> Info | None:
        if name not in self.checksums:
            return None
        return Info(False, self._fetch(name).size(self.checksums[name]))

    def version(self, name: str) -> object:
        return self.checksums.get(name)

    def open(self, name: str) -> IO[bytes]:
        return self._fetch(name).open(self.checksums[name])

    def map(self, name: str, dtype: Any, start: int = 0) -> np.ndarray:
        return self._fetch(name).map(self.checksums[name], dtype, start)

    def read_bytes(self, name: str, start: int = 0, size: int = -1) -> bytes:
        return self._fetch(name).read_bytes(self.checksums[name], start, size)

    def _fetch(self, name: str) -> Store:
        """Returns the cache. One process fetches a file, and the others wait for it."""
        cache = Store(self.cache)
        checksum = self.checksums[name]
        if len(checksum) != 64 or not checksum.isalnum():
            raise TokenmillError(f"The manifest in {self} has no SHA-256 for {name}. Run the encoding again.")
        try:
            if not _is_checked(cache.path / checksum):
                cache.path.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(cache.path / f".{checksum}.lock"):
                    self._fetch_once(name, checksum, cache)
        except OSError as error:
            raise TokenmillError(
                f"{self / name} cannot be kept in {cache} ({error.strerror}). Free some space, or pass cache_dir."
            ) from None
        return cache

    def _fetch_once(self, name: str, checksum: str, cache: Store) -> None:
        if _is_checked(cache.path / checksum):
            return
        if not cache.is_file(checksum) or cache.sha256(checksum) != checksum:
            with cache.writing(checksum) as file:
                self._download(name, file)
                with open(file.name, "rb") as written:
                    if hashlib.file_digest(written, "sha256").hexdigest() != checksum:
                        raise self._differs(name)
                os.fsync(file.fileno())
        os.utime(cache.path / checksum, (CHECKED_TIME, CHECKED_TIME))

    def _download(self, name: str, file: IO[bytes]) -> None:
        for live in map(RemoteStore, self.places):
            before = live.version(name)
            file.seek(0)
            file.truncate()
            try:
                return live.download(name, file)
            except FileNotFoundError:
                continue
            except StoreError:
                if live.version(name) == before:
                    raise
        raise self._differs(name)

    def _differs(self, name: str) -> TokenmillError:
        return TokenmillError(
            f"{self / name} is missing or damaged, or has changed since the folder was opened. "
            "Open the folder anew, or run the encoding again."
        )


def _is_checked(path: Path) -> bool:
    return path.is_file() and path.stat().st_mtime == CHECKED_TIME
