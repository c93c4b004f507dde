"""Add up the sources' word counts in their shares."""

import math
from dataclasses import dataclass
from fractions import Fraction

from ..errors import TokenmillError
from ..kernels.count import WordCounter, WordCounts
from .documents import SourceFigures

RESOLUTION = 1 << 16  # of a source's multiplier, since counts stay whole numbers
MAX_COUNT = 1 << 62


@dataclass(frozen=True)
class Mixture:
    counted: WordCounts
    min_count: int  # min_frequency, on the scale of those counts
    figures: list[SourceFigures]
    multipliers: list[int]


def mix(sources: list[tuple[WordCounts, SourceFigures]], weights: list[float], min_frequency: int) -> Mixture:
    """With no weights, each source counts as it is."""
    figures = [each for _, each in sources]
    sizes = [each.tally.trained_bytes for each in figures]
    multipliers = _multipliers(weights, sizes) if weights and any(sizes) else [1] * len(sizes)
    scaled_size = sum(multiplier * size for multiplier, size in zip(multipliers, sizes, strict=True))
    min_count = min(math.ceil(min_frequency * Fraction(scaled_size, max(sum(sizes), 1))), MAX_COUNT)
    if multipliers == [1]:
        return Mixture(sources[0][0], min_count, figures, multipliers)
    total = WordCounter()
    for ((words, counts), _), multiplier in zip(sources, multipliers, strict=True):
        total.update(WordCounts(words, counts * multiplier))
    return Mixture(total.export(), min_count, figures, multipliers)


def _multipliers(weights: list[float], sizes: list[int]) -> list[int]:
    """Whole numbers that bring the sizes into the weights' shares: [1, 1], [30, 10] -> [1, 3].

    They are relative to the source that is scaled least, so that a whole ratio is met exactly.
    """
    scales = [Fraction(weight) / size if size else Fraction(0) for weight, size in zip(weights, sizes, strict=True)]
    ratios = [scale / min(filter(None, scales)) for scale in scales]
    room = int(MAX_COUNT / sum(ratio * size for ratio, size in zip(ratios, sizes, strict=True)))
    if not room:
        raise TokenmillError("The weights are too uneven for 64-bit counts. Even them out, or pass --max_train_bytes.")
    multipliers = [round(ratio * min(RESOLUTION, room)) for ratio in ratios]
    return [multiplier // math.gcd(*multipliers) for multiplier in multipliers]
