"""The steps of encoding run in this order: read, encode, select, shuffle, pack and write."""

import collections
import contextlib
import functools
import shutil
from collections.abc import Iterator

from ..corpus.batch import Batch
from ..corpus.inputs import SourcePlan
from ..executors.base import Executor
from ..storage.fingerprints import fingerprint
from ..storage.job import Job
from ..storage.manifests import EncodedSource, ListedFile, TokenManifest
from ..storage.store import Store
from .appending import added_up
from .budgets import choose_selections, has_quotas
from .duplicates import HASHES_FILE
from .encoder import Encoder
from .manifest import describe_output, describe_source
from .origin_writer import FileTable
from .overlaps import MATCHES_FILE, WORDS_FILE, EvaluationData, load_index
from .packing import pack
from .select import Selected, Selector
from .shards import Layout, open_writer
from .shuffle import shuffle
from .spill import load
from .stream import Bookmark, EncodedCorpus, corpus_bytes, without_unwanted


def write_corpus(
    plans: list[SourcePlan],
    new: list[SourcePlan],
    evaluation: list[SourcePlan],
    encoder: Encoder,
    layout: Layout,
    earlier: TokenManifest | None,
    job: Job,
    executor: Executor,
) -> TokenManifest:
    """Stage the token files, and return their manifest. `new` is what the `earlier` output lacks of `plans`."""
    spec = encoder.spec
    files = FileTable(new)
    seen = job.scratch.local_scratch()
    if earlier and spec.deduplicate:
        _copy(HASHES_FILE, job.folder, seen)
    items = (
        EvaluationData(evaluation, spec.decontaminate_words, job.scratch, executor)
        if spec.decontaminate_words
        else None
    )
    new = without_unwanted(new, encoder, job.scratch, executor, seen, is_appended=bool(earlier))
    with _open_corpus(new, encoder, job.work, executor) as corpus:
        selections, val_fraction = choose_selections(corpus, spec)
        if spec.shuffle_seed is not None:
            corpus.encode_ahead(selections)
        key = fingerprint([layout, corpus.keys, selections, items and items.sets, earlier and earlier.fingerprint])
        start = Bookmark({name: Selected() for name in selections})
        with open_writer(job, key, layout, files, start, earlier) as writer:
            selected = writer.state.selected
            corpus.resume(writer.chunks, writer.state.lines, writer.checkpoint)
            selectors = {
                name: Selector(each, selected[name], val_fraction, spec.shuffle_seed or 0)
                for name, each in selections.items()
            }
            if items:
                matches = writer.open_file(MATCHES_FILE)
                if earlier and not matches.size:
                    matches.append(memoryview(job.folder.read_bytes(MATCHES_FILE)))
                for selector in selectors.values():
                    selector.on_overlap = functools.partial(items.write_matches, matches, files)
            with contextlib.closing(corpus.select_all(selectors, files.number)) as chosen:
                batches: Iterator[Batch] = chosen
                if spec.shuffle_seed is not None:
                    batches = shuffle(batches, spec.shuffle_seed, job.scratch, executor)
                if spec.packing:
                    batches = pack(job.work.overlapped(load, batches), spec.packing.length)
                writer.write(batches, executor)
            encoder.tokenizer.drop_caches()
            written = writer.finish()
    for name, so_far in selected.items():
        so_far.tally.require_balance(name, kept=sum(written.documents[name].values()))
    manifest = describe_output(spec, _describe(plans, selectors, spec, earlier), val_fraction, written)
    other_files = [_copy(HASHES_FILE, seen, job.staging)] if spec.deduplicate else []
    if items:
        other_files += [MATCHES_FILE, _copy(WORDS_FILE, job.scratch, job.staging)]
        manifest.decontamination = items.summarize(job.staging.path / MATCHES_FILE)
    manifest.other_files = [ListedFile(name, job.staging.sha256(name)) for name in other_files]
    return manifest


def count_corpus(
    plans: list[SourcePlan], evaluation: list[SourcePlan], encoder: Encoder, scratch: Store, executor: Executor
) -> dict[str, EncodedSource]:
    """Return the figures that `write_corpus` would give each source."""
    spec = encoder.spec
    if spec.decontaminate_words:
        EvaluationData(evaluation, spec.decontaminate_words, scratch, executor)
    kept = without_unwanted(plans, encoder, scratch, executor, scratch.local_scratch())
    with _open_corpus(kept, encoder, scratch / "work", executor) as corpus:
        selections, val_fraction = choose_selections(corpus, spec)
        selectors = {
            name: Selector(each, Selected(), val_fraction, spec.shuffle_seed or 0) for name, each in selections.items()
        }
        collections.deque(corpus.select_all(selectors, lambda batch: batch), maxlen=0)
    return _describe(plans, selectors, spec, None)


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


def _describe(
    plans: list[SourcePlan], selectors: dict[str, Selector], spec: TokenManifest, earlier: TokenManifest | None
) -> dict[str, EncodedSource]:
    sources = {}
    for plan, (name, selector) in zip(plans, selectors.items(), strict=True):
        if not earlier:
            plan.require_documents(selector.so_far.tally)
        source = describe_source(plan, selector.selection, selector.so_far, spec.packing)
        sources[name] = added_up(earlier.sources[name], source) if earlier else source
    return sources


def _copy(name: str, folder: Store, target: Store) -> str:
    with folder.open(name) as file, target.writing(name) as copy:
        shutil.copyfileobj(file, copy)
    return name
