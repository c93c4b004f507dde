"""Share the token budgets between sources, reading no more of each than its share needs."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..arguments.data import names_held_out
from ..arguments.scripts import EncodeArguments
from ..corpus.plan import SourcePlan
from ..corpus.split import held_out
from ..corpus.units import Unit
from ..errors import TokenmillError
from ..kernels.ragged import Array
from .parts import Part, PartStore

logger = logging.getLogger(__name__)
DEFAULT_VAL_FRACTION = 0.001
# The fractions that may be chosen to fill both budgets: two significant digits, up to a tenth.
FRACTIONS = [float(f"{digits}e{power}") for power in range(-10, -2) for digits in range(10, 100)] + [0.1]
TYPICAL_EXPANSION = 3  # bytes of text in a compressed byte, for natural shares only
PROBE_TOKENS = 1 << 16


@dataclass
class Quota:
    """The tokens that a source may put in each split. A split takes the document that reaches its quota."""

    train: float = math.inf
    val: float = math.inf


def is_validation(part: Part, rows: Array, fraction: float) -> Array:
    if names_held_out(part.unit.source):
        return np.full(len(rows), part.unit.is_validation)
    return held_out(rows["hash"], fraction)


class Supply:
    """The parts of one source, read as far as its quota needs."""

    def __init__(self, plan: SourcePlan, store: PartStore, delimiters: int) -> None:
        self.plan, self.quota = plan, Quota()
        self._store, self._delimiters = store, delimiters
        self._limits = {False: 0, True: 0}  # by Unit.is_validation; they only grow, so that no part is cut back
        self._read: dict[bool, list[Part]] = {False: [], True: []}

    @property
    def parts(self) -> list[Part]:
        return self._read[False] + self._read[True]

    def estimate_tokens(self) -> float:
        """The whole source's tokens, judged from its size and its first part."""
        pieces = [piece for unit in self.plan.train.units for piece in unit.pieces]
        if self.plan.source.max_documents:
            return sum(self.read(math.inf, 0, 0))
        self.read(PROBE_TOKENS, 0, 0)
        tallies = [part.tally for part in self._read[False]]
        tokens = sum(tally.tokens + self._delimiters * tally.documents for tally in tallies)
        if len(tallies) == len(self.plan.train.units) and all(part.stopped_at is None for part in self._read[False]):
            return tokens
        text = sum(piece.size * (1 if piece.size_is_of_text else TYPICAL_EXPANSION) for piece in pieces)
        return text * tokens / max(sum(tally.bytes for tally in tallies), 1)

    def read(self, train: float, val: float, fraction: float) -> tuple[int, int]:
        """Read until each split has that many tokens, or to the end. Returns what each then has."""
        if names_held_out(self.plan.source):
            found = self._read_units(self.plan.validation.units, 0, val, val, 0)[1]
            return self._read_units(self.plan.train.units, train, 0, train, 0)[0], found
        expected = max(train / (1 - fraction), val / fraction if fraction else 0)
        return self._read_units(self.plan.train.units, train, val if fraction else 0, expected, fraction)

    def _read_units(
        self, units: Sequence[Unit], train: float, val: float, expected: float, fraction: float
    ) -> tuple[int, int]:
        if not units:
            return 0, 0
        side = units[0].is_validation
        limit = None if expected == math.inf else max(self._limits[side], math.ceil(1.25 * expected), 1)
        while True:
            self._limits[side] = limit or 2**62
            self._read[side], train_tokens, val_tokens = [], 0, 0
            with contextlib.closing(self._store.parts(units, limit)) as parts:
                for part in parts:
                    self._read[side].append(part)
                    for rows, tokens in self._sized_rows([part]):
                        in_val = is_validation(part, rows, fraction)
                        val_tokens += int(tokens[in_val].sum())
                        train_tokens += int(tokens[~in_val].sum())
                    if train_tokens >= train and val_tokens >= val:
                        return train_tokens, val_tokens
                    if part.stopped_at:
                        limit = 2 * part.stopped_at
                        break
                else:
                    return train_tokens, val_tokens

    def _sized_rows(self, parts: Iterable[Part]) -> Iterator[tuple[Array, Array]]:
        return ((rows, rows["tokens"].astype(np.int64) + self._delimiters) for part in parts for rows in part.rows())

    def smallest_fraction(self, train: float, val: float) -> float:
        """The least of FRACTIONS that holds out `val` tokens from the source's first `train + val`."""
        self.read(train + val, 0, 0)
        edges = np.array([math.ceil(fraction * 2**64) for fraction in FRACTIONS], np.uint64)
        gained, left = np.zeros(len(edges) + 1, np.int64), train + val
        for rows, tokens in self._sized_rows(self._read[False]):
            wanted = np.cumsum(tokens) - tokens < left
            np.add.at(gained, edges.searchsorted(rows["hash"][wanted], "right"), tokens[wanted])
            left -= int(tokens.sum())
        return FRACTIONS[min(int(np.cumsum(gained).searchsorted(val)), len(FRACTIONS) - 1)]


