"""Turn the paths that a user names into a list of files, in the same order on every system."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import TokenmillError
from ..storage.folder import Folder
from ..storage.manifests import COUNTS_FILE, REPORT_FILES, written_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exclusions:
    """What a folder or a glob never yields, beside hidden files. A file named outright is always read."""

    output_dir: Path
    held_out: frozenset[str] = frozenset()  # real paths

    def own_files(self, folder: str) -> set[str]:
        """The real paths of the files that tokenmill wrote in `folder`, in this run's output or another's."""
        here = Path(os.path.realpath(folder))
        names = set(REPORT_FILES) if here == self.output_dir.resolve() else set()
        names |= written_files(Folder(here))
        return {str(here / name) for name in names}


def find_files(patterns: Sequence[str], flag: str, exclusions: Exclusions) -> list[str]:
    found: dict[str, str] = {}  # by real path
    for pattern in patterns:
        matches = list(_Finder(exclusions).expand(os.path.expanduser(pattern)))
        if not matches:
            is_remote = "://" in pattern
            cause = "holds no files to read" if os.path.isdir(pattern) else "matches no file"
            remedy = "For remote data, use --dataset_name" if is_remote else f"Paths are relative to {os.getcwd()}"
            raise TokenmillError(f"--{flag} {pattern} {cause}. {remedy}.")
        repeated = []
        for path, real in matches:
            if real in found:
                repeated.append(path)
            found.setdefault(real, path)
        if repeated:
            logger.warning(
                "--%s names %d file(s) twice, such as %s. Each is read once.", flag, len(repeated), repeated[0]
            )
    return list(found.values())


class _Finder:
    """Yields (path, real path) for each file."""

    def __init__(self, exclusions: Exclusions) -> None:
        self._exclusions = exclusions
        self._left_out = set(exclusions.held_out)
        self._inspected: set[str] = set()

    def expand(self, pattern: str) -> Iterator[tuple[str, str]]:
        if os.path.isdir(pattern):
            yield from self._walk(pattern, ())
        elif os.path.lexists(pattern):  # before globbing, so that a[1].txt is that file
            yield pattern, os.path.realpath(pattern)
        else:
            matches = sorted(glob.glob(pattern, recursive=True), key=lambda path: Path(path).parts)
            yield from {pair[1]: pair for match in matches for pair in self._matched(match)}.values()

    def _matched(self, path: str) -> Iterator[tuple[str, str]]:
        real = os.path.realpath(path)
        parent = os.path.dirname(real)
        for folder in (parent, os.path.dirname(parent)):  # some token formats have a folder for each split
            self._inspect(folder)
        if os.path.isdir(path):
            yield from self._walk(path, ())
        elif real not in self._left_out and not COUNTS_FILE.fullmatch(os.path.basename(path)):
            yield path, real

    def _inspect(self, real_folder: str) -> None:
        if real_folder not in self._inspected:
            self._inspected.add(real_folder)
            self._left_out |= self._exclusions.own_files(real_folder)

    def _walk(self, folder: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        real_folder = os.path.realpath(folder)
        if real_folder in ancestors:  # a link back up
            return
        self._inspect(real_folder)
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from self._walk(entry.path, (*ancestors, real_folder))
                continue
            real = os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(real_folder, entry.name)
            if real not in self._left_out and not COUNTS_FILE.fullmatch(entry.name):
                yield entry.path, real
