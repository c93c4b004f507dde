"""Fetch a sample's worth of a source that is too costly to read whole: from its chunks in a seeded order, once."""

import contextlib
import functools
import math
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk
from ..corpus.hashing import seeded_order
from ..corpus.python_data import SpooledChunk
from ..corpus.source import Reading
from ..executors.base import Advance, Executor
from ..progress import Progress
from ..storage.store import Store
from .documents import read_candidates
from .spec import TrainingText

MIN_PLACES = 4  # that even a small sample comes from
MAX_PLACE_BYTES = 12 << 20  # more than a usual chunk has, so what this cuts short is a compressed file


class Excerpt(NamedTuple):
    """Candidates in scratch files. None of them is held out."""

    chunks: list[Chunk]
    bytes: int
    left_out: Tally  # what was read beside them
    is_whole: bool  # nothing was left unread


def take_excerpt(
    chunks: list[Chunk],
    text: TrainingText,
    *,
    wanted_bytes: int,
    seed: int,
    scratch: Store,
    executor: Executor,
    progress: Progress,
) -> Excerpt:
    """At least `wanted_bytes` of text, if there is so much."""
    order = [int(number) for number in seeded_order(seed, len(chunks))]
    place_bytes = max(min(wanted_bytes // MIN_PLACES, MAX_PLACE_BYTES), 2 * wanted_bytes // max(len(chunks), 1), 1)
    taken: dict[int, Excerpt] = {}
    total = 0
    while total < wanted_bytes:
        waiting = [number for number in order if number not in taken]
        if not waiting:
            if all(each.is_whole for each in taken.values()):
                break
            taken = {number: each for number, each in taken.items() if each.is_whole}
            total = sum(each.bytes for each in taken.values())
            place_bytes *= 4
            continue
        expected_bytes = total / len(taken) if total else min(place_bytes, chunks[waiting[0]].size)
        some = waiting[: math.ceil((wanted_bytes - total) / max(expected_bytes, 1))]
        task = functools.partial(_spool_start, text, place_bytes, scratch)
        with contextlib.closing(executor.map(task, [chunks[number] for number in some], progress, lead=1)) as results:
            for number, (_, excerpt) in zip(some, results, strict=True):
                taken[number] = excerpt
                total += excerpt.bytes
                if total >= wanted_bytes:
                    break
    excerpts = [excerpt for _, excerpt in sorted(taken.items())]
    return Excerpt(
        chunks=[chunk for each in excerpts for chunk in each.chunks],
        bytes=total,
        left_out=Tally.total(each.left_out for each in excerpts),
        is_whole=len(taken) == len(chunks) and all(each.is_whole for each in excerpts),
    )


def _spool_start(text: TrainingText, enough_bytes: int, scratch: Store, chunk: Chunk, advance: Advance) -> Excerpt:
    """Spool a chunk's candidates, up to the one that brings them to `enough_bytes`."""
    chunks: list[Chunk] = []
    size = 0
    tally = Tally()
    for batch in read_candidates(chunk, text, advance):
        sizes = size + np.cumsum(batch["bytes"])
        kept = batch.slice(0, min(int(sizes.searchsorted(enough_bytes)) + 1, len(batch)))
        size += int(kept["bytes"].sum())
        tally += msgspec.structs.replace(batch.tally, documents=batch.tally.documents - len(batch), bytes=0)
        texts = Batch({"text": kept["text"]}, Tally(documents=len(kept), bytes=len(kept["text"].values)))
        chunks.append(replace(SpooledChunk.of([texts], Reading(), scratch), source=chunk.source))
        if size >= enough_bytes:
            break
    return Excerpt(chunks, size, tally, is_whole=size < enough_bytes)
