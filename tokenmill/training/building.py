"""Build the tokenizer that training fills in, and write its files. Both engines end here."""

import json
import logging
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer, Regex, models, pre_tokenizers
from tokenizers.implementations.base_tokenizer import BaseTokenizer

from ..arguments.new_tokenizer import Vocabulary
from ..errors import TokenmillError
from ..storage.store import Store
from ..tokenizer import patterns
from ..tokenizer.files import BYTE_OF, CONFIG_FILE, TOKENIZER_FILE, Json

Merges = list[tuple[str, str]]
logger = logging.getLogger(__name__)


def warn_about_dialect(pattern: str) -> None:
    for warning in patterns.dialect_warnings(pattern):
        logger.warning("--split_pattern has %s", warning)


def untrained_tokenizer(vocabulary: Vocabulary) -> ByteLevelBPETokenizer:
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


def trained_tokenizer(vocabulary: Vocabulary, merges: Merges) -> ByteLevelBPETokenizer:
    """Build the tokenizer. Ids go to the special tokens, the 256 bytes and the merges, in that order."""
    learned = [left + right for left, right in merges]
    if colliding := set(vocabulary.special_tokens).intersection(learned):
        token = min(colliding)
        raise TokenmillError(
            f"The special token {token!r} collides with a token learned from the corpus, and would share its id. "
            f"Choose one that is no word, such as '<|{token}|>'."
        )
    tokens = [*vocabulary.special_tokens, *BYTE_OF, *learned]
    tokenizer = untrained_tokenizer(vocabulary)
    tokenizer.model = models.BPE({token: token_id for token_id, token in enumerate(tokens)}, merges)
    tokenizer.add_special_tokens(list(vocabulary.special_tokens))
    return tokenizer


def save_tokenizer(tokenizer: BaseTokenizer, settings: Json, folder: Path, *, with_model: bool = True) -> None:
    """Write tokenizer.json and `settings`; `with_model`, also the two files that readers take for byte-level BPE."""
    try:
        if with_model:
            tokenizer.save_model(str(folder))
        tokenizer.save(str(folder / TOKENIZER_FILE))
    except Exception as error:  # the library raises a bare Exception for a failed write
        raise OSError(None, str(error), str(folder)) from None
    Store(folder).write_json(CONFIG_FILE, settings)
