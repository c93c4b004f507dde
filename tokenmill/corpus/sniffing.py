"""Tell from the start of a text whether it is JSON records, a table, or only a pointer to the data."""

import csv
import functools
import itertools
import json
import re

from ..errors import Setting, TokenmillError
from .fields import USUAL_TEXT_NAMES, match_name, plain_name
from .input_file import HEAD_BYTES
from .source import Reading

DELIMITERS = ",;\t|"
LATER_JSON_LINE = b'\n{"'
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t]*\r?\n\s*"')
_ARRAY_OF_RECORDS = re.compile(rb"\s*\[\s*(\{|\r?\n|\]\s*\Z)")
_JSON_START = re.compile(rb'\s*(?P<array>\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_FIRST_LINE = re.compile(rb"\s*+(.{0,4096})")
_SAMPLED_LINES = 20


def spans_lines(head: bytes, is_named_json: bool) -> bool:
    """Whether JSON is an array or indented objects, as opposed to one record on each line."""
    is_array = head.lstrip().startswith(b"[") if is_named_json else _ARRAY_OF_RECORDS.match(head)
    return bool(is_array or _INDENTED_OBJECT.match(head))


def json_kind(head: bytes, suffix: str, reading: Reading) -> str | None:
    """Return jsonl if most lines are objects, json if records span lines or share one, and otherwise None."""
    start = _JSON_START.match(head)
    if not start and LATER_JSON_LINE not in head:
        return None
    if start and not start["array"] and ends_in_first_line(head):
        return "jsonl"
    lines = [line for line in head.splitlines()[:_SAMPLED_LINES] if line.strip()]
    if len(lines) > 1 and not head.endswith(b"\n"):
        del lines[-1]  # the head may end inside it
    if 2 * sum(map(_is_json_object, lines)) > len(lines):
        return "jsonl"
    if not start:
        return None
    if not start["array"] and not _INDENTED_OBJECT.match(head) and len(lines) > 1:
        return None  # prose that opens with an example
    # One object without the text is more likely a program's settings than a corpus, and a notebook is no corpus.
    holds_records = start["array"] or (has_text_key(head, reading) and suffix != ".ipynb")
    return "json" if holds_records else None


def ends_in_first_line(head: bytes) -> bool:
    """Whether the first line is too long to be judged by the head."""
    return len(head) > HEAD_BYTES // 4 and b"\n" not in head.strip() and not head.rstrip().endswith(b"}")


def _is_json_object(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line.decode(errors="replace").lstrip("\ufeff"), parse_int=float), dict)
    except (ValueError, RecursionError):
        return False


def has_text_field(head: bytes, kind: str, reading: Reading) -> bool:
    """Say whether the first records of a file of that kind seem to have the text's field."""
    return bool(table_kind(head, reading)) if kind in ("csv", "tsv") else has_text_key(head[:4096], reading)


def has_text_key(head: bytes, reading: Reading) -> bool:
    """Whether JSON has a key that starts the way to the text."""
    name = (reading.json_field or reading.text_column).partition(".")[0]
    spellings = {name, json.dumps(name)[1:-1]}
    pattern = r'"\s*(?:{})(?:\.[^"]*)?\s*"\s*:'.format("|".join(map(re.escape, spellings)))
    return bool(re.search(pattern, head.decode(errors="replace"), re.IGNORECASE))


def table_kind(head: bytes, reading: Reading) -> str | None:
    """Return csv or tsv if the first line is a header with a text column, and most rows below are as wide as it."""
    first_line = _FIRST_LINE.match(head)[1].decode(errors="replace")  # type: ignore[index]
    if not _header_cell(reading.text_column, reading.delimiter or DELIMITERS).search(first_line.lower()):
        return None
    lines = head.lstrip().decode(errors="replace").splitlines(keepends=True)
    for delimiter in reading.delimiter or DELIMITERS:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
        header, *below = itertools.islice(filter(None, rows), _SAMPLED_LINES)
        has_text = match_name(reading.text_column, header) or set(map(plain_name, header)) & set(USUAL_TEXT_NAMES)
        are_names = len(header) > 1 and all(len(cell.split()) <= 3 for cell in header)
        if has_text and are_names and 2 * sum(len(row) == len(header) for row in below) > len(below):
            return "tsv" if delimiter == "\t" else "csv"
    return None


@functools.cache
def _header_cell(column: str, delimiters: str) -> re.Pattern[str]:
    """Return a quick search for a text column's name at the end of a cell, which spares most text files the parsing."""
    names = "|".join(map(re.escape, (column.strip().lower(), *USUAL_TEXT_NAMES)))
    return re.compile(f'(?:{names})[ "]*(?:[{re.escape(delimiters)}\r]|$)')


# Files that have the data's name but not the data: pointers, and pages that a download saved in its place.
_MAX_POINTER_BYTES = 2048
POINTER = re.compile(
    rb"(?P<lfs>version https://(?:git-lfs|hawser)\.github\.com/spec/v\d+\s+(?:ext-.*\s+)*oid )"
    rb"|(?P<annex>(?:/|(?:\.\./)*\.git/)annex/objects/\S+\s*\Z)"
    rb"|(?P<dvc>(?:(?:md5|frozen|deps|wdir):[\s\S]*?)?outs:\s+- (?:md5|hash|etag|checksum|path): )"
    rb"|(?P<xet># xet version \d)"
    rb"|(?P<reply>(?:40[0134]: [A-Z][A-Za-z ]+|(?:Entry|Repository|Revision) not found|Invalid username or password\."
    rb"|Access to (?:dataset|model) \S+ is restricted.*)\s*\Z)"
)
_POINTER_MESSAGES = {
    "lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    "annex": "a git-annex pointer, not the data. Run `git annex get`",
    "dvc": "a DVC pointer, not the data. Run `dvc pull`",
    "xet": "a Xet pointer, not the data. Download the file itself",
    "reply": "a server's error message, not the data. Check the address and your access, and download it again",
}
_WEB_PAGE = re.compile(
    rb"\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?<(?:!doctype\s+html|html[\s>]|head>|Error>\s*<Code>)", re.I | re.S
)
_ERROR_PAGE = re.compile(
    rb"<Error>\s*<Code>|<title>[^<]*(?:\b[45]\d\d\b|not found|forbidden|denied|sign in|virus scan|just a moment)", re.I
)


def refuse_pointer(path: str, head: bytes) -> None:
    """Refuse what Git LFS, git-annex, DVC or a server left in place of the data."""
    pointer = POINTER.match(head) if len(head) < _MAX_POINTER_BYTES else None
    if pointer:
        raise TokenmillError(f"{path} is {_POINTER_MESSAGES[str(pointer.lastgroup)]}, or leave it out.")


def refuse_web_page(path: str, head: bytes, *, only_errors: bool = False) -> None:
    """Refuse a web page under a name that promises something else. With `only_errors`, an ordinary page passes."""
    if _WEB_PAGE.match(head) and (not only_errors or _ERROR_PAGE.search(head)):
        raise TokenmillError(
            f"{path} is a web page, as a failed download leaves in place of the data",
            "Download the file itself again",
            Setting("file_type", "text", "if the page is your text"),
        )
