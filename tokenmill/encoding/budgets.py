"""Share the token budgets between the sources, and encode no more of each than its share needs."""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from msgspec import structs

from ..corpus.batch import Batch
from ..corpus.chunks import Chunk
from ..corpus.inputs import Input, SourcePlan
from ..errors import TokenmillError
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array
from ..storage.manifests import Amount, Budget, Selection, TokenManifest
from .select import MAX_PASSED_OVER, Selected, Selector, fill, first_documents
from .spec import DEFAULT_VAL_FRACTION
from .stream import TYPICAL_EXPANSION, EncodedCorpus

logger = logging.getLogger(__name__)
# The fractions that may be chosen to fill both budgets: two significant digits, up to a tenth.
FRACTIONS = [float(f"{digits}e{power}") for power in range(-10, -2) for digits in range(10, 100)] + [0.1]
PROBE_TOKENS = 1 << 20  # from the start of a source, which tell how many tokens a byte of it makes
TOLERANCE = 0.01  # by which a split may pass its quota
# A sample is drawn from the whole of a local source up to this size, and else from chunks that hold at least as much.
MIN_SAMPLED_BYTES = 1 << 27
MIN_SAMPLED_CHUNKS = 4
NEAR_DOCUMENTS = 1 << 20  # on each side of where a sample is expected to end
NO_QUOTA = 1 << 62  # with None, the val split would end where train does
BYTES_PER_TOKEN = 6  # more than most text has


