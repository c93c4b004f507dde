"""Train on the kernels: count each unit's words, add the counts up, and learn the merges."""

import contextlib
import logging
from dataclasses import asdict

import numpy as np
from tqdm import tqdm

from ..arguments.vocabulary import Vocabulary
from ..corpus.units import Unit
from ..executors.threads import Advance, map_units
from ..kernels.count import WordCounter, WordCounts
from ..kernels.merge import BYTE_TOKENS, learn_merges
from ..kernels.pair_index import Words, lay_out
from ..kernels.ragged import Ragged, offsets_of
from ..progress import Progress
from ..storage.work import WorkFolder
from ..tokenizer.alphabet import BYTE_OF
from ..tokenizer.building import Merges
from ..tokenizer.native import normalize, pre_tokenize
from ..tokenizer.recognise import Pipeline
from .documents import Feed, TrainingTally

logger = logging.getLogger(__name__)
NO_LIMIT = 1 << 62


def count_words(
    feeds: list[Feed], pipeline: Pipeline, work: WorkFolder, workers: int, *, show_progress: bool
) -> tuple[WordCounts, list[TrainingTally]]:
    """The words of all feeds together, and a tally for each feed."""
    by_name = {feed.plan.source.name: feed for feed in feeds}

    def count(unit: Unit, advance: Advance) -> tuple[WordCounts, TrainingTally]:
        if figures := work.figures(unit.number, ["words"]):
            return _load(work, unit), TrainingTally(**figures)
        counter, tally = WordCounter(), TrainingTally()
        for documents in by_name[unit.source.name].read(unit, tally, advance):
            counter.add(pre_tokenize(normalize(documents, pipeline.normal_form), pipeline)[0])
        counted = counter.export()
        _save(work, unit, counted, tally)
        return counted, tally

    units = [unit for feed in feeds for unit in feed.units]
    total = WordCounter()
    tallies: dict[str, list[TrainingTally]] = {name: [] for name in by_name}
    with (
        Progress("Counting words", units, shown=show_progress) as progress,
        contextlib.closing(map_units(count, units, workers, progress, lead=2)) as results,
    ):
        for unit, (counted, tally) in results:
            total.update(counted)
            tallies[unit.source.name].append(tally)
    logger.info("Counted %s distinct words.", f"{len(total):,}")
    return total.export(), [TrainingTally.total(each) for each in tallies.values()]


def _save(work: WorkFolder, unit: Unit, counted: WordCounts, tally: TrainingTally) -> None:
    """The number of words, their counts, their lengths and their bytes."""
    lengths = counted.words.lengths.astype(np.uint32)
    with work.writing(unit.number, ["words"]) as files:
        for array in (np.array([len(lengths)], np.int64), counted.counts, lengths, counted.words.values):
            files.append("words", array)
        files.figures = asdict(tally)


def _load(work: WorkFolder, unit: Unit) -> WordCounts:
    with work.path(unit.number, "words").open("rb") as file:
        size = int(np.fromfile(file, np.int64, 1)[0])
        counts, lengths = np.fromfile(file, np.int64, size), np.fromfile(file, np.uint32, size)
        return WordCounts(Ragged(np.fromfile(file, np.uint8), offsets_of(lengths)), counts)


def spell_words(counted: WordCounts, vocabulary: Vocabulary) -> Words:
    # Special tokens only shift every id by the same amount, so the kernels leave them out.
    max_tokens = min(vocabulary.vocab_size - len(vocabulary.special_tokens), BYTE_TOKENS + len(counted.words.values))
    return lay_out(counted, np.argsort(list(BYTE_OF.values())), max_tokens)


def merge_words(words: Words, vocabulary: Vocabulary, *, show_progress: bool) -> Merges:
    total = len(words.token_bytes) - BYTE_TOKENS
    with tqdm(desc="Merging", total=total, unit=" merges", disable=not show_progress, mininterval=0.5) as bar:
        pairs = learn_merges(words, vocabulary.min_frequency, vocabulary.max_token_length or NO_LIMIT, bar.update)
    tokens, merges = list(BYTE_OF), []
    for left, right in pairs.tolist():
        merges.append((tokens[left], tokens[right]))
        tokens.append(tokens[left] + tokens[right])
    return merges
