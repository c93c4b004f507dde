"""Build the tokenizer that training fills in, and write the output folder's files. Both engines end here."""

import json
import logging
from pathlib import Path

import tokenizers
from tokenizers import ByteLevelBPETokenizer, Regex, models, pre_tokenizers
from tokenizers.implementations.base_tokenizer import BaseTokenizer

from ..arguments.new_tokenizer import Vocabulary
from ..corpus.inputs import SourcePlan
from ..errors import Setting, TokenmillError
from ..storage.manifests import TrainedSource
from ..storage.store import Store
from ..tokenizer import patterns
from ..tokenizer.files import BASE_FILE, BYTE_OF, CONFIG_FILE, TOKENIZER_FILE, Json, transformers_config
from . import TrainSpec
from .base_tokenizer import Base
from .merging import Merges
from .sampling import SourceFigures

logger = logging.getLogger(__name__)
_FOR_A_BUDGET = (Setting("max_train_bytes", clause="with more"), Setting("max_document_chars"))

# A trained BPE model, as the "model" of a tokenizer.json; and by name, any JSON files that relate its ids to a base's.
Learned = tuple[Json, dict[str, Json]]


def untrained_tokenizer(vocabulary: Vocabulary) -> ByteLevelBPETokenizer:
    """Return a tokenizer with the vocabulary's normalizer and splits, and no tokens."""
    tokenizer = ByteLevelBPETokenizer(
        add_prefix_space=vocabulary.add_prefix_space, unicode_normalizer=vocabulary.normalizer
    )
    named = {"cl100k": patterns.cl100k_pattern(), "o200k": patterns.o200k_pattern()}
    pattern = vocabulary.split_pattern or named.get(vocabulary.pre_tokenizer or "")
    if vocabulary.superword_fraction:
        pattern = _superword_pattern(vocabulary)
    steps: list[pre_tokenizers.PreTokenizer] = []
    if vocabulary.digits_from_right:
        steps.append(pre_tokenizers.Split(Regex(patterns.DIGITS_FROM_RIGHT), "isolated"))
    if pattern:
        try:
            steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
        except Exception as error:
            raise TokenmillError(f"--split_pattern is not a valid regex ({error}). Use Oniguruma's syntax.") from None
    if vocabulary.individual_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if steps:
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level])
    return tokenizer


def _superword_pattern(vocabulary: Vocabulary) -> str:
    is_gpt2 = vocabulary.pre_tokenizer == "gpt2"
    if vocabulary.multiline_superwords:
        return patterns.GPT2_MULTILINE_PATTERN if is_gpt2 else patterns.CL100K_MULTILINE_PATTERN
    return patterns.GPT2_PHRASE_PATTERN if is_gpt2 else patterns.cl100k_phrase_pattern()


def untrained_config(vocabulary: Vocabulary) -> Json:
    """Return the tokenizer.json to be, with no bytes and no merges yet."""
    tokenizer = untrained_tokenizer(vocabulary)
    tokenizer.add_special_tokens(list(vocabulary.special_tokens))
    return dict(json.loads(tokenizer.to_str()))


def new_model(vocabulary: Vocabulary, merges: Merges) -> Json:
    """Return a byte-level model. Ids go to the special tokens, the 256 bytes and the merges, in that order."""
    learned = [left + right for left, right in merges]
    if colliding := set(vocabulary.special_tokens).intersection(learned):
        token = min(colliding)
        raise TokenmillError(
            f"The special token {token!r} collides with a token learned from the corpus, and would share its id. "
            f"Choose one that is no word, such as '<|{token}|>'."
        )
    tokens = [*vocabulary.special_tokens, *BYTE_OF, *learned]
    return {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges, "ignore_merges": False}


def save_tokenizer(learned: Learned, vocabulary: Vocabulary, base: Base | None, folder: Path) -> int:
    """Write a tokenizer's files, and return its number of ids."""
    model, others = learned
    if base:
        config, settings = base.around(model, vocabulary)
        tokenizer = BaseTokenizer(tokenizers.Tokenizer.from_str(json.dumps(config)))
        files = base.tokenizer.files
        # The base is kept so that validation can show what each source has gained or lost.
        for name, content in (files.templates | {BASE_FILE: files.contents[TOKENIZER_FILE]}).items():
            Store(folder).write_bytes(name, content)
    else:
        settings = transformers_config(untrained_config(vocabulary), vocabulary.roles, vocabulary.model_max_length)
        tokenizer = untrained_tokenizer(vocabulary)
        tokenizer.model = models.BPE(model["vocab"], model["merges"])
        tokenizer.add_special_tokens(vocabulary.special_tokens)
    for name, value in (others | {CONFIG_FILE: settings}).items():
        Store(folder).write_json(name, value)
    try:
        if not base or base.tokenizer.is_byte_level:  # which is what readers take vocab.json and merges.txt for
            tokenizer.save_model(str(folder))
        tokenizer.save(str(folder / TOKENIZER_FILE))
    except Exception as error:  # the library raises a bare Exception for a failed write
        raise OSError(None, str(error), str(folder)) from None
    return max(model["vocab"].values()) + 1


def describe_sources(
    plans: list[SourcePlan], spec: TrainSpec, figures: list[SourceFigures], multipliers: list[int]
) -> dict[str, TrainedSource]:
    """Return each source's figures for training.json, with a warning for whatever its owner would not expect."""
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
        logger.warning(
            f"{plan.source.name} ran short: it gave {tally.trained_bytes:,} of its {figures.budget:,} bytes, "
            f"so its share is {share:.1%}, not {figures.budget / (spec.max_train_bytes or 1):.1%}."
        )
    elif not share:
        logger.warning("%s gave no text: all of it is held out. Lower --val_fraction.", plan.source.name)
    return source
