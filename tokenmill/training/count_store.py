"""Each source's word counts as a Parquet file, so that another tokenizer from the same text reads none of it.

The columns are `word` (binary) and `count` (int64). A file is named `counts-PLACE-KEY.parquet`: KEY covers
all that affects the counts, and PLACE all but the inputs' contents, so newer counts can replace stale ones.
"""

import json
import logging
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..kernels.count import WordCounts
from ..kernels.ragged import Ragged
from .documents import Intake, TrainingTally

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
_ABOUT = b"tokenmill"


class CountsKey(NamedTuple):
    place: str
    key: str

    @property
    def name(self) -> str:
        return f"counts-{self.place[:12]}-{self.key[:20]}.parquet"


def _digest(counted: WordCounts, intake: Any, key: CountsKey) -> str:
    digest = xxhash.xxh3_128(json.dumps([key.key, intake]).encode())
    for array in (counted.words.values, counted.words.offsets, counted.counts):
        digest.update(array.data)
    return digest.hexdigest()


def save_counts(folder: Path, key: CountsKey, counted: WordCounts, intake: Intake) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(kind: Any, *arrays: np.ndarray) -> Any:
        return pa.Array.from_buffers(kind, len(counted.counts), [None, *map(pa.py_buffer, arrays)])

    about = {
        "format_version": FORMAT_VERSION,
        "intake": asdict(intake),
        "digest": _digest(counted, asdict(intake), key),
    }
    columns = [
        column(pa.large_binary(), counted.words.offsets, counted.words.values),
        column(pa.int64(), counted.counts),
    ]
    table = pa.Table.from_arrays(columns, ["word", "count"], metadata={_ABOUT: json.dumps(about)})
    folder.mkdir(parents=True, exist_ok=True)
    stale = [path for pattern in ("", ".") for path in folder.glob(f"{pattern}counts-{key.place[:12]}-*")]
    partial = folder / f".{key.name}.{secrets.token_hex(4)}"  # other runs may share the folder
    try:
        with partial.open("wb") as file:
            pq.write_table(table, file, compression="lz4", use_dictionary=False, write_statistics=False)
        partial.replace(folder / key.name)
    except FileNotFoundError:  # one of those has just stored these counts, and cleared up
        return
    finally:
        partial.unlink(missing_ok=True)
    for path in stale:
        if path.name != key.name:
            path.unlink(missing_ok=True)


def load_counts(folder: Path, key: CountsKey) -> tuple[WordCounts, Intake] | None:
    path = folder / key.name
    if not path.is_file():
        return None
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read(use_threads=False).combine_chunks()
        about = json.loads(table.schema.metadata[_ABOUT])
        offsets, text, counts = np.zeros(1, np.int64), np.empty(0, np.uint8), np.empty(0, np.int64)
        if len(table):
            _, offsets_buffer, text_buffer = table["word"].chunk(0).buffers()
            offsets = np.frombuffer(offsets_buffer, np.int64, len(table) + 1).copy()
            text = np.frombuffer(text_buffer, np.uint8, offsets[-1]).copy()
            counts = np.frombuffer(table["count"].chunk(0).buffers()[1], np.int64, len(table)).copy()
        counted, intake = WordCounts(Ragged(text, offsets), counts), about["intake"]
        del table
        pa.default_memory_pool().release_unused()
        if about["digest"] == _digest(counted, intake, key):
            return counted, Intake(**intake | {"tally": TrainingTally(**intake["tally"])})
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
        pass
    logger.warning("%s is damaged, so its words are counted again.", path)
    return None
