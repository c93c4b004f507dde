"""The encoding job, from the sources to the published token files."""

import contextlib
import logging
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ..corpus.inputs import SourcePlan, require_inputs_unchanged
from ..corpus.plan import plan_corpus
from ..corpus.spec import Source
from ..executors.base import Executor
from ..formats import FORMATS
from ..formats.origins import ORIGINS_FILE
from ..storage.job import Destination, Job, Key, open_job, scratch_folder
from ..storage.locations import Location
from ..storage.manifests import SPLITS, EncodedSource, TokenManifest
from ..storage.spec import fingerprint
from ..storage.store import Store, is_inside
from ..tokenizer.compiling import ENCODING, prepare_kernels
from ..tokenizer.tokenizer import Tokenizer
from .duplicates import deduplicate
from .encode import CHUNK_BYTES, Encoder
from .manifest import describe_output, describe_sources, stage_files
from .origins import FileTable
from .packing import pack
from .select import Selected, hash_named_val, select
from .shards import open_writer
from .shuffle import shuffle
from .spec import EncodeSpec
from .spill import load
from .stream import EncodedCorpus, LineCounters

logger = logging.getLogger(__name__)
MANY_WORKERS = 16  # more than one file's writer keeps up with


@dataclass(frozen=True)
class EncodeJob:
    sources: tuple[Source, ...]
    spec: EncodeSpec
    tokenizer: Tokenizer
    tokenizer_files: dict[str, bytes]  # the copy that goes with the token files
    destination: Destination
    output_dir: Location  # what tokenmill has written there is never input


@dataclass(frozen=True)
class EncodeResult:
    tokens_dir: Location  # a Path, or a URL as a str
    train_tokens: int
    train_documents: int
    val_tokens: int
    val_documents: int
    num_bytes: int
    dtype: str
    up_to_date: bool  # the folder already held these files, so nothing was done
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's figures, as in meta.json

    @classmethod
    def of(cls, sources: dict[str, EncodedSource], job: EncodeJob, *, up_to_date: bool) -> "EncodeResult":
        return cls(
            tokens_dir=job.destination.folder.location,
            train_tokens=sum(source.train.tokens for source in sources.values()),
            train_documents=sum(source.train.documents for source in sources.values()),
            val_tokens=sum(source.val.tokens for source in sources.values()),
            val_documents=sum(source.val.documents for source in sources.values()),
            num_bytes=sum(source.bytes for source in sources.values()),
            dtype=job.spec.encoding.dtype,
            up_to_date=up_to_date,
            sources=msgspec.to_builtins(sources),
        )


class Progress(msgspec.Struct):
    """The steps before the writer keep their state here, and a checkpoint stores it."""

    selected: dict[str, Selected]  # by source
    lines: LineCounters


def encode(job: EncodeJob, executor: Executor) -> EncodeResult:
    keep_work_in_bucket = job.spec.layout.shard_tokens is not None and job.spec.shuffle_seed is None
    with open_job(
        job.destination, TokenManifest, is_shared=not executor.is_local, keep_work_in_bucket=keep_work_in_bucket
    ) as output:
        plans = _plan(job, output.scratch, executor)
        key = _key_of(job, plans)
        manifest = output.current(key)
        up_to_date = manifest is not None
        if manifest is None:
            first_shards = [job.spec.layout.shard_name(split, 0) for split in SPLITS]
            output.require_room_for([*first_shards, *job.tokenizer_files, ORIGINS_FILE])
            _begin(job, plans, executor, output)
            manifest = _stage(job, plans, executor, output)
            require_inputs_unchanged(plans)
            output.publish(manifest, stale=_stale_caches(output.folder, manifest))
    return EncodeResult.of(manifest.sources, job, up_to_date=up_to_date)


