"""Open token files of any format, memory-mapped, with no corpus or tokenizer at hand."""

import bisect
import itertools
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import TokenmillError
from ..storage.files import read_json
from ..storage.output import is_inside
from ..storage.stages import ENCODING
from . import FORMATS
from .bare import BinFormat, DamagedFileError, Ends, Shard

SPLITS = ("train", "val")
MAX_OPEN_SHARDS = 128  # each mapping holds a file descriptor


class TokenSplit:
    """One split as a read-only sequence of ids, across all its shards.

    `split[a:b]` gives ids, `split.document(i)` one document's with its delimiters, and `len(split)` counts tokens.
    """

    def __init__(self, kind: BinFormat, dtype: np.dtype[Any], shards: list[Shard]) -> None:
        self.dtype = dtype
        self._kind, self._shards = kind, shards
        self._first_tokens = [0, *itertools.accumulate(shard.num_tokens for shard in shards)]
        self._first_documents = [0, *itertools.accumulate(shard.num_documents for shard in shards)]
        self._mapped: dict[int, tuple[np.ndarray, Ends]] = {}

    @property
    def num_tokens(self) -> int:
        return self._first_tokens[-1]

    @property
    def num_documents(self) -> int:
        return self._first_documents[-1]

    def __len__(self) -> int:
        return self.num_tokens

    def __getitem__(self, where: int | slice) -> Any:
        if not isinstance(where, slice):
            shard, at = _locate(self._first_tokens, where, "token")
            return self._open(shard)[0][at]
        wanted = range(self.num_tokens)[where]
        forward = wanted if wanted.step > 0 else wanted[::-1]
        pieces = []
        while forward:
            shard, at = _locate(self._first_tokens, forward.start, "token")
            pieces.append(self._open(shard)[0][at :: forward.step][: len(forward)])
            forward = forward[len(pieces[-1]) :]
        ids = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, self.dtype), *pieces])
        return ids if wanted.step > 0 else ids[::-1]

    def document(self, index: int) -> np.ndarray:
        shard, at = _locate(self._first_documents, index, "document")
        ids, ends = self._open(shard)
        bounds = ends[max(at - 1, 0) : at + 1]
        return ids[bounds[0] if at else 0 : bounds[-1]]

    def documents(self) -> Iterator[np.ndarray]:
        return map(self.document, range(self.num_documents))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=copy)

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's worker maps the files anew, where pickling the maps would copy every id."""
        return vars(self) | {"_mapped": {}}

    def __repr__(self) -> str:
        return f"TokenSplit({self.num_tokens:,} {self.dtype.name} tokens, {self.num_documents:,} documents)"

    def _open(self, number: int) -> tuple[np.ndarray, Ends]:
        if (mapped := self._mapped.get(number)) is None:
            if len(self._mapped) >= MAX_OPEN_SHARDS:
                self._mapped.clear()
            shard = self._shards[number]
            mapped = self._mapped[number] = self._kind.open_ids(shard), self._kind.open_ends(shard)
        return mapped


def _locate(firsts: list[int], index: int, noun: str) -> tuple[int, int]:
    """The shard that holds an item, and the item's place in it."""
    index, count = operator.index(index), firsts[-1]
    if not -count <= index < count:
        raise IndexError(f"{noun} {index:,} is out of range: the split has {count:,}")
    shard = bisect.bisect_right(firsts, index % count) - 1
    return shard, index % count - firsts[shard]


@dataclass(frozen=True)
class Tokens:
    train: TokenSplit
    val: TokenSplit
    meta: dict[str, Any]  # meta.json


@dataclass(frozen=True)
class TokenFolder:
    """What meta.json says, not yet compared with the files."""

    path: Path
    meta: dict[str, Any]
    kind: BinFormat
    dtype: np.dtype[Any]
    shards: dict[str, list[Shard]]

    def split(self, name: str) -> TokenSplit:
        return TokenSplit(self.kind, self.dtype, self.shards[name])

    def check_layout(self) -> None:
        for name, shards in self.shards.items():
            for shard in shards:
                self.kind.check_layout(shard)
            for key in ("num_tokens", "num_documents"):
                if self.meta["splits"][name].get(key) != getattr(self.split(name), key):
                    raise DamagedFileError(
                        self.path / ENCODING.manifest, f"has a {name} {key} that its files do not add up to"
                    )


def read_token_folder(folder: Path) -> TokenFolder:
    path = folder / ENCODING.manifest
    if not path.is_file():
        raise TokenmillError(
            f"There is no {path}, so there are no complete token files. Run the encoding, or check the path."
        )
    meta = read_json(path) or {}
    if isinstance(version := meta.get("format_version"), int) and version > ENCODING.format_version:
        raise TokenmillError(f"{path} has format_version {version}, from a newer tokenmill. Upgrade to read it.")
    try:
        kind = FORMATS[meta["format"]]
        dtype = kind.choose_dtype(meta["dtype"], 0)
        shards = {name: [_shard(folder, dtype, file) for file in meta["splits"][name]["files"]] for name in SPLITS}
    except (KeyError, TypeError, ValueError, TokenmillError):
        raise DamagedFileError(path, "is damaged, or was not written by tokenmill") from None
    return TokenFolder(folder, meta, kind, dtype, shards)


def _shard(folder: Path, dtype: np.dtype[Any], file: dict[str, Any]) -> Shard:
    shard = Shard(
        folder / file["path"], dtype, operator.index(file["num_tokens"]), operator.index(file["num_documents"])
    )
    if not is_inside(file["path"], folder) or shard.num_tokens < 0 or shard.num_documents < 1:
        raise ValueError(file)
    return shard


def load_tokens(folder: str | os.PathLike[str], *, min_train_tokens: int = 0, min_val_tokens: int = 0) -> Tokens:
    """Open the token files in `folder`, or in its `tokens` subfolder.

    Raises `TokenmillError` if a file is missing or has the wrong size, or if a split has too few tokens.
    Checksums are left to `validate`, since they take a full read.

        tokens = load_tokens("output/demo")
        batch = tokens.train[1000:2024]
    """
    path = Path(folder).expanduser().absolute()
    if not (path / ENCODING.manifest).exists() and (path / "tokens").is_dir():
        path /= "tokens"
    found = read_token_folder(path)
    found.check_layout()
    tokens = Tokens(found.split("train"), found.split("val"), found.meta)
    for name, split, least in (("train", tokens.train, min_train_tokens), ("val", tokens.val, min_val_tokens)):
        if len(split) < least:
            raise TokenmillError(
                f"The {name} split in {path} has {len(split):,} tokens, and {least:,} are needed. Encode more text."
            )
    return tokens
