"""A part is one chunk, encoded and spilled.

Parts serve where ids cannot go straight to the writer: a shuffle or a budget looks at documents twice, and a
worker in another process shares no memory with it. They know nothing of splits, budgets or shards, so a stopped
run's parts survive a change to any of those.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, NamedTuple

import msgspec

from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk
from ..executors.base import Advance, Executor
from ..progress import Progress
from ..storage.store import Store
from ..storage.work import WorkFile
from .encode import Encoder
from .spill import read_spilled, write_batches

MAX_GROWTH = 16  # so that a first chunk with little text is not taken for the rule


class Contents(msgspec.Struct):
    tallies: list[Tally]  # of each batch
    tokens: int
    is_whole: bool  # False if it stops short of the chunk's end
    edges: list[int] = []  # as `write_batches` returns them


class PartRequest(NamedTuple):
    chunk: Chunk
    file: WorkFile
    enough_tokens: float = math.inf  # the part may stop after the batch that brings it to this many


@dataclass(frozen=True)
class Part:
    request: PartRequest
    contents: Contents

    def batches(self, first: int = 0) -> Iterator[Batch]:
        chunk = self.request.chunk
        file = self.request.file
        batches = read_spilled(file.folder, file.name, self.contents.edges[first:])
        for batch, tally in zip(batches, self.contents.tallies[first:], strict=True):
            yield replace(batch, tally=tally, source=chunk.source, split=chunk.split)


def request_parts(chunks: Iterable[Chunk], folder: Store) -> Iterator[PartRequest]:
    """`chunks` are all those of one input, and `folder` is that input's."""
    return (PartRequest(chunk, WorkFile(folder, number)) for number, chunk in enumerate(chunks))


def make_parts(
    requests: Iterable[PartRequest], encoder: Encoder, executor: Executor, progress: Progress
) -> Generator[Part, None, None]:
    results = executor.map(functools.partial(_make_part, encoder), requests, progress)
    with contextlib.closing(results):
        for request, contents in results:
            progress.correct(expected=request.chunk.size, found=sum(tally.bytes for tally in contents.tallies))
            yield Part(request, contents)


def _make_part(encoder: Encoder, request: PartRequest, advance: Advance) -> Contents:
    stored = request.file.load(Contents)
    if stored and (stored.is_whole or stored.tokens >= request.enough_tokens):
        advance(sum(tally.bytes for tally in stored.tallies))
        return stored
    contents = Contents(tallies=[], tokens=0, is_whole=True)

    def batches() -> Iterator[Batch]:
        for numbered in enumerate(request.chunk.read()):
            batch = encoder.encode(request.chunk, numbered, advance)
            contents.tallies.append(batch.tally)
            contents.tokens += int(batch["tokens"].sum())
            yield batch
            if contents.tokens >= request.enough_tokens:
                contents.is_whole = False
                return

    def write(file: IO[bytes]) -> Contents:
        contents.edges = write_batches(file, batches())
        return contents

    return request.file.store(write)


class LazyParts:
    """One input's parts, made only as far as someone has read."""

    def __init__(
        self, chunks: Iterable[Chunk], folder: Store, encoder: Encoder, executor: Executor, progress: Progress
    ) -> None:
        self.made: list[Part] = []
        self._requests = functools.partial(request_parts, chunks, folder)
        self._make = functools.partial(make_parts, encoder=encoder, executor=executor, progress=progress)

    def batches(self, expected_tokens: float) -> Generator[Batch, None, None]:
        """From the input's start. The reader expects to stop after about `expected_tokens`, but may go on."""
        for number in range(len(self.made)):
            yield from self._whole_chunk(number)
        requests = itertools.islice(self._requests(), len(self.made), None)
        limited = (request._replace(enough_tokens=1.25 * expected_tokens) for request in requests)
        for first in limited:
            some = itertools.chain([first], itertools.islice(limited, self._chunks_ahead(expected_tokens)))
            with contextlib.closing(self._make(some)) as parts:
                for part in parts:
                    self.made.append(part)
                    yield from self._whole_chunk(len(self.made) - 1)

    def _chunks_ahead(self, expected_tokens: float) -> int | None:
        """How many more to start beside the next one, so that little is read that the reader will not want."""
        if expected_tokens == math.inf:
            return None
        tokens = sum(part.contents.tokens for part in self.made)
        if not 0 < tokens < expected_tokens:
            return len(self.made) // 8
        return int(min((expected_tokens - tokens) / tokens, MAX_GROWTH) * len(self.made))

    def _whole_chunk(self, number: int) -> Iterator[Batch]:
        """A part that stopped too soon is made again, twice as long."""
        part = self.made[number]
        yield from part.batches()
        while not part.contents.is_whole:
            seen = len(part.contents.tallies)
            (part,) = self._make([part.request._replace(enough_tokens=2 * part.contents.tokens + 1)])
            self.made[number] = part
            yield from part.batches(first=seen)
