"""Share the token budgets between the sources, encoding no more of each than its share needs."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..corpus.batch import Batch
from ..corpus.chunks import Chunk
from ..corpus.inputs import Input, SourcePlan
from ..errors import TokenmillError
from ..executors.base import Advance, Executor
from ..kernels.ragged import Array
from .epochs import repeat
from .parts import LazyParts
from .select import Selection
from .spec import DEFAULT_VAL_FRACTION, Budget

logger = logging.getLogger(__name__)
# The fractions that may be chosen to fill both budgets: two significant digits, up to a tenth.
FRACTIONS = [float(f"{digits}e{power}") for power in range(-10, -2) for digits in range(10, 100)] + [0.1]
PROBE_TOKENS = 1 << 20  # from the start of a source, which tell how many tokens a byte of it makes


@dataclass(eq=False)
class SourceShare:
    """One source's share of the budgets, and the parts that hold it."""

    plan: SourcePlan
    train: LazyParts
    validation: LazyParts
    selection: Selection

    def claim_train(self, tokens: int) -> int:
        """Make that the source's train quota. Returns the tokens found, which are fewer only if it runs short."""
        self.selection = replace(self.selection, train_tokens=tokens)
        return _count_until(self.train, self.selection, train=tokens, val=0)[0]

    def claim_val(self, tokens: float) -> int:
        """The same for the val split. With no train quota, this encodes the whole source."""
        self.selection = replace(self.selection, val_tokens=tokens)
        by_hash = tokens if self.selection.val_fraction and tokens < math.inf else 0
        _, found = _count_until(self.train, self.selection, train=self.selection.train_tokens, val=by_hash)
        if self.selection.val_fraction is None:
            _, found = _count_until(self.validation, replace(self.selection, epochs=1), train=0, val=tokens)
        return found


def share_budget(shares: list[SourceShare], budget: Budget, val_fraction: float | None, executor: Executor) -> None:
    """Set each share's selection, and make its parts. A val fraction of None is chosen here."""
    weights = budget.weights or _natural_weights(shares, executor)
    by_hash = [share for share in shares if share.selection.val_fraction is not None]
    if val_fraction is None:
        val_fraction = _choose_fraction(shares, budget, weights) if by_hash else DEFAULT_VAL_FRACTION
    for share in by_hash:
        share.selection = replace(share.selection, val_fraction=val_fraction)

    def require(found: int, wanted: int, what: str, remedy: str) -> None:
        if found < wanted:
            problem = f"The corpus is too short: {what} is {wanted:,} tokens, and there are only {found:,}."
            if not budget.allow_short_corpus:
                raise TokenmillError(f"{problem} {remedy}, or pass --allow_short_corpus.")
            logger.warning("%s", problem)

    if budget.train_tokens and budget.weights:
        for share, tokens in zip(shares, _divide(budget.train_tokens, weights), strict=True):
            what = f"{share.plan.source.name}'s share of --max_train_tokens"
            require(
                share.claim_train(tokens),
                tokens,
                what,
                "Add text, repeat it with epochs, or lower its weight or the budget",
            )
    elif budget.train_tokens:
        found = _fill(budget.train_tokens, dict(zip(shares, weights, strict=True)), SourceShare.claim_train)
        require(
            found, budget.train_tokens, "--max_train_tokens", "Add text, repeat it with --epochs, or lower the budget"
        )
    if budget.val_tokens:
        found = _fill(budget.val_tokens, dict(zip(shares, weights, strict=True)), SourceShare.claim_val)
        remedy = f"Add text, lower the budget or raise --val_fraction from {val_fraction}"
        require(found, budget.val_tokens, "--val_tokens", remedy)
    else:
        for share in shares:
            share.claim_val(math.inf)


