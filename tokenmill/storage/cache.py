"""Downloads are kept on this machine: in a cache that processes share, or in temporary files that one process owns."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import IO

import filelock
import numpy as np

from .retries import BadReplyError

# A copy gets this time once it is checked. Writing to it changes the time, and so has it checked again.
CHECKED_TIME = 1_000_000_000
MAX_TEMPORARY_COPIES = 64  # each holds a file descriptor
MAX_TEMPORARY_BYTES = 1 << 33
Download = Callable[[IO[bytes]], object]  # fills an empty file

_temporary_copies: dict[Hashable, np.ndarray] = {}  # the least recently used first
_temporary_lock = threading.Lock()


def cached_file(path: Path, download: Download, sha256: str | None = None) -> Path:
    """Return `path` once it holds a whole download. One process fetches the file, and the others wait for it.

    A download that lacks the given checksum raises `BadReplyError`. A copy that was changed is fetched again.
    """
    if _is_checked(path):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        if not _is_checked(path) and not (sha256 and path.is_file() and _sha256(path) == sha256):
            try:
                with partial.open("wb") as file:
                    download(file)
                    file.flush()
                    os.fsync(file.fileno())
                if sha256 and _sha256(partial) != sha256:
                    raise BadReplyError("the download has another checksum than it should")
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        os.utime(path, (CHECKED_TIME, CHECKED_TIME))
    return path


def _is_checked(path: Path) -> bool:
    return path.is_file() and path.stat().st_mtime == CHECKED_TIME


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def temporary_copy(key: Hashable) -> np.ndarray | None:
    """Return the bytes that `copy_temporarily` has kept under a key, unless newer ones have pushed them out."""
    with _temporary_lock:
        if key in _temporary_copies:
            _temporary_copies[key] = _temporary_copies.pop(key)
        return _temporary_copies.get(key)


def copy_temporarily(key: Hashable, download: Download) -> np.ndarray:
    """Download a file that no checksum vouches for, and map its bytes. The copy ends with this process."""
    with tempfile.TemporaryFile() as file:
        download(file)
        file.flush()
        data = np.memmap(file, np.uint8, "r") if file.tell() else np.empty(0, np.uint8)
    with _temporary_lock:
        copies = _temporary_copies
        copies.pop(key, None)
        while len(copies) >= MAX_TEMPORARY_COPIES or sum(map(len, copies.values())) > MAX_TEMPORARY_BYTES:
            del copies[next(iter(copies))]
        copies[key] = data
    return data
