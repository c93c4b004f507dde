"""A stage's claim on its output folder, from the lock to the moment when the new output takes the old one's place."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ..errors import TokenmillError
from .folder import Folder
from .manifests import Manifest
from .remote.commit import Commit, Inbox
from .remote.folder import RemoteFolder
from .swap import Swap
from .workspace import Destination, Workspace

logger = logging.getLogger(__name__)
M = TypeVar("M", bound=Manifest)
CHECKPOINT_FILE = "checkpoint.json"  # while it is among the staged files, those are kept for the next run


@dataclass(frozen=True)
class Key:
    """What tells a job's output from any other's."""

    fingerprint: str
    is_repeatable: bool = True  # False if some input has no fingerprint, so that nothing stored can be trusted
    # These two are asked only about output that has another fingerprint.
    earlier: Callable[[], str | None] = lambda: None  # this job's in the release that wrote format version 1
    earlier_is_right: Callable[[], bool] = lambda: False  # that release made the same files, so they can stand

    def matches(self, fingerprint: str | None) -> bool:
        return fingerprint == self.fingerprint or (fingerprint is not None and fingerprint == self.earlier())


class Output(Generic[M]):
    """Use `claim` to get one."""

    def __init__(self, destination: Destination, kind: type[M], workspace: Workspace) -> None:
        self.folder = destination.folder
        self.work = workspace.work
        self.scratch = workspace.scratch
        self._overwrite = destination.overwrite
        self._kind = kind
        self._swap: Swap | Commit
        if isinstance(self.folder, RemoteFolder):
            self._swap = Commit(self.folder, workspace.hidden.name, workspace.home, kind.file_name)
        else:
            self._swap = Swap(self.folder, workspace.hidden, kind.file_name)
        self.staging = self._swap.staged

    @property
    def inbox(self) -> Inbox | None:
        """Where the output is remote, this takes files before the rest is finished."""
        return self._swap.inbox if isinstance(self._swap, Commit) else None

    def current(self, key: Key, *, may_be_edited: bool = False) -> M | None:
        """The manifest, if this very job's output is here and whole. Refuses to go on over other output.

        Files that `may_be_edited` by their owner are not made again without leave to overwrite.
        """
        if not key.is_repeatable:
            self._discard_work()
        if not self.folder.is_file(self._kind.file_name):
            return None
        manifest = self._kind.read(self.folder)
        if manifest is None or not key.is_repeatable or not key.matches(manifest.fingerprint):
            origin = "from other inputs or arguments" if key.is_repeatable else "that may be from other data"
            self._require_overwrite(f"{self.folder} holds output {origin} (see {self._kind.file_name}).")
            return None
        if not self._is_whole(manifest, may_be_edited=may_be_edited):
            return None
        if manifest.fingerprint != key.fingerprint and not key.earlier_is_right():
            logger.info("An earlier release made this output, and may have read its inputs wrongly. It is made again.")
            return None
        self._discard_work()
        self._swap.tidy(keep=list(manifest.checksums()))
        return manifest

    def _is_whole(self, manifest: M, *, may_be_edited: bool) -> bool:
        folder = self.folder.snapshot()
        checksums = manifest.checksums()
        missing = [name for name in checksums if not folder.is_file(name)]
        doubted = [
            name for name in checksums if name not in missing and folder.may_have_changed(name, manifest.file_name)
        ]
        found = folder.overlapped(folder.sha256, doubted)
        changed = [name for name, checksum in zip(doubted, found, strict=True) if checksum != checksums[name]]
        if changed and may_be_edited:
            self._require_overwrite(f"{self.folder / changed[0]} has changed since it was written.")
        if faulty := missing + changed:
            logger.warning("%s is missing or damaged, so the output is made again.", self.folder / faulty[0])
        return bool(checksums) and not faulty

    def require_room_for(self, names: Iterable[str]) -> None:
        """Stop if something that no earlier run wrote stands where one of these files must go."""
        folder = self.folder.snapshot()
        ours = self._old_files(folder) | self._swap.claimed(folder)
        remedy = "Move it, or choose another folder."
        for name in names:
            for parent in map(str, Path(name).parents[:-1]):
                if folder.exists(parent) and not folder.is_folder(parent):
                    raise TokenmillError(f"{folder / parent} is a file, where a folder must go. {remedy}")
            if folder.is_folder(name):
                raise TokenmillError(f"{folder / name} is a folder, where a file must go. {remedy}")
            if folder.exists(name) and name not in ours:
                self._require_overwrite(
                    f"{folder / name} exists, and no {self._kind.file_name} says that tokenmill wrote it."
                )

    def publish(self, manifest: M, *, stale: Collection[str] = ()) -> None:
        """Swap the staged files that `manifest` lists for the old output. The `stale` files go with that."""
        names = list(manifest.checksums())
        self.require_room_for([*names, self._kind.file_name])
        self.staging.write_json(self._kind.file_name, manifest.to_dict())
        old = {*self._old_files(self.folder), *stale}
        self._swap.run(add=names, remove=sorted(old - {*names, self._kind.file_name}))
        self._discard_work()

    def clear_staging(self) -> None:
        self._swap.discard()
        self.staging.path.mkdir()

    def _begin(self) -> None:
        self._swap.finish_pending()
        self._tidy_staging()
        self.staging.path.mkdir(exist_ok=True)

    def _discard_work(self) -> None:
        self.work.clear()
        self.staging.remove(CHECKPOINT_FILE)

    def _tidy_staging(self) -> None:
        """Leave only what another run can resume from."""
        if not self._swap.is_pending:
            self._swap.discard_old()
            if not self.staging.exists(CHECKPOINT_FILE):
                self._swap.discard()

    def _old_files(self, folder: Folder) -> set[str]:
        manifest = self._kind.read(folder)
        return {self._kind.file_name, *manifest.checksums()} if manifest else set()

    def _require_overwrite(self, problem: str) -> None:
        if not self._overwrite:
            raise TokenmillError(f"{problem} Pass --overwrite_output_dir to replace it, or choose another folder.")


@contextlib.contextmanager
def claim(
    destination: Destination, kind: type[M], *, is_shared: bool = False, spares_disk: bool = False
) -> Iterator[Output[M]]:
    """Lock a folder for the stage that writes this kind of manifest. `Workspace.of` explains the keywords."""
    workspace = Workspace.of(destination, kind.stage, is_shared=is_shared, spares_disk=spares_disk)
    output = Output(destination, kind, workspace)
    try:
        with workspace.held(wait=destination.waits_for_lock):
            try:
                output._begin()
                yield output
            finally:
                output._tidy_staging()
    except OSError as error:
        raise TokenmillError(
            f"{error.filename or output.folder}: {error.strerror or error}. Earlier output is untouched. "
            "Free some space or mend the cause, then run the same command to resume."
        ) from error


@contextlib.contextmanager
def scratch_folder(destination: Destination, stage: str, *, is_shared: bool) -> Iterator[Folder]:
    """For a stage that publishes no manifest. It locks the destination for that stage."""
    workspace = Workspace.of(destination, stage, is_shared=is_shared)
    try:
        with workspace.held(wait=destination.waits_for_lock):
            yield workspace.scratch
    except OSError as error:
        where = error.filename or destination.folder
        raise TokenmillError(f"{where}: {error.strerror or error}. Mend that, and run again.") from error
