"""Turn the paths, URLs and globs that a user names into a list of files, in the same order on every system.

What `datasets`, Spark, Hive, Delta Lake, DVC, macOS and Windows leave beside data is bookkeeping, and is left out.
"""

import fnmatch
import glob
import io
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import TokenmillError
from ..storage.locations import Location, is_url, is_web, join, locate, shown
from ..storage.manifests import COUNTS_FILE, REPORT_FILES, TokenManifest, TrainingManifest, written_files
from ..storage.network import map_for
from ..storage.store import Store
from .input_file import unreadable

logger = logging.getLogger(__name__)
MAX_DEPTH = 128  # a web server's folders may lead round in a circle
_OUTPUT_SIGNS = (TrainingManifest.file_name, TokenManifest.file_name, *REPORT_FILES)
# Bookkeeping is listed by name, where Spark would skip all that starts with an underscore, because __init__.py is data.
_FOLDERS = {
    "__MACOSX",
    "$RECYCLE.BIN",
    "_temporary",
    "_spark_metadata",
    "_impala_insert_staging",
    "_delta_log",
    "_change_data",
    "_symlink_format_manifest",
}
_FILES = re.compile(
    r"_SUCCESS|_FAILURE|_metadata|_common_metadata|_orc_acid_version|_(?:started|committed)_(?:vacuum)?\d+"
    r"|_SUCCESS\.crc|.*_\$folder\$|dataset_(?:info|infos|dict)\.json|Icon\r|Thumbs\.db|[Dd]esktop\.ini"
)
_BESIDE_DATASET_INFO = re.compile(r"state\.json|cache-\w+\.arrow|tmp\w{8}|.*\.lock|LICENSE")
_DELTA_COMMIT = re.compile(r"\d{20}\.json")
_DELTA_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d+\.\d+)?\.parquet")

Parts = tuple[str, ...]  # of a path
Found = dict[str, tuple[str, str]]  # each file's path and `InputFile.root`, by its real path
Listing = Collection[tuple[str, str]]  # each entry's name, and whether it is a file, a link to one, or a folder


class Walker:
    """This finds the data in a tree of folders: on disk, behind a URL or in an archive.

    It leaves out hidden files, bookkeeping, and what tokenmill wrote. Each function takes a path from the `root`.
    """

    def __init__(
        self,
        root: str,
        list_folder: Callable[[Parts], Listing],
        read: Callable[[Parts], bytes],
        own_files: Callable[[Parts, set[str]], Collection[str]] = lambda folder, names: (),
    ) -> None:
        self.bookkeeping: set[str] = set()  # what was left out as that
        self._root = root
        self._list_folder = list_folder
        self._read = read
        self._own_files = own_files
        self._own: set[Parts] = set()
        self._tables: dict[Parts, set[Parts]] = {}  # the files of each Delta table

    def walk(self, wildcards: Parts = ()) -> list[tuple[Parts, str]]:
        """Return the sorted paths and kinds of the files that a glob's parts match, or that lie in such folders."""
        found: dict[Parts, str] = {}  # keeps each listing's order, which leaves little to sort
        listings: dict[Parts, Listing] = {}
        level: list[tuple[Parts, Parts]] = [((), wildcards)]  # folders, each with what is left of the glob
        while level:
            unlisted = list({folder for folder, _ in level}.difference(listings))
            if any(len(folder) > MAX_DEPTH for folder in unlisted):
                raise TokenmillError(f"{shown(self._root)} has folders more than {MAX_DEPTH} deep. Name the files.")
            for folder, listing in zip(unlisted, map_for([self._root])(self._list_folder, unlisted), strict=True):
                listings[folder] = sorted(self.data_in(folder, listing))
            below: dict[tuple[Parts, Parts], None] = {}
            for folder, left in level:
                wanted, rest = (left[0], left[1:]) if left else ("*", ())
                if wanted == "**" and rest:
                    below[folder, rest] = None
                for name, kind in _matching(listings[folder], wanted):
                    if kind == "folder":
                        below[(*folder, name), left if wanted == "**" else rest] = None
                    elif not rest:
                        found[*folder, name] = kind
            level = list(below)
        return sorted(found.items())

    def data_in(self, folder: Parts, listing: Listing) -> Listing:
        """Return the entries of a folder that may be data."""
        place = shown(_path_in(self._root, folder))
        files = {name for name, kind in listing if kind != "folder"}
        folders = {name for name, kind in listing if kind == "folder"}
        left_out = _bookkeeping(place, files, folders, lambda name: self._read((*folder, name)))
        if "_delta_log" in folders:
            log = (*folder, "_delta_log")
            names = [name for name, _ in self._list_folder(log)]
            self._tables[folder] = _delta_files(place, names, lambda name: self._read((*log, name)))
        for table, live in self._tables.items():
            if folder[: len(table)] == table:
                left_out |= {name for name in files if (*folder[len(table) :], name) not in live}
        self.bookkeeping.update(f"{place}/{name}" for name in left_out if not name.startswith("."))
        self._own.update((*folder, *name.split("/")) for name in self._own_files(folder, files | folders))
        if self._own:
            left_out.update(name for name, _ in listing if (*folder, name) in self._own)
        left_out.update(filter(COUNTS_FILE.fullmatch, files))
        return [entry for entry in listing if entry[0] not in left_out]


