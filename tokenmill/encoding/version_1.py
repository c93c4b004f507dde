"""Recognise token files from the release that wrote format version 1, whose fingerprint listed its fields by hand."""

from ..corpus.inputs import SourcePlan
from ..corpus.version_1 import identity_of, reading_of, was_read_rightly
from ..storage.spec import fingerprint
from ..tokenizer.tokenizer import Tokenizer
from .spec import EncodeSpec


def fingerprint_of(spec: EncodeSpec, plans: list[SourcePlan]) -> str | None:
    if spec.deduplicate or spec.epochs or spec.encoding.chat or spec.encoding.packing:
        return None
    encoding = spec.encoding
    budget = spec.budget
    inputs = [[identity_of(plan.train), identity_of(plan.validation), reading_of(plan)] for plan in plans]
    documents = [inputs, encoding.tokenizer_sha256, encoding.parse_special_tokens, spec.split_seed]
    is_default_size = spec.layout.shard_tokens == spec.layout.kind.max_shard_tokens
    shaping = [
        spec.val_fraction,
        budget and [budget.train_tokens, budget.val_tokens, budget.allow_short_corpus],
        budget and [plan.source.weight for plan in plans],
        spec.shuffle_seed,
        None if is_default_size else spec.layout.shard_tokens,
    ]
    ids = {"eos_id": spec.eos_id, "bos_id": spec.bos_id}
    ids |= {"before": encoding.delimiters.before, "after": encoding.delimiters.after}
    layout = [spec.layout.format, encoding.dtype, ids]
    return fingerprint([1, documents, shaping, layout, spec.layout.tokenizer_name or None])


def was_right(spec: EncodeSpec, plans: list[SourcePlan], tokenizer: Tokenizer) -> bool:
    """Whether that release made the same files as this one would."""
    has_natural_shares = spec.budget and not spec.budget.weights and len(plans) > 1
    is_plain = tokenizer.is_byte_level and not tokenizer.files.templates
    return is_plain and not has_natural_shares and all(map(was_read_rightly, plans))
