"""Say what each file of a source is for, and what a document is in its plain text, where no argument says so.

A folder may be a source tree, in which every file is a document, or a dataset, which has splits and a card. A wrong
guess at the layout would lose every newline, or join documents. So where the signs are weak or disagree, the run stops.
"""

import functools
import heapq
import itertools
import os
import re
from collections import Counter

from ..errors import Setting, TokenmillError
from ..storage.manifests import SPLITS
from ..storage.network import map_for
from .archives import open_members
from .detection import named_kind, split_suffixes
from .input_file import SKIPPED_KINDS, InputFile
from .readers import KIND_BY_SUFFIX, READERS
from .readers.text import EOS_LINES, EOS_TOKEN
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
SAMPLED_FILES = 32
MIN_LINES = 30  # that a file needs to be judged alone; shorter ones are judged together
MIN_AGREEMENT = 0.8  # of the sampled files' bytes
# Paragraph breaks for each line of text. A play has 0.3 and a wrapped novel 0.2, and stray blank lines are rarer.
MAX_STRAY_BREAKS = 0.11
MIN_PARAGRAPH_BREAKS = 0.18
MANY_SMALL_FILES = 50  # nobody shards a corpus into so many files of a few lines each
SMALL_FILE_BYTES = 1 << 14
DESCRIPTIONS = {
    "line": "a document on each line",
    "any_line": "a document on each line, which a CR ends",
    "running": "running text, with every byte kept and long files cut between paragraphs",
    "eos": "documents between lines of the end-of-text token",
}
_SENTENCE_END = re.compile(r"\w[.!?][\"')\u201d]? +\w")


def assign_roles(files: list[InputFile], reading: Reading, *, has_splits: bool) -> None:
    """Set each file's `role`, and the layout of those that are one document. Without `has_splits`, all are in train."""
    if reading.sample_by == "document":
        return
    about: list[InputFile] = []  # a README or a licence
    code: list[InputFile] = []
    data: list[InputFile] = []
    for file in files:
        if file.kind in SKIPPED_KINDS:
            continue
        if _is_code(file):
            file.layout = "document"
        if file.kind == "text" and _ABOUT_DATA.fullmatch(file.path.rpartition(os.sep)[2]):
            about.append(file)
        else:
            (code if file.layout == "document" else data).append(file)
    sure_code = [file for file in code if not file.objection]
    if _is_source_tree(sure_code, data, reading):
        for file in (*about, *code, *(file for file in data if not _is_corpus(file))):
            file.kind = "text"
            file.layout = "document"
        for file in files:
            if file.layout == "document" or file.kind in SKIPPED_KINDS:
                file.objection = ()
        data = [file for file in data if file.layout != "document"]
        has_splits &= _size(data) > _size(sure_code)
    if has_splits:
        _assign_splits(data, about, code, keeps_all=reading.all_fields)
    for file in files:
        if file.objection and file.role in SPLITS:
            raise TokenmillError(*file.objection)


def _is_source_tree(code: list[InputFile], others: list[InputFile], reading: Reading) -> bool:
    """Say whether code outweighs the data. A small JSON file without the text's field is likely settings."""
    if not code or reading.names_layout or reading.file_type or reading.names_fields:
        return False
    data = [
        file
        for file in others
        if split_suffixes(file.path)[0] != ".json" or file.has_text_field or file.size > SMALL_BYTES
    ]
    return len(code) > len(data) or _size(code) > _size(data)


def _is_corpus(file: InputFile) -> bool:
    """Say whether a file in a source tree holds many documents all the same."""
    is_lines = split_suffixes(file.path)[0] != ".json" and file.kind == "jsonl"
    if READERS[file.kind].is_binary or (is_lines and file.has_text_field):
        return True
    return file.size > SMALL_BYTES and (file.has_text_field or is_lines or named_kind(file.path) == "text")


def _assign_splits(data: list[InputFile], about: list[InputFile], code: list[InputFile], *, keeps_all: bool) -> None:
    """A split is a file or a folder that is named as one, beside one that is named as train.

    Evaluation data `keeps_all` its splits.
    """
    has_records = any(file.kind != "text" for file in data)
    named = [(file, found) for file in data if (found := _split_of(file.path, file.root))]
    if not has_records and len(named) < len(data):
        named = []  # "dog training.txt" and "test drive.txt", among other books
    places = {place for _, (split, place) in named if split == "train"}
    for file, (split, place) in named:
        if place in places and not keeps_all:
            file.role = split
    for file in about + code if places else about if has_records else ():
        if file.path != file.root:  # or else it is named outright
            file.role = "description"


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


def _is_code(file: InputFile) -> bool:
    """Say whether a file is text whose name says that it is source code, Markdown or the like."""
    if file.kind != "text" or (suffix := split_suffixes(file.path)[0]) == ".txt":
        return False
    return f"*{suffix}" in _code_names() or os.path.basename(file.path).lower() in _code_names()


