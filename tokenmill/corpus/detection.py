"""Find out what a file holds, from its name, its first bytes and the reading arguments.

A signature (Parquet, Arrow, tar, zip) decides first, then `file_type`, then the name, and last the look of the
text. Where the name and the content disagree and either could be meant, the user is asked.
"""

import codecs
import functools
import os
import re

from msgspec import structs

from ..errors import Setting, TokenmillError
from ..storage.locations import is_url, shown
from . import sniffing
from .compression import SUFFIXES, compression_of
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


def inspect_file(path: str, reading: Reading, absolute_path: str = "") -> InputFile:
    """Stamp a stored file, and find out what it holds. `absolute_path` saves working that out."""
    try:
        stamp, head = stamp_file(absolute_path or (path if is_url(path) else os.path.abspath(path)))
    except OSError as error:
        raise unreadable(shown(path), error) from None
    return identify(InputFile(shown(path), stamp, stamp.size), head, reading)


def identify(file: InputFile, head: bytes, reading: Reading) -> InputFile:
    """Fill in a file's compression, kind and encoding. `head` is its first bytes as stored.

    What would be wrong in a dataset may be one more file in a source tree, so such an error waits in `objection`.
    """
    while compression := compression_of(head):
        if len(file.compression) == MAX_COMPRESSIONS:
            raise TokenmillError(f"{file.path} is compressed more than {MAX_COMPRESSIONS} times over. Unpack it.")
        file = structs.replace(file, compression=(*file.compression, compression))
        with file.open() as stream:
            head = stream.read(HEAD_BYTES)
    try:
        return _with_kind(file, head, reading)
    except TokenmillError as error:
        if reading.names_layout:
            raise
        whole = _with_kind(file, head, structs.replace(reading, sample_by="document"))
        return structs.replace(whole, objection=(error.problem, *error.remedies))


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


def _with_kind(file: InputFile, head: bytes, reading: Reading) -> InputFile:
    path = file.path
    suffix, compressions = split_suffixes(path)
    if not head:
        return structs.replace(file, kind="empty")
    if signature := _SIGNATURE.match(head):  # before the next check: x.parquet.gz is often compressed only inside
        return structs.replace(file, kind=_signed_kind(path, str(signature.lastgroup), suffix, reading))
    sniffing.refuse_pointer(path, head.removeprefix(codecs.BOM_UTF8))
    if compressions and not file.compression:
        sniffing.refuse_web_page(path, head)
        raise TokenmillError(
            f"{path} is cut off, or is not the archive that its name says. Fetch it again, or rename it."
        )
    is_whole = reading.sample_by == "document"
    named = _NAMED_KINDS.get(suffix)
    kind = reading.file_type or ("text" if is_whole else named or "text")
    if named in ARCHIVE_KINDS:
        kind = named  # the oldest tar format has no signature
    if kind in ARCHIVE_KINDS or READERS[kind].is_binary:
        sniffing.refuse_web_page(path, head)
        _refuse_unsupported(path, head, suffix)
        return structs.replace(file, kind=kind)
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
            return structs.replace(file, kind="binary")
    if reading.file_type != "text" and (named or reading.file_type or not suffix):
        sniffing.refuse_web_page(path, text, only_errors=is_whole)
    if not is_whole and not reading.file_type:
        kind = _kind_by_content(path, text, kind, suffix, reading)
    if kind in ("jsonl", "json"):
        is_named_json = kind == "json" or suffix == ".json"
        kind = "json" if reading.json_field or sniffing.spans_lines(text, is_named_json) else "jsonl"
    has_field = kind != "text" and sniffing.has_text_field(text, kind, reading)
    return structs.replace(file, kind=kind, encoding=encoding, bom_bytes=bom_bytes, has_text_field=has_field)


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


def _is_utf8(head: bytes) -> bool:
    try:
        codecs.utf_8_decode(head, "strict", False)  # the head may end inside a character
    except UnicodeDecodeError:
        return False
    return True


def _is_binary(head: bytes) -> bool:
    """Binary data has a NUL, as for git; or control bytes in what is not UTF-8, which no legacy text has."""
    return b"\0" in head or (not head.isascii() and not _is_utf8(head) and bool(_CONTROLS.search(head)))


def _kind_by_content(path: str, head: bytes, kind: str, suffix: str, reading: Reading) -> str:
    """Return the kind that the text looks like, unless that contradicts the `kind` that the name says."""
    if kind not in ("text", "csv", "tsv"):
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
