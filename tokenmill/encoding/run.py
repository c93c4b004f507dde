"""The encoding job goes from the arguments to the published token files."""

import collections
import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ..arguments import EncodeArguments
from ..arguments.sources import evaluation_sources
from ..cores import usable_cores
from ..corpus.inputs import SourcePlan, require_inputs_unchanged
from ..corpus.plan import plan_corpus
from ..corpus.source import Source
from ..executors.base import Executor
from ..formats import FORMATS, shard_name, shard_of
from ..formats.split import ORIGINS_FILE
from ..jobs import corpus_of, destination_of, output_folder, require_arguments, run_job, tokens_folder
from ..kernels.compiling import ENCODING, prepare_kernels
from ..storage.fingerprints import fingerprint
from ..storage.job import Job, open_job, scratch_folder
from ..storage.locations import Location
from ..storage.manifests import SPLITS, ListedFile, TokenManifest
from ..storage.store import Store, is_inside
from .appending import begin_installment, kept_files, named_as_before, require_appendable
from .budgets import choose_selectors, has_quotas
from .duplicates import HASHES_FILE
from .encoder import Encoder
from .origin_writer import FileTable
from .overlaps import MATCHES_FILE, WORDS_FILE, EvaluationData, about_evaluation_data, load_index
from .select import Selected
from .shards import open_writer
from .spec import encoder_of, key_of, tokenizer_name_of
from .stream import CHUNK_BYTES, EncodedCorpus, arrange, corpus_bytes, without_unwanted
from .summary import check_splits, describe_output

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
    """Plan the corpus, write what the output lacks of it, and publish that."""
    encoder, tokenizer_files = encoder_of(arguments, sources)
    spec = encoder.spec
    with open_job(
        destination_of(arguments, tokens_folder(arguments)),
        TokenManifest,
        is_shared=not executor.is_local,
        keep_work_in_bucket=spec.shard_tokens is not None and spec.shuffle_seed is None,
    ) as job:
        earlier = (arguments.append and TokenManifest.read(job.folder)) or spec  # which lists no file yet
        plans, evaluation = _plan(named_as_before(sources, earlier), arguments, job.scratch, executor)
        key = key_of(arguments, encoder, {each.name: plans[n] for n, each in enumerate(sources)}, evaluation)
        if arguments.append:
            require_appendable(plans, spec)
        new = plans if earlier is spec else begin_installment(job, key, plans, earlier)
        if not new or (earlier is spec and job.current(key)):
            return _result(arguments, TokenManifest.read(job.folder) or spec, up_to_date=True)
        job.require_room_for([*(shard_name(spec, split, 0) for split in SPLITS), *tokenizer_files, ORIGINS_FILE])
        manifest = write_corpus(plans, new, evaluation, encoder, earlier, job, executor)
        for name, content in tokenizer_files.items():
            job.staging.write_bytes(name, content)
        require_inputs_unchanged([*plans, *evaluation])
        job.publish(manifest, stale=_stale_caches(job.folder, manifest), kept=kept_files(earlier))
    return _result(arguments, manifest, up_to_date=False)


def write_corpus(
    plans: list[SourcePlan],
    new: list[SourcePlan],
    evaluation: list[SourcePlan],
    encoder: Encoder,
    earlier: TokenManifest,
    job: Job,
    executor: Executor,
) -> TokenManifest:
    """Read, encode, select, arrange and stage `new`, which is what the `earlier` output lacks of `plans`."""
    spec = encoder.spec
    files = FileTable(new)
    seen = job.scratch.local_scratch()
    if spec.deduplicate and earlier.sources:
        _copy(HASHES_FILE, job.folder, seen)
    _begin(encoder, new, executor, job.scratch)
    items = EvaluationData(evaluation, spec, job.scratch, executor) if evaluation else None
    new = without_unwanted(new, encoder, job.scratch, executor, seen, is_appended=bool(earlier.sources))
    with _open_corpus(new, encoder, job.work, executor) as corpus:
        selectors = choose_selectors(corpus, spec)
        if spec.shuffle_seed is not None:
            corpus.encode_ahead(selectors)
        tokenizer_name = tokenizer_name_of(encoder, job.folder)
        selections = [selector.selection for selector in selectors.values()]
        key = fingerprint([spec, tokenizer_name, corpus.keys, selections, items and items.sets, earlier.fingerprint])
        with open_writer(job, key, earlier, tokenizer_name) as writer:
            corpus.resume(writer.state.chunks, writer.state.lines, writer.checkpoint)
            for name, selector in selectors.items():
                selector.so_far = writer.state.selected.setdefault(name, Selected())
            if items:
                items.record_matches(selectors, files, writer.open_file(MATCHES_FILE), earlier, job.folder)
            with contextlib.closing(corpus.select_all(selectors, files.number)) as chosen:
                writer.write(arrange(chosen, spec, job.scratch, executor), executor)
            encoder.tokenizer.drop_caches()
            splits, added = writer.finish(files)
    for name, selector in selectors.items():
        selector.so_far.tally.require_balance(name, kept=added[name])
    other_files = [_copy(HASHES_FILE, seen, job.staging)] if spec.deduplicate else []
    other_files += [MATCHES_FILE, _copy(WORDS_FILE, job.scratch, job.staging)] if items else []
    manifest = describe_output(plans, selectors, spec, earlier, job.folder)
    manifest.splits = splits
    manifest.origins, *manifest.other_files = (
        ListedFile(name, job.staging.sha256(name)) for name in (ORIGINS_FILE, *other_files)
    )
    manifest.decontamination = items.summarize(job.staging.path / MATCHES_FILE) if items else {}
    check_splits(manifest)
    return manifest


