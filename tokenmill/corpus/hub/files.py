"""A dataset's files, and their bytes. Only those that are read are fetched, and each reply is checked by its size."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, cast

import datasets
import msgspec
from huggingface_hub import try_to_load_from_cache

from ...errors import TokenmillError
from ...storage.hub import PINNED
from ...storage.ranges import RangeFile, fetch_ranges
from ...storage.store import Store
from ..compression import compression_of, has_padding_between_streams
from ..files import InputFile
from ..filesystem import Stamp, open_file, stamp_file
from ..readers.arrow import ParquetLayout, layout_of, require_end_mark
from ..spec import DatasetSplit, Reading
from ..stand_ins import refuse_pointer
from .library import title_of

LAYOUTS_IN_MEMORY = 16
_read_through: set[Stamp] = set()  # the compressed files that this process has found whole


class DataFile(msgspec.Struct, frozen=True):
    path: str  # local, or a URL: on the Hub, at a commit
    name: str  # within the dataset
    size: int
    stamp: Stamp | None = None  # of a file that no commit pins

    @property
    def is_remote(self) -> bool:
        return self.stamp is None or self.stamp.is_remote

    def opener(self, spec: DatasetSplit, expected: Iterable[range] = ()) -> Callable[[], IO[bytes]]:
        """If the file is remote, the `expected` ranges are now on their way. Only what cannot change is kept."""
        if path := self._downloaded_by_others() if self.is_remote else self.path:
            return functools.partial(open_file, path)
        kept = None if spec.streaming or self.stamp else (cache_of(spec) / "files").path
        ranges = fetch_ranges(self.path, self.size, expected, keep_in=kept)
        return lambda: cast(IO[bytes], RangeFile(ranges))

    @property
    def on_hub(self) -> dict[str, Any] | None:
        """What names it to `hf_hub_download`."""
        pinned = PINNED.fullmatch(self.path)
        if not pinned or not pinned["repository"].startswith("datasets/"):
            return None
        repository = pinned["repository"].removeprefix("datasets/")
        return {"repo_id": repository, "filename": pinned["path"], "revision": pinned["commit"], "repo_type": "dataset"}

    def _downloaded_by_others(self) -> str | None:
        found = try_to_load_from_cache(**self.on_hub) if self.on_hub else None
        return found if isinstance(found, str) and os.path.getsize(found) == self.size else None


def place_of(spec: DatasetSplit, file: DataFile) -> str:
    """For messages."""
    return f"{title_of(spec)}, {file.name}"


def as_input(spec: DatasetSplit, file: DataFile, kind: str, expected: Iterable[range] = ()) -> InputFile:
    """For our own readers, which find where its row groups or lines begin."""
    stamp = file.stamp or Stamp(file.path, file.size, 0, "")
    return InputFile(place_of(spec, file), stamp, file.size, kind, opener=file.opener(spec, expected))


@functools.lru_cache(LAYOUTS_IN_MEMORY)
def parquet_layout(spec: DatasetSplit, file: DataFile, reading: Reading) -> ParquetLayout:
    return layout_of(as_input(spec, file, "parquet"), reading)


def cache_of(spec: DatasetSplit) -> Store:
    """Within the library's own, so that whatever moves or shares that one takes this along."""
    return Store(Path(spec.cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser()) / "tokenmill"


def checked_stamp(path: str) -> Stamp:
    """Stamp a local file, and refuse it if the library would take it for data, or read only part of it."""
    stamp, head = stamp_file(path)
    refuse_pointer(path, head)
    require_end_mark(path, head, stamp.size)
    compression = compression_of(head)
    if compression in ("xz", "bz2") and stamp not in _read_through:
        with open_file(path) as stored:
            if has_padding_between_streams(stored, compression, path):
                raise TokenmillError(f"load_dataset would read only the start of {path}. Pass it as --train_file.")
        _read_through.add(stamp)
    return stamp
