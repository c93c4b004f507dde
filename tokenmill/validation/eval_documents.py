"""Choose the documents to measure the tokenizer on, and say whether training could have seen them."""

import contextlib
import functools
from collections.abc import Iterable
from typing import NamedTuple

from ..arguments import ValidateArguments
from ..corpus.batch import Tally
from ..corpus.chunks import Chunk
from ..corpus.conversations import as_plain_text
from ..corpus.hashing import hash_documents, held_out, seeded_order
from ..corpus.inputs import Input, SourcePlan
from ..corpus.source import DatasetSplit
from ..executors.base import Advance, Executor
from ..storage.manifests import TrainingManifest

MAX_EVAL_BYTES = 1 << 20  # of one document


class EvalDocuments(NamedTuple):
    """These are a source's texts to measure on, and whether training is known not to have read them."""

    texts: list[str]
    held_out: bool
    detail: str


def choose_documents(
    plan: SourcePlan, arguments: ValidateArguments, training: TrainingManifest | None, executor: Executor
) -> EvalDocuments:
    """Choose held-out documents: by name, by the given `val_fraction`, or else by the one that training had."""
    data = plan.validation if plan.has_named_val else plan.train
    fraction = arguments.val_fraction
    split_seed = arguments.split_seed
    if fraction is None and training:
        fraction = training.arguments.get("val_fraction")
        split_seed = training.arguments.get("split_seed", 0)
    if plan.has_named_val or not fraction:
        fraction = 0
    texts, tally = _read(data, arguments, fraction, split_seed, executor)
    plan.require_documents(tally)
    plan.describe(tally)
    if not texts:
        cause = f"no document falls under --val_fraction {fraction}, so this is training text; raise it"
        return EvalDocuments(_read(data, arguments, 0, split_seed, executor)[0], False, cause)
    if not training:
        return EvalDocuments(texts, False, "unknown: the tokenizer has no training.json")
    return EvalDocuments(texts, *_was_held_out(plan, data, fraction, split_seed, training))


def _was_held_out(
    plan: SourcePlan, data: Input, fraction: float, split_seed: int, training: TrainingManifest
) -> tuple[bool, str]:
    marks = set(data.content_hashes)
    readers = [source for source in training.sources.values() if marks.intersection(source.inputs)]
    has_same_split = fraction and split_seed == training.arguments.get("split_seed", 0)
    if has_same_split and all(fraction <= source.val_fraction for source in readers or training.sources.values()):
        return True, f"held out by val_fraction {fraction}"
    if readers:
        remedy = "train and validate with the same --val_fraction and --split_seed, or pass another --validation_file"
        return False, f"training read this text; {remedy}"
    if plan.has_named_val:
        return True, f"held out by validation_{'split' if isinstance(plan.source.validation, DatasetSplit) else 'file'}"
    return False, "unknown: training read other data, which may hold the same text"


def _read(
    data: Input, arguments: ValidateArguments, fraction: float, split_seed: int, executor: Executor
) -> tuple[list[str], Tally]:
    """Return documents from chunks in a seeded order: those that `fraction` holds out, or with 0 any."""
    chunks: Iterable[Chunk] = data.chunks
    if data.is_repeatable:  # or else it may never end, and is read in its own order
        listed = list(chunks)
        chunks = [listed[number] for number in seeded_order(arguments.seed, len(listed))]
    found: list[str] = []
    total = Tally()
    task = functools.partial(_read_chunk, arguments.max_eval_documents, fraction, split_seed)
    with (
        executor.progress("Finding held-out text") as progress,
        contextlib.closing(executor.map(task, chunks, progress, lead=1)) as results,
    ):
        for _, (texts, tally) in results:
            found += texts
            total += tally
            if len(found) >= arguments.max_eval_documents:
                break
    return found[: arguments.max_eval_documents], total


def _read_chunk(
    wanted: int, fraction: float, split_seed: int, chunk: Chunk, advance: Advance
) -> tuple[list[str], Tally]:
    texts: list[str] = []
    tally = Tally()
    for batch in chunk.read():
        advance(batch.tally.bytes)
        tally += batch.tally
        if fraction:
            batch = batch.take(held_out(hash_documents(batch["text"], split_seed), fraction))
        if chunk.reading.is_conversations:
            batch = as_plain_text(batch.slice(0, min(len(batch), wanted)))
        for row in range(min(len(batch), wanted - len(texts))):
            texts.append(batch["text"][row][:MAX_EVAL_BYTES].tobytes().decode(errors="ignore"))
        if len(texts) == wanted:
            break
    return texts, tally
