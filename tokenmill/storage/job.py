"""A job holds one stage's output folder, from the lock to the moment when the new output takes the old one's place.

What is unfinished lies in a hidden folder there:

    .tokenmill-encode/lock
                      new/       the staged output
                      work/      finished chunks, which a stopped run resumes from
                      scratch/   what only this run needs

`work_dir` takes the last two, and for remote output all that can be local. Two runs never write to one folder: on a
disk a run holds a lock, and in a bucket a lease as well.
"""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import filelock
import msgspec

from ..errors import TokenmillError
from .fingerprints import changed_inputs, fingerprint, present_names
from .locations import cache_home, is_repository
from .manifests import Manifest, TokenManifest, own_reports
from .network import StoreError, for_each
from .publishing import Inbox, Publisher
from .store import Store, to_json, unique_name
from .work import count_finished

logger = logging.getLogger(__name__)
M = TypeVar("M", bound=Manifest)
MAX_NAMED = 3  # differences, in a refusal
CHECKPOINT_FILE = "checkpoint.json"  # while it is among the staged files, those are kept for the next run
RETRY_SECONDS = 0.2
RENEWAL_SECONDS = 3.0  # Google Cloud Storage takes one write a second to an object
LEASE_SECONDS = 30.0
LEASE_FILE = "lease.json"
HOLDER_FILE = "holder.json"  # a local file, by which a run knows the lease of one that was killed on this machine


@dataclass(frozen=True)
class Destination:
    """A destination says where a stage's output goes, and what the stage may do there."""

    folder: Store
    overwrite: bool = False
    waits_for_lock: bool = False
    work_dir: Store | None = None
    output_dir: Store | None = None  # where a report about the folder would be, if not in it


@dataclass(frozen=True)
class Key:
    """A key tells a job's output from any other's. The fingerprint decides, and the rest words a refusal.

    The manifest stores `settings` and `inputs`, so they must hold no absolute path and no credential.
    """

    fingerprint: str
    is_repeatable: bool = True  # False if some input has no fingerprint, so that nothing stored can be trusted
    settings: dict[str, Any] = field(default_factory=dict)  # JSON values, by the argument's name
    inputs: dict[str, str] = field(default_factory=dict)  # a digest of each file's stamp, by the file's name

    def differences(self, manifest: Manifest, folder: Store) -> tuple[list[str], list[str]]:
        """Say what differs from the run that wrote a manifest, as in "shard_tokens was null and is now 9000".

        Inputs that this run has besides come apart from that, by their names.
        """
        if not manifest.settings:
            return [], []
        old, new = manifest.settings, msgspec.json.decode(msgspec.json.encode(self.settings))
        found = [
            f"{name} was {_quoted(old.get(name))} and is now {_quoted(new.get(name))}"
            for name in new | old
            if old.get(name) != new.get(name)
        ]
        if (stored := manifest.read_inputs(folder)) is None:
            return found, []
        known = {*stored, *present_names(stored, self.inputs).values()}
        return found + changed_inputs(stored, self.inputs), [name for name in self.inputs if name not in known]


def some_of(differences: list[str]) -> str:
    """Name the first few differences, and count the rest."""
    more = [f"and {len(differences) - MAX_NAMED:,} more"] if len(differences) > MAX_NAMED else []
    return "; ".join(differences[:MAX_NAMED] + more)


