"""Plan a source's files: inspect them, give each its role and layout, and cut them into chunks."""

import itertools
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

from ..errors import TokenmillError
from ..storage.locations import is_url, is_web, shown
from ..storage.manifests import SPLITS
from ..storage.network import map_for
from .archives import list_archive
from .chunks import ChunkBytes, cut_files
from .detection import ARCHIVE_KINDS, inspect_file, named_kind, split_suffixes
from .discovery import Found
from .input_file import SKIPPED_KINDS, InputFile
from .inputs import Input, patterns_of
from .readers import READERS
from .roles import DESCRIPTIONS, assign_roles, judge_layout
from .source import Files, Reading, Source

logger = logging.getLogger(__name__)
MAX_LOGGED_KINDS = 8
_LEFT_OUT = {
    "test": "of the test split",
    "val": "of the validation split, since other data is held out",
    "description": "that only describe the data",
}


def plan_files(source: Source, train: Found, val: Found, chunk_bytes: ChunkBytes) -> dict[str, Input]:
    """Return the input of each split, from the files that `train_file` and `validation_file` name."""
    reading = source.reading
    by_role = defaultdict(list)
    for file in _inspect(train, reading, has_splits=isinstance(source.train, Files) and not source.train.ignore_splits):
        by_role[file.role].append(file)
    in_archives = {(file.stamp.path, role) for role, files in by_role.items() for file in files if file.archives}
    shared = {path for path, roles in Counter(path for path, _ in in_archives).items() if roles > 1}
    chosen = {
        "train": by_role.pop("train", []),
        "val": _inspect(val, reading, has_splits=False) if source.validation else by_role.pop("val", []),
    }
    _set_layout(source, chosen)
    inputs = {}
    for split, location in zip(SPLITS, (source.train, source.validation or source.train), strict=True):
        _log_files(source.name + " (held out)" * (split == "val"), chosen[split], reading)
        stored = {path: list(own) for path, own in itertools.groupby(chosen[split], lambda file: file.stamp.path)}
        names = origin_names(list(stored), patterns_of(location))
        inputs[split] = _cut(dict(zip(names, stored.values(), strict=True)), shared, reading, chunk_bytes)
    for role, unread in by_role.items():
        message = "%s: left out %s file(s) %s, such as %s. --dataset_split all reads every file."
        logger.info(message, source.name, f"{len(unread):,}", _LEFT_OUT[role], unread[0].path)
        inputs["train"].file_kinds[role] = len(unread)
    return inputs


def _inspect(found: Found, reading: Reading, *, has_splits: bool) -> list[InputFile]:
    """Return the files that were found, with their kinds and roles. An archive gives way to the files in it."""

    def inspect(each: tuple[str, str]) -> list[InputFile]:
        path, root = each
        file = inspect_file(path, reading, root)
        return list_archive(file, reading) if file.kind in ARCHIVE_KINDS else [file]

    files = list(itertools.chain.from_iterable(map_for(found)(inspect, found.values())))
    assign_roles(files, reading, has_splits=has_splits)
    return files


def _set_layout(source: Source, chosen: dict[str, list[InputFile]]) -> None:
    """Say what a document is in the source's plain text. That is judged once, by the training data if it has any."""
    reading = source.reading
    train, val = (
        [file for file in chosen[split] if file.kind == "text" and (reading.names_layout or file.layout != "document")]
        for split in SPLITS
    )
    layout: str = reading.sample_by or "separator"
    if (train or val) and not (reading.names_layout or reading.is_conversations or reading.filters):
        layout = judge_layout(train or val)
        logger.info(
            "%s: its plain text is read as %s. --sample_by can say otherwise.", source.name, DESCRIPTIONS[layout]
        )
    for file in train + val:
        file.layout = layout


