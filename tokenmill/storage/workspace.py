"""Where a stage keeps what is unfinished. By default that is a hidden folder in the output folder:

    .tokenmill-encode/lock
                      new/       the staged output
                      work/      finished units, which a stopped run resumes from
                      scratch/   what only this run needs

`work_dir` takes the last two. If the output is remote, it takes all that can be local, or else the user's cache does.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .folder import Folder, unique_name
from .locations import cache_home
from .lock import locked
from .remote.folder import RemoteFolder
from .remote.retrying import StoreError
from .spec import fingerprint
from .work import count_finished

_SPOOL = "spool"  # work and scratch files on their way to a store


@dataclass(frozen=True)
class Destination:
    """Where a stage's output goes, and what it may do there."""

    folder: Folder
    overwrite: bool = False
    waits_for_lock: bool = False
    work_dir: Folder | None = None


@dataclass(frozen=True)
class Workspace:
    output: Folder
    home: Folder  # on this machine, for the lock and the staged output
    hidden: Folder  # in the output folder
    work: Folder
    scratch: Folder  # this run's, so that a run that has been taken over cannot clear its successor's
    all_scratch: Folder

    @classmethod
    def of(cls, destination: Destination, stage: str, *, is_shared: bool, spares_disk: bool = False) -> "Workspace":
        """Other machines must see a workspace that `is_shared`. One that `spares_disk` keeps its work in the store."""
        folder = destination.folder
        hidden = folder / f".tokenmill-{stage}"
        place = str(folder).rstrip("/") if folder.is_remote else str(folder.path.resolve())
        own_name = f"{hidden.name}-{fingerprint(place)[:16]}"
        given = destination.work_dir and destination.work_dir / own_name
        if folder.is_remote:
            home = given if given and not given.is_remote else Folder(cache_home() / "work" / own_name)
            shared = given if given and given.is_remote else hidden
        else:
            home = hidden
            shared = given or hidden
        if isinstance(shared, RemoteFolder):
            shared = replace(shared, spool=home.path.absolute() / _SPOOL)
        private = given or home
        work = (shared if is_shared or spares_disk else private) / "work"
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
