"""Train with the `tokenizers` library itself, or have it only cut the words where the kernels cannot."""

import json
import logging
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers, trainers

from ..corpus.batch import Tally
from ..executors.base import Executor
from ..kernels.ragged import Ragged, offsets_of
from ..tokenizer.alphabet import to_bytes
from ..tokenizer.building import Merges
from ..tokenizer.files import Json
from ..tokenizer.pieces import Pieces
from ..tokenizer.steps import Step
from ..tokenizer.vocabulary import Vocabulary
from .documents import Sample, SourceFigures, read_training_text, text_bytes

logger = logging.getLogger(__name__)
MAX_SAFE_BYTES = 2**31 - 1  # the library counts pairs in 32 bits, and each byte starts at most one pair


class CutByReference(Step, frozen=True):
    """A byte-level tokenizer's normalizer and pre-tokenizer, as the library runs them."""

    pipeline: str  # a tokenizer.json

    @classmethod
    def of(cls, config: Json) -> "CutByReference":
        return cls(_without_vocabulary(config))

    @cached_property
    def _reference(self) -> Tokenizer:
        return Tokenizer.from_str(self.pipeline)

    def apply(self, pieces: Pieces) -> Pieces:
        normalizer = self._reference.normalizer
        texts = pieces.texts.to_strings()
        rows = [
            self._reference.pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(text) if normalizer else text)
            for text in texts
        ]
        words = Ragged.from_bytes([to_bytes(word) or b"" for row in rows for word, _ in row])
        return pieces.cut(words, offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))


def _without_vocabulary(config: Json) -> str:
    steps = {stage: config[stage] for stage in ("normalizer", "pre_tokenizer")}
    return json.dumps(steps | {"model": {"type": "BPE", "vocab": {}, "merges": []}})


def train_by_reference(
    samples: list[Sample], pipeline: Json, vocabulary: Vocabulary, executor: Executor
) -> tuple[Merges, list[SourceFigures]]:
    """It reads on this thread, and the library counts on its own. The executor only shows the progress."""
    figures = []

    def batches() -> Iterator[list[str]]:
        with executor.progress("Counting words", text_bytes(samples)) as progress:
            for sample in samples:
                tally = Tally()
                for item in sample.chunks:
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
    tokenizer = Tokenizer.from_str(_without_vocabulary(pipeline))
    tokenizer.train_from_iterator(batches(), trainer=trainer)
    return [(left, right) for left, right in json.loads(tokenizer.to_str())["model"]["merges"]], figures