@functools.cache
def _code_names() -> set[str]:
    """Return the names and `*.suffix` patterns of every language that Pygments knows."""
    from pygments.lexers import get_all_lexers

    names = {name.lower() for _, _, patterns, _ in get_all_lexers(plugins=False) for name in patterns}
    return (names | {"*.ipynb", "*.mdx", "*.adoc"}) - _NOT_CODE - {f"*{suffix}" for suffix in KIND_BY_SUFFIX}


def _size(files: list[InputFile]) -> int:
    return sum(file.size for file in files)


def judge_layout(files: list[InputFile]) -> str:
    """Return a key of `DESCRIPTIONS` for a source's plain text `files`, from the start of some of them."""
    heads = _heads(files)
    if any(EOS_LINES.search(head) for _, head in heads):
        return "eos"
    if all(head.count(b"\r") > 1 and b"\n" not in head for _, head in heads):
        return "any_line"
    for file, head in heads:
        if len(ends := re.findall(rb"(%b) *\r?$" % EOS_TOKEN, head, re.MULTILINE)) > 1:
            raise _unclear(file, f"lines end with {ends[0].decode()}", separator=ends[0].decode())
    votes: Counter[str] = Counter()
    examples = {}
    groups = [[(file, head)] for file, head in heads if head.count(b"\n") >= MIN_LINES]
    groups.append([(file, head) for file, head in heads if b"\n" in head.strip() and head.count(b"\n") < MIN_LINES])
    for group in filter(None, groups):
        verdict = _judge([head.decode(errors="replace") for _, head in group])
        votes[verdict] += sum(file.size for file, _ in group)
        examples[verdict] = group[0][0]
    if not votes:  # each file is one line, or a line is longer than the sample
        return "line"
    ((verdict, size),) = votes.most_common(1)
    if verdict == "unclear":
        raise _unclear(examples[verdict], "it has too many blank lines for strays, and too few for paragraphs")
    if size < MIN_AGREEMENT * votes.total():
        other = examples[votes.most_common(2)[1][0]]
        raise _unclear(other, f"it does not look like {examples[verdict].path}, which holds {DESCRIPTIONS[verdict]}")
    sizes = sorted(file.size for file in files)
    if verdict == "line" and len(sizes) >= MANY_SMALL_FILES and sizes[len(sizes) // 2] < SMALL_FILE_BYTES:
        raise _unclear(examples[verdict], f"it is one of {len(sizes):,} small files, each with a few lines")
    return verdict


def _heads(files: list[InputFile]) -> list[tuple[InputFile, bytes]]:
    """Read the start of the first and the largest files. In an archive, going back for any but the first is slow."""
    first = files[: SAMPLED_FILES // 2]
    largest = heapq.nlargest(SAMPLED_FILES // 2, (file for file in files if not file.archives), lambda file: file.size)
    plain = [file for file in first if not file.archives] + [file for file in largest if file not in first]
    heads = list(zip(plain, map_for(file.stamp.path for file in plain)(InputFile.head, plain), strict=True))
    return heads + [(file, file.head()) for file in open_members(file for file in first if file.archives)]


def _judge(texts: list[str]) -> str:
    """Return line, running or unclear."""
    paragraphs = [re.split(r"\n\s*\n", text.strip()) for text in texts]
    lines = [line.rstrip() for each in paragraphs for paragraph in each for line in paragraph.split("\n")]
    breaks = sum(len(each) - 1 for each in paragraphs)
    if (breaks > 2 and breaks >= MIN_PARAGRAPH_BREAKS * len(lines)) or _lines_run_on(lines):
        return "running"
    return "line" if breaks <= max(MAX_STRAY_BREAKS * len(lines), 2) else "unclear"


def _lines_run_on(lines: list[str]) -> bool:
    """Say whether sentences go on from line to line, as in verse, in code, or in prose that is wrapped at a width."""
    if len(lines) < 8:
        return False
    if sum(line.endswith((",", ";", "{")) for line in lines) > len(lines) / 4:
        return True
    width = sorted(map(len, lines))[len(lines) * 19 // 20]
    wrapped = [
        following.split()[0]
        for line, following in itertools.pairwise(lines)
        if len(line) >= 0.8 * width and line[-1:].isalpha() and following.lstrip()[:1].islower()
    ]
    has_sentences = sum(bool(_SENTENCE_END.search(line)) for line in lines) >= len(lines) / 10
    return 30 <= width <= 130 and has_sentences and len(wrapped) > len(lines) / 3 and len(set(wrapped)) > 2


def _unclear(file: InputFile, why: str, separator: str = "") -> TokenmillError:
    return TokenmillError(
        f"It is not clear what a document is in {file.path}: {why}",
        Setting("sample_by", "line", "for one on each line"),
        Setting("sample_by", "paragraph", "for one between blank lines"),
        Setting("sample_by", "document", "for one in each file"),
        Setting("document_separator", repr(separator) if separator else "", "for one between those strings"),
    )
