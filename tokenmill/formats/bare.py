"""`bin`: bare ids, and beside them FILE.index, each document's end in tokens as uint64.

The other formats are subclasses that change what they do differently.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from ..errors import TokenmillError

INDEX_DTYPE = np.dtype("<u8")
CHUNK_ITEMS = 1 << 20


@dataclass(frozen=True)
class Shard:
    """One file of ids, as meta.json describes it."""

    path: Path
    dtype: np.dtype[Any]
    num_tokens: int
    num_documents: int


class Ends(Protocol):
    """Where each document of a shard ends, in tokens."""

    def __getitem__(self, documents: slice, /) -> np.ndarray: ...


class DamagedFileError(TokenmillError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}. Run the encoding again.")


def require_size(path: Path, size: int) -> None:
    if not path.is_file():
        raise DamagedFileError(path, "is missing")
    if path.stat().st_size != size:
        raise DamagedFileError(path, f"has {path.stat().st_size:,} bytes where meta.json implies {size:,}")


def require_start(path: Path, expected: bytes) -> None:
    with path.open("rb") as file:
        if file.read(len(expected)) != expected:
            raise DamagedFileError(path, "does not start as meta.json implies")


def chunks_of(count: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK_ITEMS, count)) for start in range(0, count, CHUNK_ITEMS))


class BinFormat:
    name: ClassVar = "bin"
    extension: ClassVar = ".bin"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32, "int32": 2**31}  # the most ids of each, narrowest first
    delimiter_goes_first: ClassVar = False
    max_shard_tokens: ClassVar[int | None] = None
    avoids_small_last_shard: ClassVar = False

    def choose_dtype(self, wanted: str, vocab_size: int) -> np.dtype[Any]:
        wide_enough = [name for name, most in self.capacity.items() if vocab_size <= most]
        if wanted not in ("auto", *wide_enough):
            cause = (
                f"is too narrow: it serves up to {self.capacity[wanted]:,} ids in the {self.name} format, "
                f"and the vocabulary has {vocab_size:,}"
                if wanted in self.capacity
                else f"does not exist in the {self.name} format"
            )
            raise TokenmillError(f"--dtype {wanted} {cause}. Pass --dtype {wide_enough[0]}, or auto.")
        return np.dtype(wide_enough[0] if wanted == "auto" else wanted).newbyteorder("<")

    def shard_name(self, split: str, number: int | None) -> str:
        """`number` is None where the split is not sharded."""
        return f"{split}{'' if number is None else f'_{number:05d}'}{self.extension}"

    def header(self, dtype: np.dtype[Any], num_tokens: int) -> bytes:
        """Its length must not depend on `num_tokens`."""
        return b""

    def companions(self, path: Path) -> list[Path]:
        """The files beside a shard, its document index first."""
        return [path.with_name(f"{path.name}.index")]

    def write_companions(self, shard: Shard, ends: Path, tokenizer_name: str) -> None:
        """`ends` is a finished FILE.index under another name, to keep or to convert."""
        ends.replace(self.companions(shard.path)[0])

    def check_layout(self, shard: Shard) -> None:
        """Raise `DamagedFileError` unless sizes and headers fit. This reads only a few bytes."""
        header = self.header(shard.dtype, shard.num_tokens)
        require_size(shard.path, len(header) + shard.num_tokens * shard.dtype.itemsize)
        require_start(shard.path, header)
        self.check_companions(shard)

    def check_companions(self, shard: Shard) -> None:
        require_size(self.companions(shard.path)[0], shard.num_documents * INDEX_DTYPE.itemsize)

    def open_ids(self, shard: Shard) -> np.ndarray:
        if not shard.num_tokens:
            return np.empty(0, shard.dtype)
        return np.memmap(shard.path, shard.dtype, "r", len(self.header(shard.dtype, 0)), (shard.num_tokens,))

    def open_ends(self, shard: Shard) -> Ends:
        return np.memmap(self.companions(shard.path)[0], "<i8", "r")
