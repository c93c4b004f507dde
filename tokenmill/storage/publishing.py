"""New output takes the old one's place in four steps: stage the files, record the plan, move them, manifest last.

So a manifest only ever lists whole files of one run, and after a kill the next run finds the plan and finishes it.

On a disk, the plan is a hidden file. The old output is set aside, manifest first, and is put back after an error.
A bucket cannot rename, so the plan is recorded in a manifest that points to the staged files and replaces the old
one. The store then copies the files to their own names. An empty folder needs no plan: files are staged in place.
Output that keeps some of the old files goes that way on a disk too, with hard links for copies.

    .tokenmill-encode/new/        the staged files
                      old/        on a disk, what has been set aside
                      swap.json   on a disk, the plan
                      runs/       in a bucket, a file named for the run whose uploads these are
                      claims/     in a bucket, an empty file for each name that it has staged in place
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import TokenmillError
from .network import Result, for_each
from .store import Store, is_inside, unique_name

logger = logging.getLogger(__name__)
PLAN_FILE = "swap.json"
RUN_FILE = "run.json"  # a local file, by which a stopped run knows its uploads
STAGED = "staged"  # the key of the plan, in a manifest that points to the staged files
_UPLOAD_FOLDERS = ("runs", "claims", "new")
Plan = dict[str, Any]  # the names to `add` and to `remove`, and the folder that the new files are `in`
Move = tuple[str, Store, Store]  # a file's name, where it is, and where it goes


@dataclass(frozen=True)
class Inbox:
    """An inbox stages finished files, from any machine."""

    target: Store
    hidden: Store
    run: str = ""
    is_in_place: bool = False

    def put(self, local: Store, names: Sequence[str]) -> None:
        """Move files here from a local folder."""
        if self.target.is_remote:
            self.require_turn()
            for_each(lambda name: self._upload(local, name), names)
        elif local != self.target:
            for name in names:
                local.sync(name)
                local.move(name, self.target)

    def _upload(self, local: Store, name: str) -> None:
        """An upload may outlast this run's lease, so it replaces no file without asking again."""
        if self.is_in_place:
            self.hidden.write_bytes(f"claims/{name}", b"")
        if self.target.create(local.path / name, name):
            local.remove(name)
        else:
            self.require_turn()
            local.move(name, self.target)

    def held(self) -> set[str]:
        """Return the names of the files that this run has staged."""
        files = set(self.target.files())
        return files.intersection((self.hidden / "claims").files()) if self.is_in_place else files

    def require_turn(self) -> None:
        if self.target.is_remote and not self.hidden.is_file(f"runs/{self.run}"):
            raise TokenmillError(
                f"Another run has begun to write to {str(self.hidden).rpartition('/')[0]}, since this one had "
                "stalled. Let it finish, or choose another folder."
            )