def _log_files(name: str, files: list[InputFile], reading: Reading) -> None:
    """Say how many files of each name and kind are read, and how many are skipped."""
    labels: Counter[str] = Counter()
    alike = Counter((split_suffixes(file.path), file.kind, file.layout) for file in files if file.kind in READERS)
    for (suffixes, kind, layout), count in alike.items():
        read_as = "a document each" if layout == "document" else kind
        labels[f"{''.join(suffixes) or 'unsuffixed'} as {read_as}"] += count
    if labels:
        listing = ", ".join(f"{count:,} {label}" for label, count in labels.most_common(MAX_LOGGED_KINDS))
        more = ", ..." * (len(labels) > MAX_LOGGED_KINDS)
        logger.info("%s: reading %s file(s): %s%s.", name, f"{labels.total():,}", listing, more)
    if reading.filters and (paths := [file.path for file in files if file.kind == "text"]):
        raise TokenmillError(
            f"--filters cannot apply to {len(paths):,} plain text file(s), such as {paths[0]}, which have no fields. "
            "Leave those files out, or give them a source of their own with no filters."
        )
    for kind in SKIPPED_KINDS:
        if paths := [file.path for file in files if file.kind == kind]:
            logger.info("%s: skipped %s %s file(s), such as %s.", name, f"{len(paths):,}", kind, paths[0])
    if paths := [file.path for file in files if file.kind == "binary" and named_kind(file.path) == "text"]:
        logger.warning(
            "%s is skipped, since it is full of NULs. If it is UTF-16, pass --text_encoding utf-16.", paths[0]
        )


def _cut(stored: dict[str, list[InputFile]], shared: set[str], reading: Reading, chunk_bytes: ChunkBytes) -> Input:
    """Make an input of stored files, by their names. Each comes with the files that it gives the input.

    `shared` has the paths of the archives that hold other files too.
    """
    files = []
    names = []
    digests = {}
    for name, own in stored.items():
        stamp = own[0].stamp
        digests[name] = f"{stamp.digest}-{stamp.size}/{stamp.modified_ns}/{_read_as(own)}"
        for file in own:
            if file.kind in READERS:
                files.append(file)
                names.append(storable(name + file.path.removeprefix(file.archives[0].path)) if file.archives else name)
    chunks = cut_files(files, reading, chunk_bytes(sum(file.size for file in files)))
    layouts = set() if reading.names_layout else {file.layout for file in files if file.kind == "text"} - {"line"}
    stamps = [own[0].stamp for own in stored.values()]
    return Input(
        chunks=chunks,
        size=sum(chunk.size for chunk in chunks),
        stamps=stamps,
        skipped=[own[0].stamp for own in stored.values() if not any(file.kind in READERS for file in own)],
        digests=digests,
        only=lambda new_names: _cut({new: stored[old] for old, new in new_names.items()}, shared, reading, chunk_bytes),
        depends_on=[*sorted(layouts), *[names] * any(stamp.path in shared for stamp in stamps)],
        file_names=names,
        file_kinds=Counter(file.kind for own in stored.values() for file in own),
    )


def _read_as(files: list[InputFile]) -> str:
    kinds = [f"text by {file.layout}" if file.kind == "text" else file.kind for file in files]
    return " and ".join(sorted(set(kinds))) if len(kinds) > 1 else kinds[0]


def origin_names(paths: list[str], patterns: Sequence[str] = ()) -> list[str]:
    """Name absolute paths or URLs from the deepest folder that holds them all, and the folders among `patterns`.

    So a name tells nothing of the machine, and does not depend on the working folder.
    """
    paths = [_as_path(path) if is_url(path) else path for path in paths]
    folders = {os.path.abspath(path) for path in map(os.path.expanduser, patterns) if os.path.isdir(path)}
    named = {_as_path(pattern) for pattern in patterns if is_url(pattern)}.difference(paths)
    folders |= {folder for folder in named if any(path.startswith(folder + os.sep) for path in paths)}
    folders |= {path.rpartition(os.sep)[0] + os.sep for path in paths}
    try:
        root = os.path.join(os.path.commonpath(folders), "")
    except ValueError:  # on several drives
        root = "C:" + os.sep
    seen: dict[str, int] = {}  # URLs that differ only in their query have one path
    names = []
    for path in paths:
        seen[path] = seen.get(path, 0) + 1
        name = storable(path[len(root) :].replace(os.sep, "/"))
        names.append(f"{name} ({seen[path]})" if seen[path] > 1 else name)
    return names


def _as_path(url: str) -> str:
    """Spell a URL as a path: https://host/a%20b.txt?key=1 -> /host/a b.txt."""
    path = shown(url).partition("://")[2].rstrip("/")
    if is_web(url):
        path = unquote(path)
    elif url.startswith("hf://"):
        path = re.sub(r"@[^/]*", "", path, count=1)  # the revision
    return os.sep + path.replace("/", os.sep)


def storable(name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()
