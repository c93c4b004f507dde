"""Mix the sources' word counts and learn merges from them: from the bytes up, or on top of merges that exist.

Memory peaks here. It follows the distinct words, not the corpus, and is estimated before merging starts.
"""

import logging
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..arguments.new_tokenizer import Vocabulary
from ..cores import usable_memory
from ..errors import Setting, TokenmillError, with_remedies
from ..kernels.count import WordCounter, WordCounts
from ..kernels.merge import BYTE_TOKENS, learn_merges
from ..kernels.pair_index import Words, lay_out
from ..kernels.ragged import Ragged
from ..tokenizer.files import BYTE_OF, FALLBACK_TOKENS, SPACE_MARK, SYMBOLS, Json
from ..tokenizer.model import BPE, CharacterBPE
from .sampling import SourceFigures

logger = logging.getLogger(__name__)
RESOLUTION = 1 << 16  # of a source's multiplier, since counts stay whole numbers
MAX_COUNT = 1 << 62
NO_LIMIT = 1 << 62  # on a token's bytes
BATCH_BYTES = 1 << 22
CHARACTER_COVERAGE = 0.999  # rarer characters save fewer tokens than merges in their place would
# Merging holds a cell and a position for each byte, and spare positions. docs/performance.md has measurements.
BYTES_PER_WORD = 30
BYTES_PER_WORD_BYTE = 14
LEAST_SHARE = 0.5  # of the estimate: cells and first positions, which no run can do without
REMEDIES = (
    Setting("max_train_bytes", clause="to train on a sample"),
    Setting("max_document_chars", clause="to cap each document"),
)

Merges = list[tuple[str, str]]


class Mixture(NamedTuple):
    """This is the sum of the sources' word counts, each scaled to its share."""

    counted: WordCounts
    min_count: int  # min_frequency, on the scale of those counts
    figures: list[SourceFigures]
    multipliers: list[int]


