"""The training job plans the corpus, counts its words, learns merges from those, and publishes the tokenizer."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import msgspec

from ..arguments import TrainArguments
from ..arguments.checks import require
from ..arguments.new_tokenizer import Vocabulary, adds_only_special_tokens, base_argument, resolve_vocabulary
from ..arguments.sources import recorded_arguments, settings_of
from ..cores import usable_cores
from ..corpus.inputs import SourcePlan, input_digests, require_inputs_unchanged
from ..corpus.plan import plan_corpus, without_held_out
from ..corpus.source import Source
from ..errors import TokenmillError
from ..executors.base import Executor
from ..jobs import corpus_of, destination_of, output_folder, require_arguments, run_job
from ..kernels.compiling import TRAINING, prepare_kernels
from ..kernels.jit import is_small_work
from ..kernels.merge import merge_pairs
from ..publishing.hub import Repository
from ..publishing.tiktoken import TIKTOKEN_FILES, export_tiktoken, tiktoken_pattern
from ..storage.fingerprints import fingerprint
from ..storage.job import Job, Key, open_job
from ..storage.locations import Location
from ..storage.manifests import SWEEP_FOLDER, BaseTokenizer, TrainedSource, TrainingManifest
from ..storage.store import Store
from ..tokenizer.files import SENTENCEPIECE_FILE, TOKENIZER_FILES, is_byte_level
from ..tokenizer.patterns import dialect_warnings
from ..tokenizer.recognise import choose_engine, recognise
from ..tokenizer.steps import PreTokenizer
from . import TrainSpec
from .adapting import adapt, extended, fit_to_base, retrained
from .base_tokenizer import Base
from .building import Learned, describe_sources, new_model, save_tokenizer, untrained_config
from .by_library import CutByReference, merge_by_reference, train_by_reference, without_vocabulary
from .counting import adopt_counts, count_corpus
from .merging import Merges, Mixture, announce_memory, continue_merges, merge_words, mix, spell_words
from .sampling import sample

logger = logging.getLogger(__name__)
# Whole lines seldom repeat, so superwords take memory by the byte of text, and learn from a sample.
SUPERWORD_SAMPLE_BYTES = 64_000_000
MAX_LAYOUT_THREADS = 8  # laying out the words for merging is bound by memory

Trained = tuple[list[Learned], dict[str, TrainedSource]]  # a model for each of a spec's vocabularies, and its sources


@dataclass(frozen=True)
class TrainResult:
    """This is what `train_tokenizer` made, or found."""

    output_dir: Location  # a Path, or a URL as a str
    vocab_size: int  # the real one, which is smaller than asked where the corpus cannot fill it
    num_documents: int
    num_bytes: int
    engine: str
    up_to_date: bool  # the folder already held this tokenizer, so no training was done
    hub_url: str | None = None  # with push_to_hub


def train_tokenizer(arguments: TrainArguments, *, dataset: Any = None) -> TrainResult:
    """Train a byte-level BPE tokenizer into `arguments.output_dir`. Bad input raises `TokenmillError`.

    `dataset` takes the place of `train_file`: a `Dataset`, an `IterableDataset` or any iterable of str.
    """
    require_arguments(arguments, TrainArguments, "train_tokenizer")
    sources = () if adds_only_special_tokens(arguments) else corpus_of(arguments, dataset)
    return run_job(arguments, functools.partial(_train, arguments, sources))


def _train(arguments: TrainArguments, sources: tuple[Source, ...], executor: Executor) -> TrainResult:
    # These find every fault that can be found before any text is read.
    folder = output_folder(arguments)
    base = Base(argument, arguments, folder.location) if (argument := base_argument(arguments)) else None
    spec = _spec_of(arguments, base)
    pre_tokenizer = _choose_engine(arguments, spec.vocabulary, base)
    repository = _repository_of(arguments, folder)

    with open_job(destination_of(arguments, folder), TrainingManifest, is_shared=not executor.is_local) as job:
        plans = plan_corpus(sources, folder.location, scratch=job.scratch, show_progress=executor.draws_bars)
        is_repeatable = all(plan.train.is_repeatable for plan in plans)
        key = Key(_fingerprint(spec, plans), is_repeatable, settings_of(arguments), input_digests(plans))
        manifest = job.current(key, may_be_edited=True)
        up_to_date = manifest is not None
        if manifest is None:
            stale = _make_room(job, spec, base, adopts_counts=not any(source.cache_dir for source in sources))
            executor.begin(job.scratch, sum(plan.train.size for plan in plans))
            kept = without_held_out(plans, executor)
            if pre_tokenizer:
                trained = _learn_natively(kept, spec, pre_tokenizer, base, executor, job)
            else:
                trained = _learn_by_library(kept, spec, base, executor, job)
            engine = "native" if pre_tokenizer else "tokenizers"
            manifest = _stage(trained, arguments, spec, plans, base, engine, job.staging)
            require_inputs_unchanged(plans)
            job.publish(manifest, stale=stale - manifest.files.keys())
        hub_url = repository.upload(folder, manifest, sources) if repository else None
    return TrainResult(
        output_dir=folder.location,
        vocab_size=manifest.vocab_size,
        num_documents=sum(source.documents for source in manifest.sources.values()),
        num_bytes=sum(source.bytes for source in manifest.sources.values()),
        engine=manifest.engine,
        up_to_date=up_to_date,
        hub_url=hub_url,
    )


def _learn_natively(
    plans: list[SourcePlan], spec: TrainSpec, cut: PreTokenizer, base: Base | None, executor: Executor, job: Job
) -> Trained:
    """Count each chunk's words, add them up, mix the sources, and merge."""
    vocabulary = spec.vocabulary
    if base and not plans:
        return [extended(base, vocabulary.special_tokens, [], [])], {}
    shows_bar = executor.draws_bars
    # A sample is drawn in the sources' shares already.
    weights = [plan.source.weight for plan in plans if plan.source.weight and not spec.max_train_bytes]
    prepare_kernels(TRAINING, sum(plan.train.size for plan in plans), usable_cores())
    with _background_work() as (background, start_background):
        count = functools.partial(count_corpus, plans, spec, executor, job, background)
        words = mix(count("words", cut, spec.max_train_bytes), weights, vocabulary.min_frequency)
        sources = describe_sources(plans, spec, words.figures, words.multipliers)
        announce_memory(words.counted.words)
        if base:
            background.submit(lambda: base.class_roles)  # it imports transformers, which takes as long as merging
        if base and (base.argument != "pipeline_from" or not base.tokenizer.is_byte_level):
            start_background()
            return adapt(base, words, spec, shows_bar), sources
        if is_small_work(merge_pairs, int(words.counted.counts @ words.counted.words.lengths)):
            merges = merge_by_reference(words, vocabulary)
        else:
            threads = min(executor.workers, usable_cores(), MAX_LAYOUT_THREADS)
            laid_out, min_count = spell_words(words.counted, vocabulary, threads), words.min_count
            del words  # merging is when memory peaks
            merges = merge_words(laid_out, min_count, vocabulary, shows_bar, threads, start_background)
            del laid_out
        if not vocabulary.superword_fraction:
            return [_learned(each, merges, base) for each in spec.vocabularies], sources
        budget = min(spec.max_train_bytes or SUPERWORD_SAMPLE_BYTES, SUPERWORD_SAMPLE_BYTES)
        counted = count("phrases", recognise(untrained_config(vocabulary)), budget)
        return _with_superwords(merges, mix(counted, weights, vocabulary.min_frequency), spec, shows_bar), sources


