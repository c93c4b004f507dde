"""`train_tokenizer`. Every fault that can be found before any text is read is found here."""

from typing import Any

import msgspec

from ..arguments.scripts import TrainArguments
from ..arguments.sources import recorded_arguments, settings_of
from ..arguments.vocabulary import adds_only_special_tokens, base_argument, resolve_vocabulary
from ..corpus.spec import Source
from ..executors.launching import run_job
from ..jobs import corpus_of, destination_of, output_folder, require_arguments, workers_of
from ..publishing.hub import Repository
from ..publishing.tiktoken import tiktoken_pattern
from ..storage.locations import Location
from ..tokenizer.building import untrained_config, warn_about_dialect
from ..tokenizer.recognise import choose_engine, log_engine
from ..tokenizer.steps import PreTokenizer
from ..tokenizer.vocabulary import Vocabulary
from ..training.adapting import Extension, Pruning, Replacement
from ..training.base import Base, Retraining
from ..training.learning import CutByReference
from ..training.run import TrainJob, TrainResult, train
from ..training.spec import TrainSpec


def train_tokenizer(arguments: TrainArguments, *, dataset: Any = None) -> TrainResult:
    """Train a byte-level BPE tokenizer into `arguments.output_dir`. Bad input raises `TokenmillError`.

    `dataset` takes the place of `train_file`: a `Dataset`, an `IterableDataset` or any iterable of str.
    """
    require_arguments(arguments, TrainArguments, "train_tokenizer")
    sources = () if adds_only_special_tokens(arguments) else corpus_of(arguments, dataset)
    return run_job(workers_of(arguments), lambda executor: train(_job_of(arguments, sources), executor))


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
    """The steps that cut text into words, or None to train on the reference."""
    config = base.pipeline if base else untrained_config(msgspec.structs.replace(vocabulary, superword_fraction=None))
    pre_tokenizer = choose_engine(config, arguments.engine)
    log_engine(config, arguments.engine, fallback="native, on words that tokenizers cuts")
    warn_about_dialect(vocabulary.split_pattern or "")
    if pre_tokenizer is None and arguments.engine == "auto":
        return PreTokenizer((CutByReference.of(config),))  # the kernels still count and merge
    return pre_tokenizer