def mix(sources: list[tuple[WordCounts, SourceFigures]], weights: list[float], min_frequency: int) -> Mixture:
    """Add up the sources' word counts in their shares. With no weights, each source counts as it is."""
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
    """Return whole numbers that bring the sizes into the weights' shares: [1, 1], [30, 10] -> [1, 3].

    They are relative to the source that is scaled least, so that a whole ratio is met exactly.
    """
    scales = [Fraction(weight) / size if size else Fraction(0) for weight, size in zip(weights, sizes, strict=True)]
    ratios = [scale / min(filter(None, scales)) for scale in scales]
    room = int(MAX_COUNT / sum(ratio * size for ratio, size in zip(ratios, sizes, strict=True)))
    if not room:
        raise TokenmillError("The weights are too uneven for 64-bit counts. Even them out, or pass --max_train_bytes.")
    multipliers = [round(ratio * min(RESOLUTION, room)) for ratio in ratios]
    return [multiplier // math.gcd(*multipliers) for multiplier in multipliers]


def spell_words(counted: WordCounts, vocabulary: Vocabulary, threads: int = 1) -> Words:
    """Lay out words for `merge_words`. Special tokens only shift every id alike, so the kernels leave them out."""
    max_tokens = BYTE_TOKENS + min(vocabulary.word_merges, len(counted.words.values))
    return lay_out(counted, np.argsort(list(BYTE_OF.values())), max_tokens, threads)


def merge_words(
    words: Words,
    min_count: int,
    vocabulary: Vocabulary,
    shows_bar: bool,
    threads: int = 1,
    on_start: Callable[[], object] = lambda: None,
) -> Merges:
    """Return the merges of a byte-level vocabulary, but for its superwords.

    The `threads` index the words. `on_start` is called after that, when the work goes on with one core.
    """
    with _bar(len(words.token_bytes) - BYTE_TOKENS, shows_bar) as bar:

        def report(learned: int) -> object:
            return bar.update(learned) if learned else on_start()

        pairs = learn_merges(words, min_count, vocabulary.max_token_length or NO_LIMIT, report, threads=threads)
    tokens = list(BYTE_OF)
    merges = []
    for left, right in pairs.tolist():
        merges.append((tokens[left], tokens[right]))
        tokens.append(tokens[left] + tokens[right])
    return merges


def continue_merges(
    words: Mixture,
    model: Json,
    how_many: int,
    vocabulary: Vocabulary,
    shows_bar: bool,
    *,
    added_tokens: Iterable[str] = (),
    is_byte_level: bool = True,
) -> Merges:
    """Return up to `how_many` more merges for a BPE model, whose vocab holds every id in use.

    The words are first cut by that model, so each new token is what its own bytes encode to. A pair is passed over if
    its text has an id already: as an added token, a special one, or one that no merge makes.
    """
    tokens = {token_id: token for token, token_id in model["vocab"].items()}
    spell = (lambda token: token.encode().decode("latin-1").translate(SYMBOLS)) if is_byte_level else str
    taken = {*model["vocab"], *map(spell, [*added_tokens, *vocabulary.special_tokens])}
    stand_ins = set() if is_byte_level else set(map(model["vocab"].get, FALLBACK_TOKENS))  # which are not their text
    first_id = max(tokens) + 1
    longest = vocabulary.max_token_length or NO_LIMIT

    def approve(left: int, right: int, new: int) -> bool:
        tokens[new] = tokens[left] + tokens[right]
        size = len(tokens[new] if is_byte_level else tokens[new].replace(SPACE_MARK, " ").encode())
        return tokens[new] not in taken and size <= longest and stand_ins.isdisjoint((left, right))

    ids, counts = cut_words(words.counted, model, is_byte_level)
    has_pairs = ids.lengths > 1
    ids = ids.take(has_pairs)
    how_many = min(how_many, len(ids.values))
    laid_out = lay_out(WordCounts(ids, counts[has_pairs]), np.arange(first_id), first_id + how_many)
    del ids, counts
    with _bar(how_many, shows_bar) as bar:
        pairs = learn_merges(laid_out, words.min_count, NO_LIMIT, bar.update, first_id=first_id, approve=approve)
    return [(tokens[left], tokens[right]) for left, right in pairs.tolist()]


def cut_words(counted: WordCounts, model: Json, is_byte_level: bool) -> WordCounts:
    """Return counted words as the ids of a BPE model, in another order."""
    # Counted words come in the order of their hashes. They would pile up at one end of the encoder's cache, and
    # take ten times as long.
    order = np.random.default_rng(0).permutation(len(counted.counts))
    bpe = (BPE if is_byte_level else CharacterBPE)(model, np.dtype(np.uint32), slot_bits=16)
    batches = map(counted.words.take, np.array_split(order, len(counted.words.values) // BATCH_BYTES + 1))
    ids = Ragged.join([bpe.encode(batch, np.arange(len(batch) + 1)) for batch in batches])
    return WordCounts(ids, counted.counts[order])


def frequent_characters(words: Mixture, vocab: dict[str, int]) -> list[str]:
    """Return the characters with no token that it takes to cover nearly all of the text, the commonest first."""
    texts, counts = words.counted
    codes = np.frombuffer(texts.values.tobytes().decode().encode("utf-32-le"), "<u4")
    weights = np.repeat(counts, texts.lengths)[texts.values & 0xC0 != 0x80]
    uses = np.bincount(codes, weights)
    missing = np.array([code for code in np.flatnonzero(uses) if code > ord(" ") and chr(code) not in vocab], np.int64)
    missing = missing[np.argsort(-uses[missing], kind="stable")]
    uncovered = np.cumsum(uses[missing][::-1])[::-1]
    is_wanted = (uncovered > (1 - CHARACTER_COVERAGE) * uses.sum()) & (uses[missing] >= words.min_count)
    return list(map(chr, missing[is_wanted]))


def _bar(total: int, shown: bool) -> tqdm:
    return tqdm(desc="Merging", total=total, unit=" merges", disable=not shown, mininterval=0.5)


def require_memory(words: int, word_bytes: int) -> int:
    """Return the bytes that merging these words needs. Stop where it cannot fit, which is kinder than being killed."""
    needed = BYTES_PER_WORD * words + BYTES_PER_WORD_BYTE * word_bytes
    if LEAST_SHARE * needed > usable_memory():
        raise TokenmillError(
            f"The corpus has {words:,} distinct words or more. Merging them needs about {needed / 1e9:,.2f} GB "
            f"of memory, and there is {usable_memory() / 1e9:,.2f} GB",
            REMEDIES,
        )
    return needed


def announce_memory(words: Ragged) -> None:
    """Log what merging these words needs, with a warning if that is nearly all that there is."""
    needed = require_memory(len(words), len(words.values))
    message = "%s distinct words. Merging needs about %d MB, %d bytes for each."
    logger.info(message, f"{len(words):,}", math.ceil(needed / 1e6), needed // max(len(words), 1))
    if needed > 0.8 * usable_memory():
        problem = f"That is near the {usable_memory() / 1e9:.2f} GB that there is, so the run may be killed"
        logger.warning(with_remedies(problem, REMEDIES))
