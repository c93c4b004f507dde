"""Each source's figures for training.json, with a warning for whatever its owner would not expect."""

import logging
from typing import Any

from ..arguments.scripts import TrainArguments
from ..corpus.plan import SourcePlan
from ..errors import TokenmillError
from .documents import Intake, val_fraction_of

logger = logging.getLogger(__name__)


def describe_sources(
    plans: list[SourcePlan], intakes: list[Intake], multipliers: list[int], arguments: TrainArguments
) -> dict[str, Any]:
    scaled = [intake.tally.trained_bytes * multiplier for intake, multiplier in zip(intakes, multipliers, strict=True)]
    if not any(scaled):
        raise TokenmillError(
            "No text is left to train on: every document is held out or larger than the budget. "
            "Lower --val_fraction, raise --max_train_bytes or pass --max_document_chars."
        )
    sources = {}
    for plan, intake, size in zip(plans, intakes, scaled, strict=True):
        tally, share = intake.tally, size / sum(scaled)
        sources[plan.source.name] = {
            "documents": tally.trained_documents,
            "bytes": tally.trained_bytes,
            "share": share,
            "budget_bytes": intake.budget,
            "held_out_documents": tally.held_out,
            "shortened_documents": tally.shortened,
            "has_newlines": bool(tally.batches_with_newline),
            **plan.describe(tally),
            "inputs": plan.train.marks,
            "val_fraction": val_fraction_of(plan, arguments),
        }
        if intake.budget and ((plan.source.weight and intake.is_short) or not size):
            logger.warning(
                "%s ran short: it gave %s of its %s bytes, so its share is %.1f%%, not %.1f%%.",
                *(plan.source.name, f"{tally.trained_bytes:,}", f"{intake.budget:,}", 100 * share),
                100 * intake.budget / (arguments.max_train_bytes or 1),
            )
        elif not size:
            logger.warning("%s gave no text: all of it is held out. Lower --val_fraction.", plan.source.name)
    if not any(source["has_newlines"] for source in sources.values()):
        logger.warning(
            "No training document holds a newline, so the tokenizer learns no merges with one. "
            "For plain text, --sample_by paragraph or --sample_by document keeps them."
        )
    return sources
