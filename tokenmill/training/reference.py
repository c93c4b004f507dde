"""Train with the `tokenizers` library itself, or have it only cut the words where the kernels cannot."""

import json
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers, trainers

from ..corpus.batch import Tally
from ..errors import TokenmillError
from ..executors.base import Executor
from ..kernels.ragged import Ragged, offsets_of
from ..tokenizer.alphabet import BYTE_OF
from ..tokenizer.building import Merges
from ..tokenizer.files import Json
from ..tokenizer.pieces import Pieces
from ..tokenizer.steps import Step
from ..tokenizer.vocabulary import Vocabulary
from .documents import Sample, SourceFigures, read_training_text, text_bytes

MAX_PAIR_COUNT = 2**31 - 1  # the library counts pairs in 32 bits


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
        words = [word for row in rows for word, _ in row]
        values = np.frombuffer("".join(words).translate(str.maketrans(BYTE_OF)).encode("latin-1"), np.uint8)
        offsets = offsets_of(np.fromiter(map(len, words), np.int64, len(words)))
        return pieces.cut(Ragged(values, offsets), offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))


def _without_vocabulary(config: Json) -> str:
    steps = {stage: config[stage] for stage in ("normalizer", "pre_tokenizer")}
    return json.dumps(steps | {"model": {"type": "BPE", "vocab": {}, "merges": []}})


def train_by_reference(
    samples: list[Sample], pipeline: Json, vocabulary: Vocabulary, executor: Executor
) -> tuple[Merges, list[SourceFigures]]:
    """It reads on this thread, and the library counts on its own. The executor only shows the progress."""
    figures = []
    byte_counts = np.zeros(256, np.int64)

    def batches() -> Iterator[list[str]]:
        with executor.progress("Counting words", text_bytes(samples)) as progress:
            for sample in samples:
                tally = Tally()
                for item in sample.chunks:
                    for batch in read_training_text(item, progress.advance):
                        tally += batch.tally
                        byte_counts[:] += np.bincount(batch["text"].values, minlength=256)
                        if byte_counts.max() > MAX_PAIR_COUNT:  # no pair is more common than its first byte
                            raise TokenmillError(
                                "This much text can overflow the 32-bit counts of --engine tokenizers. "
                                "Pass --engine auto, or train on a sample with --max_train_bytes."
                            )
                        yield batch["text"].to_strings()
                figures.append(sample.figures([tally]))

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