@dataclass(eq=False)
class SourceShare:
    """This finds the selection that gives one source its share of the budgets, by trying selections on its parts."""

    corpus: EncodedCorpus
    plan: SourcePlan
    selection: Selection
    val_fraction: float
    seed: int | None  # of the sample; None to take documents from the start
    is_exact: bool  # a document that would overshoot the quota is passed over

    def claim(self, split: str, tokens: int) -> int:
        """Make that the split's quota. Return the tokens found, which are fewer only if the source runs short."""
        self._set(split, quota=tokens, limit=None, sample=None)
        meet = (
            self._draw(split, tokens)
            if self.seed is not None and tokens
            else functools.partial(self._take_first, split)
        )
        if not self.is_exact:
            return meet(None)[0]
        limit = int(tokens * (1 + TOLERANCE))
        fitted, passed_over = meet(limit)
        if fitted >= tokens or not passed_over:
            return fitted
        # Whole documents cannot meet the quota, so come as near as they allow. A little too much is the better miss.
        unlimited, _ = meet(None)
        is_near = fitted >= tokens * (1 - TOLERANCE)
        if fitted and unlimited > tokens and (is_near or unlimited - tokens > max(tokens - fitted, tokens / 4)):
            meet(limit)
        return unlimited

    def _take_first(self, split: str, limit: int | None) -> tuple[int, int]:
        """Take documents from the start. Return their tokens, and how many were passed over."""
        self._set(split, limit=limit)
        found = self._try(split)
        return getattr(found, split).tokens, found.passed_over[split]

    def measure(self) -> int:
        """Return the training tokens of the whole source, with its epochs."""
        return self._try("train", quota=NO_QUOTA).train.tokens

    def _set(self, split: str, **values: Any) -> None:
        changes = {f"{split}_{name}": value for name, value in values.items()}
        if "train_sample" in changes and self.selection.held_out_by == "hash" and self.selection.val_quota is None:
            changes["val_sample"] = changes["train_sample"]
        self.selection = structs.replace(self.selection, **changes)

    def _try(
        self, split: str, epochs: float | None = None, see: Callable[[Batch], object] | None = None, **values: Any
    ) -> Selected:
        """Run the selection for one split alone, with these changes. `see` gets each batch of that split."""
        changes = {f"{split}_{name}": value for name, value in values.items()}
        changes["val_quota" if split == "train" else "train_quota"] = 0
        selection = structs.replace(
            self.selection, epochs=epochs or self.selection.epochs, reads_whole=False, **changes
        )
        selector = Selector(selection, self.val_fraction, self.seed or 0, gives_places=see is not None)
        for batch in self.corpus.select(self.plan.source.name, selector):
            if see:
                see(batch)
        return selector.so_far

    def _draw(self, split: str, quota: int) -> Callable[[int | None], tuple[int, int]]:
        """Return what does as `_take_first` does, but takes documents in the order of their seeded places.

        Only the documents around the place where the quota should be met are held in memory.
        """
        epoch = self._choose_chunks(split, quota)
        self.selection = structs.replace(self.selection, reads_whole=True)
        epochs = self.selection.epochs if split == "train" else 1
        documents = max(epoch.documents * min(epochs, 1), 1)
        expected = min(quota / max(epoch.tokens * min(epochs, 1), 1), math.ceil(epochs))
        reach = min(max(expected, 2 * MAX_PASSED_OVER / documents), NEAR_DOCUMENTS / documents)
        while True:
            low, high = max(expected - reach, 0), expected + reach
            below = self._try(split, quota=NO_QUOTA, sample=[0, low]) if low else Selected()
            places, tokens = self._documents_between(split, low, high)
            have = getattr(below, split).tokens
            spare = np.count_nonzero(np.cumsum(tokens) > quota - have)  # to take the place of any that is passed over
            if have < quota and (spare > MAX_PASSED_OVER or high >= math.ceil(epochs)):
                break
            reach *= 2

        def meet(limit: int | None) -> tuple[int, int]:
            taken = np.ones(len(tokens), np.bool_)
            _, passed_over = fill(tokens, taken, quota - have, None if limit is None else limit - have, 0)
            changes = np.flatnonzero(np.diff(taken, prepend=True, append=False))
            self._set(split, sample=[0, *np.append(places, high)[changes].tolist()])
            return have + int(tokens[taken].sum()), passed_over

        return meet

    def _documents_between(self, split: str, low: float, high: float) -> tuple[Array, Array]:
        """Return the sorted places of a split's documents between two places, and their tokens."""
        rows = [np.empty((2, 0))]
        self._try(
            split,
            see=lambda batch: rows.append(np.stack([batch["place"], batch["tokens"]])),
            quota=NO_QUOTA,
            sample=[low, high],
        )
        places, tokens = np.hstack(rows)
        places, document_of = np.unique(places, return_inverse=True)  # the pieces of a document share its place
        return places, np.bincount(document_of, tokens).astype(np.int64)

    def _choose_chunks(self, split: str, tokens: int) -> Amount:
        """Narrow a large source to chunks that hold enough for a split. Return what it has there, in one epoch."""
        data = self.plan.train
        is_narrowed = split == "train" or self.selection.held_out_by == "hash"
        chunks = list(data.chunks)
        share = self.val_fraction if split == "val" else min(self.selection.epochs, 1)
        wanted = tokens / (share or 1)
        size = data.size * (1 if all(chunk.size_is_of_text for chunk in chunks) else TYPICAL_EXPANSION)
        # A second claim keeps at least the chunks of the first.
        least = self.selection.sampled_chunks or (len(chunks) if self.selection.reads_whole else MIN_SAMPLED_CHUNKS)
        while True:
            if is_narrowed:
                needed = max(wanted * BYTES_PER_TOKEN, 0 if data.needs_download else MIN_SAMPLED_BYTES)
                count = max(math.ceil(len(chunks) * needed / max(size, 1)), least)
                most = max(
                    math.ceil(2 * wanted / min(count, len(chunks) or 1)), self.selection.sampled_chunk_tokens or 0
                )
                is_whole = count >= len(chunks) and (
                    needed >= size or not data.needs_download or self.selection.reads_whole
                )
                self.selection = structs.replace(
                    self.selection,
                    sampled_chunks=None if is_whole else min(count, len(chunks)),
                    sampled_chunk_tokens=most if data.needs_download and not is_whole else None,
                )
            total = getattr(self._try(split, epochs=1, quota=NO_QUOTA, sample=None), split)
            if (
                not is_narrowed
                or not self.selection.sampled_chunks
                or total.tokens * (share if split == "train" else 1) >= tokens
            ):
                return total
            wanted = 2 * max(wanted, needed / BYTES_PER_TOKEN)


