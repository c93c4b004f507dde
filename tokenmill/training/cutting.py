"""Counted words as the ids of a BPE model that exists: to see which ids it uses, or to go on merging."""

from collections.abc import Iterable

import numpy as np

from ..kernels.count import WordCounts
from ..kernels.encode import WordEncoder
from ..kernels.ragged import Array, Ragged
from ..tokenizer.bpe import word_model
from ..tokenizer.files import Json

BATCH_BYTES = 1 << 22


class CutWords:
    def __init__(self, counted: WordCounts, model: Json) -> None:
        self._words = counted.words
        self._vocab: dict[str, int] = model["vocab"]
        self._id_count = max(self._vocab.values()) + 1
        # Counted words come in the order of their hashes. They would pile up at one end of the encoder's cache, and
        # take ten times as long.
        self._order = np.random.default_rng(0).permutation(len(counted.counts))
        self.cut = WordCounts(self._encode(self._order, model), counted.counts[self._order])

    def uses(self) -> list[int]:
        """How often each id occurs in the text that the words came from."""
        ids, counts = self.cut
        uses = np.zeros(self._id_count, np.int64)
        np.add.at(uses, ids.values, np.repeat(counts, ids.lengths))
        return uses.tolist()

    def recut(self, pruned: Json, removed: Iterable[str]) -> WordCounts:
        """The words as the model cuts them without some tokens. Only those that held one of these are cut again."""
        ids, counts = self.cut
        is_removed = np.zeros(self._id_count, np.bool_)
        is_removed[[self._vocab[token] for token in removed]] = True
        changes = np.zeros(len(counts), np.bool_)
        changes[ids.offsets.searchsorted(np.flatnonzero(is_removed[ids.values]), "right") - 1] = True
        parts = [ids.take(~changes), self._encode(self._order[changes], pruned)]
        return WordCounts(Ragged.join(parts), np.concatenate((counts[~changes], counts[changes])))

    def _encode(self, rows: Array, model: Json) -> Ragged:
        merges, whole_words = word_model(model)
        encoder = WordEncoder(merges, np.dtype(np.uint32), whole_words, slot_bits=16)
        batches = map(self._words.take, np.array_split(rows, len(self._words.values) // BATCH_BYTES + 1))
        return Ragged.join([encoder.encode(batch, np.arange(len(batch) + 1)) for batch in batches])