def count(job: EncodeJob, executor: Executor) -> EncodeResult:
    """What `encode` would write, with nothing written."""
    with contextlib.ExitStack() as stack:
        destination = job.destination
        if executor.is_local:  # so the output folder need not even be writable
            destination = replace(destination, folder=Store(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        scratch = stack.enter_context(scratch_folder(destination, "count", is_shared=not executor.is_local))
        plans = _plan(job, scratch, executor)
        executor.begin(scratch, _size_of(plans))
        corpus = _open_corpus(job, plans, scratch, scratch / "work", executor)
        selected = {name: Selected() for name in corpus.selections}
        with contextlib.closing(corpus.batches(skipped_chunks=0, lines={}, after_chunk=lambda: None)) as batches:
            for _ in select(batches, corpus.selections, selected):
                pass
    return EncodeResult.of(describe_sources(job.spec, plans, corpus.selections, selected), job, up_to_date=False)


def _stage(job: EncodeJob, plans: list[SourcePlan], executor: Executor, output: Job) -> TokenManifest:
    """Read, encode, select, arrange and write."""
    spec = job.spec
    packing = spec.encoding.packing
    staging = output.staging
    files = FileTable(plans)
    corpus = _open_corpus(job, plans, output.scratch, output.work, executor)
    named_val = None if spec.deduplicate else hash_named_val(corpus.named_val_chunks(), spec.split_seed, executor)
    start = Progress({name: Selected() for name in corpus.selections}, lines={})
    with open_writer(output, corpus.key, spec, files, start) as writer:
        so_far = writer.state
        encoded = corpus.batches(skipped_chunks=writer.chunks, lines=so_far.lines, after_chunk=writer.checkpoint)
        with contextlib.closing(encoded):
            batches = select(map(files.number, encoded), corpus.selections, so_far.selected, named_val)
            if spec.shuffle_seed is not None:
                batches = shuffle(batches, spec.shuffle_seed, output.scratch, executor)
            if packing:
                batches = pack(output.work.overlapped(load, batches), packing.length)
            writer.write(batches, executor)
        job.tokenizer.drop_caches()
        written = writer.finish()
    return describe_output(
        spec,
        job.tokenizer.vocab_size,
        sources=describe_sources(spec, plans, corpus.selections, so_far.selected),
        selections=corpus.selections,
        in_both_splits=sum(each.in_both_splits for each in so_far.selected.values()),
        shards=written.shards,
        origins=written.origins,
        tokenizer_files=stage_files(job.tokenizer_files, staging),
    )


def _plan(job: EncodeJob, scratch: Store, executor: Executor) -> list[SourcePlan]:
    shown = executor.draws_bars
    return plan_corpus(job.sources, job.output_dir, scratch=scratch, show_progress=shown, max_chunk_bytes=CHUNK_BYTES)


def _open_corpus(
    job: EncodeJob, plans: list[SourcePlan], scratch: Store, work: Store, executor: Executor
) -> EncodedCorpus:
    if job.spec.deduplicate:
        plans = deduplicate(plans, scratch, executor)
    encoder = Encoder(job.tokenizer, job.spec.encoding)
    return EncodedCorpus(plans, job.spec, encoder, executor, work)


def _size_of(plans: list[SourcePlan]) -> int:
    return sum(plan.train.size + plan.validation.size for plan in plans)


def _key_of(job: EncodeJob, plans: list[SourcePlan]) -> Key:
    inputs = [[plan.source.name, plan.source.reading, plan.train.identity, plan.validation.identity] for plan in plans]
    return Key(
        fingerprint([job.spec, inputs]),
        is_repeatable=all(plan.train.is_repeatable for plan in plans),
        settings={"output_format": job.spec.layout.format},
    )


def _begin(job: EncodeJob, plans: list[SourcePlan], executor: Executor, output: Job) -> None:
    """Start the workers, and say what the user may not expect."""
    spec = job.spec
    size = _size_of(plans)
    if job.tokenizer.pre_tokenizer:
        prepare_kernels(ENCODING, size)
    executor.begin(output.scratch, size)
    if not executor.shares_memory:
        job.tokenizer.drop_parsed()
    if not spec.layout.shard_tokens and executor.workers >= MANY_WORKERS and size >= MANY_WORKERS << 30:
        logger.info("One file has one writer, which may hold back this many workers. Pass --shard_tokens.")
    if len(plans) > 1 and spec.shuffle_seed is None:
        logger.warning(
            "The sources are written one after another, so a trainer sees each in turn. Pass --shuffle to mix them."
        )
    if plans[0].source.weight is not None and not (spec.budget and spec.budget.train_tokens):
        logger.warning("Every source is encoded whole. Pass --max_train_tokens to apply the weights.")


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
