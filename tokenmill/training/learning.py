"""The merges of each vocabulary size, from one merge run: a smaller BPE vocabulary is a prefix of a larger one."""

import json
import logging
from dataclasses import dataclass

from ..corpus.inputs import SourcePlan
from ..errors import TokenmillError
from ..executors.base import Executor
from ..kernels.merge import BYTE_TOKENS
from ..storage.job import Job
from ..storage.manifests import TrainedSource
from ..tokenizer.building import Merges, trained_tokenizer, untrained_config
from ..tokenizer.recognise import recognise
from ..tokenizer.steps import PreTokenizer
from .adapting import Adaptation
from .base import Base, Change
from .cutting import CutWords
from .manifest import describe_sources
from .memory import announce_memory
from .merging import continue_merges, merge_words, spell_words
from .mixing import Mixture, mix
from .reference import train_by_reference
from .sampling import sample
from .spec import TrainSpec
from .word_counts import CorpusCounts

logger = logging.getLogger(__name__)
# Whole lines seldom repeat, so superwords take memory by the byte of text, and learn from a sample.
SUPERWORD_SAMPLE_BYTES = 64_000_000


@dataclass(frozen=True)
class Learned:
    changes: dict[int, Change]  # by the vocabulary size that was asked for
    sources: dict[str, TrainedSource]
    engine: str


def learn_natively(
    plans: list[SourcePlan],
    spec: TrainSpec,
    pre_tokenizer: PreTokenizer,
    base: Base | None,
    executor: Executor,
    output: Job,
) -> Learned:
    """Count the words, mix the sources, and merge."""
    vocabulary = spec.vocabulary
    shown = executor.draws_bars
    has_shares = bool(spec.max_train_bytes)  # a sample is drawn in the sources' shares already
    weights = [plan.source.weight for plan in plans if plan.source.weight and not has_shares]
    with CorpusCounts(plans, spec, executor, output) as counts:
        mixture = mix(counts.get("words", pre_tokenizer, spec.max_train_bytes), weights, vocabulary.min_frequency)
        sources = describe_sources(plans, spec, mixture.figures, mixture.multipliers)
        announce_memory(len(mixture.counted.words), len(mixture.counted.words.values))
        if base:
            base.look_up_roles()  # on the core that merging leaves idle
        if isinstance(base, Adaptation):
            return Learned(base.learn(mixture, spec.vocabularies, show_progress=shown), sources, "native")
        min_count = mixture.min_count
        words = spell_words(mixture.counted, vocabulary)
        del mixture  # merging is when memory peaks
        by_size = _prefixes(merge_words(words, min_count, vocabulary, show_progress=shown), spec)
        del words
        if vocabulary.superword_fraction:
            budget = min(spec.max_train_bytes or SUPERWORD_SAMPLE_BYTES, SUPERWORD_SAMPLE_BYTES)
            phrases = counts.get("phrases", recognise(untrained_config(vocabulary)), budget)
            by_size = _with_superwords(by_size, mix(phrases, weights, vocabulary.min_frequency), spec, shown)
    return Learned(by_size, sources, "native")


def learn_by_reference(
    plans: list[SourcePlan], spec: TrainSpec, base: Base | None, executor: Executor, output: Job
) -> Learned:
    if not executor.is_local:
        logger.info("The tokenizers engine trains on one machine, so the other workers stay idle.")
    if spec.max_train_bytes:
        executor.begin(output.scratch, 0)
    samples = sample(plans, spec, spec.max_train_bytes, output.scratch, executor)
    pipeline = base.pipeline if base else untrained_config(spec.vocabulary)
    merges, figures = train_by_reference(samples, pipeline, spec.vocabulary, executor)
    sources = describe_sources(plans, spec, figures, [1] * len(plans))
    return Learned(_prefixes(merges, spec), sources, "tokenizers")


def _prefixes(merges: Merges, spec: TrainSpec) -> dict[int, Change]:
    return {
        each.vocab_size: Change(merges[: each.word_vocab_size - len(each.special_tokens) - BYTE_TOKENS])
        for each in spec.vocabularies
    }


def _with_superwords(by_size: dict[int, Change], phrases: Mixture, spec: TrainSpec, shown: bool) -> dict[int, Change]:
    sampled = sum(each.tally.trained_bytes for each in phrases.figures)
    if not sampled:
        raise TokenmillError("Every document is too large for the superword sample. Pass --max_document_chars.")
    logger.info("Learning superwords from %.1f MB of text.", sampled / 1e6)
    longer = {}
    for each in spec.vocabularies:
        merges = by_size[each.vocab_size].merges
        model = json.loads(trained_tokenizer(each, merges).to_str())["model"]
        more = continue_merges(
            CutWords(phrases.counted, model).cut,
            phrases.min_count,
            model,
            added_tokens=each.special_tokens,
            how_many=each.vocab_size - len(model["vocab"]),
            vocabulary=each,
            show_progress=shown,
        )
        longer[each.vocab_size] = Change(merges + more)
    return longer
