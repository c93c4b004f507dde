"""The encoding job, from the sources to the published token files."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

from ..corpus.plan import SourcePlan, plan_corpus, require_inputs_unchanged
from ..corpus.spec import Source
from ..executors.base import Executor
from ..formats import FORMATS
from ..storage.folder import Folder, is_inside
from ..storage.manifests import SPLITS, TokenManifest
from ..storage.output import Destination, Key, Output, claim
from ..storage.spec import fingerprint
from ..tokenizer.tokenizer import Tokenizer
from . import version_1
from .checkpoint import resume
from .encode import UNIT_BYTES, Encoder
from .manifest import describe_output, stage_files
from .select import hash_named_val, select
from .shards import cut_into_shards, join_small_last_shard, write_on_workers
from .shuffle import shuffle
from .spec import EncodeSpec
from .stream import EncodedCorpus

logger = logging.getLogger(__name__)
MANY_WORKERS = 16  # more than one file's writer keeps up with


@dataclass(frozen=True)
class EncodeJob:
    sources: tuple[Source, ...]
    spec: EncodeSpec
    tokenizer: Tokenizer
    tokenizer_files: dict[str, bytes]  # the copy that goes with the token files
    destination: Destination
    output_dir: Path  # what tokenmill has written there is never input


@dataclass(frozen=True)
class EncodeResult:
    tokens_dir: Path
    train_tokens: int
    train_documents: int
    val_tokens: int
    val_documents: int
    num_bytes: int
    dtype: str
    up_to_date: bool  # the folder already held these files, so nothing was done


def encode(job: EncodeJob, executor: Executor) -> EncodeResult:
    with claim(job.destination, TokenManifest) as output:
        plans = plan_corpus(
            job.sources,
            job.output_dir,
            scratch=output.scratch,
            show_progress=executor.draws_bars,
            max_unit_bytes=UNIT_BYTES,
        )
        key = _key_of(job, plans)
        manifest = output.current(key)
        up_to_date = manifest is not None
        if manifest is None:
            output.require_room_for([*job.tokenizer_files, *(job.spec.layout.shard_name(split, 0) for split in SPLITS)])
            _begin(job.spec, plans, executor, output)
            manifest = _stage(job, plans, executor, output)
            manifest.fingerprint = key.fingerprint
            require_inputs_unchanged(plans)
            output.publish(manifest, stale=_stale_caches(output.folder, manifest))
    return EncodeResult(
        tokens_dir=output.folder.path,
        train_tokens=manifest.splits["train"].num_tokens,
        train_documents=manifest.splits["train"].num_documents,
        val_tokens=manifest.splits["val"].num_tokens,
        val_documents=manifest.splits["val"].num_documents,
        num_bytes=sum(source.bytes for source in manifest.sources.values()),
        dtype=manifest.dtype,
        up_to_date=up_to_date,
    )


def _stage(job: EncodeJob, plans: list[SourcePlan], executor: Executor, output: Output) -> TokenManifest:
    """Read, encode, select, arrange and write."""
    spec = job.spec
    staging = Folder(output.staging)
    corpus = EncodedCorpus(plans, spec, Encoder(job.tokenizer, spec.encoding), executor, output.work)
    selections = corpus.choose_documents()
    named_val = hash_named_val(corpus.named_val_units(), spec.split_seed, executor)
    with resume(output, corpus.key, spec, list(selections)) as staged:
        so_far = staged.checkpoint
        with contextlib.closing(corpus.batches(skipped_units=so_far.units, after_unit=staged.note_unit)) as encoded:
            batches = select(encoded, selections, so_far.selected, named_val)
            if spec.shuffle_seed is not None:
                batches = shuffle(batches, spec.shuffle_seed, output.scratch, executor)
            placed = cut_into_shards(batches, spec.layout.shard_tokens, so_far.written)
            if corpus.is_spilled and spec.layout.shard_tokens and not so_far.units:
                shards = write_on_workers(placed, spec, staging, output.scratch, executor)
            else:
                shards = staged.writer.write(placed)
    return describe_output(
        spec,
        job.tokenizer.vocab_size,
        plans=plans,
        selections=selections,
        selected=so_far.selected,
        shards={split: join_small_last_shard(listed, spec, staging) for split, listed in shards.items()},
        tokenizer_files=stage_files(job.tokenizer_files, staging),
    )


def _key_of(job: EncodeJob, plans: list[SourcePlan]) -> Key:
    inputs = [[plan.source.name, plan.source.reading, plan.train.identity, plan.validation.identity] for plan in plans]
    return Key(
        fingerprint([job.spec, inputs]),
        is_repeatable=all(plan.train.is_repeatable for plan in plans),
        earlier=version_1.fingerprint_of(job.spec, plans),
        earlier_is_right=version_1.was_right(job.spec, plans, job.tokenizer),
    )


def _begin(spec: EncodeSpec, plans: list[SourcePlan], executor: Executor, output: Output) -> None:
    """Start the workers, and say what the user may not expect."""
    size = sum(plan.train.size + plan.validation.size for plan in plans)
    executor.begin(output.scratch, size)
    if not spec.layout.shard_tokens and executor.workers >= MANY_WORKERS and size >= MANY_WORKERS << 30:
        logger.info("One file has one writer, which may hold back this many workers. Pass --shard_tokens.")
    if len(plans) > 1 and spec.shuffle_seed is None:
        logger.warning(
            "The sources are written one after another, so a trainer sees each in turn. Pass --shuffle to mix them."
        )
    if plans[0].source.weight is not None and not (spec.budget and spec.budget.train_tokens):
        logger.warning("Every source is encoded whole. Pass --max_train_tokens to apply the weights.")


def _stale_caches(folder: Folder, new: TokenManifest) -> list[str]:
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
