"""Learn the merges of each vocabulary size in one run, on the kernels or with the `tokenizers` library."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from ..arguments.new_tokenizer import Vocabulary
from ..cores import usable_cores
from ..corpus.batch import Tally
from ..corpus.inputs import SourcePlan
from ..errors import TokenmillError
from ..executors.base import Executor
from ..kernels.compiling import TRAINING, prepare_kernels
from ..kernels.jit import is_small_work
from ..kernels.merge import BYTE_TOKENS, merge_pairs
from ..kernels.ragged import Ragged, offsets_of
from ..storage.job import Job
from ..storage.manifests import TrainedSource
from ..tokenizer.files import BYTE_OF, SYMBOLS, Json, is_byte_level
from ..tokenizer.recognise import recognise
from ..tokenizer.steps import Pieces, PreTokenizer, Step
from .adapting import Adaptation
from .base import Base, Change
from .building import Merges, trained_tokenizer, untrained_config
from .documents import Sample, SourceFigures, read_training_text, text_bytes
from .manifest import describe_sources
from .merging import CutWords, Mixture, announce_memory, continue_merges, merge_words, mix, spell_words
from .sampling import sample
from .spec import TrainSpec
from .word_counts import CorpusCounts

MAX_PAIR_COUNT = 2**31 - 1  # the library counts pairs in 32 bits


class CutByReference(Step, frozen=True):
    """This step has the library run a tokenizer's normalizer and pre-tokenizer."""

    pipeline: str  # a tokenizer.json
    is_byte_level: bool

    @classmethod
    def of(cls, config: Json) -> "CutByReference":
        return cls(_without_vocabulary(config), is_byte_level(config))

    @cached_property
    def _reference(self) -> Tokenizer:
        return Tokenizer.from_str(self.pipeline)

    def apply(self, pieces: Pieces) -> Pieces:
        normalizer = self._reference.normalizer
        texts = pieces.texts.to_strings()
        rows = [
            self._reference.pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(text) if normalizer else text)
            for text in texts
        ]
        words = [word for row in rows for word, _ in row]
        if self.is_byte_level:
            values = np.frombuffer("".join(words).translate(str.maketrans(BYTE_OF)).encode("latin-1"), np.uint8)
            cut = Ragged(values, offsets_of(np.fromiter(map(len, words), np.int64, len(words))))
        else:
            cut = Ragged.from_bytes(list(map(str.encode, words)))
        return pieces.cut(cut, offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))


def _without_vocabulary(config: Json) -> str:
    steps = {stage: config[stage] for stage in ("normalizer", "pre_tokenizer")}
    return json.dumps(steps | {"model": {"type": "BPE", "vocab": {}, "merges": []}})


def train_by_reference(
    samples: list[Sample], pipeline: Json, vocabulary: Vocabulary, executor: Executor
) -> tuple[Merges, list[SourceFigures]]:
    """Train with the library, which counts on its own threads. The executor only shows the progress."""
    figures = []
    byte_counts = np.zeros(256, np.int64)

    def batches() -> Iterator[list[str]]:
        with executor.progress("Counting words", text_bytes(samples)) as progress:
            for source in samples:
                tally = Tally()
                for item in source.chunks:
                    for batch in read_training_text(item, progress.advance):
                        tally += batch.tally
                        byte_counts[:] += np.bincount(batch["text"].values, minlength=256)
                        if byte_counts.max() > MAX_PAIR_COUNT:  # no pair is more common than its first byte
                            raise TokenmillError(
                                "This much text can overflow the 32-bit counts of --engine tokenizers. "
                                "Pass --engine auto, or train on a sample with --max_train_bytes."
                            )
                        yield batch["text"].to_strings()
                figures.append(source.figures([tally]))

    tokenizer = Tokenizer.from_str(_without_vocabulary(pipeline))
    return _run_trainer(tokenizer, batches(), vocabulary, vocabulary.min_frequency, executor.draws_bars), figures


def _merge_by_reference(words: Mixture, vocabulary: Vocabulary) -> Merges:
    """Learn what the kernels would from a small corpus, by spelling out each word as often as it was counted."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    counts = zip(words.counted.words.to_bytes(), words.counted.counts.tolist(), strict=True)
    texts = (f"{word.decode('latin-1').translate(SYMBOLS)} " * count for word, count in counts)
    return _run_trainer(tokenizer, texts, vocabulary, words.min_count, False)


def _run_trainer(tokenizer: Tokenizer, texts: Iterator, vocabulary: Vocabulary, min_count: int, shown: bool) -> Merges:
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary.word_vocab_size,
        min_frequency=min_count,
        show_progress=shown,
        special_tokens=list(vocabulary.special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    if vocabulary.max_token_length:
        trainer.max_token_length = vocabulary.max_token_length + 1  # the library admits only shorter tokens
    tokenizer.train_from_iterator(texts, trainer=trainer)
    return [(left, right) for left, right in json.loads(tokenizer.to_str())["model"]["merges"]]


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
    if not plans:  # only special tokens are added
        return Learned({vocabulary.vocab_size: Change([])}, {}, "native")
    shown = executor.draws_bars
    has_shares = bool(spec.max_train_bytes)  # a sample is drawn in the sources' shares already
    weights = [plan.source.weight for plan in plans if plan.source.weight and not has_shares]
    prepare_kernels(TRAINING, sum(plan.train.size for plan in plans), usable_cores())
    with CorpusCounts(plans, spec, executor, output) as counts:
        mixture = mix(counts.get("words", pre_tokenizer, spec.max_train_bytes), weights, vocabulary.min_frequency)
        sources = describe_sources(plans, spec, mixture.figures, mixture.multipliers)
        announce_memory(len(mixture.counted.words), len(mixture.counted.words.values))
        if base:
            base.look_up_roles()  # on the core that merging leaves idle
        if base and (isinstance(base, Adaptation) or not base.tokenizer.is_byte_level):
            return Learned(base.learn(mixture, spec.vocabularies, show_progress=shown), sources, "native")
        if is_small_work(merge_pairs, int(mixture.counted.counts @ mixture.counted.words.lengths)):
            by_size = _prefixes(_merge_by_reference(mixture, vocabulary), spec)
        else:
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
    if base and not base.tokenizer.is_byte_level:
        raise TokenmillError(f"--engine tokenizers cannot train a tokenizer like {base.name}. Pass --engine auto.")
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
