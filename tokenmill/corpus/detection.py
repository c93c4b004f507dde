"""What a file holds, judged by its name, its first bytes and the reading arguments.

A signature (Parquet, Arrow, tar, zip) decides first, then `file_type`, then the name, and last the look of the
text. Where the name and the content disagree and either could be meant, the user is asked.
"""

import codecs
import functools
import os
import re
from typing import NamedTuple

from ..errors import Setting, TokenmillError
from . import compression, sniffing
from .spec import Reading
from .stand_ins import POINTER, refuse_pointer, refuse_web_page
from .streams import transcode

ARCHIVE_KINDS = ("tar", "zip")
COLUMN_KINDS = ("parquet", "arrow")
_COMPRESSED_TAR_SUFFIXES = (".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
_KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".tar", *_COMPRESSED_TAR_SUFFIXES), "tar"),
    ".zip": "zip",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
}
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
# Where there is no NUL: how byte order marks, signatures, markup, JSON and pointers begin.
_UNUSUAL_START = re.compile(rb"[\xef\xfe\xff]|PAR1|PK|\s*[<{\[]|" + POINTER.pattern)
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


class Format(NamedTuple):
    kind: str  # a `FileType`; tar or zip; or binary or empty, which are skipped
    encoding: str = "utf-8"
    bom_bytes: int = 0  # of a UTF-8 mark; the other decoders drop their own
    lines_end_in_cr: bool = False  # as on the classic Mac OS


_PLAIN_TEXT = Format("text")


def split_suffixes(path: str) -> tuple[str, str]:
    """The suffix that names the format, and those of compressions: "a.JSONL.gz" -> (".jsonl", ".gz")."""
    name = path.rpartition(os.sep)[2]
    return _split_ending(name[name.find(".", 1) :] if "." in name[1:] else "")


@functools.lru_cache(maxsize=1024)
def _split_ending(ending: str) -> tuple[str, str]:
    stem, suffix = os.path.splitext("name" + ending.lower())
    compressions = ""
    while suffix in compression.SUFFIXES:
        compressions = suffix + compressions
        stem, suffix = os.path.splitext(stem)
    return suffix, compressions


def names_data(path: str) -> bool:
    """Whether the name promises something that we read, or promises nothing."""
    suffix, _ = split_suffixes(path)
    return not suffix or suffix in _KINDS


def detect_format(path: str, head: bytes, reading: Reading, *, was_compressed: bool) -> Format:
    """`head` is the file's first bytes, after any decompression."""
    suffix, compressions = split_suffixes(path)
    if not head:
        return Format("empty")
    named = _KINDS.get(suffix)
    if not compressions and _is_plain_text(head, named, reading):
        return _PLAIN_TEXT
    if signature := _SIGNATURE.match(head):  # before the next check: x.parquet.gz is often compressed only inside
        return Format(_signed_kind(path, str(signature.lastgroup), suffix, reading))
    refuse_pointer(path, head.removeprefix(codecs.BOM_UTF8))
    if compressions and not was_compressed:
        refuse_web_page(path, head)
        raise TokenmillError(
            f"{path} is cut off, or is not the archive that its name says. Fetch it again, or rename it."
        )
    is_whole = reading.sample_by == "document"
    kind = reading.file_type or ("text" if is_whole else named or "text")
    if named in ARCHIVE_KINDS:
        kind = named  # the oldest tar format has no signature
    if kind in COLUMN_KINDS or kind in ARCHIVE_KINDS:
        refuse_web_page(path, head)
        _refuse_unsupported(path, head, suffix)
        return Format(kind)

    if named and not is_whole and not head.strip(b"\0"):
        raise TokenmillError(f"{path} starts with nothing but zeros, as an unfinished download does. Fetch it again.")
    encoding, bom_bytes = _text_encoding(path, head, reading)
    text = head[bom_bytes:] if encoding == "utf-8" else b"".join(transcode([head], encoding)).rstrip(b"\xff")
    if _is_binary(text):
        if not is_whole:
            _refuse_unsupported(path, head, suffix)
        is_told = reading.file_type and not is_whole
        if named in (None, *COLUMN_KINDS) and not is_told:
            return Format("binary")
    if reading.file_type != "text" and (named or reading.file_type or not suffix):
        refuse_web_page(path, text, only_errors=is_whole)
    if not is_whole and not reading.file_type:
        kind = _kind_by_content(path, text, kind, suffix, reading)
    if kind in ("jsonl", "json"):
        is_named_json = kind == "json" or suffix == ".json"
        kind = "json" if reading.json_field or sniffing.spans_lines(text, is_named_json) else "jsonl"
    is_cut_at_lines = kind in ("text", "jsonl") and not is_whole and not reading.document_separator
    lines_end_in_cr = is_cut_at_lines and b"\n" not in text and text.count(b"\r") > 1
    return Format(kind, encoding, bom_bytes, lines_end_in_cr)