class Publisher:
    """A publisher replaces one stage's output. `hidden` lies in the output folder, and `home` on this machine."""

    def __init__(self, folder: Store, hidden: Store, home: Store, manifest_name: str) -> None:
        self.staging = home / "new"  # where files are written; for a local folder, that stages them
        self._folder = folder
        self._hidden = hidden
        self._home = home
        self._staged = hidden / "new"
        self._set_aside = home / "old"
        self._manifest_name = manifest_name
        self._inbox = None if folder.is_remote else Inbox(self._staged, hidden)

    @property
    def inbox(self) -> Inbox:
        """In a bucket, it keeps what a stopped run from this `home` uploaded, unless another run has come between."""
        if self._inbox is None:
            run = self._home.read_json(RUN_FILE)
            if run is None or not self._hidden.is_file(f"runs/{run.get('run')}"):
                listed = self._folder.snapshot()
                if any(listed.is_folder(f"{self._hidden.name}/{name}") for name in _UPLOAD_FOLDERS):
                    has_finished = listed.is_file(self._manifest_name)  # and so its claims are the output
                    self.tidy(keep=self.claimed(listed) if has_finished else ())
                    listed = self._folder.snapshot()
                run = {"run": unique_name(), "is_direct": all(name.startswith(".") for name in listed.files())}
                self._home.write_json(RUN_FILE, run)
                self._hidden.write_bytes(f"runs/{run['run']}", b"")
            target = self._folder if run["is_direct"] else self._staged
            self._inbox = Inbox(target, self._hidden, run["run"], run["is_direct"])
        return self._inbox

    def claimed(self, listed: Store) -> set[str]:
        """Return the files that an unfinished run has staged in place. `listed` is the folder, or its snapshot."""
        claims = f"{self._hidden.name}/claims/"
        names = listed.files() if listed.is_remote else ()
        return {name.removeprefix(claims) for name in names if name.startswith(claims)}

    def publish(self, manifest: dict[str, Any], *, add: list[str], remove: list[str], keeps: bool = False) -> None:
        """Each of `add` is staged. `remove` is the old output's other files, but for any that the new one `keeps`."""
        inbox = self.inbox
        inbox.put(self.staging, [name for name in add if self.staging.is_file(name)])
        missing = set(add).difference(inbox.target.files())
        inbox.require_turn()
        if missing:
            raise TokenmillError(
                f"{inbox.target / min(missing)} is gone since it was written. Earlier output is untouched. Run again."
            )
        self.staging.write_json(self._manifest_name, manifest)
        if inbox.is_in_place:
            self.staging.move(self._manifest_name, self._folder)
        else:
            inbox.put(self.staging, [self._manifest_name])
            plan = {"in": f"{self._hidden.name}/new", "add": add, "remove": remove, "keeps": keeps}
            done: list[Move] = []
            try:
                self._record(plan, manifest)
                self._carry_out(plan, done)
            except OSError:
                if self._is_pointed_to():
                    raise
                self._undo(done, add)
                raise
        self.tidy(keep=[*add, self._manifest_name])

    def finish_pending(self) -> None:
        """Finish the plan of a run that was stopped while it moved its files."""
        if not (plan := self._pending_plan()):
            return
        if self._staged.is_file(self._manifest_name):
            try:
                self._carry_out(plan, [])
            except OSError as error:
                raise self._cut_short(error) from error
        elif self._folder.is_remote:
            logger.warning("%s has been deleted, and with it the output of the last run.", self._staged)
            self._folder.remove(self._manifest_name)
        self.tidy(keep=plan["add"])

    def tidy(self, keep: Collection[str]) -> None:
        """Remove what any run has left in the hidden folder, or has staged in place but for the files to `keep`."""
        if not self._folder.is_remote:
            with contextlib.suppress(OSError):  # with no staged manifest, a plan does nothing
                self._hidden.remove(PLAN_FILE)
            self._set_aside.clear()
            return
        hidden = [name for name in self._hidden.files() if name.partition("/")[0] in _UPLOAD_FOLDERS]
        claimed = {name.removeprefix("claims/") for name in hidden if name.startswith("claims/")}
        ours = {*claimed, *keep}
        self._folder.abort_uploads(lambda name: name in ours or name.startswith(f"{self._hidden.name}/"))
        for_each(self._folder.remove, claimed.difference(keep))
        for_each(self._hidden.remove, hidden)
        self._home.remove(RUN_FILE)

    def discard(self) -> None:
        """Forget what an unfinished run has staged, unless a plan still needs it."""
        if not self._home.exists(PLAN_FILE) and not self._is_pointed_to():
            self.staging.clear()
            self._set_aside.clear()
            self._home.remove(RUN_FILE)
            self._inbox = None if self._folder.is_remote else self._inbox

    def _record(self, plan: Plan, manifest: dict[str, Any]) -> None:
        for name in () if self._folder.is_remote else (*plan["add"], self._manifest_name, *_parents(plan["add"])):
            self._staged.sync(name)
        if self._folder.is_remote or plan["keeps"]:
            self._folder.write_json(
                self._manifest_name, _moved(manifest, set(plan["add"]), plan["in"]) | {STAGED: plan}
            )
            for name in () if self._folder.is_remote else (self._manifest_name, ""):
                self._folder.sync(name)
            return
        self._hidden.write_json(PLAN_FILE, plan)
        self._hidden.sync(PLAN_FILE)
        self._hidden.sync()

    def _is_pointed_to(self) -> bool:
        """Say whether the manifest on a disk lists staged files, which must then stay."""
        return not self._folder.is_remote and _plan_in(self._folder, self._manifest_name) is not None

    def _pending_plan(self) -> Plan | None:
        return _plan_in(self._folder, self._manifest_name) or self._home.read_json(PLAN_FILE)

    def _carry_out(self, plan: Plan, done: list[Move]) -> None:
        """Move the files. Every step can be repeated. On a disk, each move goes into `done` before it is tried."""
        folder = self._folder
        add, remove = (list(filter(is_inside, plan[key])) for key in ("add", "remove"))
        if folder.is_remote or plan.get("keeps"):
            for_each(lambda name: self._staged.copy(name, folder), add)
            for_each(folder.remove, remove)
            self._staged.copy(self._manifest_name, folder)
            return

        def move(name: str, source: Store, target: Store) -> None:
            if source.exists(name):
                done.append((name, source, target))
                source.move(name, target)

        move(self._manifest_name, folder, self._set_aside)
        folder.sync()
        for name in remove:
            move(name, folder, self._set_aside)
            folder.remove_empty_parents(name)
        for name in filter(self._staged.exists, add):
            move(name, folder, self._set_aside)
            move(name, self._staged, folder)
        for parent in _parents(add):
            folder.sync(parent)
        move(self._manifest_name, self._staged, folder)
        folder.sync()

    def _undo(self, done: list[Move], add: list[str]) -> None:
        try:
            for name, source, target in reversed(done):
                if not source.exists(name):
                    target.move(name, source)
                elif target.is_file(name):  # a move between file systems is a copy, which may have begun
                    target.remove(name)
            self._home.remove(PLAN_FILE)
        except OSError as error:
            raise self._cut_short(error) from error
        for name in add if done else ():
            self._folder.remove_empty_parents(name)

    def _cut_short(self, error: OSError) -> TokenmillError:
        return TokenmillError(
            f"{error.filename or self._folder}: {error.strerror or error}. The new output is only partly in place, "
            f"and what it replaces is in {self._set_aside}. Mend the cause, then run the same command to finish."
        )


