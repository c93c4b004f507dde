"""Tell from the start of a text whether it is JSON records or a table."""

import csv
import functools
import itertools
import json
import re

from .fields import USUAL_TEXT_NAMES, match_name, plain_name
from .filesystem import HEAD_BYTES
from .spec import Reading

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
    """jsonl if most lines are objects, json if records span lines or share one, and otherwise None."""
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


def has_text_key(head: bytes, reading: Reading) -> bool:
    """Whether JSON has a key that starts the way to the text."""
    name = (reading.json_field or reading.text_column).partition(".")[0]
    spellings = {name, json.dumps(name)[1:-1]}
    pattern = r'"\s*(?:{})(?:\.[^"]*)?\s*"\s*:'.format("|".join(map(re.escape, spellings)))
    return bool(re.search(pattern, head.decode(errors="replace"), re.IGNORECASE))


def table_kind(head: bytes, reading: Reading) -> str | None:
    """csv or tsv if the first line is a header with a text column, and most rows below are as wide as it."""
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
    """A quick look for a text column's name at the end of a cell, which spares most text files the parsing."""
    names = "|".join(map(re.escape, (column.strip().lower(), *USUAL_TEXT_NAMES)))
    return re.compile(f'(?:{names})[ "]*(?:[{re.escape(delimiters)}\r]|$)')
