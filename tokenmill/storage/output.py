"""A stage's claim on its output folder, from the lock to the final swap.

Everything unfinished lies in a hidden folder there:

    .tokenmill-encode/work/      finished units, which a stopped run resumes from
                      scratch/   what only this run needs
                      new/       the staged output
"""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ..errors import TokenmillError
from .folder import Folder
from .lock import locked
from .manifests import Manifest
from .swap import Swap

logger = logging.getLogger(__name__)
M = TypeVar("M", bound=Manifest)
CHECKPOINT_FILE = "checkpoint.json"  # while it is among the staged files, those are kept for the next run


@dataclass(frozen=True)
class Destination:
    """Where a stage's output goes, and what it may do there."""

    folder: Folder
    overwrite: bool = False
    waits_for_lock: bool = False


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

    def __init__(self, destination: Destination, kind: type[M]) -> None:
        self.folder = destination.folder
        self._overwrite = destination.overwrite
        self._kind = kind
        hidden = self.folder / f".tokenmill-{kind.stage}"
        self._swap = Swap(self.folder, hidden, kind.file_name)
        self.hidden = hidden.path
        self.work = self.hidden / "work"
        self.scratch = self.hidden / "scratch"
        self.staging = self._swap.staged.path

    def current(self, key: Key, *, may_be_edited: bool = False) -> M | None:
        """The manifest, if this very job's output is here and whole. Refuses to go on over other output.

        Files that `may_be_edited` by their owner are not made again without leave to overwrite.
        """
        if not key.is_repeatable:
            self._discard_work()
        if not self.folder.exists(self._kind.file_name):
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
        return manifest

    def _is_whole(self, manifest: M, *, may_be_edited: bool) -> bool:
        checksums = manifest.checksums()
        missing = [name for name in checksums if not self.folder.is_file(name)]
        changed = [name for name in checksums if name not in missing and self.folder.sha256(name) != checksums[name]]
        if changed and may_be_edited:
            self._require_overwrite(f"{self.folder / changed[0]} has changed since it was written.")
        for name in (missing + changed)[:1]:
            logger.warning("%s is missing or damaged, so the output is made again.", self.folder / name)
        return bool(checksums) and not missing and not changed

    def require_room_for(self, names: Iterable[str]) -> None:
        """Stop if something that no earlier run wrote stands where one of these files must go."""
        ours = self._old_files()
        remedy = "Move it, or choose another folder."
        for name in names:
            for parent in map(str, Path(name).parents[:-1]):
                if self.folder.exists(parent) and not self.folder.is_folder(parent):
                    raise TokenmillError(f"{self.folder / parent} is a file, where a folder must go. {remedy}")
            if self.folder.is_folder(name):
                raise TokenmillError(f"{self.folder / name} is a folder, where a file must go. {remedy}")
            if self.folder.exists(name) and name not in ours:
                self._require_overwrite(
                    f"{self.folder / name} exists, and no {self._kind.file_name} says that tokenmill wrote it."
                )

    def publish(self, manifest: M, *, stale: Collection[str] = ()) -> None:
        """Swap the staged files that `manifest` lists for the old output. The `stale` files go with that."""
        names = list(manifest.checksums())
        self.require_room_for([*names, self._kind.file_name])
        self._swap.staged.write_json(self._kind.file_name, manifest.to_dict())
        self._swap.run(add=names, remove=sorted({*self._old_files(), *stale} - {*names, self._kind.file_name}))
        self._discard_work()

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir()

    def _begin(self) -> None:
        self._swap.finish_pending()
        self._tidy()
        self.staging.mkdir(exist_ok=True)
        self.scratch.mkdir()

    def _discard_work(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        with contextlib.suppress(OSError):
            (self.staging / CHECKPOINT_FILE).unlink()

    def _tidy(self) -> None:
        """Leave only what another run can resume from."""
        if self._swap.is_pending:
            return
        unwanted = [self.scratch, self._swap.set_aside.path]
        if not (self.staging / CHECKPOINT_FILE).exists():
            unwanted.append(self.staging)
        if not any(self.work.rglob("*.json")):
            unwanted.append(self.work)
        for path in unwanted:
            shutil.rmtree(path, ignore_errors=True)

    def _old_files(self) -> set[str]:
        manifest = self._kind.read(self.folder)
        return {self._kind.file_name, *manifest.checksums()} if manifest else set()

    def _require_overwrite(self, problem: str) -> None:
        if not self._overwrite:
            raise TokenmillError(f"{problem} Pass --overwrite_output_dir to replace it, or choose another folder.")


@contextlib.contextmanager
def claim(destination: Destination, kind: type[M]) -> Iterator[Output[M]]:
    """Lock a folder for the stage that writes this kind of manifest."""
    output = Output(destination, kind)
    with locked(output.hidden, wait=destination.waits_for_lock):
        try:
            output._begin()
            yield output
        except OSError as error:
            raise TokenmillError(
                f"{error.filename or output.folder}: {error.strerror or error}. Earlier output is untouched. "
                "Free some space or mend the cause, then run the same command to resume."
            ) from error
        finally:
            output._tidy()


@contextlib.contextmanager
def scratch_folder(destination: Destination, stage: str, *, is_shared: bool) -> Iterator[Path]:
    """For a stage that publishes no manifest. A shared one lies in the destination, where all workers see it."""
    with contextlib.ExitStack() as stack:
        parent = None
        if is_shared:
            parent = destination.folder.path / f".tokenmill-{stage}"
            stack.enter_context(locked(parent, wait=destination.waits_for_lock))
            for left_by_a_kill in parent.glob("scratch*"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
        try:
            yield Path(
                stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="scratch", dir=parent, ignore_cleanup_errors=True)
                )
            )
        except OSError as error:
            where = error.filename or destination.folder
            raise TokenmillError(f"{where}: {error.strerror or error}. Mend that, and run again.") from error
