"""Sum up a finished run for meta.json, and log whatever its owner would not expect."""

import logging
from typing import Any

import msgspec

from ..corpus.batch import Tally
from ..corpus.inputs import SourcePlan
from ..errors import TokenmillError
from ..storage.manifests import EncodedSource, Overlong, Packing, Selection, TokenManifest
from ..storage.store import Store
from ..tokenizer.surprises import SURPRISES, warn_about
from .packing import overlong_of
from .select import Selected, Selector

logger = logging.getLogger(__name__)
_REASONS = {
    "duplicates": "duplicate document(s)",
    "also_held_out": "training document(s) that are also held out",
    "contaminated": "training document(s) that overlap with the evaluation data",
    "past_quota": "document(s) that its share has no room for",
    "val_surplus": "held-out document(s) that the val split has no room for",
}


def describe_output(
    plans: list[SourcePlan], selectors: dict[str, Selector], spec: TokenManifest, earlier: TokenManifest, folder: Store
) -> TokenManifest:
    """Complete the spec with what was chosen of each source, and what the `earlier` output in `folder` has of it."""
    sources = {}
    for plan, (name, selector) in zip(plans, selectors.items(), strict=True):
        before = earlier.sources.get(name)
        if before is None:
            plan.require_documents(selector.so_far.tally)
        source = _describe_source(plan, selector.selection, selector.so_far, spec.packing)
        sources[name] = _added_up(before, source) if before else source
    by_hash = (each.val_fraction for each in selectors.values() if each.selection.held_out_by == "hash")
    installments = [*earlier.appended_after, len(earlier.read_inputs(folder) or {})] if earlier.sources else []
    return msgspec.structs.replace(spec, sources=sources, val_fraction=next(by_hash, None), appended_after=installments)


def _added_up(earlier: EncodedSource, new: EncodedSource) -> EncodedSource:
    """Return a source's figures with those of its earlier documents. The counts of files are of all files already."""

    def add(old: Any, value: Any, name: str) -> Any:
        if name.endswith(("files", "links")) or name in Selection.__struct_fields__:
            return value
        if isinstance(value, dict):
            return {key: add(old.get(key, 0), value.get(key, 0), key) for key in value | old}
        return old + value if type(value) is int else value

    return msgspec.convert(add(msgspec.to_builtins(earlier), msgspec.to_builtins(new), ""), EncodedSource)


def _describe_source(
    plan: SourcePlan, selection: Selection, selected: Selected, packing: Packing | None
) -> EncodedSource:
    """Return a source's entry in meta.json, and log what it left out."""
    name = plan.source.name
    tally = selected.tally
    left_out = {reason: count for reason, count in sorted(tally.left_out.items()) if count and reason != "unread"}
    for reason in left_out.keys() & _REASONS.keys():
        logger.info("%s: left out %s %s.", name, f"{left_out[reason]:,}", _REASONS[reason])
    surprises: dict[str, Any] = {field: tally[field] for field in SURPRISES}
    # In a conversation, the template marks the structure, so a special token in a message is only quoted.
    warn_about(surprises | {"special_tokens_as_text": 0} if plan.source.reading.is_conversations else surprises, name)
    return EncodedSource(
        documents=selected.train.documents + selected.val.documents,
        bytes=selected.train.bytes + selected.val.bytes,
        tokens=selected.train.tokens + selected.val.tokens,
        train=selected.train,
        val=selected.val,
        val_surplus=selected.val_surplus,
        **plan.describe(tally),
        **surprises,
        duplicates=tally["duplicates"],
        is_conversations=plan.source.reading.is_conversations,
        overlong=_describe_overlong(plan, tally, packing) if packing else None,
        left_out=left_out,
        **msgspec.structs.asdict(selection),
        max_documents=plan.source.reading.max_documents,
    )


def _describe_overlong(plan: SourcePlan, tally: Tally, packing: Packing) -> Overlong:
    name = plan.source.name
    overlong = overlong_of(tally, packing.on_overlong(is_conversations=plan.source.reading.is_conversations))
    longer = f"longer than --pack_length {packing.length}"
    remedy = "Raise it, or pass --on_overlong split."
    if overlong.dropped and tally.documents == sum(tally.left_out.values()):
        raise TokenmillError(f"{name} has no documents left: all {overlong.dropped:,} are {longer}. {remedy}")
    if overlong.split:
        logger.info("%s: split %s document(s) that are %s.", name, f"{overlong.split:,}", longer)
    if overlong.lost_tokens:
        counts = {"truncated": overlong.truncated, "dropped": overlong.dropped}
        done = " and ".join(f"{verb} {count:,}" for verb, count in counts.items() if count)
        message = "%s: %s document(s) that are %s, which loses %s tokens. %s"
        logger.info(message, name, done, longer, f"{overlong.lost_tokens:,}", remedy)
    return overlong


def check_splits(manifest: TokenManifest) -> None:
    """Stop if the train split is empty, and warn if the val split is so by accident."""
    fraction = manifest.val_fraction
    if not manifest.splits["train"].num_documents:
        raise TokenmillError(f"The train split is empty: {_why_train_is_empty(manifest)}.")
    if not manifest.splits["val"].num_documents and fraction != 0:
        cause = "the validation data has no documents"
        if fraction:
            cause = f"no document that was taken fell under --val_fraction {fraction}"
        logger.warning(
            "The val split is empty: %s. Raise --val_fraction, or pass a --validation_file with text.", cause
        )


def _why_train_is_empty(manifest: TokenManifest) -> str:
    sources = manifest.sources.values()
    if any(source.epochs < 1 for source in sources):
        return "so small a part of an epoch has no document. Add text, or raise --epochs"
    if any((source.left_out or {}).get("contaminated") for source in sources):
        return "its documents overlap with the data of --decontaminate. Check that this names no training file"
    if not manifest.val_fraction:
        return "every document is also in the validation data. Hold out other text"
    return "every document is held out. Add text, or lower --val_fraction"
