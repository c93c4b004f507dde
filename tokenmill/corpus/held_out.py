"""Keep held-out data that is named outright out of training, wherever else in the corpus its documents stand."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..executors.base import Advance, Executor
from ..kernels.ragged import Array
from .batch import Batch
from .chunks import Chunk
from .inputs import SourcePlan
from .split import hash_documents


def without_held_out(plans: list[SourcePlan], executor: Executor) -> list[SourcePlan]:
    """Return the same plans, whose training inputs leave out every document of any source's held-out input."""
    chunks = [chunk for plan in plans for chunk in plan.validation.chunks]
    known = [hashes for _, each in executor.map(_hash_chunk, chunks) for hashes in each if len(hashes)]
    if not known:
        return plans
    step = functools.partial(_without_hashes, np.unique(np.concatenate(known)))
    identities = [[plan.source.reading, plan.validation.identity] for plan in plans if plan.has_named_val]
    return [replace(plan, train=plan.train.with_step(step, identities)) for plan in plans]


def _hash_chunk(chunk: Chunk, advance: Advance) -> list[Array]:
    return [hash_documents(batch["text"], 0) for batch in chunk.read()]


def _without_hashes(known: Array, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Leave out the documents whose hashes are among the `known` held-out ones, which are sorted and not empty."""
    for batch in batches:
        hashes = hash_documents(batch["text"], 0)
        yield batch.drop(known[known.searchsorted(hashes) % len(known)] == hashes, "also_held_out")
