"""Train with the `tokenizers` library itself."""

import json
import logging
from collections.abc import Iterator

from tokenizers import pre_tokenizers, trainers

from ..progress import Progress
from ..tokenizer.building import Merges, untrained_tokenizer
from ..tokenizer.vocabulary import Vocabulary
from .documents import Feed, TrainingTally

logger = logging.getLogger(__name__)
MAX_SAFE_BYTES = 2**31 - 1  # the library counts pairs in 32 bits, and each byte starts at most one pair


def train_by_reference(
    feeds: list[Feed], vocabulary: Vocabulary, *, show_progress: bool
) -> tuple[Merges, list[TrainingTally]]:
    tallies = [TrainingTally() for _ in feeds]

    def batches() -> Iterator[list[str]]:
        with Progress(
            "Counting words", [unit for feed in feeds for unit in feed.units], shown=show_progress
        ) as progress:
            for feed, tally in zip(feeds, tallies, strict=True):
                for unit in feed.units:
                    before = tally.bytes
                    yield from (
                        documents.to_strings() for documents in feed.selection.read(unit, tally, progress.advance)
                    )
                    progress.settle(unit, tally.bytes - before)
        if sum(tally.trained_bytes for tally in tallies) > MAX_SAFE_BYTES:
            logger.warning(
                "This is over 2 GiB of text, where the tokenizers library's 32-bit pair counts can overflow and "
                "lose the commonest pairs. Use the native engine, or lower --max_train_bytes."
            )

    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary.vocab_size,
        min_frequency=vocabulary.min_frequency,
        show_progress=show_progress,
        special_tokens=list(vocabulary.special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    if vocabulary.max_token_length:
        trainer.max_token_length = vocabulary.max_token_length + 1  # the library admits only shorter tokens
    # The wrapper's own train_from_iterator cannot pass max_token_length on.
    tokenizer = untrained_tokenizer(vocabulary)._tokenizer
    tokenizer.train_from_iterator(batches(), trainer=trainer)
    return [(left, right) for left, right in json.loads(tokenizer.to_str())["model"]["merges"]], tallies
