"""A `bin` shard has bare ids, and beside them FILE.index has each document's end in tokens, as uint64.

FILE.mask, if there is a loss mask, has a byte for each token: 1 where it is learned, else 0. FILE.rows, if the
documents are packed, has each row's end as the index has each document's. Rows are not padded.

The other formats are subclasses that change what they do differently.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from ..errors import TokenmillError
from ..storage.store import Store

if TYPE_CHECKING:
    from ..kernels.ragged import Ragged

INDEX_DTYPE = np.dtype("<i8")  # the same bytes as uint64, and NumPy can subtract it
CHUNK_ITEMS = 1 << 20
BATCH_TOKENS = 1 << 19
IGNORED = -100  # the label that transformers and PyTorch leave out of the loss


class Ends(Protocol):
    """Ends say where each document of a shard ends, in tokens, or each packed row."""

    def __getitem__(self, documents: slice, /) -> np.ndarray: ...

    def searchsorted(self, token: int, /) -> Any:
        """Count the documents that end before that token."""


class Columns(NamedTuple):
    """These are an open shard's arrays, or what slices like them. One that the shard lacks is None."""

    ids: Any
    mask: Any
    ends: Any  # of the documents, as `Ends`
    row_ends: Any


def bounds_of(ends: Ends, items: slice) -> np.ndarray:
    """Return where each of these documents or rows starts, and then where the last one ends."""
    stored = np.asarray(ends[max(items.start - 1, 0) : items.stop])
    return stored if items.start else np.concatenate(([0], stored))


class DamagedFileError(TokenmillError):
    def __init__(self, folder: Store, name: str, problem: str) -> None:
        super().__init__(f"{folder / name} {problem}. Run the encoding again.")


def chunks_of(count: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK_ITEMS, count)) for start in range(0, count, CHUNK_ITEMS))


