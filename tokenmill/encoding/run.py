"""The encoding job goes from the arguments to the published token files."""

import contextlib
import logging
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from ..arguments import EncodeArguments
from ..arguments.sources import evaluation_sources, settings_of
from ..cores import usable_cores
from ..corpus.inputs import Input, SourcePlan, input_digests, require_inputs_unchanged
from ..corpus.plan import plan_corpus
from ..corpus.source import Source
from ..errors import TokenmillError
from ..executors.base import Executor
from ..formats import FORMATS
from ..formats.split import ORIGINS_FILE
from ..jobs import corpus_of, destination_of, output_folder, require_arguments, run_job, tokens_folder
from ..kernels.compiling import ENCODING, prepare_kernels
from ..storage.fingerprints import fingerprint
from ..storage.job import Key, open_job, scratch_folder
from ..storage.locations import Location
from ..storage.manifests import SPLITS, EncodedSource, TokenManifest
from ..storage.store import Store, is_inside
from .appending import kept_files, new_installment, require_appendable
from .encoder import Encoder
from .overlaps import about_evaluation_data
from .pipeline import count_corpus, write_corpus
from .shards import Layout
from .spec import encoder_of
from .stream import CHUNK_BYTES

logger = logging.getLogger(__name__)
MANY_WORKERS = 16  # more than one file's writer keeps up with


@dataclass(frozen=True)
class EncodeResult:
    """This holds what `encode_corpus` wrote, or with `count_only` would write."""

    tokens_dir: Location  # a Path, or a URL as a str
    train_tokens: int
    train_documents: int
    val_tokens: int
    val_documents: int
    num_bytes: int
    dtype: str
    up_to_date: bool  # the folder already held these files, so nothing was done
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's figures, as in meta.json


def encode_corpus(arguments: EncodeArguments, *, dataset: Any = None) -> EncodeResult:
    """Encode a corpus into token files. Bad input raises `TokenmillError`.

    `dataset` takes the place of `train_file`: a `Dataset`, an `IterableDataset` or any iterable of str.
    """
    require_arguments(arguments, EncodeArguments, "encode_corpus")
    sources = corpus_of(arguments, dataset)
    run = _count if arguments.count_only else _encode
    return run_job(arguments, lambda executor: run(arguments, sources, executor))


def _encode(arguments: EncodeArguments, sources: tuple[Source, ...], executor: Executor) -> EncodeResult:
    encoder, tokenizer_files = encoder_of(arguments, sources)
    spec = encoder.spec
    destination = destination_of(arguments, tokens_folder(arguments))
    layout = _layout_of(encoder, destination.folder)
    has_checkpoints = spec.shard_tokens is not None and spec.shuffle_seed is None
    with open_job(
        destination, TokenManifest, is_shared=not executor.is_local, keep_work_in_bucket=has_checkpoints
    ) as job:
        earlier = TokenManifest.read(job.folder) if arguments.append else None
        names = [source.name for source in sources]
        if earlier and len(earlier.sources) == len(sources) == 1:  # its name may come from its files
            sources = (structs.replace(sources[0], name=next(iter(earlier.sources))),)
        plans, evaluation = _plan(sources, arguments, job.scratch, executor)
        key = _key_of(arguments, encoder, layout, dict(zip(names, plans, strict=True)), evaluation)
        if arguments.append:
            require_appendable(plans, spec)
        new = new_installment(plans, key, earlier, job.folder) if earlier else plans
        if earlier and not any(plan.train.stamps for plan in new):
            if not job.current(replace(key, fingerprint=earlier.fingerprint)):
                raise TokenmillError(f"{job.folder} is damaged. Encode afresh, without --append.")
            return _result(arguments, spec, earlier.sources, up_to_date=True)
        if not earlier and (current := job.current(key)):
            return _result(arguments, spec, current.sources, up_to_date=True)
        job.require_room_for([*(layout.shard_name(split, 0) for split in SPLITS), *tokenizer_files, ORIGINS_FILE])
        _begin(encoder, new, executor, job.scratch)
        manifest = write_corpus(plans, new, evaluation, encoder, layout, earlier, job, executor)
        for name, content in tokenizer_files.items():
            job.staging.write_bytes(name, content)
        if earlier:
            held = earlier.read_inputs(job.folder) or {}
            manifest.appended_after = [*earlier.appended_after, len(held)]
            job.extend(replace(key, inputs=held | input_digests([replace(plan, validation=Input()) for plan in new])))
        require_inputs_unchanged([*plans, *evaluation])
        job.publish(manifest, stale=_stale_caches(job.folder, manifest), kept=kept_files(earlier) if earlier else ())
    return _result(arguments, spec, manifest.sources, up_to_date=False)