def _matching(listing: Listing, wildcard: str) -> Listing:
    """Return the entries that a wildcard matches. As in a shell, a hidden name needs one with a dot first."""
    matches = re.compile("/*+" + r"(?!\.)" * (not wildcard.startswith(".")) + fnmatch.translate(wildcard)).match
    return [entry for entry in listing if matches(entry[0])]


def find_files(patterns: Sequence[str], flag: str, output_dir: Location, held_out: Collection[str] = ()) -> Found:
    """Return the files that paths, folders and globs name, each once. `flag` is the argument that gave them.

    A folder or a glob never yields a report in `output_dir`, nor a file whose real path is `held_out`.
    """
    bookkeeping: set[str] = set()
    named = _without_bookkeeping([_resolve(pattern, flag) for pattern in patterns], bookkeeping)
    shell_root = _root_of_shell_glob(named)
    files: Found = {}
    repeated = []
    for pattern in named:
        root, paths = _expand(pattern, output_dir, bookkeeping)
        root = shown(root) if shell_root is None else shell_root
        paths = [(path, real_path) for path, real_path in paths if path == pattern or real_path not in held_out]
        if not paths:
            raise _nothing_in(pattern, flag)
        for path, real_path in paths:
            if real_path in files:
                repeated.append(shown(path))
            files.setdefault(real_path, (path, root))
    if repeated:
        logger.info("--%s names %d file(s) twice, such as %s. Each is read once.", flag, len(repeated), repeated[0])
    if bookkeeping:
        message = "--%s: left out %d file(s) or folder(s) of bookkeeping, such as %s."
        logger.info(message, flag, len(bookkeeping), min(bookkeeping))
    return files


def _resolve(pattern: str, flag: str) -> str:
    """Return the path, URL or glob that the user means."""
    pattern = pattern.removeprefix("file://")
    location = None if ":/" not in pattern or os.path.lexists(pattern) else locate(pattern, f"--{flag}")
    return location if isinstance(location, str) else os.path.expanduser(pattern)


def _nothing_in(pattern: str, flag: str) -> TokenmillError:
    if is_url(pattern):
        return TokenmillError(f"--{flag} {shown(pattern)} matches no file to read. Check the URL.")
    cause = "holds no files to read" if os.path.isdir(pattern) else "matches no file"
    return TokenmillError(f"--{flag} {pattern} {cause}. Paths are relative to {os.getcwd()}.")


def _without_bookkeeping(patterns: list[str], bookkeeping: set[str]) -> list[str]:
    """A shell expands `saved/*` before we see it. So bookkeeping that is named beside its data is left out too."""
    by_folder: defaultdict[str, set[str]] = defaultdict(set)
    for path in filter(os.path.lexists, patterns):
        folder, name = os.path.split(path)
        by_folder[folder].add(name)
    left_out: set[str] = set()
    for folder, names in by_folder.items():
        if len(names) > 1 and os.access(folder or ".", os.R_OK):
            walker = Walker(folder, partial(_list_folder, folder), partial(_read, folder))
            listing = {entry for entry in _list_folder(folder, ()) if entry[0] != "state.json" or entry[0] in names}
            named = names.intersection(name for name, _ in listing.difference(walker.data_in((), listing)))
            left_out.update(os.path.join(folder, name) for name in named if named != names)
    bookkeeping |= left_out
    return [pattern for pattern in patterns if pattern not in left_out]


