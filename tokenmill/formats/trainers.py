"""These formats are those that llm.c, nanotron, Megatron and OLMo-core read with their own loaders."""

import bisect
import gzip
import struct
import zlib
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from ..storage.store import Store
from .bin import INDEX_DTYPE, BinFormat, DamagedFileError, Ends, Shard, chunks_of, require_layout

HEADER_BYTES = 256 * 4
MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by bytes for each id


class LlmcFormat(BinFormat):
    """A shard has 256 int32 (magic, version, token count, zeros) and then ids, with each delimiter first."""

    name = "llmc"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32}
    delimiter_goes_first = True
    # The count is an int32. This leaves room for a last document and for a small last shard joined on.
    max_shard_tokens = 10**9
    avoids_small_last_shard = True  # the loader refuses a shard smaller than one batch
    holds_mask = False
    trainer_ignores_rows = True

    def shard_name(self, split: str, number: int | None) -> str:
        return f"tokens_{split}_{(number or 0) + (split == 'train'):06d}.bin"

    def header(self, dtype: np.dtype[Any], num_tokens: int) -> bytes:
        return struct.pack("<iiI", *MAGIC_AND_VERSION[dtype.itemsize], num_tokens).ljust(HEADER_BYTES, b"\0")


# `datatrove`: `bin` as `.ds`, with `.ds.metadata`. Readers take every `.ds` in a folder, so each split has its own.


class DatatroveFormat(BinFormat):
    """This is `bin` as `.ds`, with `.ds.metadata`. Readers take every `.ds` in a folder, so each split has its own."""

    name = "datatrove"
    extension = ".ds"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32}
    names_tokenizer = True
    holds_mask = False  # nanotron never reads `.ds.loss`; folders that have one still open
    trainer_ignores_rows = True

    def shard_name(self, split: str, number: int | None) -> str:
        return f"{split}/{super().shard_name(split, number)}"

    def mask_name(self, shard: Shard) -> str:
        return f"{shard.name}.loss"

    def own_companions(self, shard: Shard) -> list[str]:
        return [shard.index_name, f"{shard.name}.metadata"]

    def write_companions(self, shard: Shard, tokenizer_name: str) -> None:
        metadata = shard.folder.path / self.own_companions(shard)[1]
        metadata.write_bytes(tokenizer_name.encode(errors="surrogateescape") + _figures(shard))

    def check_companions(self, shard: Shard) -> None:
        super().check_companions(shard)
        metadata = self.own_companions(shard)[1]
        if not shard.folder.is_file(metadata) or not shard.folder.read_bytes(metadata).endswith(_figures(shard)):
            raise DamagedFileError(shard.folder, metadata, "is missing, or disagrees with meta.json")


def _figures(shard: Shard) -> bytes:
    return f"|{shard.dtype.itemsize}\n{shard.num_tokens}\n{in_metric(shard.num_tokens)}".encode()


def in_metric(tokens: int) -> str:
    """Spell a count with three significant digits: 1234567 -> "1.23 MT"."""
    digits, _, exponent = f"{tokens:.2e}".partition("e")
    thousands, rest = divmod(int(exponent), 3)
    return f"{float(digits) * 10**rest:.{2 - rest}f} {' kMGTPE'[thousands].strip()}T"


# `megatron`: bare ids in `.bin`, and an `.idx` with one sequence for each document.
#
# After its header, `.idx` holds int32 lengths in tokens, int64 offsets in bytes, and each document's first
# sequence as int64, closed by their number.


DTYPE_CODES = {"uint16": 8, "int32": 4}


class MegatronFormat(BinFormat):
    """A shard has bare ids in `.bin`, and an `.idx` with one sequence for each document.

    After its header, `.idx` holds int32 lengths in tokens, int64 offsets in bytes, and each document's first
    sequence as int64, closed by their number.
    """

    name = "megatron"
    capacity: ClassVar = {"uint16": 65499, "int32": 2**31}  # Megatron's own rule
    holds_mask = False
    trainer_ignores_rows = True

    def own_companions(self, shard: Shard) -> list[str]:
        return [_index_name(shard)]

    def write_companions(self, shard: Shard, tokenizer_name: str) -> None:
        ends = shard.folder.path / shard.index_name

        def bounds(documents: slice) -> np.ndarray:
            """Return the start of each of these documents, and the end of the last."""
            first = max(documents.start - 1, 0)
            stored = np.fromfile(ends, INDEX_DTYPE, documents.stop - first, offset=8 * first)
            return stored if documents.start else np.concatenate(([0], stored))

        with (shard.folder.path / _index_name(shard)).open("wb") as index:
            index.write(_header(shard))
            for chunk in chunks_of(shard.num_documents):
                index.write(np.diff(bounds(chunk)).astype("<i4").data)
            for chunk in chunks_of(shard.num_documents):
                index.write((bounds(chunk)[:-1] * shard.dtype.itemsize).astype("<i8").data)
            for chunk in chunks_of(shard.num_documents + 1):
                index.write(np.arange(chunk.start, chunk.stop, dtype="<i8").data)

    def stale_caches(self, folder: Store, shard_name: str) -> list[str]:
        """GPTDataset keeps its indices in PREFIX/cache/, under a key that knows nothing of the files' contents."""
        cache = f"{shard_name.removesuffix(self.extension)}/cache"
        folders = [f"{cache}/{name}" for name in (folder / cache).names() if name.endswith("_indices")]
        return [f"{each}/{name}" for each in folders for name in (folder / each).names()]

    def check_companions(self, shard: Shard) -> None:
        size = len(_header(shard)) + 20 * shard.num_documents + 8
        require_layout(shard.folder, _index_name(shard), size=size, header=_header(shard))

    def open_ends(self, shard: Shard) -> Ends:
        return _Index(shard)


