"""Turn the paths, URLs and globs that a user names into a list of files, in the same order on every system."""

import fnmatch
import functools
import glob
import io
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..errors import TokenmillError
from ..storage.locations import Location, is_url, is_web, join, locate, shown
from ..storage.manifests import COUNTS_FILE, REPORT_FILES, TokenManifest, TrainingManifest, written_files
from ..storage.network import thread_map
from ..storage.store import Store
from .input_file import unreadable

logger = logging.getLogger(__name__)
MAX_DEPTH = 128  # a web server's folders may lead round in a circle
_OUTPUT_SIGNS = (TrainingManifest.file_name, TokenManifest.file_name, *REPORT_FILES)
Parts = tuple[str, ...]  # of a path
Listing = Collection[tuple[str, str]]  # each entry's name, and whether it is a file, a link to one, or a folder


class Found(NamedTuple):
    """This is one file of an input."""

    path: str
    real_path: str  # which is the same however the file is named
    root: str  # the folder that was searched for it; or if it was named outright, its own path


@dataclass
class Walker:
    """This finds the data in a tree of folders: on disk, behind a URL or in an archive.

    It leaves out hidden files, bookkeeping, and what tokenmill wrote. Each function takes a path from the tree's root.
    """

    name_of: Callable[[Parts], str]
    list_folder: Callable[[Parts], Listing]
    read: Callable[[Parts], bytes]
    own_files: Callable[[Parts, set[str]], set[str]] = lambda folder, names: set()
    each: Callable[..., Iterator[Listing]] = map  # lists several folders
    bookkeeping: set[str] = field(default_factory=set)  # what was left out as that

    def __post_init__(self) -> None:
        self._listings: dict[Parts, Listing] = {}
        self._own: set[Parts] = set()
        self._tables: dict[Parts, set[Parts]] = {}  # the files of each Delta table

    def walk(self, wildcards: Parts = ()) -> list[tuple[Parts, str]]:
        """Return the sorted paths and kinds of the files that a glob's parts match, or that lie in such folders."""
        found: dict[tuple[Parts, str], None] = {}  # keeps each listing's order, which leaves little to sort
        level: list[tuple[Parts, Parts]] = [((), wildcards)]  # folders, each with what is left of the glob
        while level:
            self._list(list({folder for folder, _ in level}.difference(self._listings)))
            below: dict[tuple[Parts, Parts], None] = {}
            for folder, left in level:
                wanted, rest = (left[0], left[1:]) if left else ("*", ())
                if wanted == "**" and rest:
                    below[folder, rest] = None
                for name, kind in self._listings[folder]:
                    if not _fits(name.lstrip("/"), wanted):
                        continue
                    if kind == "folder":
                        below[(*folder, name), left if wanted == "**" else rest] = None
                    elif not rest:
                        found[(*folder, name), kind] = None
            level = list(below)
        return sorted(found)

    def _list(self, folders: list[Parts]) -> None:
        if any(len(folder) > MAX_DEPTH for folder in folders):
            raise TokenmillError(f"{shown(self.name_of(()))} has folders more than {MAX_DEPTH} deep. Name the files.")
        for folder, listing in zip(folders, self.each(self.list_folder, folders), strict=True):
            self._listings[folder] = sorted(self.data_in(folder, listing))

    def data_in(self, folder: Parts, listing: Listing) -> Listing:
        """Return the entries of a folder that may be data."""
        place = shown(self.name_of(folder))
        files = {name for name, kind in listing if kind != "folder"}
        folders = {name for name, kind in listing if kind == "folder"}
        left_out = find_bookkeeping(place, files, folders, lambda name: self.read((*folder, name)))
        if "_delta_log" in folders:
            log = (*folder, "_delta_log")
            names = [name for name, _ in self.list_folder(log)]
            self._tables[folder] = delta_files(place, names, lambda name: self.read((*log, name)))
        for table, live in self._tables.items():
            if folder[: len(table)] == table:
                left_out |= {name for name in files if (*folder[len(table) :], name) not in live}
        self.bookkeeping.update(f"{place}/{name}" for name in left_out if not name.startswith("."))
        self._own.update((*folder, *name.split("/")) for name in self.own_files(folder, files | folders))
        return [
            (name, kind)
            for name, kind in listing
            if name not in left_out and (*folder, name) not in self._own and not COUNTS_FILE.fullmatch(name)
        ]