def _root_of_shell_glob(paths: list[str]) -> str | None:
    """Return the folder of paths that look as a shell expands `data/*`: in order, and all there are of their kind."""
    if len(paths) < 2 or any(map(is_url, paths)) or [path.lower() for path in paths] != sorted(map(str.lower, paths)):
        return None
    named = set(map(os.path.normpath, paths))
    endings = {(os.path.dirname(path), os.path.splitext(path)[1]) for path in named}
    alike = {
        path
        for folder, suffix in endings
        if suffix
        for path in glob.glob(os.path.join(glob.escape(folder), f"*{suffix}"))
    }
    return os.path.commonprefix(paths).rpartition(os.sep)[0] if named >= alike else None


def _expand(pattern: str, output_dir: Location, bookkeeping: set[str]) -> tuple[str, list[tuple[str, str]]]:
    """Return the root of one pattern, and the path and the real path of each file that it names.

    A file's own name wins over a glob, so that a[1].txt is that file.
    """
    try:
        pattern = str(Store(pattern).pinned().location) if is_url(pattern) else pattern
    except FileNotFoundError:
        return pattern, []
    root, wildcards = _split_glob(pattern)
    kind = None if wildcards and is_web(pattern) else _kind_at(pattern)
    if kind == "file":
        return pattern, [(pattern, pattern if is_url(pattern) else os.path.realpath(pattern))]
    if kind == "folder":
        root, wildcards = pattern, ()
    elif not wildcards or not (is_url(root) or os.path.isdir(root or ".")):
        return root, []
    walker = Walker(root, partial(_list_folder, root), partial(_read, root), partial(_own_files, output_dir, root))
    found = walker.walk(wildcards)
    bookkeeping |= walker.bookkeeping
    if is_url(root):
        return root, [(_path_in(root, parts),) * 2 for parts, _ in found]
    prefix = os.path.join(root, "")
    real_prefix = cache(lambda folder: os.path.join(os.path.realpath(_path_in(root, folder)), ""))
    paths = []
    for parts, kind in found:
        path = prefix + os.sep.join(parts)
        paths.append((path, os.path.realpath(path) if kind == "link" else real_prefix(parts[:-1]) + parts[-1]))
    return root, paths


def _kind_at(path: str) -> str | None:
    """Say whether a path or a URL is a file or a folder. In a bucket, an empty file may only mark a folder."""
    if not is_url(path):
        return "folder" if os.path.isdir(path) else "file" if os.path.lexists(path) else None
    if (info := Store(path).info()) is None:
        return None
    return "folder" if info.is_folder or (not info.size and not is_web(path) and Store(path).entries()) else "file"


def _path_in(root: str, parts: Parts) -> str:
    return join(root, "/".join(parts)) if is_url(root) else os.path.join(root, *parts) or "."


def _store_in(root: str, folder: Parts) -> Store:
    path = _path_in(root, folder)
    return Store(path if is_url(root) else Path(path).resolve())


def _read(root: str, parts: Parts) -> bytes:
    return _store_in(root, parts[:-1]).read_bytes(parts[-1])


def _own_files(output_dir: Location, root: str, folder: Parts, names: set[str]) -> set[str]:
    """Return what tokenmill has written in a folder, in this run's output or another's."""
    if names.isdisjoint(_OUTPUT_SIGNS) and not any(name.startswith(".tokenmill-") for name in names):
        return set()
    store = _store_in(root, folder)
    output = output_dir.rstrip("/") if isinstance(output_dir, str) else str(output_dir.resolve())
    return written_files(store).union(REPORT_FILES if str(store.location).rstrip("/") == output else ())


def _list_folder(root: str, folder: Parts) -> Listing:
    """List a folder on disk or behind a URL. A link back up is left out."""
    if is_url(root):
        entries = _store_in(root, folder).entries().items()
        files = [(name, "file") for name, info in entries if not info.is_folder or info.size]
        return files + [(name, "folder") for name, info in entries if info.is_folder]
    listing = []
    try:
        for entry in os.scandir(_path_in(root, folder)):
            if not entry.is_dir():
                listing.append((entry.name, "link" if entry.is_symlink() else "file"))
                continue
            above = (os.path.realpath(_path_in(root, folder[:depth])) for depth in range(len(folder) + 1))
            if not entry.is_symlink() or os.path.realpath(entry.path) not in above:
                listing.append((entry.name, "folder"))
    except OSError as error:
        raise unreadable(_path_in(root, folder), error) from None
    return listing


