"""NumPy, llm.c, nanotron, Megatron, OLMo-core and `datasets` read these formats with their own loaders."""

import bisect
import gzip
import io
import struct
import zlib
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from .shard import Columns, DamagedFileError, Ends, Shard, bounds_of, chunks_of

HEADER_BYTES = 256 * 4
MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # of llm.c, by bytes for each id
DTYPE_CODES = {"uint16": 8, "int32": 4}  # of Megatron


class NpyShard(Shard):
    """This is `bin` after NumPy's header."""

    format = "npy"
    extension = ".npy"

    def header(self) -> bytes:
        # NumPy pads the header to leave room for any length.
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": self.dtype.str, "fortran_order": False, "shape": (self.num_tokens,)}
        )
        return header.getvalue()


class LlmcShard(Shard):
    """A shard has 256 int32 (magic, version, token count, zeros) and then ids, with each delimiter first."""

    format = "llmc"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32}
    delimiter_goes_first = True
    # The count is an int32. This leaves room for a last document and for a small last shard joined on.
    max_tokens = 10**9
    avoids_small_last_shard = True  # the loader refuses a shard smaller than one batch
    holds_mask = False
    trainer_ignores_rows = True

    @classmethod
    def name_for(cls, split: str, number: int | None) -> str:
        return f"tokens_{split}_{(number or 0) + (split == 'train'):06d}.bin"

    def header(self) -> bytes:
        return struct.pack("<iiI", *MAGIC_AND_VERSION[self.dtype.itemsize], self.num_tokens).ljust(HEADER_BYTES, b"\0")


class DatatroveShard(Shard):
    """This is `bin` as `.ds`, with `.ds.metadata`. Readers take every `.ds` in a folder, so each split has its own."""

    format = "datatrove"
    extension = ".ds"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32}
    names_tokenizer = True
    holds_mask = False  # nanotron never reads `.ds.loss`; folders that have one still open
    trainer_ignores_rows = True

    @classmethod
    def name_for(cls, split: str, number: int | None) -> str:
        return f"{split}/{super().name_for(split, number)}"

    @property
    def mask_name(self) -> str:
        return f"{self.name}.loss"

    def own_companions(self) -> list[str]:
        return [self.index_name, f"{self.name}.metadata"]

    def write_companions(self, tokenizer_name: str) -> None:
        metadata = self.folder.path / self.own_companions()[1]
        metadata.write_bytes(tokenizer_name.encode(errors="surrogateescape") + self._figures())

    def check_companions(self) -> None:
        super().check_companions()
        metadata = self.own_companions()[1]
        if not self.folder.is_file(metadata) or not self.folder.read_bytes(metadata).endswith(self._figures()):
            raise DamagedFileError(self.folder, metadata, "is missing, or disagrees with meta.json")

    def _figures(self) -> bytes:
        return f"|{self.dtype.itemsize}\n{self.num_tokens}\n{in_metric(self.num_tokens)}".encode()


def in_metric(tokens: int) -> str:
    """Spell a count with three significant digits: 1234567 -> "1.23 MT"."""
    digits, _, exponent = f"{tokens:.2e}".partition("e")
    thousands, rest = divmod(int(exponent), 3)
    return f"{float(digits) * 10**rest:.{2 - rest}f} {' kMGTPE'[thousands].strip()}T"


