"""Have the `tokenizers` library do the whole of training, or the part that the kernels cannot or need not do."""

import json
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from ..arguments.new_tokenizer import Vocabulary
from ..corpus.batch import Tally
from ..errors import TokenmillError
from ..executors.base import Executor
from ..kernels.ragged import Ragged, offsets_of
from ..tokenizer.files import BYTE_OF, SYMBOLS, Json
from ..tokenizer.steps import Pieces, Step
from .merging import Merges, Mixture
from .sampling import Sample, SourceFigures, text_bytes

MAX_PAIR_COUNT = 2**31 - 1  # the library counts pairs in 32 bits


class CutByReference(Step, frozen=True):
    """This step has the library run a tokenizer's normalizer and pre-tokenizer."""

    pipeline: str  # a tokenizer.json
    is_byte_level: bool

    @cached_property
    def _reference(self) -> Tokenizer:
        return Tokenizer.from_str(self.pipeline)

    def apply(self, pieces: Pieces) -> Pieces:
        normalizer = self._reference.normalizer
        cut = self._reference.pre_tokenizer.pre_tokenize_str
        rows = [cut(normalizer.normalize_str(text) if normalizer else text) for text in pieces.texts.to_strings()]
        words = [word for row in rows for word, _ in row]
        if self.is_byte_level:
            values = np.frombuffer("".join(words).translate(str.maketrans(BYTE_OF)).encode("latin-1"), np.uint8)
            texts = Ragged(values, offsets_of(np.fromiter(map(len, words), np.int64, len(words))))
        else:
            texts = Ragged.from_bytes(list(map(str.encode, words)))
        return pieces.cut(texts, offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))


def train_by_reference(
    samples: list[Sample], pipeline: Json, vocabulary: Vocabulary, executor: Executor
) -> tuple[Merges, list[SourceFigures]]:
    """Train with the library, which counts on its own threads. The executor only shows the progress."""
    figures = []
    byte_counts = np.zeros(256, np.int64)

    def batches() -> Iterator[list[str]]:
        with executor.progress("Counting words", text_bytes(samples)) as progress:
            for source in samples:
                tally = Tally()
                for item in source.chunks:
                    for batch in item.read(progress.advance):
                        tally += batch.tally
                        byte_counts[:] += np.bincount(batch["text"].values, minlength=256)
                        if byte_counts.max() > MAX_PAIR_COUNT:  # no pair is more common than its first byte
                            raise TokenmillError(
                                "This much text can overflow the 32-bit counts of --engine tokenizers. "
                                "Pass --engine auto, or train on a sample with --max_train_bytes."
                            )
                        yield batch["text"].to_strings()
                figures.append(source.figures([tally]))

    tokenizer = Tokenizer.from_str(without_vocabulary(pipeline))
    return _run_trainer(tokenizer, batches(), vocabulary, vocabulary.min_frequency, executor.draws_bars), figures


def merge_by_reference(words: Mixture, vocabulary: Vocabulary) -> Merges:
    """Learn what the kernels would from a small corpus, by spelling out each word as often as it was counted."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    counts = zip(words.counted.words.to_bytes(), words.counted.counts.tolist(), strict=True)
    texts = (f"{word.decode('latin-1').translate(SYMBOLS)} " * count for word, count in counts)
    return _run_trainer(tokenizer, texts, vocabulary, words.min_count, False)


def _run_trainer(tokenizer: Tokenizer, texts: Iterator, vocabulary: Vocabulary, min_count: int, shown: bool) -> Merges:
    trainer = trainers.BpeTrainer(
        vocab_size=len(vocabulary.special_tokens) + len(BYTE_OF) + vocabulary.word_merges,
        min_frequency=min_count,
        show_progress=shown,
        special_tokens=list(vocabulary.special_tokens),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    if vocabulary.max_token_length:
        trainer.max_token_length = vocabulary.max_token_length + 1  # the library admits only shorter tokens
    tokenizer.train_from_iterator(texts, trainer=trainer)
    return [(left, right) for left, right in json.loads(tokenizer.to_str())["model"]["merges"]]


def without_vocabulary(config: Json) -> str:
    """Return a tokenizer.json with these steps and an empty model."""
    steps = {stage: config[stage] for stage in ("normalizer", "pre_tokenizer")}
    return json.dumps(steps | {"model": {"type": "BPE", "vocab": {}, "merges": []}})