def _index_name(shard: Shard) -> str:
    return f"{shard.name.removesuffix('.bin')}.idx"


def _header(shard: Shard) -> bytes:
    count = shard.num_documents
    return b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, DTYPE_CODES[shard.dtype.name], count, count + 1)


class _Index:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._itemsize = shard.dtype.itemsize
        count = shard.num_documents
        stored = shard.folder.map(_index_name(shard), np.uint8, start=len(_header(shard))).view(np.ndarray)
        self._lengths = stored[: 4 * count].view("<i4")
        self._offsets, self._first_sequences = np.split(stored[4 * count :].view("<i8"), [count])

    def searchsorted(self, token: int, /) -> int:
        """Search by bisection, since NumPy would first copy an array that is not aligned."""
        later_starts = bisect.bisect_left(self._offsets, token * self._itemsize, lo=1) - 1
        return later_starts + (token > self._shard.num_tokens)

    def __getitem__(self, documents: slice, /) -> np.ndarray:
        """The index says everything twice, so this also checks that it agrees with itself."""
        start, stop, _ = documents.indices(len(self._lengths))
        ends = self._offsets[start:stop] + self._lengths[start:stop].astype(np.int64) * self._itemsize
        following = self._offsets[start + 1 : stop + 1]
        in_order = np.array_equal(self._first_sequences[start : stop + 1], np.arange(start, stop + 1))
        if self._offsets[0] or not in_order or not np.array_equal(ends[: len(following)], following):
            raise DamagedFileError(
                self._shard.folder, _index_name(self._shard), "has lengths, offsets and document numbers that disagree"
            )
        return np.asarray(ends // self._itemsize)


# `olmo`: bare ids and a bare mask, though both are named `.npy`, and each document's `start,end` in a `.csv.gz`.
#
# OLMo-core takes its files by a glob, so each split has a folder of its own.


class OlmoFormat(BinFormat):
    """A shard has bare ids and a bare mask, both named `.npy`, and each document's `start,end` in a `.csv.gz`.

    OLMo-core takes its files by a glob, so each split has a folder of its own.
    """

    name = "olmo"
    extension = ".npy"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32}
    trainer_ignores_rows = True

    def shard_name(self, split: str, number: int | None) -> str:
        return f"{split}/token_ids_part_{number or 0:04d}.npy"

    def mask_name(self, shard: Shard) -> str:
        return shard.name.replace("token_ids_", "labels_mask_")

    def own_companions(self, shard: Shard) -> list[str]:
        return [shard.index_name, _bounds_name(shard)]

    def write_companions(self, shard: Shard, tokenizer_name: str) -> None:
        with (
            (shard.folder.path / _bounds_name(shard)).open("wb") as file,
            gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as compressed,
        ):
            compressed.writelines(self._bounds(shard))

    def check_companions(self, shard: Shard) -> None:
        super().check_companions(shard)
        if not shard.folder.is_file(_bounds_name(shard)):
            raise DamagedFileError(shard.folder, _bounds_name(shard), "is missing")

    def check_second_index(self, shard: Shard) -> None:
        try:
            with shard.folder.open(_bounds_name(shard)) as file, gzip.open(file) as stored:
                agrees = all(stored.read(len(lines)) == lines for lines in self._bounds(shard)) and not stored.read(1)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            agrees = False
        if not agrees:
            raise DamagedFileError(shard.folder, _bounds_name(shard), f"disagrees with {shard.index_name}")

    def _bounds(self, shard: Shard) -> Iterator[bytes]:
        """Yield the lines of the `.csv.gz`, many at a time."""
        index = self.open_ends(shard)
        start = 0
        for chunk in chunks_of(shard.num_documents):
            ends = index[chunk].tolist()
            yield "".join(map("{},{}\n".format, [start, *ends], ends)).encode()
            start = ends[-1]


def _bounds_name(shard: Shard) -> str:
    return f"{shard.name.removesuffix('.npy')}.csv.gz"
