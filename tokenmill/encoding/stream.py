"""Give the corpus as a stream of encoded batches, for encoding and for validation.

Ids go from a worker thread straight to whoever takes them, which saves writing and reading them once more. Where that
cannot work, each chunk is encoded into a *part* on disk: a budget or an epoch looks at documents twice, and a worker in
another process shares no memory. Parts know nothing of splits, budgets or shards, so they survive a change to those.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import IO, Any, NamedTuple

import msgspec

from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk, LineCounter, spread_chunks
from ..corpus.inputs import Input, SourcePlan
from ..corpus.plan import without_held_out
from ..executors.base import Advance, Executor
from ..progress import Progress
from ..storage.manifests import SPLITS, Selection, TokenManifest
from ..storage.network import prefetch_first
from ..storage.store import Store
from ..storage.work import WorkFile, count_finished, open_work
from .duplicates import compared_texts, deduplicate
from .encoder import Encoder, Numbered
from .overlaps import with_overlaps
from .packing import pack
from .select import Batches, Selector, first_documents
from .shuffle import shuffle
from .spill import load, read_spilled, write_batches

CHUNK_BYTES = 1 << 23  # a few chunks' ids wait in memory for each worker
MAX_HELD_BYTES = 2 * CHUNK_BYTES  # of text in one chunk, which only one that cannot be cut has more of
TYPICAL_EXPANSION = 4  # bytes of text in a compressed byte
MAX_GROWTH = 16  # of the parts that are begun at once, so that a first chunk with little text is not taken for the rule


class Contents(msgspec.Struct):
    """What a part's file holds."""

    tallies: list[Tally]  # of each batch
    tokens: int
    is_whole: bool  # False if it stops short of the chunk's end
    edges: list[int] = []  # as `write_batches` returns them


class Part(NamedTuple):
    """This is one chunk, and the work file for its ids."""

    chunk: Chunk
    file: WorkFile
    enough_tokens: float = math.inf  # the part may stop after the batch that brings it to this many


