"""Train with the `tokenizers` library itself."""

import json
import logging
from collections.abc import Iterator

from tokenizers import pre_tokenizers, trainers

from ..corpus.batch import Tally
from ..executors.base import Executor
from ..tokenizer.building import Merges, untrained_tokenizer
from ..tokenizer.vocabulary import Vocabulary
from .documents import Sample, SourceFigures, read_training_text, text_bytes

logger = logging.getLogger(__name__)
MAX_SAFE_BYTES = 2**31 - 1  # the library counts pairs in 32 bits, and each byte starts at most one pair


def train_by_reference(
    samples: list[Sample], vocabulary: Vocabulary, executor: Executor
) -> tuple[Merges, list[SourceFigures]]:
    """It reads on this thread, and the library counts on its own. The executor only shows the progress."""
    figures = []

    def batches() -> Iterator[list[str]]:
        with executor.progress("Counting words", text_bytes(samples)) as progress:
            for sample in samples:
                tally = Tally()
                for item in sample.units:
                    for batch in read_training_text(item, progress.advance):
                        tally += batch.tally
                        yield batch["text"].to_strings()
                figures.append(sample.figures([tally]))
        if sum(each.tally.trained_bytes for each in figures) > MAX_SAFE_BYTES:
            logger.warning(
                "This is over 2 GiB of text, where the tokenizers library's 32-bit pair counts can overflow and "
                "lose the commonest pairs. Use the native engine, or lower --max_train_bytes."
            )

    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary.vocab_size,
        min_frequency=vocabulary.min_frequency,
        show_progress=executor.draws_bars,
        special_tokens=list(vocabulary.special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    if vocabulary.max_token_length:
        trainer.max_token_length = vocabulary.max_token_length + 1  # the library admits only shorter tokens
    # The wrapper's own train_from_iterator cannot pass max_token_length on.
    tokenizer = untrained_tokenizer(vocabulary)._tokenizer
    tokenizer.train_from_iterator(batches(), trainer=trainer)
    return [(left, right) for left, right in json.loads(tokenizer.to_str())["model"]["merges"]], figures
