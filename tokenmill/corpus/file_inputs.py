"""Plan a source's files: inspect them, give each its role and layout, and cut them into chunks."""

import functools
import heapq
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from msgspec import structs

from ..errors import TokenmillError
from ..storage.locations import is_url, is_web, shown
from ..storage.manifests import SPLITS
from ..storage.network import thread_map
from .archives import Member, cut_archive, files_in, list_archive, open_members, with_files
from .chunks import Chunk, ChunkBytes, cut_files
from .detection import ARCHIVE_KINDS, inspect_file, named_kind, split_suffixes
from .discovery import Found
from .input_file import SKIPPED_KINDS, InputFile
from .inputs import Input, patterns_of
from .readers import READERS
from .roles import DESCRIPTIONS, SAMPLED_FILES, assign_roles, is_code, judge_layout
from .source import Files, Reading, Source

logger = logging.getLogger(__name__)
MAX_LOGGED_KINDS = 8
_LEFT_OUT = {
    "test": "of the test split",
    "val": "of the validation split, since other data is held out",
    "description": "that only describe the data",
}


class _Stored(NamedTuple):
    """This is a stored file, with its members if it is an archive."""

    file: InputFile
    members: tuple[Member, ...]
    root: str

    @property
    def files(self) -> list[InputFile]:
        return list(files_in(self.members)) if self.file.kind in ARCHIVE_KINDS else [self.file]

    def holds_any(self, keys: Container[tuple[str, str]]) -> bool:
        return self.file.key in keys or any(file.key in keys for file in files_in(self.members))


def plan_files(source: Source, train: list[Found], val: list[Found], chunk_bytes: ChunkBytes) -> dict[str, Input]:
    """Return the input of each split, from the files that `train_file` and `validation_file` name."""
    reading = source.reading
    has_splits = isinstance(source.train, Files) and not source.train.ignore_splits
    stored = {"train": _inspect(train, reading), "val": _inspect(val, reading)}
    by_role = _by_role(stored["train"], reading, has_splits=has_splits)
    chosen = {"train": by_role.pop("train", [])}
    if source.validation:
        chosen["val"] = _by_role(stored["val"], reading, has_splits=False).get("train", [])
    else:
        chosen["val"] = by_role.pop("val", [])
        stored["val"] = stored["train"]
    layout = _layout_of(source, stored, chosen)
    inputs = {}
    for split, location in zip(SPLITS, (source.train, source.validation or source.train), strict=True):
        files = {file.key: _with_layout(file, reading, layout) for file in chosen[split]}
        _log_files(source.name + " (held out)" * (split == "val"), list(files.values()), reading)
        used = [each for each in stored[split] if each.holds_any(files)] if files else []
        names = map(storable, origin_names([each.file.stamp.path for each in used], patterns_of(location)))
        inputs[split] = _cut(dict(zip(names, used, strict=True)), files, reading, chunk_bytes)
    for role, unread in by_role.items():
        message = "%s: left out %s file(s) %s, such as %s. --dataset_split all reads every file."
        logger.info(message, source.name, f"{len(unread):,}", _LEFT_OUT[role], unread[0].path)
        inputs["train"].file_kinds[role] = len(unread)
    return inputs


def _inspect(found: list[Found], reading: Reading) -> list[_Stored]:
    absolute_folder = functools.cache(lambda folder: os.path.join(os.path.abspath(folder), ""))

    def inspect(each: Found) -> _Stored:
        folder, separator, name = each.path.rpartition(os.sep)
        absolute = each.path if is_url(each.path) else absolute_folder(folder + separator) + name
        file = inspect_file(each.path, reading, absolute)
        return (
            _Stored(*list_archive(file, reading), each.root)
            if file.kind in ARCHIVE_KINDS
            else _Stored(file, (), each.root)
        )

    return list(_map_for(each.path for each in found)(inspect, found))


def _map_for(paths: Iterable[str]) -> Callable[..., Iterator[Any]]:
    """Remote files are asked about side by side."""
    return thread_map if any(map(is_url, paths)) else map


def _by_role(stored: list[_Stored], reading: Reading, *, has_splits: bool) -> dict[str, list[InputFile]]:
    files: list[InputFile] = []
    roots: list[str] = []
    for each in stored:
        files += each.files
        roots += [each.root] * (len(files) - len(roots))
    by_role = defaultdict(list)
    for file, role in assign_roles(files, roots, reading, has_splits=has_splits):
        by_role[role].append(file)
    return by_role


def _needs_judging(file: InputFile) -> bool:
    return file.kind == "text" and file.layout != "document" and not is_code(file)