class EncodedCorpus:
    """This encodes the sources' chunks on the workers, no further than their batches are asked for."""

    def __init__(
        self,
        plans: list[SourcePlan],
        encoder: Encoder,
        executor: Executor,
        work: Store,
        progress: Progress,
        *,
        needs_parts: bool,
    ) -> None:
        self.plans = {plan.source.name: plan for plan in plans}
        self.executor = executor
        self._encoder = encoder
        self._work = work
        self._progress = progress
        self._inputs = {
            (plan.source.name, split): data
            for plan in plans
            for split, data in zip(SPLITS, (plan.train, plan.validation), strict=True)
        }
        self.keys = [
            [encoder.key, *name, self.plans[name[0]].source.reading, data.identity, _sizes(data)]
            for name, data in self._inputs.items()
        ]
        self._folders = dict(zip(self._inputs, open_work(work, self.keys), strict=True))
        self._made: dict[tuple[str, str], dict[int, tuple[Part, Contents]]] = {name: {} for name in self._inputs}
        # Several chunks that are too large for memory go faster with a worker each than one after another.
        large = sum(size > MAX_HELD_BYTES for data in self._inputs.values() for size in _sizes(data))
        self._has_parts = (
            needs_parts or not executor.shares_memory or count_finished(work) > 0 or (large > 1 < executor.workers)
        )
        self._sampled = functools.cache(
            lambda source, count, seed: spread_chunks(list(self.plans[source].train.chunks), count, seed)
        )
        self._written_chunks = 0
        self._after_chunk: Callable[[], None] = lambda: None
        self._lines = LineCounter()

    def resume(self, chunks: int, lines: LineCounter, after_chunk: Callable[[], None]) -> None:
        """Skip that many chunks. Call `after_chunk` whenever all that a chunk gave has been taken from memory."""
        self._written_chunks = chunks
        self._lines = lines
        self._after_chunk = after_chunk

    def encode_ahead(self, selectors: Mapping[str, Selector]) -> None:
        """Make the parts of the sources that have no quota, so that the tokenizer's caches can go before a shuffle."""
        for (source, split), data in self._inputs.items():
            selection = selectors[source].selection
            if selection.train_quota is None and selection.val_quota is None:
                collections.deque(self._parts((source, split), enumerate(data.chunks), math.inf), maxlen=0)
        self._encoder.tokenizer.drop_caches()

    def select_all(self, selectors: Mapping[str, Selector], number_files: Callable[[Batch], Batch]) -> Batches:
        """Yield what each source's selector chooses, one source after another."""
        for source, selector in selectors.items():
            yield from self.select(source, selector, number_files)

    def select(
        self, source: str, selector: Selector, number_files: Callable[[Batch], Batch] = lambda batch: batch
    ) -> Iterator[Batch]:
        """Yield the batches that the selector chooses from a source."""
        selection = selector.selection

        def read(split: str) -> Batches:
            expected = math.inf
            if split == "train" and selection.train_quota is not None and not selection.reads_whole:
                fraction = selector.val_fraction * (selection.held_out_by != "name")
                expected = max(
                    selection.train_quota / (1 - fraction), (selection.val_quota or 0) / (fraction or math.inf)
                )
            with contextlib.closing(self.read(source, split, expected, selection, selector.seed)) as batches:
                yield from map(number_files, batches)

        return selector.select(read)

    def read(
        self, source: str, split: str, expected_tokens: float, selection: Selection | None = None, seed: int = 0
    ) -> Batches:
        """Yield an input's batches from its start, for a reader that expects to stop after `expected_tokens`."""
        name = (source, split)
        chunks: Iterator[tuple[int, Chunk]] = enumerate(self._inputs[name].chunks)
        self._written_chunks -= sum(1 for _ in itertools.islice(chunks, self._written_chunks))
        if not self._has_parts:
            yield from self._in_memory(chunk for _, chunk in chunks)
            return
        most = math.inf
        sampled: dict[int, Chunk] = {}
        if selection and selection.sampled_chunks and split == "train":
            sampled = self._sampled(source, selection.sampled_chunks, seed)
            chunks = iter(sampled.items())
            most = selection.sampled_chunk_tokens or math.inf

        def opened(made: tuple[Part, Contents]) -> tuple[Part, Contents, Iterator[Batch]]:
            return *made, prefetch_first(_read_part(*made))

        with contextlib.closing(self._parts(name, chunks, expected_tokens, most)) as parts:
            each: Any = self._work.overlapped if expected_tokens == math.inf else map
            for part, contents, batches in each(opened, parts):
                self._lines.start(sampled.get(part.file.number, part.chunk))
                whole = self._whole_chunk(name, part, contents, batches)
                yield from map(self._lines.apply, whole if most == math.inf else first_documents(whole, most))

    def _parts(
        self, name: tuple[str, str], chunks: Iterator[tuple[int, Chunk]], expected_tokens: float, most: float = math.inf
    ) -> Generator[tuple[Part, Contents], None, None]:
        """Yield each chunk's part. So many are begun at once that little is read that the reader will not want."""
        made = self._made[name]
        enough = min(1.25 * expected_tokens, most)
        parts = (Part(chunk, WorkFile(self._folders[name], number), enough) for number, chunk in chunks)
        count = 0
        tokens = 0
        for first in parts:
            if first.file.number in made:
                results: Generator[tuple[Part, Contents], None, None] = (made[number] for number in [first.file.number])
            else:
                ahead = (
                    min((expected_tokens - tokens) / tokens, MAX_GROWTH) * count
                    if 0 < tokens < expected_tokens
                    else count // 8
                )
                results = self._make(
                    name,
                    itertools.chain(
                        [first], itertools.islice(parts, None if expected_tokens == math.inf else int(ahead))
                    ),
                )
            with contextlib.closing(results):
                for part, contents in results:
                    count += 1
                    tokens += contents.tokens
                    yield part, contents

    def _make(self, name: tuple[str, str], parts: Iterable[Part]) -> Generator[tuple[Part, Contents], None, None]:
        with contextlib.closing(
            self.executor.map(functools.partial(_make_part, self._encoder), parts, self._progress)
        ) as results:
            for part, contents in results:
                self._progress.correct(expected=part.chunk.size, found=sum(tally.bytes for tally in contents.tallies))
                self._made[name][part.file.number] = part, contents
                yield part, contents

    def _whole_chunk(self, name: tuple[str, str], part: Part, contents: Contents, batches: Iterator[Batch]) -> Batches:
        """A part that stopped too soon is made again, twice as long."""
        yield from batches
        while not contents.is_whole:
            seen = len(contents.tallies)
            ((part, contents),) = self._make(name, [part._replace(enough_tokens=2 * contents.tokens + 1)])
            yield from _read_part(part, contents, first=seen)

    def _in_memory(self, chunks: Iterable[Chunk]) -> Batches:
        """Yield the chunks' batches from workers that are threads."""
        task = functools.partial(_start_chunk, self._encoder)
        with contextlib.closing(
            self.executor.map(task, (chunk.prefetched() for chunk in chunks), self._progress, lead=2)
        ) as started:
            for chunk, (batches, unread) in started:
                self._progress.correct(expected=chunk.size, found=sum(batch.tally.bytes for batch in batches))
                self._lines.start(chunk)
                yield from map(self._lines.apply, batches)
                # What is left of a large archive is read by this thread, and encoded by all the others.
                with contextlib.closing(
                    self.executor.map(functools.partial(self._encoder.encode, chunk), unread, self._progress)
                ) as rest:
                    yield from (self._lines.apply(batch) for _, batch in rest)
                self._after_chunk()


