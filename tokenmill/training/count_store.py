"""Each source's word counts as a Parquet file, so that another tokenizer from the same text reads none of it.

The columns are `word` (binary) and `count` (int64). A file is named `counts-PLACE-KEY.parquet`: KEY covers
all that affects the counts, and PLACE all but the inputs' contents, so newer counts can replace stale ones.
"""

import contextlib
import json
import logging
import os
import shutil
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from ..kernels.count import WordCounts
from ..kernels.ragged import Ragged
from ..storage.fingerprints import fingerprint
from ..storage.locations import cache_home
from ..storage.manifests import COUNTS_FILE, COUNTS_FOLDER
from ..storage.store import Store, unique_name
from .documents import SourceFigures

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
MAX_CACHE_BYTES = 4 << 30  # the counts of 400 MB of text take about 25 MB
_ABOUT = b"tokenmill"  # the key of our metadata


class CountsKey(NamedTuple):
    place: str
    key: str

    @classmethod
    def of(cls, place: object, contents: object) -> "CountsKey":
        return cls(fingerprint(place), fingerprint([place, contents]))

    @property
    def prefix(self) -> str:
        return f"counts-{self.place[:12]}-"

    @property
    def name(self) -> str:
        return f"{self.prefix}{self.key[:20]}.parquet"


def _digest(counted: WordCounts, figures: Any, key: CountsKey) -> str:
    digest = xxhash.xxh3_128(json.dumps([key.key, figures]).encode())
    for array in (counted.words.values, counted.words.offsets, counted.counts):
        digest.update(array.data)
    return digest.hexdigest()


def save_counts(folder: Store, key: CountsKey, counted: WordCounts, figures: SourceFigures) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(kind: Any, *arrays: np.ndarray) -> Any:
        return pa.Array.from_buffers(kind, len(counted.counts), [None, *map(pa.py_buffer, arrays)])

    plain = msgspec.to_builtins(figures)
    about = {"format_version": FORMAT_VERSION, "intake": plain, "digest": _digest(counted, plain, key)}
    words = column(pa.large_binary(), counted.words.offsets, counted.words.values)
    counts = column(pa.int64(), counted.counts)
    table = pa.Table.from_arrays([words, counts], ["word", "count"], metadata={_ABOUT: json.dumps(about)})
    try:
        stale = [name for name in folder.names() if name.lstrip(".").startswith(key.prefix) and name != key.name]
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # the words are as private as the corpus
        with folder.writing(key.name, partial_suffix=unique_name()) as file:  # other runs may share the folder
            pq.write_table(table, file, compression="lz4", use_dictionary=False, write_statistics=False)
        for name in stale:
            folder.remove(name)
        _evict(folder)
    except FileNotFoundError:  # one of those has just stored these counts, and cleared up
        return
    except OSError as error:
        logger.info("The word counts cannot be kept in %s (%s), so another run counts again.", folder, error.strerror)


def _evict(folder: Store) -> None:
    """Remove the counts that have gone unused for longest, until the rest fit `MAX_CACHE_BYTES`. The newest stay."""
    files = [
        (info.modified or 0, info.size, name) for name, info in folder.entries().items() if COUNTS_FILE.search(name)
    ]
    total = 0
    for _, size, name in sorted(files, reverse=True):
        if total and total + size > MAX_CACHE_BYTES:
            folder.remove(name)
        total += size


def adopt_counts(output_dir: Store) -> None:
    """Move into the cache the counts that an earlier release kept beside its tokenizer, which people publish."""
    old = output_dir / COUNTS_FOLDER
    cache = Store(cache_home()) / COUNTS_FOLDER
    for name in filter(COUNTS_FILE.fullmatch, old.names() if old != cache else ()):
        with old.open(name) as stored, cache.writing(name) as copy:
            shutil.copyfileobj(stored, copy)
        old.remove(name)
    if not old.is_remote:
        with contextlib.suppress(OSError):  # there is none, or it holds other files
            old.path.rmdir()


def load_counts(folder: Store, key: CountsKey) -> tuple[WordCounts, SourceFigures] | None:
    if not folder.is_file(key.name):
        return None
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with folder.open(key.name) as file:
            table = pq.ParquetFile(file).read(use_threads=False).combine_chunks()
        about = json.loads(table.schema.metadata[_ABOUT])
        counted = _copy_out(table)
        del table
        pa.default_memory_pool().release_unused()
        if about["digest"] == _digest(counted, about["intake"], key):
            with contextlib.suppress(OSError):
                os.utime(folder.path / key.name)
            return counted, msgspec.convert(about["intake"], SourceFigures)
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
        pass
    logger.info("%s is damaged, so its words are counted again.", folder / key.name)
    return None


def _copy_out(table: Any) -> WordCounts:
    if not len(table):
        return WordCounts(Ragged.from_bytes([]), np.empty(0, np.int64))
    _, offsets_buffer, text_buffer = table["word"].chunk(0).buffers()
    offsets = np.frombuffer(offsets_buffer, np.int64, len(table) + 1).copy()
    text = np.frombuffer(text_buffer, np.uint8, offsets[-1]).copy()
    counts = np.frombuffer(table["count"].chunk(0).buffers()[1], np.int64, len(table)).copy()
    return WordCounts(Ragged(text, offsets), counts)
