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


def cached_file(path: Path, download: Download, expected: str | int) -> Path:
    """Return `path` once it holds a whole download. One process fetches the file, and the others wait for it.

    `expected` is the file's SHA-256, or else its size. A copy that differs is fetched again, and a download that
    differs raises `BadReplyError`.
    """
    if _is_checked(path, expected):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        if not _is_checked(path, expected) and not _check(path, expected):
            try:
                with partial.open("wb") as file:
                    download(file)
                if not _check(partial, expected):
                    raise BadReplyError("the download is not the file that was asked for")
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path


def _is_checked(path: Path, expected: str | int) -> bool:
    if not path.is_file():
        return False
    return path.stat().st_size == expected if isinstance(expected, int) else path.stat().st_mtime == CHECKED_TIME


def _check(path: Path, expected: str | int) -> bool:
    """Say whether a file is as expected. One with the right SHA-256 is synced and marked, so it is read only once."""
    if isinstance(expected, str) and path.is_file():
        with path.open("r+b") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                return False
            os.fsync(file.fileno())
        os.utime(path, (CHECKED_TIME, CHECKED_TIME))
    return _is_checked(path, expected)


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
