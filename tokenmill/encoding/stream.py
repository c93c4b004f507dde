"""The whole corpus as a stream of encoded batches. This is where it is decided whether they pass through the disk."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator

from ..corpus.batch import Batch
from ..corpus.chunks import Chunk, LineCounter
from ..corpus.inputs import Input, SourcePlan
from ..executors.base import Executor
from ..storage.spec import fingerprint
from ..storage.store import Store
from ..storage.threads import prefetch_first
from ..storage.work import count_finished, open_work
from .budgets import SourceShare, share_budget
from .encode import MAX_HELD_BYTES, Encoder, encode_in_memory
from .epochs import repeat
from .parts import LazyParts, Part, make_parts, request_parts
from .select import Selection
from .spec import Budget, EncodeSpec

LineCounters = dict[str, LineCounter]  # one for each input
TYPICAL_EXPANSION = 4  # bytes of text in a compressed byte


class EncodedCorpus:
    def __init__(
        self, plans: list[SourcePlan], spec: EncodeSpec, encoder: Encoder, executor: Executor, work: Store
    ) -> None:
        self._plans = plans
        self._work = work
        self._spec = spec
        self._encoder = encoder
        self._executor = executor
        self._inputs = [side for plan in plans for side in (plan.train, plan.validation)]
        keys = [[spec.encoding, _key_of(plan, split)] for plan in plans for split in ("train", "validation")]
        self._work_folders = open_work(work, keys)
        self._budgeted_parts: list[Part] | None = None
        self.key = fingerprint([spec, keys])
        looks_twice = spec.budget is not None or spec.shuffle_seed is not None or bool(spec.epochs)
        holds_back = spec.encoding.packing is not None  # documents wait for their row, so no checkpoint can cover them
        has_parts = count_finished(work) > 0
        needs_parts = looks_twice or holds_back or has_parts or not executor.shares_memory
        self.is_spilled = needs_parts or has_large_archives(self._inputs, executor)

        self.selections = self._choose_documents()

    def _choose_documents(self) -> dict[str, Selection]:
        """Each source's selection. Under a budget, finding it encodes all that will be written."""
        whole = {}
        for plan in self._plans:
            fraction = None if plan.has_named_val else self._spec.val_fraction or 0.0
            whole[plan.source.name] = Selection(fraction, epochs=self._spec.epochs.get(plan.source.name, 1))
        return self._share(self._spec.budget, whole) if self._spec.budget else whole

    def named_val_chunks(self) -> Iterable[Chunk]:
        """The chunks of held-out data named outright that will be used."""
        if self._budgeted_parts is None:
            return (chunk for plan in self._plans for chunk in plan.validation.chunks)
        return [part.request.chunk for part in self._budgeted_parts if part.request.chunk.split == "val"]

    def batches(
        self, *, skipped_chunks: int, lines: LineCounters, after_chunk: Callable[[], None]
    ) -> Generator[Batch, None, None]:
        """In the corpus's order. Where they are not spilled, `after_chunk` is the moment for a checkpoint."""
        if self.is_spilled:
            yield from self._batches_of(self._parts(skipped_chunks), lines)
            return
        chunks = itertools.islice(self._chunks(), skipped_chunks, None)
        with self._executor.progress("Encoding", self._text_bytes(skipped_chunks)) as progress:
            yield from encode_in_memory(
                chunks,
                self._encoder,
                self._executor,
                progress,
                after_chunk=after_chunk,
                lines=lines.setdefault("", LineCounter()),
            )

    def _batches_of(self, parts: Iterable[Part], lines: LineCounters) -> Iterator[Batch]:
        if self._spec.shuffle_seed is not None:
            parts = list(parts)  # so that sorting has the memory of the tokenizer's caches
        by_input = itertools.groupby(parts, lambda part: (part.request.chunk.source, part.request.chunk.split == "val"))
        for (source, is_validation), own in by_input:
            selection = self.selections[source]
            if is_validation or selection.epochs == 1:
                yield from self._read_parts(own, lines)
            else:
                yield from repeat(functools.partial(self._read_parts, list(own)), selection)

    def _read_parts(self, parts: Iterable[Part], lines: LineCounters | None = None) -> Generator[Batch, None, None]:
        counter = LineCounter() if lines is None else lines.setdefault("", LineCounter())
        for part, batches in self._work.overlapped(lambda part: (part, prefetch_first(part.batches())), parts):
            counter.start(part.request.chunk)
            yield from map(counter.apply, batches)

    def _parts(self, skipped_chunks: int) -> Iterator[Part]:
        if self._budgeted_parts is None:
            by_input = map(request_parts, (each.chunks for each in self._inputs), self._work_folders)
            requests = itertools.islice(itertools.chain.from_iterable(by_input), skipped_chunks, None)
            with self._executor.progress("Encoding", self._text_bytes(skipped_chunks)) as progress:
                yield from make_parts(requests, self._encoder, self._executor, progress)
        self._encoder.tokenizer.drop_caches()
        yield from self._budgeted_parts or ()

    def _share(self, budget: Budget, whole: dict[str, Selection]) -> dict[str, Selection]:
        with self._executor.progress("Encoding") as progress:
            lazy = [
                LazyParts(each.chunks, folder, self._encoder, self._executor, progress)
                for each, folder in zip(self._inputs, self._work_folders, strict=True)
            ]
            shares = [
                SourceShare(plan, train, validation, whole[plan.source.name])
                for plan, train, validation in zip(self._plans, lazy[::2], lazy[1::2], strict=True)
            ]
            share_budget(shares, budget, self._spec.val_fraction, self._executor)
        self._budgeted_parts = [part for each in lazy for part in each.made]
        return {share.plan.source.name: share.selection for share in shares}

    def _chunks(self) -> Iterator[Chunk]:
        return (chunk for each in self._inputs for chunk in each.chunks)

    def _text_bytes(self, skipped_chunks: int) -> int | None:
        """For the progress bar, where it can be told."""
        if not all(each.is_repeatable for each in self._inputs):
            return None
        chunks = list(self._chunks())[skipped_chunks:]
        return sum(chunk.size for chunk in chunks) if all(chunk.size_is_of_text for chunk in chunks) else None


def has_large_archives(inputs: list[Input], executor: Executor) -> bool:
    """Several chunks that are too large for memory go faster with a worker each than one after another."""
    chunks = (chunk for each in inputs for chunk in _known_chunks(each))
    sizes = (chunk.size if chunk.size_is_of_text else TYPICAL_EXPANSION * chunk.size for chunk in chunks)
    return executor.workers > 1 and sum(size > MAX_HELD_BYTES for size in sizes) > 1


def _known_chunks(side: Input) -> Iterable[Chunk]:
    """None of an iterable, whose chunks come into being as they are read, and may never end."""
    return side.chunks if side.is_repeatable else ()


def _key_of(plan: SourcePlan, split: str) -> list[object]:
    side: Input = getattr(plan, split)
    return [plan.source.name, split, plan.source.reading, side.identity, [chunk.size for chunk in _known_chunks(side)]]