class MegatronShard(Shard):
    """A shard has bare ids in `.bin`, and an `.idx` with one sequence for each document.

    After its header, `.idx` holds int32 lengths in tokens, int64 offsets in bytes, and each document's first
    sequence as int64, closed by their number.
    """

    format = "megatron"
    capacity: ClassVar = {"uint16": 65499, "int32": 2**31}  # Megatron's own rule
    holds_mask = False
    trainer_ignores_rows = True

    def own_companions(self) -> list[str]:
        return [f"{self.name.removesuffix(self.extension)}.idx"]

    def index_header(self) -> bytes:
        count = self.num_documents
        return b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, DTYPE_CODES[self.dtype.name], count, count + 1)

    def write_companions(self, tokenizer_name: str) -> None:
        ends = super().open_ends()
        with (self.folder.path / self.ends_name).open("wb") as index:
            index.write(self.index_header())
            for chunk in chunks_of(self.num_documents):
                index.write(np.diff(bounds_of(ends, chunk)).astype("<i4").data)
            for chunk in chunks_of(self.num_documents):
                index.write((bounds_of(ends, chunk)[:-1] * self.dtype.itemsize).astype("<i8").data)
            for chunk in chunks_of(self.num_documents + 1):
                index.write(np.arange(chunk.start, chunk.stop, dtype="<i8").data)

    def stale_caches(self) -> list[str]:
        """GPTDataset keeps its indices in PREFIX/cache/, under a key that knows nothing of the files' contents."""
        cache = f"{self.name.removesuffix(self.extension)}/cache"
        folders = [f"{cache}/{name}" for name in (self.folder / cache).names() if name.endswith("_indices")]
        return [f"{each}/{name}" for each in folders for name in (self.folder / each).names()]

    def check_companions(self) -> None:
        size = len(self.index_header()) + 20 * self.num_documents + 8
        self.require_file(self.ends_name, size, self.index_header())

    def open_ends(self) -> Ends:
        return _MegatronIndex(self)


class _MegatronIndex:
    """This gives the documents' ends from an `.idx`."""

    def __init__(self, shard: MegatronShard) -> None:
        self._shard = shard
        self._itemsize = shard.dtype.itemsize
        count = shard.num_documents
        stored = shard.folder.map(shard.ends_name, np.uint8, start=len(shard.index_header())).view(np.ndarray)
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
                self._shard.folder, self._shard.ends_name, "has lengths, offsets and document numbers that disagree"
            )
        return np.asarray(ends // self._itemsize)


class OlmoShard(Shard):
    """A shard has bare ids and a bare mask, both named `.npy`, and each document's `start,end` in a `.csv.gz`.

    OLMo-core takes its files by a glob, so each split has a folder of its own.
    """

    format = "olmo"
    extension = ".npy"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32}
    trainer_ignores_rows = True

    @classmethod
    def name_for(cls, split: str, number: int | None) -> str:
        return f"{split}/token_ids_part_{number or 0:04d}.npy"

    @property
    def mask_name(self) -> str:
        return self.name.replace("token_ids_", "labels_mask_")

    def own_companions(self) -> list[str]:
        return [self.index_name, self._bounds_name]

    @property
    def _bounds_name(self) -> str:
        return f"{self.name.removesuffix(self.extension)}.csv.gz"

    def write_companions(self, tokenizer_name: str) -> None:
        with (
            (self.folder.path / self._bounds_name).open("wb") as file,
            gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as compressed,
        ):
            compressed.writelines(self._bounds())

    def check_companions(self) -> None:
        super().check_companions()
        self.require_file(self._bounds_name)

    def check_second_index(self) -> None:
        try:
            with self.folder.open(self._bounds_name) as file, gzip.open(file) as stored:
                agrees = all(stored.read(len(lines)) == lines for lines in self._bounds()) and not stored.read(1)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            agrees = False
        if not agrees:
            raise DamagedFileError(self.folder, self._bounds_name, f"disagrees with {self.index_name}")

    def _bounds(self) -> Iterator[bytes]:
        """Yield the lines of the `.csv.gz`, many at a time."""
        index = self.open_ends()
        for chunk in chunks_of(self.num_documents):
            bounds = bounds_of(index, chunk).tolist()
            yield "".join(map("{},{}\n".format, bounds, bounds[1:])).encode()


class ParquetShard(Shard):
    """A shard has a row for each document or packed row, as `load_dataset`, trl and axolotl take it."""

    format = "parquet"
    extension = ".parquet"
    capacity: ClassVar = {"int32": 2**31}

    @property
    def ends_name(self) -> str:
        return self.name

    def companions(self) -> list[str]:
        return []

    def check_layout(self) -> None:
        self.require_file(self.name)
        self.open()

    def open_ends(self) -> Ends:
        return self.open().ends

    def open(self) -> Columns:
        from .parquet_reading import open_parquet  # pyarrow is slow to import

        return open_parquet(self, self.folder.version(self.name))

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray | None]:
        ids, mask, *_ = self.open()
        return ids[start:stop], mask[start:stop].view(np.uint8) if self.has_mask else None