@contextlib.contextmanager
def _background_work() -> Iterator[tuple[ThreadPoolExecutor, Callable[[], None]]]:
    """Give a thread for work that can wait until merging leaves a core idle, and the function that lets it start."""
    may_start = threading.Event()
    with ThreadPoolExecutor(1) as background:
        background.submit(may_start.wait)
        try:
            yield background, may_start.set
        finally:
            may_start.set()


def _learn_by_library(
    plans: list[SourcePlan], spec: TrainSpec, base: Base | None, executor: Executor, job: Job
) -> Trained:
    if base and not base.tokenizer.is_byte_level:
        raise TokenmillError(f"--engine tokenizers cannot train a tokenizer like {base.name}. Pass --engine auto.")
    if not executor.is_local:
        logger.info("The tokenizers engine trains on one machine, so the other workers stay idle.")
    samples = sample(plans, spec, spec.max_train_bytes, job.scratch, executor)
    pipeline = base.pipeline if base else untrained_config(spec.vocabulary)
    merges, figures = train_by_reference(samples, pipeline, spec.vocabulary, executor)
    sources = describe_sources(plans, spec, figures, [1] * len(plans))
    return [_learned(each, merges, base) for each in spec.vocabularies], sources


def _learned(vocabulary: Vocabulary, merges: Merges, base: Base | None) -> Learned:
    """Return the model of one size, which has the first of the largest size's merges."""
    merges = merges[: vocabulary.word_merges]
    return retrained(base, vocabulary, [], merges) if base else (new_model(vocabulary, merges), {})