def _count(arguments: EncodeArguments, sources: tuple[Source, ...], executor: Executor) -> EncodeResult:
    encoder, _ = encoder_of(arguments, sources)
    destination = destination_of(arguments, tokens_folder(arguments))
    with contextlib.ExitStack() as stack:
        if executor.is_local:  # so the output folder need not even be writable
            destination = replace(destination, folder=Store(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        scratch = stack.enter_context(scratch_folder(destination, "count", is_shared=not executor.is_local))
        plans, evaluation = _plan(sources, arguments, scratch, executor)
        _begin(encoder, plans, executor, scratch)
        return _result(
            arguments, encoder.spec, count_corpus(plans, evaluation, encoder, scratch, executor), up_to_date=False
        )


def _plan(
    sources: tuple[Source, ...], arguments: EncodeArguments, scratch: Store, executor: Executor
) -> tuple[list[SourcePlan], list[SourcePlan]]:
    """Plan the corpus, and the evaluation data."""
    options: dict[str, Any] = {"scratch": scratch, "show_progress": executor.draws_bars, "max_chunk_bytes": CHUNK_BYTES}
    output_dir = output_folder(arguments).location
    plans = plan_corpus(sources, output_dir, **options)
    with about_evaluation_data():
        return plans, plan_corpus(evaluation_sources(arguments), output_dir, **options)


def _layout_of(encoder: Encoder, folder: Store) -> Layout:
    if not FORMATS[encoder.spec.format].names_tokenizer:
        return Layout(encoder.spec)
    # A trainer passes the name to AutoTokenizer. A lone JSON file will not do, but our copy's folder will.
    own_copy = str(folder if folder.is_remote else folder.path.absolute())
    return Layout(encoder.spec, encoder.tokenizer.name if encoder.tokenizer.folder else own_copy)


def _key_of(
    arguments: EncodeArguments,
    encoder: Encoder,
    layout: Layout,
    plans: dict[str, SourcePlan],
    evaluation: list[SourcePlan],
) -> Key:
    inputs = [
        [
            name,
            plan.source.reading,
            plan.source.epochs or 1,
            len(plans) > 1 and plan.source.weight,
            plan.train.identity,
            plan.validation.identity,
        ]
        for name, plan in plans.items()
    ]
    settings = settings_of(arguments) | {
        "the tokenizer's SHA-256": encoder.tokenizer.sha256[:12],
        "the digest of the tokenizer's files": fingerprint(encoder.spec.tokenizer_files)[:12],
    }
    settings["decontaminate_words"] = encoder.spec.decontaminate_words
    for plan in evaluation:
        hashes = [plan.source.reading, plan.train.content_hashes, plan.validation.content_hashes]
        settings[f"the digest of the evaluation set {plan.source.name}"] = fingerprint(hashes)[:12]
    return Key(
        fingerprint(
            [
                layout,
                encoder.chat,
                inputs,
                [
                    [plan.source.name, plan.source.reading, plan.train.identity, plan.validation.identity]
                    for plan in evaluation
                ],
            ]
        ),
        is_repeatable=all(plan.train.is_repeatable for plan in plans.values()),
        settings=settings,
        inputs=input_digests(list(plans.values())),
    )


def _begin(encoder: Encoder, plans: list[SourcePlan], executor: Executor, scratch: Store) -> None:
    """Start the workers, and say what the user may not expect."""
    size = sum(plan.train.size + plan.validation.size for plan in plans)
    if encoder.tokenizer.pre_tokenizer:
        prepare_kernels(ENCODING, size, usable_cores())
    executor.begin(scratch, size)
    if not executor.shares_memory:
        encoder.tokenizer.drop_parsed()
    if not encoder.spec.shard_tokens and executor.workers >= MANY_WORKERS and size >= MANY_WORKERS << 30:
        logger.info("One file has one writer, which may hold back this many workers. Pass --shard_tokens.")


def _result(
    arguments: EncodeArguments, spec: TokenManifest, sources: dict[str, EncodedSource], *, up_to_date: bool
) -> EncodeResult:
    return EncodeResult(
        tokens_dir=tokens_folder(arguments).location,
        train_tokens=sum(source.train.tokens for source in sources.values()),
        train_documents=sum(source.train.documents for source in sources.values()),
        val_tokens=sum(source.val.tokens for source in sources.values()),
        val_documents=sum(source.val.documents for source in sources.values()),
        num_bytes=sum(source.bytes for source in sources.values()),
        dtype=spec.dtype,
        up_to_date=up_to_date,
        sources=msgspec.to_builtins(sources),
    )


def _stale_caches(folder: Store, new: TokenManifest) -> list[str]:
    """What trainers have derived from the files that are about to be replaced."""
    stale = []
    for manifest in (TokenManifest.read(folder), new):
        if manifest and manifest.format in FORMATS:
            shards = filter(is_inside, (shard.path for shard in manifest.shards))
            stale += [name for shard in shards for name in FORMATS[manifest.format].stale_caches(folder, shard)]
    if stale:
        logger.warning(
            "Megatron's cached indices of the old files, such as %s, are removed with them. "
            "If it keeps its cache elsewhere (--data-cache-path), clear that yourself.",
            folder / stale[0],
        )
    return stale
