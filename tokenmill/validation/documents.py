"""Choose the documents to check and measure, and say whether training could have seen them."""

import contextlib
from dataclasses import dataclass
from typing import Any

from ..arguments.scripts import ValidateArguments
from ..corpus.batch import Tally
from ..corpus.plan import SourcePlan
from ..corpus.spec import Files
from ..corpus.split import hash_documents, held_out, seeded_order
from ..corpus.units import Unit, read_unit
from ..executors.base import Advance
from ..executors.threads import Threads
from ..progress import Progress

MAX_EVAL_BYTES = 1 << 20  # of one document: the reference needs over a hundred bytes of memory for each


@dataclass(frozen=True)
class EvalDocuments:
    texts: list[str]
    held_out: bool
    detail: str


def choose_documents(
    plan: SourcePlan, arguments: ValidateArguments, training: dict[str, Any], workers: int, progress: Progress
) -> EvalDocuments:
    """`training` is the tokenizer's training.json, or empty."""
    trained_sources = list(training.get("sources", {}).values())
    trained_seed = training.get("arguments", {}).get("split_seed", 0)
    is_named = bool(plan.source.validation)
    data = plan.validation if is_named else plan.train
    fraction, seed = arguments.val_fraction, arguments.split_seed
    if fraction is None:  # what training held out is the best that there is
        fraction, seed = training.get("arguments", {}).get("val_fraction"), trained_seed

    def read(share: float | None) -> tuple[list[str], Tally]:
        return _read(list(data.units), share, seed, arguments, workers, progress)

    share = None if is_named else fraction or None
    texts, tally = read(share)
    plan.require_documents(tally)
    plan.describe(tally)
    if not texts:
        cause = f"no document falls under --val_fraction {fraction}, so this is training text; raise it"
        return EvalDocuments(read(None)[0], False, cause)
    if not training:
        return EvalDocuments(texts, False, "unknown: the tokenizer has no training.json")
    marks = set(data.marks)
    users = [source for source in trained_sources if marks.intersection(source.get("inputs", ()))]
    if (
        share
        and seed == trained_seed
        and all(share <= source.get("val_fraction", 0) for source in users or trained_sources)
    ):
        return EvalDocuments(texts, True, f"held out by val_fraction {share}")
    if users:
        remedy = "train and validate with the same --val_fraction and --split_seed, or pass another --validation_file"
        return EvalDocuments(texts, False, f"training read this text; {remedy}")
    if is_named:
        return EvalDocuments(
            texts, True, f"held out by validation_{'file' if isinstance(plan.source.validation, Files) else 'split'}"
        )
    return EvalDocuments(texts, False, "unknown: training read other files, which may hold the same text")


def _read(
    units: list[Unit],
    fraction: float | None,
    split_seed: int,
    arguments: ValidateArguments,
    workers: int,
    progress: Progress,
) -> tuple[list[str], Tally]:
    """Documents from units in a seeded order: those that `fraction` holds out, or with None any."""
    wanted = arguments.max_eval_documents

    def read(unit: Unit, advance: Advance) -> tuple[list[str], Tally]:
        texts: list[str] = []
        tally = Tally()
        for batch in read_unit(unit):
            tally += batch.tally
            documents = batch["text"]
            advance(len(documents.values))
            if fraction:
                documents = documents.take(held_out(hash_documents(documents, split_seed), fraction))
            rows = range(min(len(documents), wanted - len(texts)))
            texts += [documents[row][:MAX_EVAL_BYTES].tobytes().decode(errors="ignore") for row in rows]
            if len(texts) == wanted:
                break
        return texts, tally

    found: list[str] = []
    tallies = []
    order = [units[i] for i in seeded_order(arguments.seed, len(units))]
    with Threads(workers) as threads, contextlib.closing(threads.map(read, order, progress, lead=1)) as results:
        for _, (texts, tally) in results:
            found += texts
            tallies.append(tally)
            if len(found) >= wanted:
                break
    return found[:wanted], Tally.total(tallies)
