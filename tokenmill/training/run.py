"""The training job goes from the arguments to the published folder."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..arguments import TrainArguments
from ..arguments.new_tokenizer import Vocabulary, adds_only_special_tokens, base_argument, resolve_vocabulary
from ..arguments.sources import recorded_arguments, settings_of
from ..corpus.inputs import SourcePlan, input_digests, require_inputs_unchanged
from ..corpus.plan import plan_corpus, without_held_out
from ..corpus.source import Source
from ..executors.base import Executor
from ..jobs import corpus_of, destination_of, output_folder, require_arguments, run_job
from ..publishing.hub import Repository
from ..publishing.tiktoken import TIKTOKEN_FILES, export_tiktoken, tiktoken_pattern
from ..storage.fingerprints import fingerprint
from ..storage.job import Destination, Key, open_job
from ..storage.locations import Location
from ..storage.manifests import SWEEP_FOLDER, BaseTokenizer, TrainingManifest
from ..storage.store import Store
from ..tokenizer.files import SENTENCEPIECE_FILE, SYMBOLS, TOKENIZER_FILES, transformers_config
from ..tokenizer.recognise import choose_engine, log_engine
from ..tokenizer.steps import PreTokenizer
from .adapting import Extension, Pruning, Replacement
from .base import Base, Retraining
from .building import save_tokenizer, trained_tokenizer, untrained_config, warn_about_dialect
from .learning import CutByReference, Learned, learn_by_reference, learn_natively
from .spec import TrainSpec
from .word_counts import adopt_counts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainJob:
    sources: tuple[Source, ...]
    spec: TrainSpec
    pre_tokenizer: PreTokenizer | None  # None to train on the reference
    base: Base | None
    destination: Destination
    repository: Repository | None
    recorded_arguments: dict[str, Any]  # for training.json
    settings: dict[str, Any]


@dataclass(frozen=True)
class TrainResult:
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
    return run_job(arguments, lambda executor: train(_job_of(arguments, sources), executor))


def train(job: TrainJob, executor: Executor) -> TrainResult:
    with open_job(job.destination, TrainingManifest, is_shared=not executor.is_local) as output:
        plans = plan_corpus(
            job.sources,
            output.folder.location,
            scratch=output.scratch,
            show_progress=executor.draws_bars,
        )
        manifest = output.current(_key_of(job, plans), may_be_edited=True)
        up_to_date = manifest is not None
        if manifest is None:
            # Loaders would prefer a SentencePiece model to the new tokenizer.json, or mix the two.
            stale = [SENTENCEPIECE_FILE, *TOKENIZER_FILES] if job.base and not job.base.tokenizer.is_byte_level else []
            output.require_room_for([*_first_names(job.spec), *stale])
            if not any(source.cache_dir for source in job.sources):
                adopt_counts(output.folder)
            executor.begin(output.scratch, sum(plan.train.size for plan in plans))
            kept = without_held_out(plans, executor)
            if job.pre_tokenizer:
                learned = learn_natively(kept, job.spec, job.pre_tokenizer, job.base, executor, output)
            else:
                learned = learn_by_reference(kept, job.spec, job.base, executor, output)
            manifest = _stage(job, plans, learned, output.staging.path)
            require_inputs_unchanged(plans)
            output.publish(manifest, stale=set(stale) - manifest.files.keys())
        hub_url = job.repository.upload(output.folder, manifest, job.sources) if job.repository else None
    return TrainResult(
        output_dir=output.folder.location,
        vocab_size=manifest.vocab_size,
        num_documents=sum(source.documents for source in manifest.sources.values()),
        num_bytes=sum(source.bytes for source in manifest.sources.values()),
        engine=manifest.engine,
        up_to_date=up_to_date,
        hub_url=hub_url,
    )


def _key_of(job: TrainJob, plans: list[SourcePlan]) -> Key:
    return Key(
        _fingerprint(job.spec, plans),
        is_repeatable=all(plan.train.is_repeatable for plan in plans),
        settings=job.settings,
        inputs=input_digests(plans),
    )


def _fingerprint(spec: TrainSpec, plans: list[SourcePlan]) -> str:
    inputs = [
        [plan.source.name, plan.source.weight, spec.text_of(plan), plan.train.identity, plan.validation.identity]
        for plan in plans
    ]
    return fingerprint([spec, inputs])


def _first_names(spec: TrainSpec) -> list[str]:
    """Return the files that are known before the run."""
    names = [*TOKENIZER_FILES, *(TIKTOKEN_FILES if spec.export_tiktoken else ())]
    return names + [f"{SWEEP_FOLDER}/{each.vocab_size}/{name}" for each in spec.sweep for name in names]


def _stage(job: TrainJob, plans: list[SourcePlan], learned: Learned, staging: Path) -> TrainingManifest:
    """Write each size of the sweep as a whole folder of its own, and then the tokenizer itself."""
    for vocabulary in job.spec.sweep:
        folder = staging / SWEEP_FOLDER / str(vocabulary.vocab_size)
        folder.mkdir(parents=True)
        alone = _write_tokenizer(job, job.spec.alone(vocabulary), plans, learned, folder)
        alone.arguments = alone.arguments | {"vocab_size": vocabulary.vocab_size, "sweep_vocab_sizes": None}
        alone.settings = {name: value for name, value in job.settings.items() if name != "sweep_vocab_sizes"}
        alone.settings["vocab_size"] = vocabulary.vocab_size
        alone.record_inputs(input_digests(plans), Store(folder))
        Store(folder).write_json(TrainingManifest.file_name, alone.to_dict())
    manifest = _write_tokenizer(job, job.spec, plans, learned, staging)
    asked = job.spec.vocabulary.vocab_size
    if manifest.vocab_size < asked:
        logger.warning(
            "The corpus cannot fill the vocabulary: it has %d tokens, not the %d of --vocab_size. "
            "Add text, or lower --min_frequency.",
            manifest.vocab_size,
            asked,
        )
    if any(left.startswith("#version") for left, _ in learned.changes[asked].merges):
        logger.warning("A merge starts with '#version', which readers of merges.txt skip. Load tokenizer.json.")
    return manifest


def _write_tokenizer(
    job: TrainJob, spec: TrainSpec, plans: list[SourcePlan], learned: Learned, folder: Path
) -> TrainingManifest:
    vocabulary = spec.vocabulary
    change = learned.changes[vocabulary.vocab_size]
    if job.base:
        vocab_size = job.base.save(change, vocabulary, folder)
        base = BaseTokenizer(job.base.tokenizer.vocab_size, job.base.tokenizer.sha256)
    else:
        settings = transformers_config(untrained_config(vocabulary), vocabulary.roles, vocabulary.model_max_length)
        save_tokenizer(trained_tokenizer(vocabulary, change.merges), settings, folder)
        base = None
        vocab_size = len(vocabulary.special_tokens) + len(SYMBOLS) + len(change.merges)
    if spec.export_tiktoken:
        export_tiktoken(folder)
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return TrainingManifest(
        fingerprint=_fingerprint(spec, plans),
        vocab_size=vocab_size,
        engine=learned.engine,
        base=base,
        sources=learned.sources,
        arguments=job.recorded_arguments,
        vocabulary=msgspec.to_builtins(vocabulary),
        files={name: Store(folder).sha256(name) for name in names},
    )


# Every fault that can be found before any text is read is found below.


def _job_of(arguments: TrainArguments, sources: tuple[Source, ...]) -> TrainJob:
    folder = output_folder(arguments)
    vocabulary = resolve_vocabulary(arguments)
    sweep = tuple(resolve_vocabulary(arguments, size) for size in sorted(set(arguments.sweep_vocab_sizes or ())))
    base = _base_of(arguments, vocabulary.roles, folder.location)
    if base:
        vocabulary = base.complete(vocabulary)
        sweep = tuple(map(base.complete, sweep))
    pre_tokenizer = _choose_engine(arguments, vocabulary, base)
    if arguments.export_tiktoken:
        outline = base and base.pipeline | {"added_tokens": base.tokenizer.config["added_tokens"]}
        tiktoken_pattern(outline or untrained_config(vocabulary))
    repository = None
    if arguments.push_to_hub:
        folder_name = folder.name if folder.is_remote else folder.path.resolve().name
        name = arguments.hub_model_id or folder_name
        repository = Repository(name, private=arguments.hub_private_repo, overwrite=arguments.overwrite_output_dir)
    draws_sample = arguments.max_train_bytes or arguments.superword_fraction
    spec = TrainSpec(
        vocabulary=vocabulary,
        sweep=sweep,
        base_digest=base.tokenizer.files.digest if base else None,
        base_argument=base_argument(arguments) or "extend_tokenizer",
        replace_tokens=arguments.replace_tokens,
        val_fraction=arguments.val_fraction or 0,
        split_seed=arguments.split_seed if arguments.val_fraction else 0,
        max_train_bytes=arguments.max_train_bytes,
        sample_seed=arguments.seed if draws_sample else 0,
        export_tiktoken=arguments.export_tiktoken,
    )
    return TrainJob(
        sources=sources,
        spec=spec,
        pre_tokenizer=pre_tokenizer,
        base=base,
        destination=destination_of(arguments, folder),
        repository=repository,
        recorded_arguments=recorded_arguments(arguments),
        settings=settings_of(arguments),
    )


def _base_of(arguments: TrainArguments, roles: dict[str, str], folder: Location) -> Base | None:
    cache_dir = arguments.cache_dir
    if arguments.extend_tokenizer and arguments.replace_tokens:
        return Replacement(
            arguments.extend_tokenizer, roles, folder, cache_dir=cache_dir, how_many=arguments.replace_tokens
        )
    if arguments.extend_tokenizer:
        return Extension(arguments.extend_tokenizer, roles, folder, cache_dir=cache_dir)
    if arguments.prune_tokenizer:
        return Pruning(arguments.prune_tokenizer, roles, folder, cache_dir=cache_dir)
    if arguments.pipeline_from:
        return Retraining(arguments.pipeline_from, roles, folder, cache_dir=cache_dir)
    return None


def _choose_engine(arguments: TrainArguments, vocabulary: Vocabulary, base: Base | None) -> PreTokenizer | None:
    """Return the steps that cut text into words, or None to train on the reference."""
    config = base.pipeline if base else untrained_config(msgspec.structs.replace(vocabulary, superword_fraction=None))
    pre_tokenizer = choose_engine(config, arguments.engine)
    log_engine(config, arguments.engine, fallback="native, on words that tokenizers cuts")
    warn_about_dialect(vocabulary.split_pattern or "")
    if pre_tokenizer is None and arguments.engine == "auto":
        return PreTokenizer((CutByReference.of(config),))  # the kernels still count and merge
    return pre_tokenizer