def _layout_of(source: Source, stored: dict[str, list[_Stored]], chosen: dict[str, list[InputFile]]) -> str:
    """Return what a document is in the source's plain text. That is judged once, by the training data if it has any."""
    reading = source.reading
    if reading.names_layout or reading.is_conversations or reading.filters:
        return reading.sample_by or "separator"
    for split in SPLITS:
        if files := list(filter(_needs_judging, chosen[split])):
            layout = judge_layout(files, _heads(stored[split], files))
            logger.info(
                "%s: its plain text is read as %s. --sample_by can say otherwise.", source.name, DESCRIPTIONS[layout]
            )
            return layout
    return "line"


def _heads(stored: list[_Stored], files: list[InputFile]) -> list[tuple[InputFile, bytes]]:
    """Read the start of the first and the largest files. In an archive, going back for any but the first is slow."""
    outside = (file for file in files if file.size == file.stamp.size)
    sample = files[: SAMPLED_FILES // 2] + heapq.nlargest(SAMPLED_FILES // 2, outside, key=lambda file: file.size)
    wanted = {file.key: file for file in sample}
    plain = [each.file for each in stored if each.file.key in wanted]
    heads = list(zip(plain, _map_for(file.stamp.path for file in plain)(InputFile.head, plain), strict=True))
    for each in stored:
        if any(file.key in wanted for file in files_in(each.members)):
            heads += [(file, file.head()) for file in open_members(each.file, with_files(each.members, wanted))]
    return heads


def _with_layout(file: InputFile, reading: Reading, layout: str) -> InputFile:
    if file.kind != "text":
        return file
    return structs.replace(file, layout=layout if reading.names_layout or _needs_judging(file) else "document")


def _log_files(name: str, files: list[InputFile], reading: Reading) -> None:
    """Say how many files of each name and kind are read, and how many are skipped."""
    labels: Counter[str] = Counter()
    for (suffixes, kind, layout), count in Counter(
        (split_suffixes(file.path), file.kind, file.layout) for file in files
    ).items():
        if kind in READERS:
            labels[f"{''.join(suffixes) or 'unsuffixed'} as {'a document each' if layout == 'document' else kind}"] += (
                count
            )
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


def _cut(
    stored: dict[str, _Stored], files: dict[tuple[str, str], InputFile], reading: Reading, chunk_bytes: ChunkBytes
) -> Input:
    """Make an input of the stored files, by their names. `files` has those of their contents that belong to it."""
    readable = {key: file for key, file in files.items() if file.kind in READERS}
    size = chunk_bytes(sum(file.size for file in readable.values()))
    chunks: list[Chunk] = []
    names: list[str] = []
    plain: dict[int, InputFile] = {}
    for name, each in stored.items():
        if each.members and (members := with_files(each.members, readable)):
            chunks += cut_archive(each.file, members, len(names), reading, size)
            names += (storable(name + file.path.removeprefix(each.file.path)) for file in files_in(members))
        elif file := readable.get(each.file.key):
            plain[len(names)] = file
            names.append(name)
    chunks += cut_files(plain, reading, size)
    chunks.sort(key=lambda chunk: chunk.first_file)
    layouts = sorted(
        {file.layout for file in readable.values() if file.kind == "text" and not reading.names_layout} - {"line"}
    )
    has_part_of_archive = sum(len(each.files) for each in stored.values()) > len(files)

    def only(new_names: Mapping[str, str]) -> Input:
        kept = {new: stored[old] for old, new in new_names.items()}
        own = {file.key: files[file.key] for each in kept.values() for file in each.files if file.key in files}
        return _cut(kept, own, reading, chunk_bytes)

    return Input(
        chunks=chunks,
        size=sum(chunk.size for chunk in chunks),
        stamps=[each.file.stamp for each in stored.values()],
        stamp_names=list(stored),
        read_as=[_read_as(files[file.key] for file in each.files if file.key in files) for each in stored.values()],
        only=only,
        depends_on=[*layouts, *([names] if has_part_of_archive else [])],
        file_names=names,
        file_kinds=Counter(file.kind for file in files.values()),
    )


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
    seen: Counter[str] = Counter()  # URLs that differ only in their query have one path
    names = []
    for path in paths:
        seen[path] += 1
        names.append(path[len(root) :].replace(os.sep, "/") + (f" ({seen[path]})" if seen[path] > 1 else ""))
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


def _read_as(files: Iterable[InputFile]) -> str:
    return " and ".join(sorted({f"text by {file.layout}" if file.kind == "text" else file.kind for file in files}))