def _fits(name: str, wildcard: str) -> bool:
    """As in a shell, only a pattern that starts with a dot matches a hidden name."""
    is_visible = wildcard.startswith(".") or not name.startswith(".")
    return is_visible and (wildcard in ("*", "**") or fnmatch.fnmatchcase(name, wildcard))


def find_files(patterns: Sequence[str], flag: str, output_dir: Location, held_out: Collection[str] = ()) -> list[Found]:
    """Return the files that paths, folders and globs name, each once. `flag` is the argument that gave them.

    A folder or a glob never yields a report in `output_dir`, nor a file whose real path is `held_out`.
    """
    bookkeeping: set[str] = set()
    walker_at = functools.partial(_walker, output_dir=output_dir, bookkeeping=bookkeeping)
    named = _without_bookkeeping([_resolve(pattern, flag) for pattern in patterns], walker_at)
    shell_root = _root_of_shell_glob(named)
    files: dict[str, Found] = {}
    repeated = []
    for pattern in named:
        matches = [
            each for each in _expand(pattern, walker_at) if each.path == pattern or each.real_path not in held_out
        ]
        if not matches:
            raise _nothing_in(pattern, flag)
        for match in matches:
            if match.real_path in files:
                repeated.append(match.path)
            files.setdefault(match.real_path, match if shell_root is None else match._replace(root=shell_root))
    if repeated:
        logger.info(
            "--%s names %d file(s) twice, such as %s. Each is read once.", flag, len(repeated), shown(repeated[0])
        )
    if bookkeeping:
        logger.info(
            "--%s: left out %d file(s) or folder(s) of bookkeeping, such as %s.",
            flag,
            len(bookkeeping),
            min(bookkeeping),
        )
    return list(files.values())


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


def _without_bookkeeping(patterns: list[str], walker_at: Callable[[str], Walker]) -> list[str]:
    """A shell expands `saved/*` before we see it. So bookkeeping that is named beside its data is left out too."""
    by_folder: defaultdict[str, set[str]] = defaultdict(set)
    for path in filter(os.path.lexists, patterns):
        by_folder[os.path.dirname(path)].add(path)
    left_out: set[str] = set()
    for folder, paths in by_folder.items():
        if len(paths) > 1 and os.access(folder or ".", os.R_OK):
            walker = replace(walker_at(folder), own_files=lambda folder, names: set())
            listing = [
                entry
                for entry in walker.list_folder(())
                if entry[0] != "state.json" or os.path.join(folder, "state.json") in paths
            ]
            data = {name for name, _ in walker.data_in((), listing)}
            named = paths.intersection(os.path.join(folder, name) for name, _ in listing if name not in data)
            left_out |= named if named != paths else set()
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


def _expand(pattern: str, walker_at: Callable[[str], Walker]) -> list[Found]:
    """Return the files that one pattern names. A file's own name wins over a glob, so that a[1].txt is that file."""
    if is_url(pattern):
        try:
            pattern = str(Store(pattern).pinned().location)
        except FileNotFoundError:
            return []
    root, wildcards = _split_glob(pattern)
    if not is_url(pattern):
        is_folder = os.path.isdir(pattern)
        is_file = os.path.lexists(pattern) and not is_folder
    else:
        info = None if wildcards and is_web(pattern) else Store(pattern).info()
        # Some tools mark a folder with an empty file of its name.
        is_folder = bool(
            info and (info.is_folder or (not info.size and not is_web(pattern) and Store(pattern).entries()))
        )
        is_file = bool(info) and not is_folder
    if is_file:
        return [Found(pattern, pattern if is_url(pattern) else os.path.realpath(pattern), shown(pattern))]
    if is_folder:
        root, wildcards = pattern, ()
    elif not wildcards or not (is_url(root) or os.path.isdir(root or ".")):
        return []
    walker = walker_at(root)
    real_folder = functools.cache(lambda folder: os.path.join(os.path.realpath(walker.name_of(folder)), ""))
    is_local = not is_url(root)
    shown_root = shown(root)
    found = []
    for parts, kind in walker.walk(wildcards):
        path = real_path = walker.name_of(parts)
        if is_local:
            real_path = os.path.realpath(path) if kind == "link" else real_folder(parts[:-1]) + parts[-1]
        found.append(Found(path, real_path, shown_root))
    return found