def _split_glob(pattern: str) -> tuple[str, Parts]:
    """Part a glob from its folder: s3://bucket/data/*/part-*.json -> s3://bucket/data, ("*", "part-*.json")."""
    path, mark, query = pattern.partition("?") if is_web(pattern) else (pattern.replace(os.sep, "/"), "", "")
    parts = path.rstrip("/").split("/")
    skipped = 3 if is_url(pattern) else 0  # the scheme and the host
    first = next((at for at, part in enumerate(parts) if at >= skipped and re.search(r"[*?\[]", part)), len(parts))
    root = "/" if parts[:first] == [""] else "/".join(parts[:first])
    return root + mark + query, tuple(part for part in parts[first:] if part not in ("", "."))


def _bookkeeping(
    folder: str, files: Collection[str], folders: Collection[str], read: Callable[[str], bytes]
) -> set[str]:
    """Return the names to leave out of a folder that holds `files` and `folders`. `folder` is for messages."""
    found = _FOLDERS.intersection(folders)
    found.update(filter(_FILES.fullmatch, files))
    found.update(name for name in files if name.endswith(".dvc") and (name[:-4] in files or name[:-4] in folders))
    if "dataset_info.json" in files and any(name.endswith(".arrow") for name in files):
        found.update(filter(_BESIDE_DATASET_INFO.fullmatch, files))
        if "state.json" in files:
            found |= _unlisted_shards(folder, files, read("state.json"))
    return found


def _unlisted_shards(folder: str, files: Collection[str], state: bytes) -> set[str]:
    """`save_to_disk` lists its shards, and does not delete those of an earlier save."""
    try:
        listed = {entry["filename"] for entry in json.loads(state)["_data_files"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        return set()
    if missing := listed.difference(files):
        raise TokenmillError(
            f"{folder} lacks {len(missing):,} shard(s) that its state.json lists, such as {min(missing)}. "
            "Copy or save the dataset again, or name the shards that you want."
        )
    return {name for name in files if name.endswith(".arrow")} - listed


def _delta_files(folder: str, log: Collection[str], read: Callable[[str], bytes]) -> set[Parts]:
    """Return the files of a Delta table's current version, given the names in its log.

    The folder also keeps the files of earlier versions, and those of writes that never committed.
    """
    remedy = "Export it to Parquet, and pass that."
    live: dict[str, Any] = {}
    try:
        for action in _delta_actions(log, read):
            if action.get("remove"):
                live.pop(action["remove"]["path"], None)
            if action.get("add"):
                live[action["add"]["path"]] = action["add"]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise TokenmillError(f"{folder} is a Delta table whose log is damaged or incomplete. {remedy}") from None
    if any(entry.get("deletionVector") for entry in live.values()):
        raise TokenmillError(f"{folder} is a Delta table whose files still hold deleted rows. {remedy}")
    return {tuple(unquote(path).split("/")) for path in live}


def _delta_actions(log: Collection[str], read: Callable[[str], bytes]) -> Iterator[dict[str, Any]]:
    """Yield the actions of the latest checkpoint, and of each commit after it. A commit's removals come first."""
    checkpoints = {name: int(found[1]) for name in log if (found := _DELTA_CHECKPOINT.fullmatch(name))}
    version = max(checkpoints.values(), default=-1)
    for name in (name for name, own in checkpoints.items() if own == version):
        import pyarrow.parquet as pq  # slow to import

        yield from pq.ParquetFile(io.BytesIO(read(name))).read(["add"]).to_pylist()
    commits = [name for name in sorted(filter(_DELTA_COMMIT.fullmatch, log)) if int(name[:20]) > version]
    for expected, name in enumerate(commits, version + 1):
        if int(name[:20]) != expected:
            raise ValueError("a commit is missing")
        actions = [json.loads(line) for line in read(name).splitlines() if line.strip()]
        yield from sorted(actions, key=lambda action: "add" in action)
