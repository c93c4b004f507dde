"""A split of the token files is read through memory maps of its shards, with its documents' origins.

origins.parquet has a row for each document: the train split's first, in their order, and then the val split's.
"""

import bisect
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import TokenmillError
from ..storage.manifests import SPLITS, TokenManifest
from ..storage.store import Store
from .shard import Columns, Shard, bounds_of

ORIGINS_FILE = "origins.parquet"
COLUMNS = ["source", "file", "line", "id"]
MAX_MAPPED_SHARDS = 16  # each holds two to four file descriptors, and a process may have as few as 256
COUNTED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Origin:
    """An origin says where a document came from. What the files do not record is None."""

    document: int  # as `TokenSplit.document` takes it
    source: str | None = None
    file: str | None = None
    line: int | None = None  # from 1; in a table or a dataset, the row
    id: str | int | None = None  # its field that `id_column` named


class Origins:
    """This reads the origins of one split, a row group at a time."""

    def __init__(self, folder: Store, manifest: TokenManifest, split: str) -> None:
        self._folder = folder
        self._listed = manifest.origins
        self._version = self._listed and folder.version(self._listed.path)
        self._first_row = sum(manifest.splits[name].num_documents for name in SPLITS[: SPLITS.index(split)])
        self._sources = list(manifest.sources)
        counts = [getattr(source, split).documents for source in manifest.sources.values()]
        is_in_order = manifest.shuffle_seed is None or sum(map(bool, counts)) == 1
        self._source_ends = list(itertools.accumulate(counts)) if is_in_order else []
        self._last_group: tuple[range, Any] = (range(0), None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_group": (range(0), None)}

    def of(self, document: int) -> Origin:
        if self._listed is None:  # from the first release, whose counts still tell the source unless they are mixed
            place = bisect.bisect_right(self._source_ends, document)
            return Origin(document, self._sources[place] if place < len(self._source_ends) else None)
        row = self._first_row + document
        rows, table = self._last_group
        if row not in rows:
            rows, table = self._last_group = self._read_group(self._listed.path, row)
        return Origin(document, **{name: table[name][row - rows.start].as_py() for name in COLUMNS})

    def sources_from(self, document: int) -> np.ndarray:
        """Return the source, by its place in meta.json, of this document and of some that follow it."""
        if self._listed is None:
            raise TokenmillError(f"{self._folder} does not record its documents' sources. Encode it again.")
        row = self._first_row + document
        rows, table = self._read_group(self._listed.path, row, ["source"])
        column = table["source"].combine_chunks()
        numbers = np.array([self._sources.index(name) for name in column.dictionary.to_pylist()], np.int32)
        places = np.frombuffer(column.indices.buffers()[1], np.int32, len(column))  # `to_numpy` would import pandas
        return numbers[places[row - rows.start :]]

    def _read_group(self, name: str, row: int, columns: list[str] = COLUMNS) -> tuple[range, Any]:
        """Return the numbers of the rows in the row group that has this one, and its table."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with self._folder.open(name) as file:
                parquet = pq.ParquetFile(file, read_dictionary=["source"])
                sizes = (parquet.metadata.row_group(number).num_rows for number in range(parquet.num_row_groups))
                firsts = [0, *itertools.accumulate(sizes)]
                number = bisect.bisect_right(firsts, row) - 1
                rows = range(firsts[number], firsts[number + 1])
                table = parquet.read_row_group(number, columns, use_threads=False)
        except (OSError, IndexError, pa.ArrowException):
            table = None
        if table is None or table.column_names != columns or self._folder.version(name) != self._version:
            raise TokenmillError(
                f"{self._folder / name} is missing or damaged, or has changed since the folder was opened. "
                "Open the folder anew, or run the encoding again."
            )
        return rows, table


class TokenSplit:
    """A split is a read-only sequence of ids, across all its shards.

    `split[a:b]` gives ids, `split.document(i)` one document's with its delimiters, and `len(split)` counts tokens.
    `split.locate(token)` says where a token came from. `split.loss_mask` is None, or sliceable like the ids.
    Of packed files, `split.row(i)` is the slice that row i takes up, of `split.num_rows`.
    If the folder is encoded again meanwhile, it gives the old ids or raises `TokenmillError`.
    """

    def __init__(self, manifest: TokenManifest, shards: list[Shard], origins: Origins) -> None:
        self.dtype = np.dtype(manifest.dtype).newbyteorder("<")
        self.pack_length = manifest.packing.length if manifest.packing else None
        self.origins = origins
        self._vocab_size = manifest.vocab_size
        self._has_mask = manifest.has_mask
        self._shards = shards
        self._versions = list(map(self._version_of, shards))
        self._is_checked = [False] * len(shards)
        self._first_tokens = [0, *itertools.accumulate(shard.num_tokens for shard in shards)]
        self._first_documents = [0, *itertools.accumulate(shard.num_documents for shard in shards)]
        self._first_rows = [0, *itertools.accumulate(shard.num_rows or 0 for shard in shards)]
        self._mapped: dict[int, Columns] = {}
        self.max_mapped_shards = MAX_MAPPED_SHARDS

    @property
    def num_tokens(self) -> int:
        return self._first_tokens[-1]

    @property
    def num_documents(self) -> int:
        return self._first_documents[-1]

    @property
    def num_rows(self) -> int:
        """The number of rows is 0 unless the documents are packed."""
        return self._first_rows[-1]

    @property
    def loss_mask(self) -> "LossMask | None":
        return LossMask(self) if self._has_mask else None

    def __len__(self) -> int:
        return self.num_tokens

    def __getitem__(self, where: int | slice) -> Any:
        return self._take("ids", self.dtype, where)

    def _take(self, field: str, dtype: Any, where: int | slice) -> Any:
        """Index or slice the shards' `ids` or `mask`."""
        if not isinstance(where, slice):
            shard, at = _locate(self._first_tokens, where, "token")
            return getattr(self._map(shard), field)[at]
        wanted = range(self.num_tokens)[where]
        forward = wanted if wanted.step > 0 else wanted[::-1]
        pieces = []
        while forward:
            shard, at = _locate(self._first_tokens, forward.start, "token")
            stop = at + forward.stop - forward.start
            pieces.append(self._handed_out(getattr(self._map(shard), field)[at : stop : forward.step]))
            forward = forward[len(pieces[-1]) :]
        values = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, dtype), *pieces])
        return values if wanted.step > 0 else values[::-1]

    def document(self, index: int) -> np.ndarray:
        shard, at = _locate(self._first_documents, index, "document")
        ids, _, ends, _ = self._map(shard)
        return self._handed_out(ids[slice(*bounds_of(ends, slice(at, at + 1)))])

    def documents(self) -> Iterator[np.ndarray]:
        return map(self.document, range(self.num_documents))

    def locate(self, token: int) -> Origin:
        """Return the document that holds a token: its `document` number, `source`, `file`, `line` and `id`."""
        shard, at = _locate(self._first_tokens, token, "token")
        return self.origin(self._first_documents[shard] + int(self._map(shard).ends.searchsorted(at + 1)))

    def origin(self, document: int) -> Origin:
        shard, at = _locate(self._first_documents, document, "document")
        return self.origins.of(self._first_documents[shard] + at)

    def first_token(self, document: int) -> int:
        shard, at = _locate(self._first_documents, document, "document")
        return self._first_tokens[shard] + (int(self._map(shard).ends[at - 1 : at][0]) if at else 0)

    def bounds(self, first: int, stop: int) -> np.ndarray:
        """Return the first token of each of these documents, and then the end of the last."""
        pieces = [np.array([self.first_token(first)])]
        while first < stop:
            shard, at = _locate(self._first_documents, first, "document")
            pieces.append(self._map(shard).ends[at : at + stop - first].astype(np.int64) + self._first_tokens[shard])
            first += len(pieces[-1])
        return np.concatenate(pieces)

    def token_counts(self) -> np.ndarray:
        """Return how often each id of the vocabulary occurs, delimiters included."""
        counts = np.zeros(self._vocab_size, np.int64)
        for start in range(0, len(self), COUNTED_AT_ONCE):
            found = np.bincount(self[start : start + COUNTED_AT_ONCE], minlength=len(counts))
            found[: len(counts)] += counts
            counts = found
        return counts

    def row(self, index: int) -> slice:
        """Return where a packed row lies: `split[split.row(0)]` gives its ids."""
        shard, at = _locate(self._first_rows, index, "packed row")
        return slice(*(bounds_of(self._map(shard).row_ends, slice(at, at + 1)) + self._first_tokens[shard]).tolist())

    def window(self, start: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `size` ids as int64, and the places among them where a document starts."""
        ids = np.empty(size, np.int64)
        starts = []
        done = 0
        while done < size:
            shard, at = _locate(self._first_tokens, start + done, "token")
            stored, _, ends, _ = self._map(shard)
            count = min(size - done, len(stored) - at)
            ids[done : done + count] = stored[at : at + count]
            if at == 0:
                starts.append(np.array([done]))
            starts.append(np.asarray(ends[ends.searchsorted(at) : ends.searchsorted(at + count)]) + (done - at))
            done += count
        return ids, np.concatenate(starts)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=copy)

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's worker maps the files anew, where pickling the maps would copy every id."""
        return vars(self) | {"_mapped": {}}

    def __repr__(self) -> str:
        return f"TokenSplit({self.num_tokens:,} {self.dtype.name} tokens, {self.num_documents:,} documents)"

    def _handed_out(self, ids: np.ndarray) -> np.ndarray:
        """A view keeps its shard open, so with many shards the caller gets a copy."""
        return np.array(ids) if len(self._shards) > self.max_mapped_shards else ids

    def _map(self, number: int) -> Columns:
        mapped = self._mapped.get(number)
        if mapped is None:
            if len(self._mapped) >= self.max_mapped_shards:
                self._mapped.clear()
            shard = self._shards[number]
            try:
                if not self._is_checked[number]:
                    shard.check_layout()
                    self._is_checked[number] = True
                mapped = shard.open()
            finally:  # afterwards, so that no swap can come between the check and the mapping
                self._require_unchanged(number)
            self._mapped[number] = mapped
        return mapped

    def _version_of(self, shard: Shard) -> list[object]:
        return [shard.folder.version(shard.name), shard.folder.version(shard.ends_name)]

    def _require_unchanged(self, number: int) -> None:
        shard = self._shards[number]
        if self._version_of(shard) != self._versions[number]:
            raise TokenmillError(
                f"{shard.folder / shard.name} has changed since it was opened, as when the corpus is encoded again. "
                "Open the folder anew, and keep what a job is reading in a folder of its own."
            )


class LossMask:
    """A loss mask is true for each token that is learned. It is indexed and sliced like its split."""

    def __init__(self, split: TokenSplit) -> None:
        self._split = split

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, where: int | slice) -> Any:
        return self._split._take("mask", np.bool_, where)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=copy)

    def __repr__(self) -> str:
        return f"LossMask({len(self):,} tokens)"


def _locate(firsts: list[int], index: int, noun: str) -> tuple[int, int]:
    """Return the shard that holds an item, and the item's place in it."""
    index = operator.index(index)
    count = firsts[-1]
    if not -count <= index < count:
        raise IndexError(f"{noun} {index:,} is out of range: the split has {count:,}")
    shard = bisect.bisect_right(firsts, index % count) - 1
    return shard, index % count - firsts[shard]