def meet_budgets(supplies: list[Supply], arguments: EncodeArguments) -> float:
    """Set each supply's quota, and read its parts. Returns the val fraction."""
    train, val = arguments.max_train_tokens, arguments.val_tokens
    is_weighted = supplies[0].plan.source.weight is not None
    weights = (
        [1.0] if len(supplies) == 1 else [each.plan.source.weight or each.estimate_tokens() or 1 for each in supplies]
    )
    fraction = DEFAULT_VAL_FRACTION if arguments.val_fraction is None else arguments.val_fraction
    if train and val and arguments.val_fraction is None:
        shares = zip(supplies, _shares(train, weights), _shares(val, weights), strict=True)
        needed = [each.smallest_fraction(*quotas) for each, *quotas in shares if not names_held_out(each.plan.source)]
        if needed:
            fraction = max(needed)
            logger.info("Chose --val_fraction %s to fill both budgets.", fraction)

    def supply_train(supply: Supply, tokens: int) -> int:
        supply.quota.train = tokens
        return supply.read(tokens, 0, fraction)[0]

    def supply_val(supply: Supply, tokens: float) -> int:
        supply.quota.val = tokens
        return supply.read(supply.quota.train, tokens, fraction)[1]

    if train and is_weighted:
        for supply, tokens in zip(supplies, _shares(train, weights), strict=True):
            what = f"{supply.plan.source.name}'s share of --max_train_tokens"
            _require(supply_train(supply, tokens), tokens, what, "Add text, lower its weight or the budget", arguments)
    elif train:
        found = _fill(train, supplies, weights, supply_train)
        _require(found, train, "--max_train_tokens", "Add text or lower the budget", arguments)
    if val:
        remedy = f"Add text, lower the budget or raise --val_fraction from {fraction}"
        _require(_fill(val, supplies, weights, supply_val), val, "--val_tokens", remedy, arguments)
    else:
        for supply in supplies:
            supply.read(supply.quota.train, math.inf if names_held_out(supply.plan.source) else 0, fraction)
    return fraction


def _shares(budget: int, weights: Sequence[float]) -> list[int]:
    """Whole shares that add up to the budget."""
    edges = [round(budget * (sum(weights[:i]) / sum(weights))) for i in range(len(weights))] + [budget]
    return np.diff(edges).tolist()


def _fill(budget: int, supplies: list[Supply], weights: list[float], supply: Callable[[Supply, int], int]) -> int:
    """Share a budget by weight, passing what a short source lacks on to the others. Returns the total found."""
    found, open_weights = 0, dict(zip(supplies, weights, strict=True))
    while open_weights:
        shares = dict(zip(open_weights, _shares(budget - found, list(open_weights.values())), strict=True))
        short = {each: tokens for each, share in shares.items() if (tokens := supply(each, share)) < share}
        if not short:
            return budget
        found += sum(short.values())
        open_weights = {each: weight for each, weight in open_weights.items() if each not in short}
    return found


def _require(found: int, wanted: int, what: str, remedy: str, arguments: EncodeArguments) -> None:
    if found < wanted:
        problem = f"The corpus is too short: {what} is {wanted:,} tokens, and there are only {found:,}."
        if not arguments.allow_short_corpus:
            raise TokenmillError(f"{problem} {remedy}, or pass --allow_short_corpus.")
        logger.warning("%s", problem)
