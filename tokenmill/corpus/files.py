"""What a file is, judged by its name and its first bytes, and the stamp that tells when it has changed."""

import codecs
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from ..errors import TokenmillError
from .spec import Reading
from .streams import open_bytes, read_chunks, transcode

HEAD_BYTES = 1 << 16
SAMPLED_BLOCKS, SAMPLED_BLOCK_BYTES = 32, 4096

_ARCHIVE_SUFFIXES = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_ARCHIVE_MAGIC = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<zst>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
)
_KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
}
_BOMS = {  # UTF-32 first: its little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t]*\r?\n\s*"')
_ARRAY_OF_RECORDS = re.compile(rb"\s*\[\s*(\{|\r?\n|\]\s*\Z)")


class Stamp(NamedTuple):
    path: str  # absolute
    size: int
    modified_ns: int
    digest: str  # of the head and of blocks spread over the rest


@dataclass(frozen=True)
class InputFile:
    path: str  # as the user wrote it
    stamp: Stamp
    kind: str  # text, jsonl, json, csv, tsv, parquet or arrow; or binary or empty, which are skipped
    compression: str | None = None
    encoding: str = "utf-8"
    bom_bytes: int = 0  # of a UTF-8 mark; the other decoders drop their own
    lines_end_in_cr: bool = False  # as on the classic Mac OS

    @property
    def is_seekable(self) -> bool:
        return self.compression is None and self.encoding == "utf-8" and not self.lines_end_in_cr

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The text as UTF-8, not yet checked. Only a seekable file takes a range."""
        if end is None and self.compression is None:
            end = self.stamp.size
        chunks = read_chunks(self.path, self.compression, max(start, self.bom_bytes), end)
        if self.encoding != "utf-8":
            chunks = transcode(chunks, self.encoding)
        return (chunk.replace(b"\r", b"\n") for chunk in chunks) if self.lines_end_in_cr else chunks

    def place(self, start: int, line: int) -> str:
        """Names the line that lies `line` lines after byte `start`."""
        before = sum(chunk.count(b"\n") for chunk in self.chunks(0, start)) if start else 0
        return f"{self.path}, line {before + line + 1:,}"


def stamp_file(path: str) -> tuple[Stamp, bytes]:
    """A file's stamp, and its first bytes."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise TokenmillError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
        with open(path, "rb", buffering=0) as file:
            head = file.read(min(HEAD_BYTES, status.st_size))
            digest = xxhash.xxh3_64(head)
            if status.st_size > HEAD_BYTES:
                for block in range(1, SAMPLED_BLOCKS + 1):
                    file.seek((status.st_size - SAMPLED_BLOCK_BYTES) * block // SAMPLED_BLOCKS)
                    digest.update(file.read(SAMPLED_BLOCK_BYTES))
    except OSError as error:
        raise TokenmillError(f"{path} cannot be read ({error.strerror}). Mend that, or leave it out.") from None
    return Stamp(os.path.abspath(path), status.st_size, status.st_mtime_ns, digest.hexdigest()), head


def require_unchanged(stamp: Stamp) -> None:
    try:
        status = os.stat(stamp.path)
    except FileNotFoundError:
        raise TokenmillError(
            f"{stamp.path} is gone, or this worker does not see it. Put it where every machine does, and run again."
        ) from None
    if (status.st_size, status.st_mtime_ns) != (stamp.size, stamp.modified_ns):
        raise TokenmillError(f"{stamp.path} changed during the run. Run again once nothing is writing to it.")


def inspect_file(path: str, reading: Reading) -> InputFile:
    stamp, head = stamp_file(path)
    stem, suffix = os.path.splitext(path.lower())
    is_archive = suffix in _ARCHIVE_SUFFIXES
    if is_archive:
        suffix = os.path.splitext(stem)[1]
    compression = None
    if (is_archive or suffix in _KINDS) and (magic := _ARCHIVE_MAGIC.match(head)):
        compression = magic.lastgroup
        with open_bytes(path, compression) as file:
            head = file.read(HEAD_BYTES)
    elif is_archive and head and not head.startswith(b"PAR1"):  # x.parquet.gz is often compressed only inside
        raise TokenmillError(
            f"{path} is cut off, or is not the archive that its name says. Fetch it again, or rename it."
        )
    named = _KINDS.get(suffix)
    kind = "text" if reading.sample_by == "document" else named or "text"
    if not head or kind in ("parquet", "arrow"):
        return InputFile(path, stamp, kind if head else "empty", compression)
    bom = next((bom for bom in _BOMS if head.startswith(bom)), b"")
    encoding = _BOMS[bom] if bom else reading.text_encoding or "utf-8"
    if not bom and (unmarked := _unmarked_utf16(head)) and encoding == "utf-8":
        raise TokenmillError(
            f"{path}, line 1: this looks like UTF-16 with no byte order mark. Pass --text_encoding {unmarked}."
        )
    if not bom and encoding in ("utf-16", "utf-32"):
        encoding = _unmarked_utf16(head) or f"{encoding}-le"
    bom_bytes = len(bom) if encoding == "utf-8" else 0
    text = head[bom_bytes:] if encoding == "utf-8" else next(transcode([head], encoding))
    if named in (None, "parquet", "arrow") and _is_binary(text):
        kind = "parquet" if head.startswith(b"PAR1") and reading.sample_by != "document" else "binary"
    elif kind == "jsonl" and _spans_lines(text, suffix):
        kind = "json"
    is_cut_at_lines = kind in ("text", "jsonl") and reading.sample_by != "document" and not reading.document_separator
    lines_end_in_cr = is_cut_at_lines and b"\n" not in text and text.count(b"\r") > 1
    return InputFile(path, stamp, kind, compression, encoding, bom_bytes, lines_end_in_cr)


def _unmarked_utf16(head: bytes) -> str | None:
    """Spaces, line ends and Latin letters leave a NUL in one byte of their pair, and seldom in the other."""
    if b"\0" not in head:
        return None
    for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if high.count(0) > max(len(high) // 50, 4 * low.count(0), 1):
            text = next(transcode([head], encoding))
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


def _spans_lines(head: bytes, suffix: str) -> bool:
    """Whether JSON is an array or indented objects, as opposed to one record on each line."""
    is_array = head.lstrip().startswith(b"[") if suffix == ".json" else _ARRAY_OF_RECORDS.match(head)
    return bool(is_array or _INDENTED_OBJECT.match(head))