def _count(arguments: EncodeArguments, sources: tuple[Source, ...], executor: Executor) -> EncodeResult:
    """Find the figures that `_encode` would give, and write nothing."""
    encoder, _ = encoder_of(arguments, sources)
    spec = encoder.spec
    destination = destination_of(arguments, tokens_folder(arguments))
    with contextlib.ExitStack() as stack:
        if executor.is_local:  # so the output folder need not even be writable
            destination = replace(destination, folder=Store(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        scratch = stack.enter_context(scratch_folder(destination, "count", is_shared=not executor.is_local))
        plans, evaluation = _plan(sources, arguments, scratch, executor)
        _begin(encoder, plans, executor, scratch)
        if evaluation:
            EvaluationData(evaluation, spec, scratch, executor)
        kept = without_unwanted(plans, encoder, scratch, executor, scratch.local_scratch())
        with _open_corpus(kept, encoder, scratch / "work", executor) as corpus:
            selectors = choose_selectors(corpus, spec)
            collections.deque(corpus.select_all(selectors, lambda batch: batch), maxlen=0)
    return _result(arguments, describe_output(plans, selectors, spec, spec, destination.folder), up_to_date=False)


def _plan(
    sources: tuple[Source, ...], arguments: EncodeArguments, scratch: Store, executor: Executor
) -> tuple[list[SourcePlan], list[SourcePlan]]:
    """Plan the corpus, and the evaluation data."""
    options: dict[str, Any] = {"scratch": scratch, "show_progress": executor.draws_bars, "max_chunk_bytes": CHUNK_BYTES}
    output_dir = output_folder(arguments).location
    plans = plan_corpus(sources, output_dir, **options)
    with about_evaluation_data():
        return plans, plan_corpus(evaluation_sources(arguments), output_dir, **options)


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


def _result(arguments: EncodeArguments, manifest: TokenManifest, *, up_to_date: bool) -> EncodeResult:
    sources = manifest.sources
    return EncodeResult(
        tokens_dir=tokens_folder(arguments).location,
        train_tokens=sum(source.train.tokens for source in sources.values()),
        train_documents=sum(source.train.documents for source in sources.values()),
        val_tokens=sum(source.val.tokens for source in sources.values()),
        val_documents=sum(source.val.documents for source in sources.values()),
        num_bytes=sum(source.bytes for source in sources.values()),
        dtype=manifest.dtype,
        up_to_date=up_to_date,
        sources=msgspec.to_builtins(sources),
    )


def _stale_caches(folder: Store, new: TokenManifest) -> list[str]:
    """Name the files that trainers have derived from the files that are about to be replaced."""
    stale = []
    for manifest in (TokenManifest.read(folder), new):
        if manifest and manifest.format in FORMATS and manifest.dtype in FORMATS[manifest.format].capacity:
            shards = (shard_of(manifest, folder, entry) for entry in manifest.shards if is_inside(entry.path))
            stale += [name for shard in shards for name in shard.stale_caches()]
    if stale:
        logger.warning(
            "Megatron's cached indices of the old files, such as %s, are removed with them. "
            "If it keeps its cache elsewhere (--data-cache-path), clear that yourself.",
            folder / stale[0],
        )
    return stale


@contextlib.contextmanager
def _open_corpus(plans: list[SourcePlan], encoder: Encoder, work: Store, executor: Executor) -> Iterator[EncodedCorpus]:
    spec = encoder.spec
    is_limited = has_quotas(spec, plans)
    repeats = any(plan.source.epochs not in (None, 1) for plan in plans)
    # Documents that wait for a shuffle or for their row cannot be covered by a checkpoint.
    needs_parts = is_limited or repeats or bool(spec.packing) or spec.shuffle_seed is not None
    try:
        with executor.progress("Encoding", None if is_limited else corpus_bytes(plans)) as progress:
            yield EncodedCorpus(plans, encoder, executor, work, progress, needs_parts=needs_parts)
    finally:
        load_index.cache_clear()


def _copy(name: str, folder: Store, target: Store) -> str:
    with folder.open(name) as file, target.writing(name) as copy:
        shutil.copyfileobj(file, copy)
    return name