def _split_glob(pattern: str) -> tuple[str, Parts]:
    """Part a glob from its folder: s3://bucket/data/*/part-*.json -> s3://bucket/data, ("*", "part-*.json")."""
    path, mark, query = pattern.partition("?") if is_web(pattern) else (pattern.replace(os.sep, "/"), "", "")
    parts = path.rstrip("/").split("/")
    skipped = 3 if is_url(pattern) else 0  # the scheme and the host
    first = next((at for at, part in enumerate(parts) if at >= skipped and re.search(r"[*?\[]", part)), len(parts))
    root = "/" if parts[:first] == [""] else "/".join(parts[:first])
    return root + mark + query, tuple(part for part in parts[first:] if part not in ("", "."))


def _walker(root: str, output_dir: Location, bookkeeping: set[str]) -> Walker:
    """Return a walker for a local folder or a URL."""
    prefix = os.path.join(root, "")

    def name_of(parts: Parts) -> str:
        return join(root, "/".join(parts)) if is_url(root) else prefix + os.sep.join(parts) if parts else root or "."

    def store_of(parts: Parts) -> Store:
        return Store(name_of(parts) if is_url(root) else Path(name_of(parts)).resolve())

    def own_files(folder: Parts, names: set[str]) -> set[str]:
        """Return what tokenmill has written in a folder, in this run's output or another's."""
        if not any(name in _OUTPUT_SIGNS or name.startswith(".tokenmill-") for name in names):
            return set()
        output = output_dir.rstrip("/") if isinstance(output_dir, str) else output_dir.resolve()
        is_output = str(store_of(folder).location).rstrip("/") == str(output)
        return written_files(store_of(folder)) | set(REPORT_FILES if is_output else ())

    def list_remote(folder: Parts) -> Listing:
        entries = store_of(folder).entries().items()
        files = [(name, "file") for name, info in entries if not info.is_folder or info.size]
        return files + [(name, "folder") for name, info in entries if info.is_folder]

    def list_local(folder: Parts) -> Listing:
        try:
            with os.scandir(name_of(folder)) as entries:
                return [(entry.name, kind) for entry in entries if (kind := local_kind(folder, entry))]
        except OSError as error:
            raise unreadable(name_of(folder), error) from None

    def local_kind(folder: Parts, entry: os.DirEntry[str]) -> str | None:
        """Return None for a link back up."""
        if not entry.is_dir():
            return "link" if entry.is_symlink() else "file"
        above = (os.path.realpath(name_of(folder[:depth])) for depth in range(len(folder) + 1))
        return None if entry.is_symlink() and os.path.realpath(entry.path) in above else "folder"

    return Walker(
        name_of=name_of,
        list_folder=list_remote if is_url(root) else list_local,
        read=lambda parts: store_of(parts[:-1]).read_bytes(parts[-1]),
        own_files=own_files,
        each=thread_map if is_url(root) else map,
        bookkeeping=bookkeeping,
    )


# Recognise what `datasets`, Spark, Hive, Delta Lake, DVC, macOS and Windows leave beside data, and is not data.


# Names are listed, where Spark would skip all that start with an underscore, because __init__.py is data.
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


def find_bookkeeping(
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


def delta_files(folder: str, log: Collection[str], read: Callable[[str], bytes]) -> set[Parts]:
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