def _with_superwords(merges: Merges, phrases: Mixture, spec: TrainSpec, shows_bar: bool) -> list[Learned]:
    """Return the model of each size, filled up with merges that may span words."""
    sampled = sum(each.tally.trained_bytes for each in phrases.figures)
    require(sampled, "Every document is too large for the superword sample. Pass --max_document_chars.")
    logger.info("Learning superwords from %.1f MB of text.", sampled / 1e6)
    learned: list[Learned] = []
    for each in spec.vocabularies:
        model = new_model(each, merges[: each.word_merges])
        more = continue_merges(phrases, model, each.vocab_size - len(model["vocab"]), each, shows_bar)
        learned.append((new_model(each, model["merges"] + more), {}))
    return learned


def _stage(
    trained: Trained,
    arguments: TrainArguments,
    spec: TrainSpec,
    plans: list[SourcePlan],
    base: Base | None,
    engine: str,
    staging: Store,
) -> TrainingManifest:
    """Write each size of the sweep as training it alone would, and then the tokenizer itself. Return its manifest."""
    learned, sources = trained

    def write(vocabulary: Vocabulary, arguments: TrainArguments, folder: Store) -> TrainingManifest:
        folder.path.mkdir(parents=True, exist_ok=True)
        vocab_size = save_tokenizer(learned[spec.vocabularies.index(vocabulary)], vocabulary, base, folder.path)
        if spec.export_tiktoken:
            export_tiktoken(folder.path)
        return TrainingManifest(
            vocab_size=vocab_size,
            engine=engine,
            base=BaseTokenizer(base.tokenizer.vocab_size, base.tokenizer.sha256) if base else None,
            sources=sources,
            arguments=recorded_arguments(arguments),
            vocabulary=msgspec.to_builtins(vocabulary),
            files={name: folder.sha256(name) for name in sorted(folder.files())},
        )

    for vocabulary in spec.sweep:
        folder = staging / f"{SWEEP_FOLDER}/{vocabulary.vocab_size}"
        alone = dataclasses.replace(arguments, vocab_size=vocabulary.vocab_size, sweep_vocab_sizes=None)
        manifest = write(vocabulary, alone, folder)
        manifest.fingerprint = _fingerprint(msgspec.structs.replace(spec, vocabulary=vocabulary, sweep=()), plans)
        manifest.settings = settings_of(alone)
        manifest.record_inputs(input_digests(plans), folder)
        folder.write_json(manifest.file_name, manifest.to_dict())
    manifest = write(spec.vocabulary, arguments, staging)
    if manifest.vocab_size < spec.vocabulary.vocab_size:
        logger.warning(
            f"The corpus cannot fill the vocabulary: it has {manifest.vocab_size} tokens, not the "
            f"{spec.vocabulary.vocab_size} of --vocab_size. Add text, or lower --min_frequency."
        )
    if any(left.startswith("#version") for left, _ in learned[0][0]["merges"]):
        logger.warning("A merge starts with '#version', which readers of merges.txt skip. Load tokenizer.json.")
    return manifest


