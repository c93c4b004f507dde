"""`train_tokenizer`, from the arguments to the published folder."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..arguments.data import names_held_out, resolve_sources
from ..arguments.scripts import TrainArguments, output_folder
from ..arguments.vocabulary import Vocabulary, resolve_vocabulary
from ..corpus.plan import MAX_UNIT_BYTES, SourcePlan, plan_corpus, require_inputs_unchanged
from ..errors import TokenmillError
from ..executors.cores import usable_cores
from ..storage.files import fingerprint, sha256_of
from ..storage.output import Manifest, Output, claim
from ..storage.stages import TRAINING
from ..storage.work import WorkFolder
from ..tokenizer.building import TOKENIZER_FILES, Merges, save_tokenizer, trained_tokenizer, untrained_tokenizer
from ..tokenizer.recognise import Pipeline, choose_engine
from .documents import Feed, TrainingTally
from .native import count_words, merge_words, spell_words
from .reference import train_by_reference
from .sampling import sample, sample_unit_bytes

logger = logging.getLogger(__name__)
# Left out of training.json, so that it is the same however and wherever the run was made.
_NO_EFFECT = {
    "output_dir",
    "tokenizer_name",
    "tokens_dir",
    "engine",
    "num_workers",
    "show_progress",
    "overwrite_output_dir",
}


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    vocab_size: int  # the real one, which is smaller than asked where the corpus cannot fill it
    num_documents: int
    num_bytes: int
    engine: str
    up_to_date: bool  # the folder already held this tokenizer, so nothing was done


def train_tokenizer(arguments: TrainArguments) -> TrainResult:
    """Train a byte-level BPE tokenizer into `arguments.output_dir`. Bad input raises `TokenmillError`."""
    vocabulary, folder = resolve_vocabulary(arguments), output_folder(arguments)
    pipeline = choose_engine(json.loads(untrained_tokenizer(vocabulary).to_str()), arguments.engine)
    with claim(folder, TRAINING) as output:
        budget, overwrite = arguments.max_train_bytes, arguments.overwrite_output_dir
        unit_bytes = sample_unit_bytes(budget, len(resolve_sources(arguments))) if budget else MAX_UNIT_BYTES
        plans = plan_corpus(arguments, with_validation=False, max_unit_bytes=unit_bytes)
        text_key = _text_key(plans, arguments)
        key = fingerprint([TRAINING.format_version, text_key, asdict(vocabulary)])
        manifest = earlier = output.current(key, overwrite=overwrite, may_be_edited=True)
        if manifest is None:
            output.refuse_to_replace(TOKENIZER_FILES, overwrite=overwrite)
            manifest = {"format_version": TRAINING.format_version, "fingerprint": key}
            manifest |= _train(plans, arguments, vocabulary, pipeline, output, text_key)
            require_inputs_unchanged(plans)
            output.publish(manifest)
    return TrainResult(
        output_dir=folder,
        vocab_size=manifest["vocab_size"],
        num_documents=sum(source["documents"] for source in manifest["sources"].values()),
        num_bytes=sum(source["bytes"] for source in manifest["sources"].values()),
        engine=manifest["engine"],
        up_to_date=earlier is not None,
    )


def _text_key(plans: list[SourcePlan], arguments: TrainArguments) -> str:
    """Covers all that decides which text is trained on."""
    sources = [
        [
            plan.train.identity,
            plan.reading,
            plan.source.weight,
            plan.source.max_document_chars,
            names_held_out(plan.source),
        ]
        for plan in plans
    ]
    split = [arguments.val_fraction, arguments.split_seed] if arguments.val_fraction else None
    return fingerprint([sources, split, arguments.max_train_bytes and [arguments.max_train_bytes, arguments.seed]])


def _train(
    plans: list[SourcePlan],
    arguments: TrainArguments,
    vocabulary: Vocabulary,
    pipeline: Pipeline | None,
    output: Output,
    text_key: str,
) -> Manifest:
    workers, shown = arguments.num_workers or usable_cores(), arguments.show_progress
    feeds = [Feed(plan, arguments, plan.train.units) for plan in plans]
    if arguments.max_train_bytes:
        feeds = sample(feeds, arguments, workers)
    if pipeline is None:
        merges, tallies = train_by_reference(feeds, vocabulary, show_progress=shown)
        sources = _describe_sources(feeds, tallies)
    else:
        work = WorkFolder(output.work, [text_key, pipeline, [[unit.size for unit in feed.units] for feed in feeds]])
        counted, tallies = count_words(feeds, pipeline, work, workers, show_progress=shown)
        sources = _describe_sources(feeds, tallies)
        words = spell_words(counted, vocabulary)
        del counted  # merging is when memory peaks
        merges = merge_words(words, vocabulary, show_progress=shown)
    tokenizer = trained_tokenizer(vocabulary, merges)
    _warn_about(merges, tokenizer.get_vocab_size(), vocabulary)
    save_tokenizer(tokenizer, vocabulary, output.staging)
    return {
        "vocab_size": tokenizer.get_vocab_size(),
        "engine": "tokenizers" if pipeline is None else "native",
        "sources": sources,
        "arguments": {name: value for name, value in asdict(arguments).items() if name not in _NO_EFFECT},
        "vocabulary": asdict(vocabulary),
        "files": {name: sha256_of(output.staging / name) for name in TOKENIZER_FILES},
    }


def _describe_sources(feeds: list[Feed], tallies: list[TrainingTally]) -> dict[str, Any]:
    """Each source's figures for training.json, with a warning for whatever its owner would not expect."""
    total = sum(tally.trained_bytes for tally in tallies)
    sources = {}
    for feed, tally in zip(feeds, tallies, strict=True):
        plan, share = feed.plan, tally.trained_bytes / max(total, 1)
        plan.require_documents(tally)
        sources[plan.source.name] = {
            "documents": tally.trained_documents,
            "bytes": tally.trained_bytes,
            "share": share,
            "budget_bytes": feed.budget,
            "held_out_documents": tally.held_out,
            "shortened_documents": tally.shortened,
            **plan.describe(tally),
            "inputs": plan.train.marks,
            "val_fraction": 0 if names_held_out(plan.source) else feed.arguments.val_fraction or 0,
        }
        if (
            feed.budget
            and (plan.source.weight or not tally.trained_bytes)
            and (feed.is_short or not tally.trained_bytes)
        ):
            logger.warning(
                "%s ran short: it gave %s of its %s bytes, so its share is %.1f%%, not %.1f%%.",
                *(plan.source.name, f"{tally.trained_bytes:,}", f"{feed.budget:,}", 100 * share),
                100 * feed.budget / (feed.arguments.max_train_bytes or 1),
            )
    if not total:
        raise TokenmillError(
            "No text is left to train on: every document is held out or larger than the budget. "
            "Lower --val_fraction, raise --max_train_bytes or pass --max_document_chars."
        )
    if not any(tally.batches_with_newline for tally in tallies):
        logger.warning(
            "No training document holds a newline, so the tokenizer learns no merges with one. "
            "For plain text, --sample_by paragraph or --sample_by document keeps them."
        )
    return sources


def _warn_about(merges: Merges, size: int, vocabulary: Vocabulary) -> None:
    if size < vocabulary.vocab_size:
        logger.warning(
            "The corpus cannot fill the vocabulary: it has %d tokens, not the %d of --vocab_size. "
            "Add text, or lower --min_frequency.",
            *(size, vocabulary.vocab_size),
        )
    if any(left.startswith("#version") for left, _ in merges):
        logger.warning("A merge starts with '#version', which readers of merges.txt skip. Load tokenizer.json instead.")
