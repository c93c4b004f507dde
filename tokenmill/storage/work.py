"""The results of finished work units, kept on disk so that a stopped run can resume."""

import contextlib
import logging
import secrets
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from .files import fingerprint, quick_digest_of, read_json, write_json

logger = logging.getLogger(__name__)
WORK_VERSION = 1  # raise it when the layout or the meaning of a work file changes


class UnitFiles:
    def __init__(self, files: dict[str, IO[bytes]]) -> None:
        self._files = files
        self.digests = {kind: xxhash.xxh3_128() for kind in files}
        self.figures: dict[str, Any] = {}

    def append(self, kind: str, array: np.ndarray) -> None:
        data = array.view(np.uint8).data
        self._files[kind].write(data)
        self.digests[kind].update(data)


@dataclass(frozen=True)
class WorkFolder:
    """Unit 7 writes files such as `7.ids`, then `7.json`, which holds their digests and the unit's figures.

    Nothing is synced: a file that a crash left in part fails its digest. The folder is named for
    everything that affects those files, so work for anything else is never found.
    """

    folder: Path

    def path(self, unit: int, kind: str) -> Path:
        return self.folder / f"{unit}.{kind}"

    @contextlib.contextmanager
    def writing(self, unit: int, kinds: Sequence[str]) -> Iterator[UnitFiles]:
        """The unit counts as done once the block ends without an error."""
        self.path(unit, "json").unlink(missing_ok=True)
        # Under names of its own, since a worker that was given up for lost may still be writing this unit.
        partial = {kind: self.path(unit, f"{kind}.{secrets.token_hex(4)}") for kind in kinds}
        try:
            with contextlib.ExitStack() as stack:
                files = UnitFiles({kind: stack.enter_context(path.open("wb")) for kind, path in partial.items()})
                yield files
            for kind, path in partial.items():
                path.replace(self.path(unit, kind))
        finally:
            for path in partial.values():
                path.unlink(missing_ok=True)
        record = {"digests": {kind: files.digests[kind].hexdigest() for kind in kinds}, "figures": files.figures}
        write_json(self.path(unit, "json"), record | {"seal": fingerprint([self.folder.name, unit, record])})

    def figures(self, unit: int, kinds: Sequence[str]) -> dict[str, Any] | None:
        """The unit's figures, if it is done and its files are whole."""
        marker = self.path(unit, "json")
        if not marker.exists():
            return None
        record = read_json(marker) or {}
        if record.pop("seal", None) == fingerprint([self.folder.name, unit, record]) and all(
            (path := self.path(unit, kind)).is_file() and quick_digest_of(path) == record["digests"][kind]
            for kind in kinds
        ):
            return dict(record["figures"])
        logger.warning("Work unit %d is damaged, so it is done again.", unit)
        return None


def open_work(parent: Path, jobs: Sequence[object]) -> list[WorkFolder]:
    """A folder for each job, with whatever an earlier run finished of it. Work for any other job is removed."""
    folders = [parent / fingerprint([WORK_VERSION, job])[:24] for job in jobs]
    parent.mkdir(parents=True, exist_ok=True)
    for stale in set(parent.iterdir()) - set(folders):
        logger.info("Discarding unfinished work from other inputs or arguments.")
        shutil.rmtree(stale)
    for folder in folders:
        folder.mkdir(exist_ok=True)
        for partial in list(folder.glob("*.*.*")):
            partial.unlink()
    if finished := sum(1 for folder in folders for _ in folder.glob("*.json")):
        logger.info("Resuming: %s work unit(s) are already done.", f"{finished:,}")
    return list(map(WorkFolder, folders))
