"""A stage's claim on its output folder, from the lock to the moment when the new output takes the old one's place."""

import contextlib
import json
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from ..errors import TokenmillError
from .locations import cache_home
from .lock import locked
from .manifests import Manifest
from .remote.commit import Commit, Inbox
from .remote.folder import RemoteStore
from .retries import StoreError
from .spec import fingerprint
from .store import Store, unique_name
from .swap import Swap
from .work import count_finished

logger = logging.getLogger(__name__)
M = TypeVar("M", bound=Manifest)
MAX_NAMED = 3  # differences, in a refusal
CHECKPOINT_FILE = "checkpoint.json"  # while it is among the staged files, those are kept for the next run


# Where a stage keeps what is unfinished. By default that is a hidden folder in the output folder:
#
#     .tokenmill-encode/lock
#                       new/       the staged output
#                       work/      finished chunks, which a stopped run resumes from
#                       scratch/   what only this run needs
#
# `work_dir` takes the last two, and for remote output all that can be local.


_SPOOL = "spool"  # work and scratch files on their way to a store


@dataclass(frozen=True)
class Destination:
    """Where a stage's output goes, and what it may do there."""

    folder: Store
    overwrite: bool = False
    waits_for_lock: bool = False
    work_dir: Store | None = None


@dataclass(frozen=True)
class Workspace:
    output: Store
    home: Store  # on this machine, for the lock and the staged output
    hidden: Store  # in the output folder
    work: Store
    scratch: Store  # this run's, so that a run that has been taken over cannot clear its successor's
    all_scratch: Store

    @classmethod
    def of(
        cls, destination: Destination, stage: str, *, is_shared: bool, keep_work_in_bucket: bool = False
    ) -> "Workspace":
        """Other machines must see a workspace that `is_shared`. See also `keep_work_in_bucket`."""
        folder = destination.folder
        hidden = folder / f".tokenmill-{stage}"
        place = str(folder).rstrip("/") if folder.is_remote else str(folder.path.resolve())
        own_name = f"{hidden.name}-{fingerprint(place)[:16]}"
        given = destination.work_dir and destination.work_dir / own_name
        if folder.is_remote:
            home = given if given and not given.is_remote else Store(cache_home() / "work" / own_name)
            shared = given if given and given.is_remote else hidden
        else:
            home = hidden
            shared = given or hidden
        if isinstance(shared, RemoteStore):
            shared = replace(shared, spool=home.path.absolute() / _SPOOL)
        private = given or home
        work = (shared if is_shared or keep_work_in_bucket else private) / "work"
        all_scratch = (shared if is_shared else private) / "scratch"
        return cls(folder, home, hidden, work, all_scratch / unique_name(), all_scratch)

    @contextlib.contextmanager
    def held(self, *, wait: bool) -> Iterator[None]:
        """Lock it. Afterwards it holds only the work that another run can resume from."""
        spool = self.home / _SPOOL
        with locked(self.home.path, self.output, wait=wait):
            is_reachable = True
            try:
                spool.clear()  # of a killed run's files, like the next
                self.all_scratch.clear()
                spool.path.mkdir()
                yield
            except StoreError:
                is_reachable = False
                raise
            finally:
                spool.clear()
                with contextlib.suppress(StoreError):
                    self._tidy(also_remote=is_reachable)

    def _tidy(self, *, also_remote: bool) -> None:
        if also_remote or not self.scratch.is_remote:
            self.scratch.clear()
        if not self.work.is_remote and not count_finished(self.work):
            self.work.clear()
        for folder in (self.all_scratch, self.work):
            if not folder.is_remote:
                with contextlib.suppress(OSError):  # not empty
                    folder.path.rmdir()
                with contextlib.suppress(OSError):
                    folder.path.parent.rmdir()