def without_unwanted(
    plans: list[SourcePlan],
    encoder: Encoder,
    scratch: Store,
    executor: Executor,
    seen: Store,
    *,
    is_appended: bool = False,
) -> list[SourcePlan]:
    """Add the steps that leave out duplicates and copies of held-out documents, and that mark overlaps.

    `scratch` has the evaluation data's words. An installment that `is_appended` brings no held-out input again.
    """
    spec = encoder.spec
    compared = functools.partial(compared_texts, encoder.chat)
    if spec.deduplicate:
        plans = deduplicate(plans, scratch, executor, seen, compared)
    else:
        plans = without_held_out(plans, executor, compared)
    if spec.decontaminate_words:
        plans = with_overlaps(plans, scratch, spec.decontaminate_words)
    return [replace(plan, validation=replace(plan.validation, chunks=())) if is_appended else plan for plan in plans]


def corpus_bytes(plans: list[SourcePlan]) -> int | None:
    """Return the amount of text for a progress bar, where that can be told."""
    inputs = [data for plan in plans for data in (plan.train, plan.validation)]
    is_known = all(data.is_repeatable and all(chunk.size_is_of_text for chunk in data.chunks) for data in inputs)
    return sum(data.size for data in inputs) if is_known else None


def _sizes(data: Input) -> list[int]:
    """Estimate the text in each chunk. An iterable's chunks come into being as they are read, and may never end."""
    chunks = data.chunks if data.is_repeatable else ()
    return [chunk.size if chunk.size_is_of_text else TYPICAL_EXPANSION * chunk.size for chunk in chunks]


def _start_chunk(encoder: Encoder, chunk: Chunk, advance: Advance) -> tuple[list[Batch], Iterator[Numbered]]:
    """Encode as much of a chunk as may wait in memory. Return those batches, and the rest unread."""
    unread = enumerate(chunk.read())
    batches = []
    held_bytes = 0
    for numbered in unread:
        batches.append(encoder.encode(chunk, numbered, advance))
        held_bytes += batches[-1].tally.bytes
        if held_bytes > MAX_HELD_BYTES:
            break
    return batches, unread


def _make_part(encoder: Encoder, part: Part, advance: Advance) -> Contents:
    stored = part.file.load(Contents)
    if stored and (stored.is_whole or stored.tokens >= part.enough_tokens):
        advance(sum(tally.bytes for tally in stored.tallies))
        return stored
    contents = Contents(tallies=[], tokens=0, is_whole=True)

    def batches() -> Iterator[Batch]:
        for numbered in enumerate(part.chunk.read()):
            batch = encoder.encode(part.chunk, numbered, advance)
            contents.tallies.append(batch.tally)
            contents.tokens += int(batch["tokens"].sum())
            yield batch
            if contents.tokens >= part.enough_tokens:
                contents.is_whole = False
                return

    def write(file: IO[bytes]) -> Contents:
        contents.edges = write_batches(file, batches())
        return contents

    return part.file.store(write)


def _read_part(part: Part, contents: Contents, first: int = 0) -> Iterator[Batch]:
    batches = read_spilled(part.file.folder, part.file.name, contents.edges[first:])
    for batch, tally in zip(batches, contents.tallies[first:], strict=True):
        yield replace(batch, tally=tally, source=part.chunk.source, split=part.chunk.split)


def arrange(batches: Iterator[Batch], spec: TokenManifest, scratch: Store, executor: Executor) -> Iterator[Batch]:
    """Put the chosen documents in the order that they have in the token files."""
    if spec.shuffle_seed is not None:
        batches = shuffle(batches, spec.shuffle_seed, scratch, executor)
    return pack(scratch.overlapped(load, batches), spec.packing.length) if spec.packing else batches