def _quoted(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


class Job(Generic[M]):
    """A job gives a stage its folders, says whether the output is up to date, and publishes. `open_job` makes one."""

    def __init__(self, destination: Destination, kind: type[M], publisher: Publisher, work: Store, scratch: Store):
        self.folder = destination.folder
        self.work = work
        self.scratch = scratch
        self.staging = publisher.staging
        self._destination = destination
        self._kind = kind
        self._publisher = publisher
        self._key = Key("")

    @property
    def inbox(self) -> Inbox:
        """The inbox takes finished files before the rest is finished, and from any machine."""
        return self._publisher.inbox

    def current(self, key: Key, *, may_be_edited: bool = False) -> M | None:
        """Return the manifest if this very job's output is here and whole. Other output is an error.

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
            changes, added = key.differences(manifest, self.folder) if manifest else ([], [])
            detail = some_of(changes + [f"{name} is new" for name in added]) or f"see {self._kind.file_name}"
            can_append = self._kind is TokenManifest and added and not changes
            hint = " Pass --append to add the new files to it." if can_append else ""
            self._require_overwrite(f"{self.folder} holds output {origin} ({detail}).{hint}")
            return None
        if not self._is_whole(manifest, may_be_edited=may_be_edited):
            return None
        self._discard_work()
        self._publisher.tidy(keep=[*manifest.checksums(), manifest.file_name])
        return manifest

    def extend(self, key: Key) -> None:
        """Call this in place of `current`, for a job that adds to the output that is here."""
        self._key = key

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
            logger.info("%s is missing or damaged, so the output is made again.", self.folder / faulty[0])
        return bool(checksums) and not faulty

    def require_room_for(self, names: Iterable[str]) -> None:
        """Stop if something that no earlier run wrote stands where one of these files must go."""
        folder = self.folder.snapshot()
        ours = self._old_files(folder) | self._publisher.claimed(folder)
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

    def publish(self, manifest: M, *, stale: Collection[str] = (), kept: Collection[str] = ()) -> None:
        """Swap the staged files that `manifest` lists for the old output.

        The `stale` files go with that. The `kept` ones are listed too, and stay where they are.
        """
        manifest.fingerprint = self._key.fingerprint
        manifest.settings = self._key.settings
        manifest.record_inputs(self._key.inputs, self.staging)
        names = list(manifest.checksums())
        self.require_room_for([*names, self._kind.file_name])
        old = {*self._old_files(self.folder), *stale}
        self._remove_reports(is_replacing=bool(old))
        add = [name for name in names if name not in kept]
        remove = sorted(old - {*names, self._kind.file_name})
        self._publisher.publish(manifest.to_dict(), add=add, remove=remove, keeps=bool(kept))
        self._discard_work()

    def clear_staging(self) -> None:
        self._publisher.discard()
        self.staging.path.mkdir(exist_ok=True)

    def _discard_work(self) -> None:
        self.work.clear()
        if self.work.is_remote and self._destination.work_dir:  # the publisher sees to those in the output folder
            self.work.abort_uploads()
        self.staging.remove(CHECKPOINT_FILE)

    def _remove_reports(self, *, is_replacing: bool) -> None:
        """A verdict must not outlive its subject, so the reports go before the tokenizer or the token files change."""
        folders = {self.folder}
        if is_replacing and self._destination.output_dir:
            folders.add(self._destination.output_dir)
        if self._kind is TokenManifest and self.folder.name == "tokens":
            folders.add(self.folder.parent)
        for_each(_remove_report, folders)

    def _old_files(self, folder: Store) -> set[str]:
        manifest = self._kind.read(folder)
        return {self._kind.file_name, *manifest.checksums()} if manifest else set()

    def _require_overwrite(self, problem: str) -> None:
        if not self._destination.overwrite:
            raise TokenmillError(f"{problem} Pass --overwrite_output_dir to replace it, or choose another folder.")


def _remove_report(folder: Store) -> None:
    try:
        names = own_reports(folder)
    except (StoreError, PermissionError):  # credentials may be for the output folder alone
        return
    for name in names:
        folder.remove(name)


@contextlib.contextmanager
def open_job(
    destination: Destination, kind: type[M], *, is_shared: bool = False, keep_work_in_bucket: bool = False
) -> Iterator[Job[M]]:
    """Hold a folder for the stage that writes this kind of manifest.

    Other machines must see work and scratch files that are `is_shared`. With `keep_work_in_bucket`, the work files
    for a remote folder go there too, which spares the local disk.
    """
    remedy = "Earlier output is untouched. Free some space or mend the cause, then run the same command to resume."
    with _hold(destination, kind.stage, is_shared, keep_work_in_bucket, remedy) as (home, hidden, work, scratch):
        publisher = Publisher(destination.folder, hidden, home, kind.file_name)
        try:
            publisher.finish_pending()
            if not publisher.staging.exists(CHECKPOINT_FILE):
                publisher.discard()
            publisher.staging.path.mkdir(exist_ok=True)
            yield Job(destination, kind, publisher, work, scratch)
        finally:
            if not publisher.staging.exists(CHECKPOINT_FILE):
                publisher.discard()


@contextlib.contextmanager
def scratch_folder(destination: Destination, stage: str, *, is_shared: bool) -> Iterator[Store]:
    """Hold a folder for a stage that publishes no manifest, and give it a folder for scratch files."""
    with _hold(destination, stage, is_shared, False, "Mend that, and run again.") as (*_, scratch):
        yield scratch


@contextlib.contextmanager
def _hold(
    destination: Destination, stage: str, is_shared: bool, keep_work_in_bucket: bool, remedy: str
) -> Iterator[tuple[Store, Store, Store, Store]]:
    """Take the lock, and give the stage's folders: on this machine, in the output folder, for work, and for scratch.

    Afterwards they hold only the work that another run can resume from. `remedy` ends the message for an OSError.
    """
    folder = destination.folder
    hidden = folder / f".tokenmill-{stage}"
    place = str(folder).rstrip("/") if folder.is_remote else str(folder.path.resolve())
    own_name = f"{hidden.name}-{fingerprint(place)[:16]}"
    given = destination.work_dir and destination.work_dir / own_name
    home = hidden
    shared = given or hidden
    if folder.is_remote:
        home = given if given and not given.is_remote else Store(cache_home() / "work" / own_name)
        shared = given if given and given.is_remote else hidden
    spool = home / "spool"  # work and scratch files on their way to a store
    shared = replace(shared, spool=spool.path.absolute()) if shared.is_remote else shared
    private = shared if given and given.is_remote else given or home
    work = (shared if is_shared or keep_work_in_bucket else private) / "work"
    all_scratch = (shared if is_shared else private) / "scratch"
    scratch = all_scratch / unique_name()  # so that a run that has been taken over cannot clear its successor's
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_locked(home.path, folder, wait=destination.waits_for_lock))
            if folder.is_remote and not is_repository(place):  # where each renewal would be a commit
                stack.enter_context(_leased(hidden, home, folder, wait=destination.waits_for_lock))
            stack.callback(_clear_up, spool, work, scratch)
            spool.clear()  # of a killed run's files, like the next
            all_scratch.clear()
            spool.path.mkdir()
            yield home, hidden, work, scratch
    except OSError as error:
        raise TokenmillError(f"{error.filename or folder}: {error.strerror or error}. {remedy}") from error


def _clear_up(spool: Store, work: Store, scratch: Store) -> None:
    spool.clear()
    with contextlib.suppress(StoreError):
        scratch.clear()
    if not work.is_remote and not count_finished(work):
        work.clear()
    for folder in (scratch.parent, work):
        for each in () if folder.is_remote else (folder.path, folder.path.parent):
            with contextlib.suppress(OSError):  # not empty
                each.rmdir()


@contextlib.contextmanager
def _locked(hidden: Path, output: object, *, wait: bool) -> Iterator[None]:
    """Hold the lock in `hidden`, a stage's own folder for writing to `output`. Folders left empty are removed.

    Without `wait`, a lock that another run holds is an error.
    """
    created = [hidden, *(parent for parent in hidden.parents if not parent.exists())]
    lock = filelock.FileLock(hidden / "lock", blocking=False)
    while not _acquire(lock, hidden):
        if not wait:
            raise TokenmillError(_who_holds(hidden, output))
        time.sleep(RETRY_SECONDS)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()  # while it is held: filelock gives up a lock on a file that has no name
        lock.release()
        with contextlib.suppress(OSError):
            for path in created:
                path.rmdir()


def _acquire(lock: filelock.BaseFileLock, hidden: Path) -> bool:
    try:
        hidden.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except (filelock.Timeout, FileNotFoundError) as error:  # the second if the holder has just removed its folder
        if isinstance(error, filelock.Timeout) or hidden.parent.exists():
            return False
        raise _unwritable(hidden, error) from None
    except OSError as error:
        raise _unwritable(hidden, error) from None
    return True


def _unwritable(hidden: Path, error: OSError) -> TokenmillError:
    return TokenmillError(f"Cannot write to {hidden.parent} ({error.strerror}). Choose a writable folder.")


def _who_holds(hidden: Path, output: object) -> str:
    # Where the file system has no flock, the lock is the file itself, and it outlives a run that is killed.
    if_stale = f"If no run is alive, on any machine, remove {hidden / 'lock'}."
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1")
    if tasks != "1":
        return (
            f"Slurm started {tasks} tasks, and another of them may be writing to {output}. To share one job, "
            f"launch a task on each node that runs torchrun: srun --ntasks-per-node=1 torchrun ... {if_stale}"
        )
    return f"{_in_use(output)} {if_stale}"


def _in_use(output: object) -> str:
    return f"Another run is writing to {output}. Wait for it, or choose another folder."


@contextlib.contextmanager
def _leased(hidden: Store, home: Store, output: object, *, wait: bool) -> Iterator[None]:
    """Hold the lease in `hidden`, a stage's own folder in a bucket. The caller holds the lock of its local `home`.

    The holder writes the lease anew every few seconds. Another run watches it, so no two clocks need agree: a lease
    that changes is live, and is an error without `wait`; one that stays the same for LEASE_SECONDS is taken over.
    """
    holder = (home.read_json(HOLDER_FILE) or {}).get("holder") or unique_name()
    home.write_json(HOLDER_FILE, {"holder": holder})
    is_over = threading.Event()

    def renew() -> None:
        while not is_over.wait(RENEWAL_SECONDS):
            with contextlib.suppress(StoreError):  # the run's own requests will meet a lasting one
                version, current = _read_lease(hidden)
                if current == holder:
                    _write_lease(hidden, holder, version)

    try:
        _take_lease(hidden, holder, output, wait=wait)
    except TokenmillError:
        home.remove(HOLDER_FILE)
        raise
    renewing = threading.Thread(target=renew, name="tokenmill-lease", daemon=True)
    renewing.start()
    try:
        yield
    finally:
        is_over.set()
        renewing.join()
        with contextlib.suppress(StoreError):
            if (hidden.read_json(LEASE_FILE) or {}).get("holder") == holder:
                hidden.remove(LEASE_FILE)
            home.remove(HOLDER_FILE)


def _take_lease(hidden: Store, holder: str, output: object, *, wait: bool) -> None:
    watched = None
    since = 0.0
    while True:
        version, current = _read_lease(hidden)
        has_expired = version == watched and time.monotonic() > since + LEASE_SECONDS
        if version is None or current == holder or has_expired:
            if _write_lease(hidden, holder, version):
                return
        elif watched is None:
            logger.info("Another run holds %s. Watching for up to %d s whether it is alive.", output, LEASE_SECONDS)
        elif version != watched and not wait:
            raise TokenmillError(_in_use(output))
        if version != watched:
            watched, since = version, time.monotonic()
        time.sleep(RENEWAL_SECONDS / 4)


def _read_lease(hidden: Store) -> tuple[str | None, str | None]:
    """Return the lease's version and its holder, which are None where there is no lease."""
    info = hidden.file_info(LEASE_FILE)
    return (info.version, (hidden.read_json(LEASE_FILE) or {}).get("holder")) if info else (None, None)


def _write_lease(hidden: Store, holder: str, version: str | None) -> bool:
    return hidden.write_if(LEASE_FILE, to_json({"holder": holder, "renewal": unique_name()}), version)
