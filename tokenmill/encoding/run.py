"""The encoding job, from the sources to the published token files."""

import collections
import contextlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ..corpus.batch import Batch
from ..corpus.held_out import without_held_out
from ..corpus.inputs import SourcePlan, input_digests, require_inputs_unchanged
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
from .budgets import choose_selections
from .duplicates import deduplicate
from .encode import Encoder
from .manifest import describe_output, describe_sources, stage_files
from .origins import FileTable
from .packing import pack
from .select import Selected, Selector
from .shards import open_writer
from .shuffle import shuffle
from .spec import EncodeSpec
from .spill import load
from .stream import CHUNK_BYTES, Bookmark, EncodedCorpus, corpus_bytes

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
    settings: dict[str, Any]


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
        with _open_corpus(job, plans, scratch, scratch / "work", executor) as corpus:
            selections, val_fraction = choose_selections(corpus, job.spec)
            selected = {name: Selected() for name in selections}
            for name, selection in selections.items():
                selector = Selector(selection, selected[name], val_fraction, job.spec.shuffle_seed or 0)
                collections.deque(corpus.select(name, selector), maxlen=0)
    return EncodeResult.of(describe_sources(job.spec, plans, selections, selected), job, up_to_date=False)


def _stage(job: EncodeJob, plans: list[SourcePlan], executor: Executor, output: Job) -> TokenManifest:
    """Read, encode, select, arrange and write."""
    spec = job.spec
    files = FileTable(plans)
    with _open_corpus(job, plans, output.scratch, output.work, executor) as corpus:
        selections, val_fraction = choose_selections(corpus, spec)
        if spec.shuffle_seed is not None:
            corpus.encode_ahead(selections)
        start = Bookmark({name: Selected() for name in selections})
        with open_writer(output, fingerprint([spec, corpus.keys]), spec, files, start) as writer:
            selected = writer.state.selected
            corpus.resume(writer.chunks, writer.state.lines, writer.checkpoint)
            selectors = {
                name: Selector(each, selected[name], val_fraction, spec.shuffle_seed or 0)
                for name, each in selections.items()
            }
            with contextlib.closing(corpus.select_all(selectors, files.number)) as chosen:
                batches: Iterator[Batch] = chosen
                if spec.shuffle_seed is not None:
                    batches = shuffle(batches, spec.shuffle_seed, output.scratch, executor)
                if spec.encoding.packing:
                    batches = pack(output.work.overlapped(load, batches), spec.encoding.packing.length)
                writer.write(batches, executor)
            job.tokenizer.drop_caches()
            written = writer.finish()
    for name, so_far in selected.items():
        so_far.tally.require_balance(name, kept=sum(written.documents[name].values()))
    return describe_output(
        spec,
        job.tokenizer.vocab_size,
        sources=describe_sources(spec, plans, selections, selected),
        val_fraction=val_fraction,
        shards=written.shards,
        origins=written.origins,
        tokenizer_files=stage_files(job.tokenizer_files, output.staging),
    )


@contextlib.contextmanager
def _open_corpus(
    job: EncodeJob, plans: list[SourcePlan], scratch: Store, work: Store, executor: Executor
) -> Iterator[EncodedCorpus]:
    spec = job.spec
    plans = deduplicate(plans, scratch, executor) if spec.deduplicate else without_held_out(plans, executor)
    # Documents that wait for a shuffle or for their row cannot be covered by a checkpoint.
    needs_parts = bool(spec.budget or spec.epochs or spec.encoding.packing) or spec.shuffle_seed is not None
    with executor.progress("Encoding", None if spec.budget else corpus_bytes(plans)) as progress:
        yield EncodedCorpus(
            plans, Encoder(job.tokenizer, spec.encoding), executor, work, progress, needs_parts=needs_parts
        )


def _plan(job: EncodeJob, scratch: Store, executor: Executor) -> list[SourcePlan]:
    shown = executor.draws_bars
    return plan_corpus(job.sources, job.output_dir, scratch=scratch, show_progress=shown, max_chunk_bytes=CHUNK_BYTES)


def _size_of(plans: list[SourcePlan]) -> int:
    return sum(plan.train.size + plan.validation.size for plan in plans)


def _key_of(job: EncodeJob, plans: list[SourcePlan]) -> Key:
    inputs = [
        [plan.source.name, plan.source.reading, plan.source.epochs, plan.train.identity, plan.validation.identity]
        for plan in plans
    ]
    return Key(
        fingerprint([job.spec, inputs]),
        is_repeatable=all(plan.train.is_repeatable for plan in plans),
        settings=job.settings,
        inputs=input_digests(plans),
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