def _count_until(parts: LazyParts, selection: Selection, *, train: float, val: float) -> tuple[int, int]:
    """Read until each split has that many tokens, or to the end. Returns what each then has."""
    fraction = selection.val_fraction or 0
    expected = max(train / (1 - fraction), val / (fraction or 1))
    train_found = 0
    val_found = 0
    with contextlib.closing(repeat(lambda: parts.batches(expected), selection)) as batches:
        for batch in batches:
            in_val = selection.in_val(batch)
            train_found += int(batch["tokens"][~in_val].sum())
            val_found += int(batch["tokens"][in_val].sum())
            if len(batch) and train_found >= train and val_found >= val:
                break
    return train_found, val_found


def _first_documents(parts: LazyParts, tokens: float) -> Iterator[Batch]:
    """An input's documents, up to the one that brings them to `tokens`."""
    with contextlib.closing(parts.batches(tokens)) as batches:
        for batch in batches:
            ends = np.cumsum(batch["tokens"])
            yield batch.take(ends - batch["tokens"] < tokens)
            tokens -= int(ends[-1]) if len(ends) else 0
            if tokens <= 0:
                return


def _divide(budget: int, weights: Sequence[float]) -> list[int]:
    """Whole shares that add up to the budget: 10, [1, 2] -> [3, 7]."""
    edges = [round(budget * (sum(weights[:i]) / sum(weights))) for i in range(len(weights))]
    return np.diff([*edges, budget]).tolist()


def _fill(budget: int, weights: dict[SourceShare, float], claim: Callable[[SourceShare, int], int]) -> int:
    """Share a budget by weight, passing what a short source lacks on to the others. Returns the total found."""
    found = 0
    while weights:
        wanted = dict(zip(weights, _divide(budget - found, list(weights.values())), strict=True))
        claimed = {share: claim(share, tokens) for share, tokens in wanted.items()}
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
        _smallest_fraction(share.train, train, val)
        for share, train, val in zip(shares, train_quotas, val_quotas, strict=True)
        if share.selection.val_fraction is not None
    )
    logger.info("Chose --val_fraction %s to fill both budgets.", fraction)
    return fraction


def _smallest_fraction(parts: LazyParts, train: int, val: int) -> float:
    """The least of FRACTIONS that holds out `val` tokens from a source's first `train + val`."""
    edges = np.array([math.ceil(fraction * 2**64) for fraction in FRACTIONS], np.uint64)
    gained: Array = np.zeros(len(edges) + 1, np.int64)
    for batch in _first_documents(parts, train + val):
        np.add.at(gained, edges.searchsorted(batch["hash"], "right"), batch["tokens"])
    return FRACTIONS[min(int(np.cumsum(gained).searchsorted(val)), len(FRACTIONS) - 1)]


def _natural_weights(shares: list[SourceShare], executor: Executor) -> Sequence[float]:
    if len(shares) == 1:
        return [1]
    logger.info("The sources have no weights, so each is measured to learn its share of the text.")
    return [share.selection.epochs * _estimate_tokens(share, executor) or 1 for share in shares]


def _estimate_tokens(share: SourceShare, executor: Executor) -> float:
    """All of a source's text, at the rate of its first documents. How the text is stored makes no difference."""
    is_limited = share.plan.source.reading.max_documents is not None
    probe_tokens = math.inf if is_limited else PROBE_TOKENS
    tokens = 0
    text_bytes = 0
    for batch in _first_documents(share.train, probe_tokens):
        tokens += int(batch["tokens"].sum())
        text_bytes += int(batch["bytes"].sum())
    if tokens < probe_tokens:
        return tokens
    return tokens * _text_bytes(share.plan.train, executor) / text_bytes


def _text_bytes(source: Input, executor: Executor) -> int:
    def measure(chunks: Iterable[Chunk]) -> int:
        return sum(size for _, size in executor.map(_measure_chunk, chunks))

    return (
        source.estimate_text_bytes(lambda first: measure([first])) if source.needs_download else measure(source.chunks)
    )


def _measure_chunk(chunk: Chunk, advance: Advance) -> int:
    return sum(len(batch["text"].values) for batch in chunk.read())