@dataclass(frozen=True)
class Shard:
    """A shard is one file of ids and its companions, as meta.json describes them. Its class is its format."""

    format: ClassVar = "bin"
    extension: ClassVar = ".bin"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32, "int32": 2**31}  # the most ids of each, narrowest first
    delimiter_goes_first: ClassVar = False
    names_tokenizer: ClassVar = False  # its files say where the tokenizer can be loaded from
    max_tokens: ClassVar[int | None] = None
    avoids_small_last_shard: ClassVar = False
    holds_mask: ClassVar = True
    trainer_ignores_rows: ClassVar = False  # its own trainer cuts windows, however the documents are packed

    folder: Store
    name: str
    dtype: np.dtype[Any]
    num_tokens: int
    num_documents: int
    has_mask: bool = False
    num_rows: int | None = None  # None unless the documents are packed

    @classmethod
    def choose_dtype(cls, wanted: str, vocab_size: int) -> str:
        """Return the `wanted` dtype, or for "auto" the narrowest that holds the vocabulary."""
        wide_enough = [name for name, most in cls.capacity.items() if vocab_size <= most]
        if wanted not in ("auto", *wide_enough):
            cause = f"does not exist in the {cls.format} format"
            if wanted in cls.capacity:
                cause = (
                    f"is too narrow: it serves up to {cls.capacity[wanted]:,} ids in the {cls.format} format, "
                    f"and the vocabulary has {vocab_size:,}"
                )
            raise TokenmillError(f"--dtype {wanted} {cause}. Pass --dtype {wide_enough[0]}, or auto.")
        return wide_enough[0] if wanted == "auto" else wanted

    @classmethod
    def name_for(cls, split: str, number: int | None) -> str:
        """Name a split's shard. `number` is None where the split is not sharded."""
        stem = split if number is None else f"{split}_{number:05d}"
        return stem + cls.extension

    def header(self) -> bytes:
        """Return the bytes before the ids. Their length must not depend on `num_tokens`."""
        return b""

    @property
    def index_name(self) -> str:
        return f"{self.name}.index"

    @property
    def mask_name(self) -> str:
        return f"{self.name}.mask"

    @property
    def rows_name(self) -> str:
        return f"{self.name}.rows"

    @property
    def ends_name(self) -> str:
        """This names the published file that says where documents end."""
        return self.own_companions()[0]

    def companions(self) -> list[str]:
        """Name all files that are published beside the ids."""
        mask = [self.mask_name] if self.has_mask else []
        rows = [] if self.num_rows is None else [self.rows_name]
        return [*self.own_companions(), *mask, *rows]

    def own_companions(self) -> list[str]:
        """Name the files beside the ids that every shard of the format has, its document index first."""
        return [self.index_name]

    def write_companions(self, tokenizer_name: str) -> None:
        """Write the format's own files for a finished local shard, from its FILE.index, which need not be published."""

    def stale_caches(self) -> list[str]:
        """Name the files that the format's trainer has derived from the shard, which must not outlive it."""
        return []

    def require_file(self, name: str, size: int | None = None, header: bytes = b"") -> None:
        """Raise `DamagedFileError` unless one of the shard's files is there, with that size and those first bytes."""
        if not self.folder.is_file(name):
            raise DamagedFileError(self.folder, name, "is missing")
        if size is not None and (found := self.folder.size(name)) != size:
            raise DamagedFileError(self.folder, name, f"has {found:,} bytes where meta.json implies {size:,}")
        if header and self.folder.read_bytes(name, size=len(header)) != header:
            raise DamagedFileError(self.folder, name, "does not start as meta.json implies")

    def check_layout(self) -> None:
        """Raise `DamagedFileError` unless sizes and headers fit. This reads only a few bytes."""
        self.require_file(self.name, len(self.header()) + self.num_tokens * self.dtype.itemsize, self.header())
        self.check_companions()
        if self.has_mask:
            self.require_file(self.mask_name, self.num_tokens)
        if self.num_rows is not None:
            self.require_file(self.rows_name, self.num_rows * INDEX_DTYPE.itemsize)

    def check_companions(self) -> None:
        self.require_file(self.index_name, self.num_documents * INDEX_DTYPE.itemsize)

    def check_second_index(self) -> None:
        """Raise `DamagedFileError` if the format's trainer reads another index than ours, and the two disagree."""

    def open_ends(self) -> Ends:
        return self.folder.map(self.index_name, INDEX_DTYPE)

    def open(self) -> Columns:
        """Map the shard's files."""
        return Columns(
            ids=self.folder.map(self.name, self.dtype, start=len(self.header())),
            mask=self.folder.map(self.mask_name, np.bool_) if self.has_mask else None,
            ends=self.open_ends(),
            row_ends=self.folder.map(self.rows_name, INDEX_DTYPE) if self.num_rows else None,
        )

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Read some ids and their mask, as it is stored. Unlike a map, this holds no more memory than the result."""
        width = self.dtype.itemsize
        ids = self.folder.read_bytes(self.name, len(self.header()) + start * width, (stop - start) * width)
        mask = self.folder.read_bytes(self.mask_name, start, stop - start) if self.has_mask else None
        return np.frombuffer(ids, self.dtype), None if mask is None else np.frombuffer(mask, np.uint8)

    def documents(self, numbers: range | None = None) -> Iterator[tuple["Ragged", "Ragged | None"]]:
        """Yield the documents with these numbers, or all, in batches of ids and masks. A wrong index is an error."""
        from ..kernels.ragged import Ragged  # a training job need not import numba

        numbers = range(self.num_documents) if numbers is None else numbers
        for start in numbers[::CHUNK_ITEMS]:
            stop = min(start + CHUNK_ITEMS, numbers.stop)
            bounds = bounds_of(self.open_ends(), slice(start, stop))
            if bounds.max() > self.num_tokens or bounds.min() < 0 or (np.diff(bounds) < 0).any():
                raise DamagedFileError(self.folder, self.ends_name, "is out of order, or points outside its shard")
            if stop == self.num_documents and bounds[-1] != self.num_tokens:
                problem = f"ends at {bounds[-1]:,} of {self.num_tokens:,} tokens"
                raise DamagedFileError(self.folder, self.ends_name, problem)
            cuts = bounds.searchsorted(np.arange(bounds[0] + BATCH_TOKENS, bounds[-1], BATCH_TOKENS))
            for first, last in itertools.pairwise(np.unique([0, *cuts, len(bounds) - 1])):
                ids, mask = self.read(int(bounds[first]), int(bounds[last]))
                offsets = bounds[first : last + 1] - bounds[first]
                yield Ragged(ids, offsets), None if mask is None else Ragged(mask, offsets)
