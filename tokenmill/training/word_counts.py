"""Count each source's words once, and store them as Parquet, so that the next tokenizer reads none of the text.

The columns are `word` (binary) and `count` (int64). A file is named `counts-PLACE-KEY.parquet`: KEY covers
all that affects the counts, and PLACE all but the inputs' contents, so newer counts can replace stale ones.
"""

import contextlib
import json
import logging
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import xxhash

from ..corpus.inputs import SourcePlan
from ..executors.base import Executor
from ..kernels.count import WordCounts
from ..kernels.ragged import Ragged
from ..storage.fingerprints import fingerprint
from ..storage.job import Job
from ..storage.locations import cache_home, local_path
from ..storage.manifests import COUNTS_FILE, COUNTS_FOLDER
from ..storage.store import Store, unique_name
from ..storage.work import open_work
from ..tokenizer.steps import PreTokenizer
from .counting import count_words
from .documents import SourceFigures
from .sampling import sample
from .spec import TrainSpec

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


Counted = tuple[WordCounts, SourceFigures]


class CorpusCounts:
    """Use it as a context manager: new counts are stored in the background, while merging keeps one core busy."""

    def __init__(self, plans: list[SourcePlan], spec: TrainSpec, executor: Executor, output: Job) -> None:
        self._plans = plans
        self._spec = spec
        self._executor = executor
        self._output = output
        self._writer = ThreadPoolExecutor(1)
        self._saving: list[Future[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._writer.shutdown()
        if kind is None:
            for saving in self._saving:
                saving.result()

    def get(self, name: str, pre_tokenizer: PreTokenizer, budget: int | None) -> list[Counted]:
        """Return the words of each source, or of its share of a sample of `budget` bytes.

        `name` names the work folder.
        """
        keys = {plan.source.name: self._key(plan, pre_tokenizer, budget) for plan in self._plans}
        stored = {plan.source.name: self._load(plan, pre_tokenizer, budget) for plan in self._plans}
        found = {source: counted for source, counted in stored.items() if counted}
        if found:
            logger.info("Reusing the stored word counts of %s.", ", ".join(found))
        if len(found) < len(keys):
            missing = {source: key for source, key in keys.items() if source not in found}
            found |= self._count(name, missing, pre_tokenizer, budget)
        return [found[source] for source in keys]

    def _load(self, plan: SourcePlan, pre_tokenizer: PreTokenizer, budget: int | None) -> Counted | None:
        if not plan.train.is_repeatable:
            return None
        return load_counts(self._folder(plan), self._key(plan, pre_tokenizer, budget))

    def _count(
        self, name: str, keys: dict[str, CountsKey], pre_tokenizer: PreTokenizer, budget: int | None
    ) -> dict[str, Counted]:
        scratch = self._output.scratch
        wanted = [plan for plan in self._plans if budget or plan.source.name in keys]  # shares depend on all sources
        samples = [each for each in sample(wanted, self._spec, budget, scratch, self._executor) if each.name in keys]
        work_keys = [[keys[each.name], each.name, [item.chunk.size for item in each.chunks]] for each in samples]
        folders = open_work(self._output.work / name, work_keys)
        counted = count_words(samples, folders, pre_tokenizer, self._executor)
        for each, (words, figures) in zip(samples, counted, strict=True):
            if each.plan.train.is_repeatable:
                folder = self._folder(each.plan)
                self._saving.append(self._writer.submit(save_counts, folder, keys[each.name], words, figures))
        return {each.name: result for each, result in zip(samples, counted, strict=True)}

    def _folder(self, plan: SourcePlan) -> Store:
        cache = plan.source.cache_dir
        return Store(local_path(cache, "--cache_dir") if cache else cache_home()) / COUNTS_FOLDER

    def _key(self, plan: SourcePlan, pre_tokenizer: PreTokenizer, budget: int | None) -> CountsKey:
        """A sample's share of the budget depends on every source; a whole source's counts on itself alone."""
        involved = self._plans if budget else [plan]
        place: list[object] = [pre_tokenizer]
        for each in involved:
            place.append([[stamp.path for stamp in each.train.key_stamps], each.train.remote, self._spec.text_of(each)])
        if budget:
            shares = [[each.source.name, each.source.weight, each.train.is_stream] for each in involved]
            place.append([budget, self._spec.sample_seed, plan.source.name, shares])
        return CountsKey.of(place, [each.train.identity for each in involved])
