"""Keep held-out data that is named outright out of training, wherever else in the corpus its documents stand."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..executors.base import Advance, Executor
from ..kernels.ragged import Array, Ragged
from .batch import Batch
from .chunks import Chunk
from .hashing import hash_documents
from .inputs import SourcePlan
from .source import Reading

Compared = Callable[[Reading, Ragged], Ragged]  # gives the texts by which documents count as the same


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
