"""Say what each file of a source is for: training data, held-out data, or no data at all.

A folder may be a source tree, in which every file is a document, or a dataset, which has splits and a card.
"""

import functools
import os
import re

from msgspec import structs

from ..errors import TokenmillError
from .detection import named_kind, split_suffixes
from .input_file import SKIPPED_KINDS, InputFile
from .readers import KIND_BY_SUFFIX, READERS
from .source import Reading

SMALL_BYTES = 1 << 20  # in a source tree, a larger file of text or records is a corpus in its own right
# As `datasets` knows them, between the characters that it takes for separators.
_SPLIT_NAMES = {
    split: re.compile(rf"(?:^|[-._ 0-9])(?:{names})(?:$|[-._ 0-9])")
    for split, names in (
        ("train", "train|training"),
        ("val", "validation|valid|dev|val"),
        ("test", "test|testing|eval|evaluation"),
    )
}
_ABOUT_DATA = re.compile(r"(?:readme|licen[cs]e|copying|citation|notice)(?:\.\w{1,8})?", re.IGNORECASE)
_NOT_CODE = {"*.txt", "*.raw", "*.log"}


def assign_roles(
    files: list[InputFile], roots: list[str], reading: Reading, *, has_splits: bool
) -> list[tuple[InputFile, str]]:
    """Return each file, as it is to be read, with its role: train, val, test or description.

    `roots` has the folder in which each was found. Without `has_splits`, every file is in train.
    """
    roles = ["train"] * len(files)
    if reading.sample_by != "document":
        files, corpus = _find_corpus(files, reading)
        if has_splits and corpus is not None:
            roles = _split_roles(files, roots, {file.path for file in corpus})
    if reading.all_fields:  # all splits of evaluation data count
        roles = ["train" if role in ("val", "test") else role for role in roles]
    for file, role in zip(files, roles, strict=True):
        if file.objection and role in ("train", "val"):
            raise TokenmillError(*file.objection)
    return list(zip(files, roles, strict=True))


def _find_corpus(files: list[InputFile], reading: Reading) -> tuple[list[InputFile], list[InputFile] | None]:
    """Return the files as they are to be read, and those that may be splits: None in a tree that is mostly code."""
    code = [file for file in files if is_code(file) and not file.objection and not _is_about_data(file)]
    is_tree = bool(code) and not (reading.names_layout or reading.file_type or reading.names_fields)
    if is_tree:
        data = list(filter(_may_be_data, files))
        is_tree = len(code) > len(data) or _size(code) > _size(data)
    if is_tree:
        files = [file if _is_corpus(file) else _as_document(file) for file in files]
    corpus = [
        file
        for file in files
        if file.kind not in SKIPPED_KINDS
        and file.layout != "document"
        and not is_code(file)
        and not _is_about_data(file)
    ]
    return files, None if is_tree and _size(corpus) <= _size(code) else corpus


def _split_roles(files: list[InputFile], roots: list[str], corpus: set[str]) -> list[str]:
    """A split is a file or a folder that is named as one, beside one that is named as train."""
    has_records = any(file.kind != "text" for file in files if file.path in corpus)
    named = [
        _split_of(file.path, root) if file.path in corpus else None for file, root in zip(files, roots, strict=True)
    ]
    if not has_records and not all(split for file, split in zip(files, named, strict=True) if file.path in corpus):
        named = [None] * len(files)  # "dog training.txt" and "test drive.txt", among other books
    places = {place for split, place in filter(None, named) if split == "train"}
    roles = []
    for file, root, split in zip(files, roots, named, strict=True):
        if split and split[1] in places:
            roles.append(split[0])
        elif file.path == root or file.kind in SKIPPED_KINDS:  # the first is named outright
            roles.append("train")
        else:
            is_description = _is_about_data(file) and (has_records or bool(places))
            roles.append("description" if is_description or (places and is_code(file)) else "train")
    return roles


def _split_of(path: str, root: str) -> tuple[str, str] | None:
    """Return the split that the first fitting part of a path names, and the folder in which that part lies."""
    parts = path.removeprefix(root).replace(os.sep, "/").split("/")
    for depth, part in enumerate(parts):
        if split := _split_named(part):
            return split, "/".join([root, *parts[:depth]])
    return None


@functools.lru_cache(maxsize=1024)
def _split_named(name: str) -> str | None:
    return next((split for split, pattern in _SPLIT_NAMES.items() if pattern.search(name.lower())), None)


def is_code(file: InputFile) -> bool:
    """Whether a file is text whose name says that it is source code, Markdown or the like."""
    if file.kind != "text" or (suffix := split_suffixes(file.path)[0]) == ".txt":
        return False
    return f"*{suffix}" in _code_names() or os.path.basename(file.path).lower() in _code_names()


@functools.cache
def _code_names() -> set[str]:
    """Return the names and `*.suffix` patterns of every language that Pygments knows."""
    from pygments.lexers import get_all_lexers

    names = {name.lower() for _, _, patterns, _ in get_all_lexers(plugins=False) for name in patterns}
    return (names | {"*.ipynb", "*.mdx", "*.adoc"}) - _NOT_CODE - {f"*{suffix}" for suffix in KIND_BY_SUFFIX}


def _is_about_data(file: InputFile) -> bool:
    return file.kind == "text" and bool(_ABOUT_DATA.fullmatch(file.path.rpartition(os.sep)[2]))


def _may_be_data(file: InputFile) -> bool:
    """A small JSON file without the text's field is more likely a program's settings."""
    if file.kind in SKIPPED_KINDS or is_code(file) or _is_about_data(file):
        return False
    return split_suffixes(file.path)[0] != ".json" or file.has_text_field or file.size > SMALL_BYTES


def _is_corpus(file: InputFile) -> bool:
    """Whether a file in a source tree holds many documents all the same."""
    if file.kind in SKIPPED_KINDS or is_code(file):
        return False
    is_lines = split_suffixes(file.path)[0] != ".json" and file.kind == "jsonl"
    if READERS[file.kind].is_binary or (is_lines and file.has_text_field):
        return True
    is_large = file.size > SMALL_BYTES
    return is_large and (file.has_text_field or is_lines or named_kind(file.path) == "text")


def _as_document(file: InputFile) -> InputFile:
    kind = file.kind if file.kind in SKIPPED_KINDS else "text"
    return structs.replace(file, kind=kind, layout="document", objection=())


def _size(files: list[InputFile]) -> int:
    return sum(file.size for file in files)
