"""Give each source's figures for training.json, with a warning for whatever its owner would not expect."""

import logging

from ..corpus.inputs import SourcePlan
from ..errors import Setting, TokenmillError
from ..storage.manifests import TrainedSource
from .documents import SourceFigures
from .spec import TrainSpec

logger = logging.getLogger(__name__)
_FOR_A_BUDGET = (Setting("max_train_bytes", clause="with more"), Setting("max_document_chars"))


def describe_sources(
    plans: list[SourcePlan], spec: TrainSpec, figures: list[SourceFigures], multipliers: list[int]
) -> dict[str, TrainedSource]:
    scaled = [each.tally.trained_bytes * multiplier for each, multiplier in zip(figures, multipliers, strict=True)]
    if not any(scaled):
        raise TokenmillError(
            "No text is left to train on: every document is held out or larger than the budget",
            "Add documents",
            Setting("val_fraction", clause="with a smaller share"),
            *(_FOR_A_BUDGET if spec.max_train_bytes else ()),
        )
    sources = {
        plan.source.name: _describe_source(plan, spec, each, share=size / sum(scaled))
        for plan, each, size in zip(plans, figures, scaled, strict=True)
    }
    if not any(source.has_newlines for source in sources.values()):
        logger.info("No training document holds a newline, so the tokenizer learns no merges with one.")
    return sources


def _describe_source(plan: SourcePlan, spec: TrainSpec, figures: SourceFigures, *, share: float) -> TrainedSource:
    tally = figures.tally
    source = TrainedSource(
        documents=tally.trained_documents,
        bytes=tally.trained_bytes,
        share=share,
        budget_bytes=figures.budget,
        held_out_documents=tally.held_out + tally["also_held_out"],
        shortened_documents=tally.shortened,
        has_newlines=bool(tally.batches_with_newline),
        **plan.describe(tally),
        inputs=plan.train.content_hashes,
        val_fraction=spec.text_of(plan).val_fraction,
    )
    lacks_its_share = (plan.source.weight and figures.is_short) or not share
    if figures.budget and lacks_its_share:
        wanted = figures.budget / (spec.max_train_bytes or 1)
        logger.warning(
            "%s ran short: it gave %s bytes, so its share is %s, not %s.",
            plan.source.name,
            f"{tally.trained_bytes:,} of its {figures.budget:,}",
            f"{share:.1%}",
            f"{wanted:.1%}",
        )
    elif not share:
        logger.warning("%s gave no text: all of it is held out. Lower --val_fraction.", plan.source.name)
    return source
