"""Where a document came from: the name of its file, and its line."""

import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

import msgspec
import numpy as np

from ..storage.locations import is_web, shown
from .batch import Batch


class LineCounter(msgspec.Struct):
    """Makes the `line` column count from the start of the file. Give it all batches of one input, in order.

    A chunk that starts inside a file cannot know how many lines lie before it. So it counts from its own start,
    in negative numbers, and its last tally says how many lines it passed.
    """

    lines_before: int = 0  # in the file that the latest chunk left unfinished

    def apply(self, batch: Batch) -> Batch:
        lines = batch["line"]
        if len(lines) and lines[0] < 0:
            batch = batch.with_columns(line=np.where(lines < 0, self.lines_before - lines, lines))
        if batch.tally.cut_files:
            self.lines_before = 0
        self.lines_before += batch.tally.cut_file_lines
        return batch


def relative_names(paths: list[str], folders: Iterable[str]) -> list[str]:
    """Absolute paths from the deepest folder that holds them all and `folders`, with `/` between the parts.

    So a name tells nothing of the machine, and does not depend on the working folder.
    """
    if not paths:
        return []
    parents = {path.rpartition(os.sep)[0] + os.sep for path in paths}
    try:
        root = os.path.join(os.path.commonpath([*parents, *folders]), "")
    except ValueError:  # on several drives
        root = "C:" + os.sep
    return [path[len(root) :].replace(os.sep, "/") for path in paths]


def as_path(url: str) -> str:
    """https://host/a%20b.txt?key=1 -> /host/a b.txt"""
    path = shown(url).partition("://")[2].rstrip("/")
    if is_web(url):
        path = unquote(path)
    elif url.startswith("hf://"):
        path = re.sub(r"@[^/]*", "", path, count=1)  # the revision
    return os.sep + path.replace("/", os.sep)


def storable(name: str) -> str:
    """A file's name need not be UTF-8."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()
