"""A `bin` shard has bare ids, and beside them FILE.index has each document's end in tokens, as uint64.

FILE.mask, if there is a loss mask, has a byte for each token: 1 where it is learned, else 0. FILE.rows, if the
documents are packed, has each row's end as the index has each document's. Rows are not padded.

The other formats are subclasses that change what they do differently.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from ..errors import TokenmillError
from ..storage.store import Store

INDEX_DTYPE = np.dtype("<i8")  # the same bytes as uint64, and NumPy can subtract it
CHUNK_ITEMS = 1 << 20
IGNORED = -100  # the label that transformers and PyTorch leave out of the loss


@dataclass(frozen=True)
class Shard:
    """A shard is one file of ids, as meta.json describes it."""

    folder: Store
    name: str
    dtype: np.dtype[Any]
    num_tokens: int
    num_documents: int
    has_mask: bool = False
    num_rows: int | None = None  # None unless the documents are packed

    @property
    def index_name(self) -> str:
        return f"{self.name}.index"

    @property
    def rows_name(self) -> str:
        return f"{self.name}.rows"


class Ends(Protocol):
    """Ends say where each document of a shard ends, in tokens, or each packed row."""

    def __getitem__(self, documents: slice, /) -> np.ndarray: ...

    def searchsorted(self, token: int, /) -> Any:
        """Count the documents that end before that token."""


class DamagedFileError(TokenmillError):
    def __init__(self, folder: Store, name: str, problem: str) -> None:
        super().__init__(f"{folder / name} {problem}. Run the encoding again.")


def require_layout(folder: Store, name: str, *, size: int, header: bytes = b"") -> None:
    if not folder.is_file(name):
        raise DamagedFileError(folder, name, "is missing")
    if folder.size(name) != size:
        raise DamagedFileError(folder, name, f"has {folder.size(name):,} bytes where meta.json implies {size:,}")
    if header and folder.read_bytes(name, size=len(header)) != header:
        raise DamagedFileError(folder, name, "does not start as meta.json implies")


def chunks_of(count: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK_ITEMS, count)) for start in range(0, count, CHUNK_ITEMS))


class BinFormat:
    name: ClassVar = "bin"
    extension: ClassVar = ".bin"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32, "int32": 2**31}  # the most ids of each, narrowest first
    delimiter_goes_first: ClassVar = False
    names_tokenizer: ClassVar = False  # its files say where the tokenizer can be loaded from
    max_shard_tokens: ClassVar[int | None] = None
    avoids_small_last_shard: ClassVar = False
    holds_mask: ClassVar = True
    trainer_ignores_rows: ClassVar = False  # its own trainer cuts windows, however the documents are packed

    def choose_dtype(self, wanted: str, vocab_size: int) -> np.dtype[Any]:
        wide_enough = [name for name, most in self.capacity.items() if vocab_size <= most]
        if wanted not in ("auto", *wide_enough):
            cause = f"does not exist in the {self.name} format"
            if wanted in self.capacity:
                cause = (
                    f"is too narrow: it serves up to {self.capacity[wanted]:,} ids in the {self.name} format, "
                    f"and the vocabulary has {vocab_size:,}"
                )
            raise TokenmillError(f"--dtype {wanted} {cause}. Pass --dtype {wide_enough[0]}, or auto.")
        return np.dtype(wide_enough[0] if wanted == "auto" else wanted).newbyteorder("<")

    def shard_name(self, split: str, number: int | None) -> str:
        """Name a shard. `number` is None where the split is not sharded."""
        stem = split if number is None else f"{split}_{number:05d}"
        return stem + self.extension

    def header(self, dtype: np.dtype[Any], num_tokens: int) -> bytes:
        """Return the bytes before the ids. Their length must not depend on `num_tokens`."""
        return b""

    def index_name(self, shard: Shard) -> str:
        """Name the published file that says where documents end."""
        return self.own_companions(shard)[0]

    def mask_name(self, shard: Shard) -> str:
        return f"{shard.name}.mask"

    def companions(self, shard: Shard) -> list[str]:
        """Name all files that are published beside a shard."""
        mask = [self.mask_name(shard)] if shard.has_mask else []
        rows = [] if shard.num_rows is None else [shard.rows_name]
        return [*self.own_companions(shard), *mask, *rows]

    def own_companions(self, shard: Shard) -> list[str]:
        """Name the files beside the ids that every shard of the format has, its document index first."""
        return [shard.index_name]

    def write_companions(self, shard: Shard, tokenizer_name: str) -> None:
        """Write the format's own files for a finished local shard, from its FILE.index, which need not be published."""

    def stale_caches(self, folder: Store, shard_name: str) -> list[str]:
        """Name the files that the format's trainer has derived from a shard, which must not outlive it."""
        return []

    def check_layout(self, shard: Shard) -> None:
        """Raise `DamagedFileError` unless sizes and headers fit. This reads only a few bytes."""
        header = self.header(shard.dtype, shard.num_tokens)
        size = len(header) + shard.num_tokens * shard.dtype.itemsize
        require_layout(shard.folder, shard.name, size=size, header=header)
        self.check_companions(shard)
        if shard.has_mask:
            require_layout(shard.folder, self.mask_name(shard), size=shard.num_tokens)
        if shard.num_rows is not None:
            require_layout(shard.folder, shard.rows_name, size=shard.num_rows * INDEX_DTYPE.itemsize)

    def check_companions(self, shard: Shard) -> None:
        require_layout(shard.folder, shard.index_name, size=shard.num_documents * INDEX_DTYPE.itemsize)

    def check_second_index(self, shard: Shard) -> None:
        """Raise `DamagedFileError` if the format's trainer reads another index than ours, and the two disagree."""

    def open_ids(self, shard: Shard) -> np.ndarray:
        return shard.folder.map(shard.name, shard.dtype, start=len(self.header(shard.dtype, 0)))

    def open_ends(self, shard: Shard) -> Ends:
        return shard.folder.map(shard.index_name, INDEX_DTYPE)

    def open_mask(self, shard: Shard) -> np.ndarray:
        return shard.folder.map(self.mask_name(shard), np.bool_)

    def open_row_ends(self, shard: Shard) -> Ends:
        return shard.folder.map(shard.rows_name, INDEX_DTYPE)

    def read_mask(self, shard: Shard, start: int, stop: int) -> np.ndarray:
        """Read a part of the mask, as the bytes that are stored."""
        return np.frombuffer(shard.folder.read_bytes(self.mask_name(shard), start, stop - start), np.uint8)

    def read_ids(self, shard: Shard, start: int, stop: int) -> np.ndarray:
        """Read ids without mapping them, so that a pass over a shard takes no more memory than a part of it."""
        width = shard.dtype.itemsize
        first_byte = len(self.header(shard.dtype, 0)) + start * width
        return np.frombuffer(shard.folder.read_bytes(shard.name, first_byte, (stop - start) * width), shard.dtype)


# `npy`: `bin` after NumPy's header.


class NpyFormat(BinFormat):
    """This is `bin` after NumPy's header."""

    name = "npy"
    extension = ".npy"

    def header(self, dtype: np.dtype[Any], num_tokens: int) -> bytes:
        # NumPy pads the header to leave room for any length.
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": dtype.str, "fortran_order": False, "shape": (num_tokens,)}
        )
        return header.getvalue()