def _make_room(job: Job, spec: TrainSpec, base: Base | None, *, adopts_counts: bool) -> set[str]:
    """Stop if the user's own files are in the way. Return those that must go unless the run writes them anew."""
    names = [*TOKENIZER_FILES, *(TIKTOKEN_FILES if spec.export_tiktoken else ())]
    names += [f"{SWEEP_FOLDER}/{each.vocab_size}/{name}" for each in spec.sweep for name in names]
    # Loaders would prefer a SentencePiece model to the new tokenizer.json, or mix the two.
    stale = [SENTENCEPIECE_FILE, *TOKENIZER_FILES] if base and not base.tokenizer.is_byte_level else []
    job.require_room_for([*names, *stale])
    if adopts_counts:
        adopt_counts(job.folder)
    return set(stale)


def _fingerprint(spec: TrainSpec, plans: list[SourcePlan]) -> str:
    inputs = [
        [plan.source.name, plan.source.weight, spec.text_of(plan), plan.train.identity, plan.validation.identity]
        for plan in plans
    ]
    return fingerprint([spec, inputs])


def _spec_of(arguments: TrainArguments, base: Base | None) -> TrainSpec:
    sizes = [None, *sorted(set(arguments.sweep_vocab_sizes or ()))]
    vocabularies = [resolve_vocabulary(arguments, size) for size in sizes]
    if base:
        vocabularies = [fit_to_base(each, base, arguments.replace_tokens) for each in vocabularies]
    draws_sample = arguments.max_train_bytes or arguments.superword_fraction
    return TrainSpec(
        vocabulary=vocabularies[0],
        sweep=tuple(vocabularies[1:]),
        base_digest=base.tokenizer.files.digest if base else None,
        base_argument=base.argument if base else "extend_tokenizer",
        replace_tokens=arguments.replace_tokens,
        val_fraction=arguments.val_fraction or 0,
        split_seed=arguments.split_seed if arguments.val_fraction else 0,
        max_train_bytes=arguments.max_train_bytes,
        sample_seed=arguments.seed if draws_sample else 0,
        export_tiktoken=arguments.export_tiktoken,
    )


def _choose_engine(arguments: TrainArguments, vocabulary: Vocabulary, base: Base | None) -> PreTokenizer | None:
    """Return the steps that cut text into words, or None to train with the library. Check any tiktoken export too."""
    config = base.pipeline if base else untrained_config(msgspec.structs.replace(vocabulary, superword_fraction=None))
    pre_tokenizer, why = choose_engine(config, arguments.engine, fallback="native, on words that tokenizers cuts")
    logger.info(why)
    for warning in dialect_warnings(vocabulary.split_pattern or ""):
        logger.warning("--split_pattern has %s", warning)
    if arguments.export_tiktoken:
        outline = base and config | {"added_tokens": base.tokenizer.config["added_tokens"]}
        tiktoken_pattern(outline or untrained_config(vocabulary))
    if pre_tokenizer is None and arguments.engine == "auto":  # the kernels still count and merge
        return PreTokenizer((CutByReference(without_vocabulary(config), is_byte_level(config)),))
    return pre_tokenizer


def _repository_of(arguments: TrainArguments, folder: Store) -> Repository | None:
    if not arguments.push_to_hub:
        return None
    name = arguments.hub_model_id or (folder.name if folder.is_remote else folder.path.resolve().name)
    return Repository(name, private=arguments.hub_private_repo, overwrite=arguments.overwrite_output_dir)