def is_weighted(plans: list[SourcePlan]) -> bool:
    """Say whether the sources have weights that matter, which a lone source's does not."""
    return len(plans) > 1 and bool(plans[0].source.weight)


def has_quotas(spec: TokenManifest, plans: list[SourcePlan]) -> bool:
    """Say whether a budget or weights limit what is taken of the sources."""
    budget = spec.budget or Budget()
    return bool(budget.train_tokens or budget.val_tokens or is_weighted(plans))


def choose_selectors(corpus: EncodedCorpus, spec: TokenManifest) -> dict[str, Selector]:
    """Return what chooses each source's documents. Under a budget, this encodes all that will be written."""
    budget = spec.budget or Budget()
    shares = [
        SourceShare(
            corpus=corpus,
            plan=plan,
            selection=Selection(epochs=plan.source.epochs or 1, held_out_by="name" if plan.has_named_val else "hash"),
            val_fraction=spec.val_fraction or 0,
            seed=spec.shuffle_seed if plan.train.is_repeatable and not budget.take_first else None,
            is_exact=not budget.take_first,
        )
        for plan in corpus.plans.values()
    ]
    if has_quotas(spec, list(corpus.plans.values())):
        _share_budget(shares, budget, chooses_fraction=spec.val_fraction is None)
    return {
        share.plan.source.name: Selector(share.selection, share.val_fraction, spec.shuffle_seed or 0)
        for share in shares
    }


def _share_budget(shares: list[SourceShare], budget: Budget, *, chooses_fraction: bool) -> None:
    given = [weight for share in shares if (weight := share.plan.source.weight)]
    weights = given or _natural_weights(shares)
    if chooses_fraction:
        by_hash = any(share.selection.held_out_by == "hash" for share in shares)
        fraction = _choose_fraction(shares, budget, weights) if by_hash else DEFAULT_VAL_FRACTION
        for share in shares:
            share.val_fraction = fraction

    def require(found: int, wanted: int, what: str, remedy: str) -> None:
        if found < wanted:
            problem = f"The corpus is too short: {what} is {wanted:,} tokens, and there are only {found:,}."
            if not budget.allow_short_corpus:
                raise TokenmillError(f"{problem} {remedy}, or pass --allow_short_corpus.")
            logger.warning("%s", problem)

    if budget.train_tokens and given:
        for share, tokens in zip(shares, _divide(budget.train_tokens, weights), strict=True):
            what = f"{share.plan.source.name}'s share of --max_train_tokens"
            require(
                share.claim("train", tokens),
                tokens,
                what,
                "Add text, repeat it with epochs, or lower its weight or the budget",
            )
    elif budget.train_tokens:
        found = _fill("train", budget.train_tokens, dict(zip(shares, weights, strict=True)))
        require(
            found, budget.train_tokens, "--max_train_tokens", "Add text, repeat it with --epochs, or lower the budget"
        )
    elif given:
        _take_largest_mixture(shares, weights)
    if budget.val_tokens:
        for share in shares:  # a source with no train quota is read whole
            share.selection.reads_whole |= share.selection.train_quota is None
        before = [share.selection for share in shares]
        found = _fill("val", budget.val_tokens, dict(zip(shares, weights, strict=True)))
        remedy = f"Add text, lower the budget or raise --val_fraction from {shares[0].val_fraction}"
        require(found, budget.val_tokens, "--val_tokens", remedy)
        for share, old in zip(shares, before, strict=True):
            chunks = [(each.sampled_chunks, each.sampled_chunk_tokens) for each in (old, share.selection)]
            if old.train_quota and chunks[0] != chunks[1]:  # the val split needed more of them
                share.claim("train", old.train_quota)


