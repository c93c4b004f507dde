"""The results of finished work units, kept on disk so that a stopped run can resume.

Nothing is synced: a file that a crash left in part fails its digest.
"""

import hashlib
import logging
import secrets
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

import msgspec
import xxhash

from .folder import Folder
from .spec import fingerprint

logger = logging.getLogger(__name__)
Figures = TypeVar("Figures")
WORK_VERSION = 2  # raise it when the layout or the meaning of a work file changes


def write_sealed(path: Path, figures: object, about: object) -> None:
    """Store figures as JSON, with a seal that covers both them and what they are `about`."""
    Folder(path.parent).write_json(path.name, {"figures": msgspec.to_builtins(figures), "seal": _seal(figures, about)})


def read_sealed(path: Path, kind: type[Figures], about: object) -> Figures | None:
    """None unless the file is whole, and about the same thing."""
    stored = Folder(path.parent).read_json(path.name) or {}
    if stored.get("seal") != _seal(stored.get("figures"), about):
        return None
    return msgspec.convert(stored["figures"], kind)


def _seal(figures: object, about: object) -> str:
    return fingerprint([WORK_VERSION, figures, about])


@dataclass(frozen=True)
class WorkFile:
    """One unit's result: `7.data`, and then `7.json`, which holds the unit's figures and vouches for the data."""

    folder: Path  # named for everything that affects the result, so work for anything else is never found
    number: int

    @property
    def path(self) -> Path:
        return self.folder / f"{self.number}.data"

    def store(self, write: Callable[[IO[bytes]], Figures]) -> Figures:
        """`write` fills the file, and returns the figures."""
        # Under a name of its own, since a worker that was given up for lost may still be writing this unit.
        partial = self.path.with_suffix(f".{secrets.token_hex(4)}.partial")
        try:
            with partial.open("wb") as file:
                figures = write(file)
            about = self._about(partial)
            self._marker.unlink(missing_ok=True)
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
        write_sealed(self._marker, figures, about)
        return figures

    def load(self, kind: type[Figures]) -> Figures | None:
        """The unit's figures, if it is done and its file is whole."""
        if not self._marker.exists():
            return None
        figures = read_sealed(self._marker, kind, self._about(self.path)) if self.path.is_file() else None
        if figures is None:
            logger.warning("Work unit %d is damaged, so it is done again.", self.number)
        return figures

    @property
    def _marker(self) -> Path:
        return self.path.with_suffix(".json")

    def _about(self, data: Path) -> list[object]:
        with data.open("rb") as file:
            return [self.folder.name, self.number, hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()]


def open_work(parent: Path, keys: Sequence[object]) -> list[Path]:
    """A folder for each key, with whatever an earlier run finished there. Work under any other key is removed."""
    folders = [parent / fingerprint([WORK_VERSION, key])[:24] for key in keys]
    parent.mkdir(parents=True, exist_ok=True)
    stale = set(parent.iterdir()) - set(folders)
    if stale:
        logger.info("Discarding unfinished work from other inputs or arguments.")
    for folder in stale:
        shutil.rmtree(folder)
    for folder in folders:
        folder.mkdir(exist_ok=True)
        for partial in list(folder.glob("*.partial")):
            partial.unlink()
    if finished := count_finished(parent):
        logger.info("Resuming: %s work unit(s) are already done.", f"{finished:,}")
    return folders


def count_finished(parent: Path) -> int:
    return sum(1 for _ in parent.glob("*/*.json"))
