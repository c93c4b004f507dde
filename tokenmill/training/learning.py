"""The merges of each vocabulary size, from one merge run: a smaller BPE vocabulary is a prefix of a larger one."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Any

from ..arguments.scripts import TrainArguments
from ..corpus.plan import SourcePlan
from ..errors import TokenmillError
from ..executors.base import Executor
from ..kernels.merge import BYTE_TOKENS
from ..storage.output import Output
from ..tokenizer.building import Merges, trained_tokenizer, untrained_config, warn_about_dialect
from ..tokenizer.recognise import choose_engine, log_engine, recognise
from ..tokenizer.vocabulary import Vocabulary
from .census import CensusTaker, Question
from .documents import whole_feed
from .extending import Base
from .memory import announce_memory
from .merging import continue_merges, merge_words, spell_words
from .reference import train_by_reference
from .sampling import sample
from .sources import describe_sources

logger = logging.getLogger(__name__)
# Whole lines seldom repeat, so superwords take memory by the byte of text, and learn from a sample.
SUPERWORD_SAMPLE_BYTES = 64_000_000


@dataclass(frozen=True)
class Learned:
    merges: dict[int, Merges]  # by the vocabulary size that was asked for; of an extension, the new ones
    sources: dict[str, Any]
    engine: str


class Learner:
    """Creating one chooses the engine. The first of `vocabularies` is the largest."""

    def __init__(self, arguments: TrainArguments, vocabularies: list[Vocabulary], base: Base | None) -> None:
        self._arguments, self._vocabularies, self._base = arguments, vocabularies, base
        words_only = (
            base.tokenizer.config if base else untrained_config(replace(vocabularies[0], superword_fraction=None))
        )
        self._pre_tokenizer = choose_engine(words_only, arguments.engine)
        log_engine(words_only, arguments.engine)
        warn_about_dialect(vocabularies[0].split_pattern or "")
        if self._pre_tokenizer is None and (feature := arguments.native_only_feature()):
            raise TokenmillError(f"--split_pattern runs on the tokenizers engine, which {feature}")

    def learn(self, plans: list[SourcePlan], executor: Executor, output: Output) -> Learned:
        given, largest = self._arguments, self._vocabularies[0]
        if self._pre_tokenizer is None:
            return self._learn_by_reference(plans, executor, output)
        questions = [Question(self._pre_tokenizer, given.max_train_bytes)]
        if largest.superword_fraction:
            budget = min(given.max_train_bytes or SUPERWORD_SAMPLE_BYTES, SUPERWORD_SAMPLE_BYTES)
            questions.append(Question(recognise(untrained_config(largest)), budget))
        with CensusTaker(plans, questions, given, executor, output) as taker:
            census = taker.take(0)
            sources = describe_sources(plans, census.intakes, census.multipliers, given)
            announce_memory(len(census.counted.words), len(census.counted.words.values))
            min_count, shown = census.min_count, given.show_progress
            if base := self._base:
                merges = continue_merges(
                    census.counted, min_count, base.model, base.added_tokens, largest, show_progress=shown
                )
            else:
                words = spell_words(census.counted, largest)
                del census  # merging is when memory peaks
                merges = merge_words(words, min_count, largest, show_progress=shown)
                del words
            by_size = self._prefixes(merges)
            if largest.superword_fraction:
                self._add_superwords(by_size, taker)
        return Learned(by_size, sources, "native")

    def _prefixes(self, merges: Merges) -> dict[int, Merges]:
        given_ids = self._base.tokenizer.vocab_size if self._base else BYTE_TOKENS
        return {
            each.vocab_size: merges[: each.word_vocab_size - len(each.special_tokens) - given_ids]
            for each in self._vocabularies
        }

    def _add_superwords(self, by_size: dict[int, Merges], taker: CensusTaker) -> None:
        phrases, shown = taker.take(1), self._arguments.show_progress
        sampled = sum(intake.tally.trained_bytes for intake in phrases.intakes)
        if not sampled:
            raise TokenmillError("Every document is too large for the superword sample. Pass --max_document_chars.")
        logger.info("Learning superwords from %.1f MB of text.", sampled / 1e6)
        for each in self._vocabularies:
            model = json.loads(trained_tokenizer(each, by_size[each.vocab_size]).to_str())["model"]
            by_size[each.vocab_size] += continue_merges(
                phrases.counted, phrases.min_count, model, each.special_tokens, each, show_progress=shown
            )

    def _learn_by_reference(self, plans: list[SourcePlan], executor: Executor, output: Output) -> Learned:
        given = self._arguments
        if not executor.is_local:
            logger.warning("The tokenizers engine trains on one machine, so the other workers stay idle.")
        feeds = [whole_feed(plan, given) for plan in plans]
        if given.max_train_bytes:
            executor.begin(output.scratch, 0)
            feeds = sample(feeds, given.max_train_bytes, executor, show_progress=given.show_progress)
        merges, tallies = train_by_reference(feeds, self._vocabularies[0], show_progress=given.show_progress)
        intakes = [feed.summarize(tally) for feed, tally in zip(feeds, tallies, strict=True)]
        return Learned(self._prefixes(merges), describe_sources(plans, intakes, [1] * len(plans), given), "tokenizers")
