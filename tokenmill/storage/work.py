"""The results of finished chunks are kept, so that a stopped run can resume.

Nothing is synced: a local file that a crash left in part fails its digest. A store keeps a file whole or not at all.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, TypeVar

import msgspec
import xxhash

from .fingerprints import fingerprint
from .store import Store, unique_name

logger = logging.getLogger(__name__)
Figures = TypeVar("Figures")
WORK_VERSION = 4  # raise it when the layout or the meaning of a work file changes


def write_sealed(folder: Store, name: str, figures: object, about: object) -> None:
    """Store figures as JSON, with a seal that covers both them and what they are `about`."""
    text = json.dumps(msgspec.to_builtins(figures))
    folder.write_bytes(name, f'{{"seal": "{_seal(text, about)}", "figures": {text}}}\n'.encode())


def read_sealed(folder: Store, name: str, kind: type[Figures], about: object) -> Figures | None:
    """Return the stored figures, or None unless the file is whole and about the same thing."""
    stored = folder.read_json(name) or {}
    if stored.get("seal") != _seal(json.dumps(stored.get("figures")), about):
        return None
    return msgspec.convert(stored["figures"], kind)


def _seal(text: str, about: object) -> str:
    return fingerprint([WORK_VERSION, xxhash.xxh3_128_hexdigest(text.encode()), about])


@dataclass(frozen=True)
class WorkFile:
    """A work file is a chunk's result: `7.data`, then `7.json`, which holds its figures and vouches for the data."""

    folder: Store  # named for everything that affects the result, so work for anything else is never found
    number: int

    @property
    def name(self) -> str:
        return f"{self.number}.data"

    def store(self, write: Callable[[IO[bytes]], Figures]) -> Figures:
        """`write` fills the file, and returns the figures."""
        with self.folder.writing(self.name, partial_suffix=f"{unique_name()}.partial") as file:
            figures = write(file)
        write_sealed(self.folder, self._marker, figures, self._about())
        return figures

    def load(self, kind: type[Figures]) -> Figures | None:
        """Return the chunk's figures, if it is done and its file is whole."""
        if not self.folder.is_file(self._marker):
            return None
        has_data = self.folder.is_file(self.name)
        figures = read_sealed(self.folder, self._marker, kind, self._about()) if has_data else None
        if figures is None:
            logger.info("Chunk %d is damaged, so it is done again.", self.number)
        return figures

    @property
    def _marker(self) -> str:
        return f"{self.number}.json"

    def _about(self) -> list[object]:
        if self.folder.is_remote:
            return [self.folder.name, self.number, self.folder.version(self.name)]
        with (self.folder.path / self.name).open("rb") as file:
            return [self.folder.name, self.number, hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()]


def open_work(parent: Store, keys: Sequence[object]) -> list[Store]:
    """Return a folder for each key, with what an earlier run finished there. Work under other keys is removed."""
    names = [fingerprint([WORK_VERSION, key])[:24] for key in keys]
    files = parent.files()
    stale = {file.partition("/")[0] for file in files}.difference(names)
    if stale:
        logger.info("Discarding unfinished work from other inputs or arguments.")
    for name in stale:
        (parent / name).clear()
    for file in files:
        if file.endswith(".partial"):
            parent.remove(file)
    if finished := sum(file.endswith(".json") and file.partition("/")[0] in names for file in files):
        logger.info("Resuming: %s chunk(s) are already done.", f"{finished:,}")
    return [parent / name for name in names]


def count_finished(parent: Store) -> int:
    return sum(name.endswith(".json") for name in parent.files())