def _is_plain_text(head: bytes, named: str | None, reading: Reading) -> bool:
    """A shortcut for the usual small file. False only means that the longer way has to decide."""
    if reading.file_type or reading.text_encoding or b"\0" in head or _UNUSUAL_START.match(head):
        return False
    if named != "text" and _is_binary(head):
        return False
    if reading.sample_by == "document":
        return named not in ARCHIVE_KINDS
    if named not in (None, "text") or b"\n" not in head or sniffing.LATER_JSON_LINE in head:
        return False
    return not sniffing.table_kind(head, reading)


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


def _text_encoding(path: str, head: bytes, reading: Reading) -> tuple[str, int]:
    """The encoding, and how many bytes of a byte order mark its decoder would not drop."""
    if bom := _BOM.match(head):
        encoding = _BOMS[bom.group()]
        return encoding, bom.end() if encoding == "utf-8" else 0
    encoding = reading.text_encoding or "utf-8"
    unmarked = _unmarked_utf16(head)
    if unmarked and encoding == "utf-8":
        raise TokenmillError(
            f"{path}, line 1: this looks like UTF-16 with no byte order mark", Setting("text_encoding", unmarked)
        )
    if encoding in ("utf-16", "utf-32"):
        return unmarked or f"{encoding}-le", 0
    return encoding, 0


def _unmarked_utf16(head: bytes) -> str | None:
    """Spaces, line ends and Latin letters leave a NUL in one byte of their pair, and seldom in the other."""
    if b"\0" not in head:
        return None
    for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if high.count(0) > max(len(high) // 50, 4 * low.count(0), 1):
            text = b"".join(transcode([head], encoding)).removesuffix(b"\xff")  # the head may end inside a character
            if not _CONTROLS.search(text) and _is_utf8(text) and re.search(rb"[ \n]", text):
                return encoding
    return None


def _is_utf8(head: bytes) -> bool:
    try:
        codecs.utf_8_decode(head, "strict", False)  # the head may end inside a character
    except UnicodeDecodeError:
        return False
    return True


def _is_binary(head: bytes) -> bool:
    """A NUL, as for git; or control bytes in what is not UTF-8 either, which rules out a legacy encoding."""
    return b"\0" in head or (not head.isascii() and not _is_utf8(head) and bool(_CONTROLS.search(head)))


def _kind_by_content(path: str, head: bytes, kind: str, suffix: str, reading: Reading) -> str:
    """`kind` is what the name says."""
    if kind == "jsonl":
        return kind
    found = sniffing.json_kind(head, suffix, reading)
    if kind != "text":
        if found:
            raise _misnamed(path, kind.upper(), found)
        return kind
    found = found or sniffing.table_kind(head, reading)
    if found and suffix in _PROSE_SUFFIXES:
        raise _misnamed(path, "plain text", found)
    is_json = found in ("json", "jsonl")
    if is_json and not sniffing.has_text_key(head, reading) and not sniffing.ends_in_first_line(head):
        raise TokenmillError(
            f'{path} holds JSON records with no "{reading.text_column}" field',
            Setting("text_column", clause="with the field that holds the text"),
            _AS_TEXT,
        )
    return found or "text"
