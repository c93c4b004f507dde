"""Work files hold the results of finished chunks, for a stopped run to resume from, and records that outgrow memory.

Nothing is synced: a local file that a crash left in part fails its digest. A store keeps a file whole or not at all.
"""

import errno
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import msgspec
import numpy as np
import xxhash

from ..kernels.ragged import Array
from .fingerprints import fingerprint
from .store import Store, unique_name

logger = logging.getLogger(__name__)
Figures = TypeVar("Figures")
WORK_VERSION = 4  # raise it when the layout or the meaning of a work file changes
BUCKET_RECORDS = 1 << 20  # what a file should come to
HELD_RECORDS = 1 << 20
MAX_BUCKET_BITS = 14


def write_sealed(folder: Store, name: str, figures: object, about: object) -> None:
    """Store figures as JSON, with a seal that covers both them and what they are `about`."""
    text = json.dumps(msgspec.to_builtins(figures))
    folder.write_bytes(name, f'{{"seal": "{_seal(text, about)}", "figures": {text}}}\n'.encode())


def read_sealed(folder: Store, name: str, kind: type[Figures], about: object) -> Figures | None:
    """Return the stored figures, or None unless the file is whole and about the same thing."""
    stored = folder.read_json(name) or {}
    if stored.get("seal") != _seal(json.dumps(stored.get("figures")), about):
        return None
    return msgspec.convert(stored["figures"], kind)


def _seal(text: str, about: object) -> str:
    return fingerprint([WORK_VERSION, xxhash.xxh3_128_hexdigest(text.encode()), about])


@dataclass(frozen=True)
class WorkFile:
    """A work file is a chunk's result: `7.data`, then `7.json`, which holds its figures and vouches for the data."""

    folder: Store  # named for everything that affects the result, so work for anything else is never found
    number: int

    @property
    def name(self) -> str:
        return f"{self.number}.data"

    def store(self, write: Callable[[IO[bytes]], Figures]) -> Figures:
        """`write` fills the file, and returns the figures."""
        with self.folder.writing(self.name, partial_suffix=f"{unique_name()}.partial") as file:
            figures = write(file)
        write_sealed(self.folder, self._marker, figures, self._about())
        return figures

    def load(self, kind: type[Figures]) -> Figures | None:
        """Return the chunk's figures, if it is done and its file is whole."""
        if not self.folder.is_file(self._marker):
            return None
        has_data = self.folder.is_file(self.name)
        figures = read_sealed(self.folder, self._marker, kind, self._about()) if has_data else None
        if figures is None:
            logger.info("Chunk %d is damaged, so it is done again.", self.number)
        return figures

    @property
    def _marker(self) -> str:
        return f"{self.number}.json"

    def _about(self) -> list[object]:
        if self.folder.is_remote:
            return [self.folder.name, self.number, self.folder.version(self.name)]
        with (self.folder.path / self.name).open("rb") as file:
            return [self.folder.name, self.number, hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()]


def open_work(parent: Store, keys: Sequence[object]) -> list[Store]:
    """Return a folder for each key, with what an earlier run finished there. Work under other keys is removed."""
    names = [fingerprint([WORK_VERSION, key])[:24] for key in keys]
    files = parent.files()
    stale = {file.partition("/")[0] for file in files}.difference(names)
    if stale:
        logger.info("Discarding unfinished work from other inputs or arguments.")
    for name in stale:
        (parent / name).clear()
    for file in files:
        if file.endswith(".partial"):
            parent.remove(file)
    if finished := sum(file.endswith(".json") and file.partition("/")[0] in names for file in files):
        logger.info("Resuming: %s chunk(s) are already done.", f"{finished:,}")
    return [parent / name for name in names]


def count_finished(parent: Store) -> int:
    """Count the finished chunks among a job's work files."""
    return sum(name.endswith(".json") for name in parent.files())


class Buckets:
    """This sorts records into files, each of which fits in memory. Within one, they keep their order.

    Read a bucket with `read_blocks` once `finish` has returned its name.
    """

    def __init__(self, folder: Store) -> None:
        self.folder = folder
        self._local = folder.local_scratch()  # where files can grow
        self._records: list[Array] = []
        self._numbers: list[Array] = []
        self._held = 0
        self._sizes: Counter[str] = Counter()  # of the files, in bytes

    def add(self, records: Array, bucket_numbers: Array) -> None:
        self._records.append(records)
        self._numbers.append(bucket_numbers)
        self._held += len(records)
        if self._held >= HELD_RECORDS:
            self._flush()

    def finish(self) -> list[str]:
        """Return the names of the buckets that have any record. Each is a file in the folder, named for its number."""
        self._flush()
        names = sorted(self._sizes)
        for name in names:
            if self._local.size(name) != self._sizes[name]:
                raise OSError(errno.EIO, "Records were removed from it during the run", str(self._local / name))
        list(self.folder.overlapped(lambda name: self._local.move(name, self.folder), names))
        self._local.clear()
        return names

    def _flush(self) -> None:
        if self._held:
            numbers = np.concatenate(self._numbers)
            order = np.argsort(numbers, kind="stable")
            records = np.concatenate(self._records)[order]
            distinct, firsts = np.unique(numbers[order], return_index=True)
            for number, some in zip(distinct.tolist(), np.split(records, firsts[1:]), strict=True):
                with (self._local.path / str(number)).open("ab") as file:
                    self._sizes[str(number)] += file.write(some.tobytes())
        self._records = []
        self._numbers = []
        self._held = 0


def read_blocks(folder: Store, name: str, dtype: np.dtype[Any]) -> Iterator[Array]:
    """Yield a file's records. A bucket is one block, unless a great many equal records have swollen it."""
    with folder.open(name) as file:
        while data := file.read(2 * BUCKET_RECORDS * dtype.itemsize):
            yield np.frombuffer(data, dtype)


def bucket_by_hash(hashes: Array, expected_records: int) -> Array:
    """Return bucket numbers from the leading bits of uint64 hashes, for that many records in all."""
    bits = min((expected_records // BUCKET_RECORDS).bit_length(), MAX_BUCKET_BITS)
    return (hashes >> np.uint64(48)).astype(np.uint16) >> np.uint16(16 - bits)


def group_equal(records: Array) -> tuple[Array, Array]:
    """Sort records by `high` and `low`, equal ones in their old order. Return them and each one's group, from 0."""
    records = records[np.lexsort((records["low"], records["high"]))]
    is_new = (records["high"][1:] != records["high"][:-1]) | (records["low"][1:] != records["low"][:-1])
    return records, np.concatenate(([0], np.cumsum(is_new)))