def _take_largest_mixture(shares: list[SourceShare], weights: Sequence[float]) -> None:
    """With no budget, the source that has least for its weight is used whole, and sets the size of the others."""
    totals = [share.measure() for share in shares]
    scale, limiting = min(
        (Fraction(total) / Fraction(weight), number)
        for number, (total, weight) in enumerate(zip(totals, weights, strict=True))
    )
    name = shares[limiting].plan.source.name
    if not scale:
        return  # a source with no training text is reported once it has been read
    logger.info(
        "The weights make a mixture of %s tokens, in which %s is used up.",
        f"{int(scale * Fraction(sum(weights))):,}",
        name,
    )
    for share, total, weight in zip(shares, totals, weights, strict=True):
        share.selection.reads_whole = True
        if (tokens := max(int(scale * Fraction(weight)), 1)) < total:
            share.claim("train", tokens)


def _divide(budget: int, weights: Sequence[float]) -> list[int]:
    """Divide a budget into whole shares: 10, [1, 2] -> [3, 7]."""
    edges = [round(budget * (sum(weights[:i]) / sum(weights))) for i in range(len(weights))]
    return np.diff([*edges, budget]).tolist()


def _fill(split: str, budget: int, weights: dict[SourceShare, float]) -> int:
    """Share a budget by weight, passing what a short source lacks on to the others. Return the total found."""
    found = 0
    while weights:
        wanted = dict(zip(weights, _divide(budget - found, list(weights.values())), strict=True))
        claimed = {share: share.claim(split, tokens) for share, tokens in wanted.items()}
        short = [share for share in weights if claimed[share] < wanted[share]]
        if not short:
            return budget
        found += sum(claimed[share] for share in short)
        weights = {share: weight for share, weight in weights.items() if share not in short}
    return found


def _choose_fraction(shares: list[SourceShare], budget: Budget, weights: Sequence[float]) -> float:
    train_quotas = _divide(budget.train_tokens or 0, weights)
    val_quotas = _divide(budget.val_tokens or 0, weights)
    fraction = max(
        _smallest_fraction(share, train, val)
        for share, train, val in zip(shares, train_quotas, val_quotas, strict=True)
        if share.selection.held_out_by == "hash"
    )
    logger.info("Chose --val_fraction %s to fill both budgets.", fraction)
    return fraction


def _smallest_fraction(share: SourceShare, train: int, val: int) -> float:
    """Return the least of FRACTIONS that holds out `val` tokens from a source's first `train + val`."""
    edges = np.array([math.ceil(fraction * 2**64) for fraction in FRACTIONS], np.uint64)
    gained: Array = np.zeros(len(edges) + 1, np.int64)
    for batch in _first_documents(share, train + val):
        np.add.at(gained, edges.searchsorted(batch["hash"], "right"), batch["tokens"])
    return FRACTIONS[min(int(np.cumsum(gained).searchsorted(val)), len(FRACTIONS) - 1)]


def _first_documents(share: SourceShare, tokens: float) -> Iterator[Batch]:
    return first_documents(share.corpus.read(share.plan.source.name, "train", tokens), tokens)


def _natural_weights(shares: list[SourceShare]) -> Sequence[float]:
    if len(shares) == 1:
        return [1]
    logger.info("The sources have no weights, so each is measured to learn its share of the text.")
    return [share.selection.epochs * _estimate_tokens(share) or 1 for share in shares]


def _estimate_tokens(share: SourceShare) -> float:
    """Estimate a source's tokens at the rate of its first documents. How the text is stored makes no difference."""
    is_limited = share.plan.source.reading.max_documents is not None
    probe_tokens = math.inf if is_limited else PROBE_TOKENS
    tokens = 0
    text_bytes = 0
    for batch in _first_documents(share, probe_tokens):
        tokens += int(batch["tokens"].sum())
        text_bytes += int(batch["bytes"].sum())
    if tokens < probe_tokens:
        return tokens
    return tokens * _text_bytes(share.plan.train, share.corpus.executor) / text_bytes


def _text_bytes(source: Input, executor: Executor) -> int:
    def measure(chunks: Iterable[Chunk]) -> int:
        return sum(size for _, size in executor.map(_measure_chunk, chunks))

    return (
        source.estimate_text_bytes(lambda first: measure([first])) if source.needs_download else measure(source.chunks)
    )


def _measure_chunk(chunk: Chunk, advance: Advance) -> int:
    return sum(len(batch["text"].values) for batch in chunk.read())