def committed(folder: Store, manifest_name: str) -> Store:
    """Return the folder in which a manifest and its files now have their own names."""
    plan = _plan_in(folder, manifest_name)
    return folder / plan["in"] if plan and not plan.get("keeps") else folder


def read_committed(folder: Store, manifest_name: str, read: Callable[[Store], Result]) -> Result:
    """Return what `read` makes of the committed folder. It is read again whenever a new manifest comes between."""
    while True:
        version = folder.version(manifest_name)
        try:
            result = read(committed(folder, manifest_name))
        except (TokenmillError, FileNotFoundError):
            if folder.version(manifest_name) == version:
                raise
        else:
            if folder.version(manifest_name) == version:
                return result


def _plan_in(folder: Store, manifest_name: str) -> Plan | None:
    plan = (folder.read_json(manifest_name) or {}).get(STAGED)
    return plan if isinstance(plan, dict) and is_inside(str(plan.get("in", ""))) else None


def _moved(value: Any, names: set[str], folder: Any) -> Any:
    """Return a manifest's JSON with those files in a subfolder. Each is a `path`, or a key of the top `files`."""
    if isinstance(value, list):
        return [_moved(item, names, folder) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(item, names, folder) for key, item in value.items()}
    if isinstance(value.get("path"), str) and value["path"] in names:
        moved["path"] = f"{folder}/{value['path']}"
    if "fingerprint" in value and isinstance(value.get("files"), dict):
        moved["files"] = {f"{folder}/{name}": digest for name, digest in value["files"].items()}
    return moved


def _parents(names: list[str]) -> Iterator[str]:
    return map(str, {Path(), *(parent for name in names for parent in Path(name).parents)})
