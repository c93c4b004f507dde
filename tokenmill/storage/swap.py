"""Put staged files in the place of the old output, so that no failure loses or half-replaces it.

The swap records its plan, sets the old manifest aside, moves the files, and puts the new manifest last. So a
manifest stands only beside its own complete files. After an error the moves are undone. After a kill, the
next run finds the plan and finishes it.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..errors import TokenmillError
from .store import Store, is_inside

PLAN_FILE = "swap.json"
Move = tuple[str, Store, Store]  # a file's name, where it is, and where it goes


class Swap:
    def __init__(self, folder: Store, hidden: Store, manifest_name: str) -> None:
        self.staged = hidden / "new"
        self.set_aside = hidden / "old"
        self._folder = folder
        self._hidden = hidden
        self._manifest_name = manifest_name

    @property
    def is_pending(self) -> bool:
        return self._hidden.exists(PLAN_FILE) and self.staged.exists(self._manifest_name)

    def claimed(self, listed: Store) -> set[str]:
        """The files in the folder that an unfinished run has put there: none, since it puts all there at its end."""
        return set()

    def discard(self) -> None:
        """Remove what an unfinished run has staged."""
        self.staged.clear()

    def discard_old(self) -> None:
        self.set_aside.clear()

    def tidy(self, keep: list[str]) -> None:
        """A finished swap leaves nothing behind in the folder."""

    def run(self, *, add: list[str], remove: list[str]) -> None:
        """`add` and the manifest are staged. `remove` is the old output's other files."""
        for name in (*add, self._manifest_name, *_parents(add)):
            self.staged.sync(name)
        done: list[Move] = []
        try:
            self._hidden.write_json(PLAN_FILE, {"remove": remove, "add": add})
            self._hidden.sync(PLAN_FILE)
            self._hidden.sync()
            self._carry_out(add, remove, done)
        except OSError:
            self._undo(done, add)
            raise
        self._forget_plan()

    def finish_pending(self) -> None:
        plan = self._hidden.read_json(PLAN_FILE)
        if plan and self.is_pending:
            add = list(filter(is_inside, plan["add"]))
            remove = list(filter(is_inside, plan["remove"]))
            try:
                self._carry_out(add, remove, [])
            except OSError as error:
                raise self._cut_short(error) from error
        self._forget_plan()

    def _carry_out(self, add: list[str], remove: list[str], done: list[Move]) -> None:
        """Every step can be repeated. Each move goes into `done` before it is tried."""

        def move(name: str, source: Store, target: Store) -> None:
            if source.exists(name):
                done.append((name, source, target))
                source.move(name, target)

        move(self._manifest_name, self._folder, self.set_aside)
        self._folder.sync()
        for name in remove:
            move(name, self._folder, self.set_aside)
            self._folder.remove_empty_parents(name)
        for name in filter(self.staged.exists, add):
            move(name, self._folder, self.set_aside)
            move(name, self.staged, self._folder)
        for parent in _parents(add):
            self._folder.sync(parent)
        move(self._manifest_name, self.staged, self._folder)
        self._folder.sync()

    def _undo(self, done: list[Move], add: list[str]) -> None:
        try:
            for name, source, target in reversed(done):
                if not source.exists(name):
                    target.move(name, source)
                elif target.is_file(name):  # a move between file systems is a copy, which may have begun
                    target.remove(name)
            self._hidden.remove(PLAN_FILE)
        except OSError as error:
            raise self._cut_short(error) from error
        for name in add:
            self._folder.remove_empty_parents(name)

    def _forget_plan(self) -> None:
        with contextlib.suppress(OSError):  # with no staged manifest, a plan does nothing
            self._hidden.remove(PLAN_FILE)

    def _cut_short(self, error: OSError) -> TokenmillError:
        return TokenmillError(
            f"{error.filename or self._folder}: {error.strerror or error}. The new output is only partly in place, "
            f"and what it replaces is in {self.set_aside}. Mend the cause, then run the same command to finish."
        )


def _parents(names: list[str]) -> Iterator[str]:
    return map(str, {Path(), *(parent for name in names for parent in Path(name).parents)})