@dataclass(frozen=True)
class Key:
    """A key tells a job's output from any other's. The fingerprint decides, and the rest words a refusal.

    The manifest stores `settings` and `inputs`, so they must hold no absolute path and no credential.
    """

    fingerprint: str
    is_repeatable: bool = True  # False if some input has no fingerprint, so that nothing stored can be trusted
    settings: dict[str, Any] = field(default_factory=dict)  # JSON values, by the argument's name
    inputs: dict[str, str] = field(default_factory=dict)  # a digest of each file's stamp, by the file's name

    def differences(self, manifest: Manifest, folder: Store) -> list[str]:
        """Say what differs from the run that wrote a manifest, as in "shard_tokens was null and is now 9000"."""
        if not manifest.settings:
            return []
        old, new = manifest.settings, msgspec.json.decode(msgspec.json.encode(self.settings))
        found = [
            f"{name} was {_quoted(old.get(name))} and is now {_quoted(new.get(name))}"
            for name in new | old
            if old.get(name) != new.get(name)
        ]
        if (stored := manifest.read_inputs(folder)) is not None:
            found += [f"{name} has changed" for name, now in self.inputs.items() if stored.get(name, now) != now]
            found += [f"{name} is no longer an input" for name in stored if name not in self.inputs]
            found += [f"{name} is new" for name in self.inputs if name not in stored]
        return found


def _quoted(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


class Job(Generic[M]):
    """Use `open_job` to get one."""

    def __init__(self, destination: Destination, kind: type[M], workspace: Workspace) -> None:
        self.folder = destination.folder
        self.work = workspace.work
        self.scratch = workspace.scratch
        self._overwrite = destination.overwrite
        self._kind = kind
        self._key = Key("")
        self._swap: Swap | Commit
        if isinstance(self.folder, RemoteStore):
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
        self._key = key
        if not key.is_repeatable:
            self._discard_work()
        if not self.folder.is_file(self._kind.file_name):
            return None
        manifest = self._kind.read(self.folder)
        if manifest is None or not key.is_repeatable or manifest.fingerprint != key.fingerprint:
            origin = "from other inputs or arguments" if key.is_repeatable else "that may be from other data"
            found = key.differences(manifest, self.folder) if manifest and not self._overwrite else []
            more = [f"and {len(found) - MAX_NAMED:,} more"] if len(found) > MAX_NAMED else []
            detail = "; ".join(found[:MAX_NAMED] + more) or f"see {self._kind.file_name}"
            self._require_overwrite(f"{self.folder} holds output {origin} ({detail}).")
            return None
        if not self._is_whole(manifest, may_be_edited=may_be_edited):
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
        manifest.fingerprint = self._key.fingerprint
        manifest.settings = self._key.settings
        manifest.record_inputs(self._key.inputs, self.staging)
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

    def _old_files(self, folder: Store) -> set[str]:
        manifest = self._kind.read(folder)
        return {self._kind.file_name, *manifest.checksums()} if manifest else set()

    def _require_overwrite(self, problem: str) -> None:
        if not self._overwrite:
            raise TokenmillError(f"{problem} Pass --overwrite_output_dir to replace it, or choose another folder.")


@contextlib.contextmanager
def open_job(
    destination: Destination, kind: type[M], *, is_shared: bool = False, keep_work_in_bucket: bool = False
) -> Iterator[Job[M]]:
    """Lock a folder for the stage that writes this kind of manifest. `Workspace.of` explains the keywords."""
    workspace = Workspace.of(destination, kind.stage, is_shared=is_shared, keep_work_in_bucket=keep_work_in_bucket)
    output = Job(destination, kind, workspace)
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
def scratch_folder(destination: Destination, stage: str, *, is_shared: bool) -> Iterator[Store]:
    """For a stage that publishes no manifest. It locks the destination for that stage."""
    workspace = Workspace.of(destination, stage, is_shared=is_shared)
    try:
        with workspace.held(wait=destination.waits_for_lock):
            yield workspace.scratch
    except OSError as error:
        where = error.filename or destination.folder
        raise TokenmillError(f"{where}: {error.strerror or error}. Mend that, and run again.") from error
