"""The results of finished work units, kept on disk so that a stopped run can resume."""

import contextlib
import logging
import shutil
from collections.abc import Iterator, Sequence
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


class WorkFolder:
    """Unit 7 writes files such as `7.ids`, then `7.json`, which holds their digests and the unit's figures.

    Nothing is synced: a file that a crash left in part fails its digest. The folder is named for
    everything that affects those files, so work for anything else is never found.
    """

    def __init__(self, parent: Path, job: object) -> None:
        self._key = fingerprint([WORK_VERSION, job])
        self.folder = parent / self._key[:24]
        self.folder.mkdir(parents=True, exist_ok=True)
        for stale in set(parent.iterdir()) - {self.folder}:
            logger.info("Discarding unfinished work from other inputs or arguments.")
            shutil.rmtree(stale)
        if finished := sum(1 for _ in self.folder.glob("*.json")):
            logger.info("Resuming: %s work unit(s) are already done.", f"{finished:,}")

    def path(self, unit: int, kind: str) -> Path:
        return self.folder / f"{unit}.{kind}"

    @contextlib.contextmanager
    def writing(self, unit: int, kinds: Sequence[str]) -> Iterator[UnitFiles]:
        """The unit counts as done once the block ends without an error."""
        self.path(unit, "json").unlink(missing_ok=True)
        with contextlib.ExitStack() as stack:
            files = UnitFiles({kind: stack.enter_context(self.path(unit, kind).open("wb")) for kind in kinds})
            yield files
        record = {"digests": {kind: files.digests[kind].hexdigest() for kind in kinds}, "figures": files.figures}
        write_json(self.path(unit, "json"), record | {"seal": fingerprint([self._key, unit, record])})

    def figures(self, unit: int, kinds: Sequence[str]) -> dict[str, Any] | None:
        """The unit's figures, if it is done and its files are whole."""
        marker = self.path(unit, "json")
        if not marker.exists():
            return None
        record = read_json(marker) or {}
        if record.pop("seal", None) == fingerprint([self._key, unit, record]) and all(
            (path := self.path(unit, kind)).is_file() and quick_digest_of(path) == record["digests"][kind]
            for kind in kinds
        ):
            return dict(record["figures"])
        logger.warning("Work unit %d is damaged, so it is done again.", unit)
        return None
