"""Plan a run: find each source's inputs, cut them into chunks, and keep copies of held-out data out of training."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import TokenmillError
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array, Ragged
from ..storage.locations import Location
from ..storage.manifests import SPLITS
from ..storage.store import Store
from .batch import Batch
from .chunks import Chunk
from .discovery import find_files
from .file_inputs import plan_files
from .hashing import hash_documents
from .inputs import Input, LazyChunks, SourcePlan, map_chunks, patterns_of
from .python_data import plan_python_data
from .readers import READERS, RECORD_ARGUMENTS
from .source import DatasetSplit, PythonData, Reading, Source

logger = logging.getLogger(__name__)
# Enough chunks to keep many workers busy to the end, each large enough that its work files cost little.
CHUNKS_PER_INPUT = 64
MIN_CHUNK_BYTES = 1 << 18
MAX_CHUNK_BYTES = 1 << 25
DOWNLOADED_CHUNK_BYTES = 1 << 23  # a reader that stops early has then fetched little that it does not use
MAX_SMALL_CHUNKS = 1 << 16  # bounds the plan where a small sample is drawn from a huge input
Compared = Callable[[Reading, Ragged], Ragged]  # gives the texts by which documents count as the same


def plan_corpus(
    sources: Sequence[Source],
    output_dir: Location,
    *,
    show_progress: bool,
    max_chunk_bytes: int = MAX_CHUNK_BYTES,
    scratch: Store | None = None,
) -> list[SourcePlan]:
    """Find each source's inputs and cut them into chunks. What tokenmill wrote in `output_dir` is never input.

    An iterable is spooled under `scratch`, which all workers must see, and which the caller deletes. The default is a
    temporary folder that lasts as long as the plan.
    """
    named = [find_files(patterns_of(source.validation), "validation_file", output_dir) for source in sources]
    held_out = {path for files in named for path in files}
    chunk_bytes = functools.partial(_chunk_bytes, max_chunk_bytes)
    plans = []
    for source, val_files in zip(sources, named, strict=True):
        train_files = find_files(patterns_of(source.train), "train_file", output_dir, held_out)
        inputs = plan_files(source, train_files, val_files, chunk_bytes)
        for split, location in zip(SPLITS, (source.train, source.validation), strict=True):
            if isinstance(location, DatasetSplit):
                from .hub_plan import plan_dataset  # `datasets` is slow to import

                flag = "validation_split" if split == "val" else "dataset_split"
                inputs[split] = plan_dataset(location, source.reading, chunk_bytes, flag, show_progress=show_progress)
            elif isinstance(location, PythonData):
                inputs[split] = plan_python_data(location.data, source.reading, chunk_bytes, scratch)
        plans.append(SourcePlan(source, *(_labelled(inputs[split], source, split) for split in SPLITS)))
    _refuse_idle_arguments(plans)
    return plans


def _chunk_bytes(most: int, total: int, needs_download: bool = False) -> int:
    """Return the size of a chunk, for an input of `total` bytes."""
    wanted = min(max(total // CHUNKS_PER_INPUT, MIN_CHUNK_BYTES), DOWNLOADED_CHUNK_BYTES if needs_download else most)
    return min(max(wanted, total // MAX_SMALL_CHUNKS), MAX_CHUNK_BYTES)


def _labelled(data: Input, source: Source, split: str) -> Input:
    """Tell each chunk its source and split. `max_documents` cuts the training data, and never what is held out."""
    data.chunks = map_chunks(lambda chunk: replace(chunk, source=source.name, split=split), data.chunks)
    only = data.only
    data.only = lambda names: _labelled(only(names), source, split)
    if source.reading.max_documents and split == "train" and data.is_repeatable:
        found = _first_documents(list(data.chunks), source.reading.max_documents)
        listed = functools.cache(lambda: list(found))  # only once they are needed, since that reads text
        data.chunks = LazyChunks(lambda: iter(listed()))
    return data


def _first_documents(chunks: list[Chunk], wanted: int) -> Iterator[Chunk]:
    """Read ahead to where `max_documents` ends, so that the chunks before that can run side by side."""
    for chunk in chunks:
        limited = replace(chunk, max_documents=wanted, size_is_of_text=False)
        yield limited
        if chunk is not chunks[-1]:
            wanted -= sum(map(len, limited.read()))
        if not wanted:
            return


def _refuse_idle_arguments(plans: list[SourcePlan]) -> None:
    """A reading argument that does nothing means that the files are not what the user takes them for.

    What several sources inherit need only act on one.
    """
    kinds_by_value: defaultdict[tuple[str, Any], set[str]] = defaultdict(set)
    names = dict.fromkeys(
        [*RECORD_ARGUMENTS, *(name for each in READERS.values() for name in each.arguments), "text_encoding"]
    )
    for plan in plans:
        reading = plan.source.reading
        kinds = READERS.keys() & {*plan.train.file_kinds, *plan.validation.file_kinds}
        if isinstance(plan.source.train, DatasetSplit | PythonData):
            kinds.add("a dataset")
        for name in names:
            value = getattr(reading, name)
            repeats_a_field = name == "text_column" and (reading.text_template or reading.is_conversations)
            if value not in (getattr(Reading(), name), "line") and not repeats_a_field:
                kinds_by_value[name, value] |= kinds
    for (name, _), kinds in kinds_by_value.items():
        users = [
            kind
            for kind, each in READERS.items()
            if name in each.arguments or (name == "text_encoding" and not each.is_binary)
        ]
        if kinds and kinds.isdisjoint(users + ["a dataset"] * (name in RECORD_ARGUMENTS)):
            raise TokenmillError(
                f"--{name} would do nothing: it applies to {', '.join(users)} files, and these are read as "
                f"{', '.join(sorted(kinds))}. Leave it out, or pass --file_type."
            )


def without_held_out(plans: list[SourcePlan], executor: Executor, compared: Compared | None = None) -> list[SourcePlan]:
    """Return the same plans, whose training inputs leave out every document of any source's held-out input."""
    chunks = [chunk for plan in plans for chunk in plan.validation.chunks]
    known = [
        hashes
        for _, each in executor.map(functools.partial(_hash_chunk, compared), chunks)
        for hashes in each
        if len(hashes)
    ]
    if not known:
        return plans
    step = functools.partial(_without_hashes, np.unique(np.concatenate(known)), compared)
    identities = [[plan.source.reading, plan.validation.identity] for plan in plans if plan.has_named_val]
    return [
        replace(plan, train=plan.train.with_step(functools.partial(step, plan.source.reading), identities))
        for plan in plans
    ]


def _hashes(compared: Compared | None, reading: Reading, batch: Batch) -> Array:
    return hash_documents(compared(reading, batch["text"]) if compared else batch["text"], 0)


def _hash_chunk(compared: Compared | None, chunk: Chunk, advance: Advance) -> list[Array]:
    return [_hashes(compared, chunk.reading, batch) for batch in chunk.read()]


def _without_hashes(
    known: Array, compared: Compared | None, reading: Reading, batches: Iterator[Batch]
) -> Iterator[Batch]:
    """Leave out the documents whose hashes are among the `known` held-out ones, which are sorted and not empty."""
    for batch in batches:
        hashes = _hashes(compared, reading, batch)
        yield batch.drop(known[known.searchsorted(hashes) % len(known)] == hashes, "also_held_out")
