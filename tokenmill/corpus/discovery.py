"""Turn the paths that a user names into a list of files, in the same order on every system."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..errors import TokenmillError
from ..storage.locations import Location, is_url, shown
from ..storage.manifests import COUNTS_FILE, REPORT_FILES, written_files
from ..storage.store import Store
from . import filesystem
from .bookkeeping import find_bookkeeping
from .filesystem import Entry
from .remote_discovery import find_remote

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exclusions:
    """What a folder or a glob never yields, beside hidden files and bookkeeping. A file named outright is read."""

    output_dir: Location
    held_out: frozenset[str] = frozenset()  # real paths

    def own_files(self, real_folder: str) -> set[str]:
        """The real paths of the files that tokenmill wrote in a folder, in this run's output or another's."""
        here = Path(real_folder)
        names = set(REPORT_FILES) if here == Path(self.output_dir).resolve() else set()
        names |= written_files(Store(here))
        return {str(here / name) for name in names}


class _Found(NamedTuple):
    path: str
    real_path: str


def find_files(patterns: Sequence[str], flag: str, exclusions: Exclusions) -> list[str]:
    """The files that paths, folders and globs name, each once. `flag` is the argument that gave them."""
    finder = _Finder(exclusions)
    paths: dict[str, str] = {}  # by real path
    for pattern in finder.without_bookkeeping([filesystem.resolve(pattern, flag) for pattern in patterns]):
        matches = list(finder.expand(pattern))
        if not matches:
            raise _nothing_in(pattern, flag)
        repeated = []
        for path, real_path in matches:
            if real_path in paths:
                repeated.append(path)
            paths.setdefault(real_path, path)
        if repeated:
            message = "--%s names %d file(s) twice, such as %s. Each is read once."
            logger.warning(message, flag, len(repeated), shown(repeated[0]))
    if finder.skipped_bookkeeping:
        message = "--%s: left out %d file(s) or folder(s) of bookkeeping, such as %s."
        logger.info(message, flag, len(finder.skipped_bookkeeping), min(finder.skipped_bookkeeping))
    return list(paths.values())


def _nothing_in(pattern: str, flag: str) -> TokenmillError:
    if is_url(pattern):
        return TokenmillError(f"--{flag} {shown(pattern)} matches no file to read. Check the URL.")
    cause = "holds no files to read" if filesystem.is_folder(pattern) else "matches no file"
    return TokenmillError(f"--{flag} {pattern} {cause}. Paths are relative to {os.getcwd()}.")


class _Finder:
    """Walks folders and expands globs. It looks into each folder once, to learn what there is not data."""

    def __init__(self, exclusions: Exclusions) -> None:
        self.skipped_bookkeeping: set[str] = set()
        self._exclusions = exclusions
        self._left_out = set(exclusions.held_out)  # real paths, as are the next three
        self._bookkeeping: set[str] = set()
        self._checked_for_output: set[str] = set()
        self._checked_for_bookkeeping: set[str] = set()

    def without_bookkeeping(self, patterns: list[str]) -> list[str]:
        """A shell expands `saved/*` before we see it. So bookkeeping named beside its data is left out too."""
        by_folder: dict[str, list[str]] = {}
        for path in filter(filesystem.exists, patterns):
            by_folder.setdefault(os.path.dirname(path), []).append(path)
        left_out = set()
        for folder, paths in by_folder.items():
            if len(paths) > 1:
                real_folder = filesystem.real_path(folder)
                self._check_for_bookkeeping(real_folder)
                named = {path for path in paths if self._is_bookkeeping(real_folder, os.path.basename(path))}
                left_out |= named if len(named) < len(set(paths)) else set()
        self.skipped_bookkeeping |= left_out
        return [pattern for pattern in patterns if pattern not in left_out]

    def expand(self, pattern: str) -> Iterator[_Found]:
        if is_url(pattern):
            urls = find_remote(
                pattern, self._exclusions.output_dir, self._exclusions.held_out, self.skipped_bookkeeping
            )
            yield from (_Found(url, url) for url in urls)
        elif filesystem.is_folder(pattern):
            yield from self._walk(pattern, ())
        elif filesystem.exists(pattern):  # before globbing, so that a[1].txt is that file
            yield _Found(pattern, filesystem.real_path(pattern))
        else:
            yield from {found.real_path: found for found in self._glob(pattern)}.values()

    def _glob(self, pattern: str) -> Iterator[_Found]:
        parts = Path(pattern).parts
        first_wildcard = next((i for i, part in enumerate(parts) if set(part) & set("*?[")), len(parts))
        matches = sorted((Path(match).parts, match) for match in filesystem.match_glob(pattern))
        real_folders: dict[tuple[str, ...], str] = {}
        for parts, path in matches:
            if not parts:  # the working folder itself
                yield from self._walk(path, ())
                continue
            for depth in range(min(first_wildcard, len(parts) - 1), len(parts)):
                if parts[:depth] not in real_folders:
                    real_folders[parts[:depth]] = filesystem.real_path(os.path.join("", *parts[:depth]))
                    self._check_for_bookkeeping(real_folders[parts[:depth]])
                if self._is_bookkeeping(real_folders[parts[:depth]], parts[depth]):
                    self.skipped_bookkeeping.add(os.path.join(*parts[: depth + 1]))
                    break
            else:
                yield from self._matched(path, os.path.join(real_folders[parts[:-1]], parts[-1]))

    def _matched(self, path: str, in_real_folder: str) -> Iterator[_Found]:
        is_real = not filesystem.is_link(path) and not in_real_folder.endswith(os.pardir)
        real_path = in_real_folder if is_real else filesystem.real_path(path)
        parent = os.path.dirname(real_path)
        self._check_for_output(parent)
        self._check_for_output(os.path.dirname(parent))  # some token formats have a folder for each split
        if filesystem.is_folder(path):
            yield from self._walk(path, ())
        elif real_path not in self._left_out and not COUNTS_FILE.fullmatch(os.path.basename(path)):
            yield _Found(path, real_path)

    def _walk(self, folder: str, ancestors: tuple[str, ...]) -> Iterator[_Found]:
        real_folder = filesystem.real_path(folder)
        if real_folder in ancestors:  # a link back up
            return
        entries = filesystem.list_folder(folder)
        self._check_for_output(real_folder)
        self._check_for_bookkeeping(real_folder, entries)
        prefix = os.path.join(folder, "")
        real_prefix = os.path.join(real_folder, "")
        for name, is_folder, is_link in entries:
            if name.startswith("."):
                continue
            path = prefix + name
            if real_prefix + name in self._bookkeeping:
                self.skipped_bookkeeping.add(path)
            elif is_folder:
                yield from self._walk(path, (*ancestors, real_folder))
            else:
                real_path = filesystem.real_path(path) if is_link else real_prefix + name
                if real_path not in self._left_out and not COUNTS_FILE.fullmatch(name):
                    yield _Found(path, real_path)

    def _is_bookkeeping(self, real_folder: str, name: str) -> bool:
        return os.path.join(real_folder, name) in self._bookkeeping

    def _check_for_output(self, real_folder: str) -> None:
        if real_folder not in self._checked_for_output:
            self._checked_for_output.add(real_folder)
            self._left_out |= self._exclusions.own_files(real_folder)

    def _check_for_bookkeeping(self, real_folder: str, entries: list[Entry] | None = None) -> None:
        if real_folder in self._checked_for_bookkeeping:
            return
        self._checked_for_bookkeeping.add(real_folder)
        try:
            entries = entries or filesystem.list_folder(real_folder)
        except TokenmillError:  # a folder may let its files be read and still not be listed
            return
        found = find_bookkeeping(
            real_folder,
            files={entry.name for entry in entries if not entry.is_folder},
            folders={entry.name for entry in entries if entry.is_folder},
            list_files=lambda name: [entry.name for entry in filesystem.list_folder(os.path.join(real_folder, name))],
            read=lambda name: filesystem.read_file(os.path.join(real_folder, name)),
        )
        self._bookkeeping.update(os.path.normpath(os.path.join(real_folder, name)) for name in found)
