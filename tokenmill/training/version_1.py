"""Recognise tokenizers and word counts from the release that wrote format version 1. Its keys listed fields by hand."""

import hashlib
from typing import Any

from ..corpus.inputs import SourcePlan
from ..corpus.spec import DatasetSplit
from ..corpus.version_1 import identity_of, reading_of, was_read_rightly
from ..storage.spec import fingerprint
from ..tokenizer.names import CONFIG_FILE
from ..tokenizer.steps import Normalize, Prepend, PreTokenizer, Scan
from ..tokenizer.tokenizer import Tokenizer
from .count_store import CountsKey
from .spec import TrainSpec

_SPACE = Prepend(" ", unless_present=True)


def fingerprint_of(spec: TrainSpec, plans: list[SourcePlan], base: Tokenizer | None) -> str | None:
    if spec.base_argument != "extend_tokenizer":
        return None
    sources = [[plan.source.name, plan.source.weight, identity_of(plan.train), _text_of(spec, plan)] for plan in plans]
    sampling = [spec.max_train_bytes, spec.sample_seed] if _samples(spec) else None
    extras = [[each.vocab_size for each in spec.sweep], spec.export_tiktoken, base and _identity_of(base)]
    return fingerprint([1, sources, sampling, spec.vocabulary, extras])


def was_right(spec: TrainSpec, plans: list[SourcePlan]) -> bool:
    """Whether that release made the same tokenizer as this one would. Its samples depended on the files' layout."""
    return not _samples(spec) and all(map(was_read_rightly, plans))


def counts_key(spec: TrainSpec, plan: SourcePlan, pre_tokenizer: PreTokenizer) -> CountsKey | None:
    """Of a whole source's counts; None where that release made none that can be used."""
    steps: dict[type, Any] = {type(step): step for step in pre_tokenizer.steps}
    is_known = len(steps) == len(pre_tokenizer.steps) and {Scan} <= steps.keys() <= {Scan, Normalize, Prepend}
    if not is_known or not was_read_rightly(plan):
        return None
    *splitter, has_contractions = steps[Scan].splitter
    if not has_contractions or pre_tokenizer.steps[-1] != steps[Scan] or steps.get(Prepend, _SPACE) != _SPACE:
        return None
    pipeline = [steps[Normalize].form if Normalize in steps else None, Prepend in steps, splitter]
    dataset = plan.source.train.name if isinstance(plan.source.train, DatasetSplit) else None
    paths = [stamp.path for stamp in plan.train.stamps]
    place = [1, [pipeline, []], paths, dataset, plan.train.remote, _text_of(spec, plan)]
    return CountsKey.of(place, [identity_of(plan.train)])


def _samples(spec: TrainSpec) -> bool:
    return bool(spec.max_train_bytes or spec.vocabulary.superword_fraction)


def _text_of(spec: TrainSpec, plan: SourcePlan) -> list[Any]:
    text = spec.text_of(plan.source)
    held_out = [text.val_fraction, text.split_seed] if text.val_fraction else 0
    return [reading_of(plan) | {"name": None}, text.max_document_chars, held_out]


def _identity_of(base: Tokenizer) -> str:
    templates = [hashlib.sha256(content).hexdigest() for content in base.files.templates.values()]
    return fingerprint([base.sha256, base.roles, base.files.read_settings(CONFIG_FILE), templates])
