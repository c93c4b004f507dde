"""Turn a URL into a list of files, by the rules for a local path: `discovery` has those."""

import fnmatch
import re
from collections.abc import Collection, Iterator

from ..errors import TokenmillError
from ..storage.locations import Location, is_web, join, shown
from ..storage.manifests import COUNTS_FILE, REPORT_FILES, TokenManifest, TrainingManifest, written_files
from ..storage.remote import store
from ..storage.remote.folder import RemoteStore
from ..storage.threads import thread_map
from .bookkeeping import find_bookkeeping

MAX_DEPTH = 32  # a web server's folders may lead round in a circle
Parts = tuple[str, ...]  # of a path from the folder where the search begins


def find_remote(url: str, output_dir: Location, held_out: Collection[str], skipped: set[str]) -> list[str]:
    """The files that the URL of a file, a folder or a glob names. Bookkeeping that is left out goes into `skipped`."""
    try:
        url = store.pin(url)
    except FileNotFoundError:
        return []
    root, wildcards = _split(url)
    info = None if wildcards and is_web(url) else store.info(url)  # before globbing, so that a[1].txt is that file
    if info and not info.is_folder and not _stands_for_folder(url, info):
        return [url]
    if info:
        root, wildcards = url, ()
    elif not wildcards:
        return []
    search = _Search(root, output_dir, skipped)
    urls = (search.url_of(parts) for parts in sorted(set(search.matches((), wildcards))))
    return [each for each in urls if each not in held_out]


def _stands_for_folder(url: str, info: store.Info) -> bool:
    """Some tools mark a folder with an empty file of its name."""
    return not info.size and not is_web(url) and bool(store.list_folder(url))


def _split(url: str) -> tuple[str, Parts]:
    """s3://bucket/data/*/part-*.json -> s3://bucket/data, ("*", "part-*.json")"""
    path, mark, query = url.partition("?") if is_web(url) else (url, "", "")
    parts = path.rstrip("/").split("/")
    first = next((place for place, part in enumerate(parts) if place > 2 and re.search(r"[*?\[]", part)), len(parts))
    return "/".join(parts[:first]) + mark + query, tuple(parts[first:])


class _Search:
    def __init__(self, root: str, output_dir: Location, skipped: set[str]) -> None:
        self._root = root
        self._output_dir = str(output_dir).rstrip("/")
        self._skipped = skipped
        self._listings: dict[Parts, dict[str, store.Info]] = {}
        self._checked: set[Parts] = set()
        self._own_files: set[Parts] = set()
        self._bookkeeping: set[Parts] = set()

    def url_of(self, parts: Parts) -> str:
        return join(self._root, "/".join(parts))

    def matches(self, folder: Parts, wildcards: Parts) -> Iterator[Parts]:
        """With no wildcards left, all files below the folder."""
        if len(folder) > MAX_DEPTH:
            raise TokenmillError(f"{shown(self._root)} has folders more than {MAX_DEPTH} deep. Name the files.")
        wanted, *rest = wildcards or ("*",)
        if wanted == "**":
            yield from self.matches(folder, tuple(rest))
        entries = {name: info for name, info in self._entries(folder).items() if _fits(name.lstrip("/"), wanted)}
        subfolders = [(*folder, name) for name, info in entries.items() if info.is_folder]
        unlisted = [each for each in subfolders if each not in self._listings]
        self._listings.update(zip(unlisted, thread_map(store.list_folder, map(self.url_of, unlisted)), strict=True))
        for subfolder in subfolders:
            yield from self.matches(subfolder, wildcards if wanted == "**" else tuple(rest))
        if not rest:
            yield from ((*folder, name) for name, info in entries.items() if not info.is_folder or info.size)

    def _entries(self, folder: Parts) -> dict[str, store.Info]:
        """What may be data there."""
        if folder not in self._listings:
            self._listings[folder] = store.list_folder(self.url_of(folder))
        if folder not in self._checked:
            self._checked.add(folder)
            self._check(folder)
        listing = self._listings[folder]
        skipped = ((*folder, name) for name in listing if (*folder, name) in self._bookkeeping)
        self._skipped.update(shown(self.url_of(parts)) for parts in skipped)
        left_out = self._bookkeeping | self._own_files
        return {
            name: info
            for name, info in listing.items()
            if (*folder, name) not in left_out and not COUNTS_FILE.fullmatch(name)
        }

    def _check(self, folder: Parts) -> None:
        listing = self._listings[folder]
        here = RemoteStore(self.url_of(folder))
        own = set(REPORT_FILES) if here.location.rstrip("/") == self._output_dir else set()
        if listing.keys() & {TrainingManifest.file_name, TokenManifest.file_name}:
            own |= written_files(here)
        for hidden in (name for name in listing if name.startswith(".tokenmill-")):
            own.update((here / hidden / "claims").files())  # an unfinished run's
        self._own_files.update((*folder, *name.split("/")) for name in own)
        bookkeeping = find_bookkeeping(
            str(here),
            files={name for name, info in listing.items() if not info.is_folder},
            folders={name for name, info in listing.items() if info.is_folder},
            list_files=lambda name: (here / name).names(),
            read=here.read_bytes,
        )
        self._bookkeeping.update((*folder, *name.split("/")) for name in bookkeeping)


def _fits(name: str, wildcard: str) -> bool:
    """As in a shell, only a pattern that starts with a dot matches a hidden name."""
    return fnmatch.fnmatchcase(name, wildcard) and (wildcard.startswith(".") or not name.startswith("."))
