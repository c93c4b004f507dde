"""Put new output in a store, which cannot rename. The manifest is the commit: it only ever lists whole files.

Into an empty folder, files go under their own names, and the manifest follows. Otherwise they go to a hidden
folder, and a manifest that points there replaces the old one. The store then copies them to their own names, and
the plain manifest goes last. The next run finishes those copies if this one is killed.

    .tokenmill-encode/runs/       a file named for the run that is writing; a later one takes over, and this one stops
                      claims/     an empty file for each name that it has used outside this folder
                      new/        the staged files
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import TokenmillError
from ..retries import StoreError
from ..store import Result, Store, is_inside, unique_name
from ..threads import for_each
from .folder import RemoteStore

logger = logging.getLogger(__name__)
RUN_FILE = "run.json"  # a local one
STAGED = "staged"  # the key of a manifest that points to the hidden folder


@dataclass(frozen=True)
class Inbox:
    """Takes finished files from any machine."""

    folder: RemoteStore
    hidden: RemoteStore
    run: str
    is_direct: bool

    @property
    def target(self) -> RemoteStore:
        return self.folder if self.is_direct else self.hidden / "new"

    def upload(self, local: Store, names: Sequence[str]) -> None:
        """An upload may outlast this run's turn, so it replaces no file without asking again."""

        def upload_one(name: str) -> None:
            if self.is_direct:
                (self.hidden / "claims").write_bytes(name, b"")
            if not self.target.create(local.path / name, name):
                self.require_turn()
                self.target.upload(local.path / name, name)

        self.require_turn()
        for_each(upload_one, names)

    def held(self) -> set[str]:
        """The files that this run has uploaded."""
        files = set(self.target.files())
        return files.intersection((self.hidden / "claims").files()) if self.is_direct else files

    def has_turn(self) -> bool:
        return self.hidden.is_file(f"runs/{self.run}")

    def require_turn(self) -> None:
        if not self.has_turn():
            raise TokenmillError(f"Another run has begun to write to {self.folder}. Let it finish, or choose another.")


class Commit:
    """The counterpart of `Swap`. `home` is a local folder of this stage's own."""

    is_pending = False  # what is left to finish needs no local file

    def __init__(self, folder: RemoteStore, hidden_name: str, home: Store, manifest_name: str) -> None:
        self.staged = home / "new"
        self._folder = folder
        self._hidden = folder / hidden_name
        self._home = home
        self._manifest_name = manifest_name
        self._inbox: Inbox | None = None

    @property
    def inbox(self) -> Inbox:
        """With what an earlier run from this `home` has uploaded, unless another run has come between."""
        if self._inbox is None:
            run = self._home.read_json(RUN_FILE)
            if run is None or not self._hidden.is_file(f"runs/{run['run']}"):
                self._take_over()
                is_empty = all(name.startswith(".") for name in self._folder.names())
                run = {"run": unique_name(), "is_direct": is_empty}
                self._home.write_json(RUN_FILE, run)
                self._hidden.write_bytes(f"runs/{run['run']}", b"")
            self._inbox = Inbox(self._folder, self._hidden, **run)
        return self._inbox

    def claimed(self, listed: Store) -> set[str]:
        """The files that an unfinished run has put in the folder, by a snapshot of that."""
        claims = f"{self._hidden.name}/claims/"
        return {name.removeprefix(claims) for name in listed.files() if name.startswith(claims)}

    def discard_old(self) -> None:
        """Nothing is set aside here."""

    def discard(self) -> None:
        self.staged.clear()
        self._home.remove(RUN_FILE)
        self._inbox = None

    def run(self, *, add: list[str], remove: list[str]) -> None:
        """The manifest is staged here, and so is each of `add` that is not in the inbox yet."""
        inbox = self.inbox
        manifest = self.staged.read_json(self._manifest_name) or {}
        inbox.upload(self.staged, [name for name in add if self.staged.is_file(name)])
        if not inbox.is_direct:
            inbox.upload(self.staged, [self._manifest_name])
        missing = set(add).difference(inbox.target.files())
        inbox.require_turn()
        if missing:
            raise TokenmillError(f"{inbox.target / min(missing)} is gone since it was uploaded. Run again.")
        if inbox.is_direct:
            self._folder.upload(self.staged.path / self._manifest_name, self._manifest_name)
        else:
            plan = {"in": f"{self._hidden.name}/new", "add": add, "remove": remove}
            self._folder.write_json(self._manifest_name, _moved(manifest, set(add), plan["in"]) | {STAGED: plan})
            self._settle(plan)
        if inbox.has_turn():
            self.tidy(keep=add)

    def finish_pending(self) -> None:
        """Of a run that has switched the manifest, and was stopped before its files had their own names."""
        if not (plan := self._pending_plan()):
            return
        if self._hidden.is_file(f"new/{self._manifest_name}"):
            self._settle(plan)
            self.tidy(keep=plan["add"])
        elif self._pending_plan():
            logger.warning("%s has been deleted, and with it the output of the last run.", self._hidden / "new")
            self._folder.remove(self._manifest_name)

    def _pending_plan(self) -> dict[str, Any] | None:
        return (self._folder.read_json(self._manifest_name) or {}).get(STAGED)

    def _settle(self, plan: dict[str, Any]) -> None:
        staged = self._hidden / "new"
        try:
            for_each(lambda name: staged.copy(name, self._folder), filter(is_inside, plan["add"]))
            for_each(self._folder.remove, filter(is_inside, plan["remove"]))
            staged.copy(self._manifest_name, self._folder)
        except StoreError:
            if self._pending_plan() == plan:  # or another run has finished this
                raise

    def tidy(self, keep: Sequence[str]) -> None:
        """End every run's turn and remove its uploads, but for the files of the manifest that stands."""
        hidden = [name for name in self._hidden.files() if name.partition("/")[0] in ("runs", "claims", "new")]
        claimed = {name.removeprefix("claims/") for name in hidden if name.startswith("claims/")}
        for_each(self._folder.remove, claimed.difference(keep))
        for_each(self._hidden.remove, hidden)
        self._home.remove(RUN_FILE)

    def _take_over(self) -> None:
        """The other run is stopped first, so that it commits nothing that is about to be removed."""
        (self._hidden / "runs").clear()
        self.finish_pending()
        has_manifest = self._folder.is_file(self._manifest_name)  # then the run that made the claims had finished
        self.tidy(keep=(self._hidden / "claims").files() if has_manifest else [])


def committed(folder: Store, manifest_name: str) -> Store:
    """The folder in which a manifest and its files now have their own names."""
    plan = (folder.read_json(manifest_name) or {}).get(STAGED) if folder.is_remote else None
    return folder / plan["in"] if isinstance(plan, dict) and is_inside(str(plan.get("in", ""))) else folder


def read_committed(folder: Store, manifest_name: str, read: Callable[[Store], Result]) -> Result:
    """What `read` makes of the committed folder, tried again for as long as a commit comes between."""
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


def _moved(value: Any, names: set[str], folder: Any) -> Any:
    """A manifest's JSON with those files in a subfolder: each is a `path`, or a key of `files`."""
    if isinstance(value, list):
        return [_moved(item, names, folder) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(item, names, folder) for key, item in value.items()}
    if isinstance(value.get("path"), str) and value["path"] in names:
        moved["path"] = f"{folder}/{value['path']}"
    if isinstance(value.get("files"), dict) and value["files"].keys() == names:
        moved["files"] = {f"{folder}/{name}": digest for name, digest in value["files"].items()}
    return moved
