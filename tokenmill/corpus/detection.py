"""Find out what a file holds, from its name, its first bytes and the reading arguments.

A signature (Parquet, Arrow, tar, zip) decides first, then `file_type`, then the name, and last the look of the
text. Where the name and the content disagree and either could be meant, the user is asked.
"""

import codecs
import csv
import functools
import itertools
import json
import os
import re

from msgspec import structs

from ..errors import Setting, TokenmillError
from ..kernels.utf8 import first_invalid
from ..storage.locations import is_url, shown
from .compression import SUFFIXES, compression_of
from .fields import DELIMITERS, USUAL_TEXT_NAMES, match_name, plain_name
from .input_file import HEAD_BYTES, InputFile, stamp_file, transcode, unreadable
from .readers import KIND_BY_SUFFIX, READERS
from .source import Reading

MAX_COMPRESSIONS = 3  # a download is sometimes compressed twice; a file that holds itself would never end
ARCHIVE_KINDS = ("tar", "zip")
_NAMED_KINDS = (
    KIND_BY_SUFFIX | {".zip": "zip"} | dict.fromkeys((".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"), "tar")
)
_AS_TEXT = Setting("file_type", "text", "to read the file as it stands")
_PROSE_SUFFIXES = (".txt", ".text", ".md", ".rst")
_SIGNATURE = re.compile(
    rb"(?P<parquet>PAR1[\x15\x00])|(?P<arrow>ARROW1\0\0|\xff{4}...\0[\x04-\x40]\0{3})"
    rb"|(?P<zip>PK\x03\x04|PK\x05\x06|PK\x07\x08)|(?P<tar>.{257}ustar(?:\x0000|  \0))",
    re.DOTALL,
)
# Formats that may well hold the corpus, so that it would be wrong to skip them as one skips a picture.
_UNSUPPORTED_SIGNATURES = {
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!\x1a": "a RAR archive",
    b"\x04\x22\x4d\x18": "LZ4 data",
    b"LZIP\x01": "lzip data",
    b"\x89LZO": "LZO data",
    b"\x1f\x9d\x90": "Unix compress data",
    b"\x5d\0\0": "LZMA data",
    b"Obj\x01": "an Avro table",
    b"ORC": "an ORC table",
    b"FEA1": "a table in version 1 of Feather",
    b"PARE": "an encrypted Parquet table",
}
_UNSUPPORTED_SUFFIXES = {".br": "Brotli data", ".snappy": "Snappy data", ".deflate": "deflate data"}
_BOMS = {  # UTF-32 first: its little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BOM = re.compile(b"|".join(map(re.escape, _BOMS)))
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t]*\r?\n\s*"')
_ARRAY_OF_RECORDS = re.compile(rb"\s*\[\s*(\{|\r?\n|\]\s*\Z)")
_JSON_START = re.compile(rb'\s*(?P<array>\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_FIRST_LINE = re.compile(rb"\s*+(.{0,4096})")
_SAMPLED_LINES = 20
# Files that have the data's name but not the data: pointers, and pages that a download saved in its place.
_MAX_POINTER_BYTES = 2048
_POINTER = re.compile(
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


def inspect_file(path: str, reading: Reading, root: str = "") -> InputFile:
    """Stamp a stored file, and find out what it holds. `root` is the folder that was searched for it."""
    try:
        stamp, head = stamp_file(path if is_url(path) else os.path.abspath(path))
    except OSError as error:
        raise unreadable(shown(path), error) from None
    file = InputFile(shown(path), stamp, stamp.size, root)
    identify(file, head, reading)
    return file


def identify(file: InputFile, head: bytes, reading: Reading) -> None:
    """Fill in a file's compression, kind and encoding. `head` is its first bytes as stored.

    What would be wrong in a dataset may be one more file in a source tree, so such an error waits in `objection`.
    """
    while compression := compression_of(head):
        if len(file.compression) == MAX_COMPRESSIONS:
            raise TokenmillError(f"{file.path} is compressed more than {MAX_COMPRESSIONS} times over. Unpack it.")
        file.compression += (compression,)
        with file.open() as stream:
            head = stream.read(HEAD_BYTES)
    try:
        file.kind = _kind_of(file, head, reading)
    except TokenmillError as error:
        if reading.names_layout:
            raise
        file.kind = _kind_of(file, head, structs.replace(reading, sample_by="document"))
        file.objection = (error.problem, *error.remedies)


def split_suffixes(path: str) -> tuple[str, str]:
    """Return the suffix of the format, and those of compressions: "a.JSONL.gz" -> (".jsonl", ".gz")."""
    dot = path.find(".", path.rfind(os.sep) + 2)
    return _split_ending(path[dot:] if dot > 0 else "")


@functools.lru_cache(maxsize=1024)
def _split_ending(ending: str) -> tuple[str, str]:
    stem, suffix = os.path.splitext("name" + ending.lower())
    compressions = ""
    while suffix in SUFFIXES:
        compressions = suffix + compressions
        stem, suffix = os.path.splitext(stem)
    return suffix, compressions


def named_kind(path: str) -> str | None:
    """Return the kind of file that a name promises, if any."""
    return _NAMED_KINDS.get(split_suffixes(path)[0])


def _kind_of(file: InputFile, head: bytes, reading: Reading) -> str:
    """Return the kind of a file that starts with `head`. If it is made of text, note its encoding too."""
    path = file.path
    suffix, compressions = split_suffixes(path)
    if not head:
        return "empty"
    if signature := _SIGNATURE.match(head):  # before the next check: x.parquet.gz is often compressed only inside
        return _signed_kind(path, str(signature.lastgroup), suffix, reading)
    refuse_pointer(path, head.removeprefix(codecs.BOM_UTF8))
    if compressions and not file.compression:
        _refuse_web_page(path, head)
        raise TokenmillError(
            f"{path} is cut off, or is not the archive that its name says. Fetch it again, or rename it."
        )
    is_whole = reading.sample_by == "document"
    named = _NAMED_KINDS.get(suffix)
    kind = reading.file_type or ("text" if is_whole else named or "text")
    if named in ARCHIVE_KINDS:
        kind = named  # the oldest tar format has no signature
    if kind in ARCHIVE_KINDS or READERS[kind].is_binary:
        _refuse_web_page(path, head)
        _refuse_unsupported(path, head, suffix)
        return kind
    if named and not is_whole and not head.strip(b"\0"):
        raise TokenmillError(f"{path} starts with nothing but zeros, as an unfinished download does. Fetch it again.")
    encoding, bom_bytes = _text_encoding(head, reading)
    text = head[bom_bytes:] if encoding == "utf-8" else b"".join(transcode([head], encoding)).rstrip(b"\xff")
    if _is_binary(text):
        if not is_whole:
            _refuse_unsupported(path, head, suffix)
        # A stray control byte does not make a file binary if its name or the user says that it is text.
        is_told = (reading.file_type and not is_whole) or (named and not READERS[named].is_binary)
        if not is_told or (kind == "text" and not reading.file_type and text.count(0) > max(len(text) // 50, 3)):
            return "binary"
    if reading.file_type != "text" and (named or reading.file_type or not suffix):
        _refuse_web_page(path, text, only_errors=is_whole)
    if not is_whole and not reading.file_type:
        kind = _kind_by_content(path, text, kind, suffix, reading)
    if kind in ("jsonl", "json"):
        is_named_json = kind == "json" or suffix == ".json"
        kind = "json" if reading.json_field or _spans_lines(text, is_named_json) else "jsonl"
    if kind != "text":
        file.has_text_field = (
            bool(_table_kind(text, reading)) if kind in ("csv", "tsv") else _has_text_key(text[:4096], reading)
        )
    file.encoding = encoding
    file.bom_bytes = bom_bytes
    return kind


def _signed_kind(path: str, kind: str, suffix: str, reading: Reading) -> str:
    if kind in ARCHIVE_KINDS or kind == reading.file_type:
        return kind
    if reading.sample_by == "document":
        return "binary"
    if reading.file_type:
        raise TokenmillError(f"{path} is {kind}, not {reading.file_type}. Pass --file_type {kind}, or leave it out.")
    if suffix in _PROSE_SUFFIXES:
        raise _misnamed(path, "plain text", kind)
    return kind


def _refuse_unsupported(path: str, head: bytes, suffix: str) -> None:
    signed = (name for signature, name in _UNSUPPORTED_SIGNATURES.items() if head.startswith(signature))
    if name := next(signed, _UNSUPPORTED_SUFFIXES.get(suffix)):
        raise TokenmillError(f"{path} is {name}, which tokenmill cannot read. Unpack or convert it, or leave it out.")


def _misnamed(path: str, named: str, found: str) -> TokenmillError:
    return TokenmillError(
        f"{path} is named as {named}, but holds {found} records",
        Setting("file_type", found, "to read their text"),
        _AS_TEXT,
    )


def _text_encoding(head: bytes, reading: Reading) -> tuple[str, int]:
    """Return the encoding that a byte order mark or the flag gives, and the bytes of a mark that decoding keeps."""
    if bom := _BOM.match(head):
        encoding = _BOMS[bom.group()]
        return encoding, bom.end() if encoding == "utf-8" else 0
    encoding = reading.text_encoding or "utf-8"
    return f"{encoding}-le" if encoding in ("utf-16", "utf-32") else encoding, 0


def _is_binary(head: bytes) -> bool:
    """Binary data has a NUL, as for git; or control bytes in what is not UTF-8, which no legacy text has."""
    if b"\0" in head:
        return True
    invalid = first_invalid(head)
    is_utf8 = invalid is None or not codecs.utf_8_decode(head[invalid:], "replace", False)[0]  # but for a cut character
    return not is_utf8 and bool(_CONTROLS.search(head))


def _kind_by_content(path: str, head: bytes, kind: str, suffix: str, reading: Reading) -> str:
    """Return the kind that the text looks like, unless that contradicts the `kind` that the name says."""
    if kind not in ("text", "csv", "tsv"):
        return kind
    found = _json_kind(head, suffix, reading)
    if kind != "text":
        if found:
            raise _misnamed(path, kind.upper(), found)
        return kind
    found = found or _table_kind(head, reading)
    if found and suffix in _PROSE_SUFFIXES:
        raise _misnamed(path, "plain text", found)
    is_json = found in ("json", "jsonl")
    if is_json and not _has_text_key(head, reading) and not _ends_in_first_line(head):
        raise TokenmillError(
            f'{path} holds JSON records with no "{reading.text_column}" field',
            Setting("text_column", clause="with the field that holds the text"),
            _AS_TEXT,
        )
    return found or "text"


def _spans_lines(head: bytes, is_named_json: bool) -> bool:
    """Say whether JSON is an array or indented objects, as opposed to one record on each line."""
    is_array = head.lstrip().startswith(b"[") if is_named_json else _ARRAY_OF_RECORDS.match(head)
    return bool(is_array or _INDENTED_OBJECT.match(head))


def _json_kind(head: bytes, suffix: str, reading: Reading) -> str | None:
    """Return jsonl if most lines are objects, json if records span lines or share one, and otherwise None."""
    start = _JSON_START.match(head)
    if not start and b'\n{"' not in head:
        return None
    if start and not start["array"] and _ends_in_first_line(head):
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
    holds_records = start["array"] or (_has_text_key(head, reading) and suffix != ".ipynb")
    return "json" if holds_records else None


def _ends_in_first_line(head: bytes) -> bool:
    """Say whether the first line is too long to be judged by the head."""
    return len(head) > HEAD_BYTES // 4 and b"\n" not in head.strip() and not head.rstrip().endswith(b"}")


def _is_json_object(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line.decode(errors="replace").lstrip("\ufeff"), parse_int=float), dict)
    except (ValueError, RecursionError):
        return False


def _has_text_key(head: bytes, reading: Reading) -> bool:
    """Say whether JSON has a key that starts the way to the text."""
    name = (reading.json_field or reading.text_column).partition(".")[0]
    spellings = {name, json.dumps(name)[1:-1]}
    pattern = r'"\s*(?:{})(?:\.[^"]*)?\s*"\s*:'.format("|".join(map(re.escape, spellings)))
    return bool(re.search(pattern, head.decode(errors="replace"), re.IGNORECASE))


def _table_kind(head: bytes, reading: Reading) -> str | None:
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


def refuse_pointer(path: str, head: bytes) -> None:
    """Refuse what Git LFS, git-annex, DVC or a server left in place of the data."""
    pointer = _POINTER.match(head) if len(head) < _MAX_POINTER_BYTES else None
    if pointer:
        raise TokenmillError(f"{path} is {_POINTER_MESSAGES[str(pointer.lastgroup)]}, or leave it out.")


def _refuse_web_page(path: str, head: bytes, *, only_errors: bool = False) -> None:
    """Refuse a web page under a name that promises something else. With `only_errors`, an ordinary page passes."""
    if _WEB_PAGE.match(head) and (not only_errors or _ERROR_PAGE.search(head)):
        raise TokenmillError(
            f"{path} is a web page, as a failed download leaves in place of the data",
            "Download the file itself again",
            Setting("file_type", "text", "if the page is your text"),
        )
