"""Judge from samples what a document is in a source's plain text, where no argument says so.

A wrong guess would lose every newline, or join documents. So where the signs are weak or disagree, the run stops.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from ..errors import Setting, TokenmillError
from .input_file import InputFile
from .readers.text import EOS_LINES, EOS_TOKEN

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


def judge_layout(files: Sequence[InputFile], heads: Sequence[tuple[InputFile, bytes]]) -> str:
    """Return a key of `DESCRIPTIONS` for a source's plain text `files`, given the start of some of them."""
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


def _judge(texts: list[str]) -> str:
    """Return line, running or unclear."""
    paragraphs = [re.split(r"\n\s*\n", text.strip()) for text in texts]
    lines = [line.rstrip() for each in paragraphs for paragraph in each for line in paragraph.split("\n")]
    breaks = sum(len(each) - 1 for each in paragraphs)
    if (breaks > 2 and breaks >= MIN_PARAGRAPH_BREAKS * len(lines)) or _lines_run_on(lines):
        return "running"
    return "line" if breaks <= max(MAX_STRAY_BREAKS * len(lines), 2) else "unclear"


def _lines_run_on(lines: list[str]) -> bool:
    """Whether sentences go on from line to line, as in verse, in code, or in prose that is wrapped at a width."""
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
