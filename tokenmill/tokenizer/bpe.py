"""The last step: byte-pair encoding on the kernels, through caches that threads borrow."""

import functools
import os
import queue

import numpy as np

from ..kernels.encode import WordEncoder
from ..kernels.ragged import Array, Ragged
from ..kernels.ranks import NO_TOKEN, Model, new_model
from .alphabet import SYMBOLS, to_bytes
from .files import Json


def id_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


@functools.cache
def usable_cores() -> int:
    import loky

    return int(loky.cpu_count())


def word_model(model: Json) -> tuple[Model, tuple[Ragged, Array] | None]:
    """What a `WordEncoder` needs of a BPE model: its merges, and the words that skip them."""
    vocab = model["vocab"]
    ids = [vocab[token] for left, right in model["merges"] for token in (left, right, left + right)]
    byte_ids = np.array([vocab.get(symbol, NO_TOKEN) for symbol in SYMBOLS])
    merges = new_model(byte_ids, np.array(ids, np.int64).reshape(-1, 3))
    if not model["ignore_merges"]:
        return merges, None
    spelled = {text: token_id for token, token_id in vocab.items() if (text := to_bytes(token))}
    return merges, (Ragged.from_bytes(list(spelled)), np.array(list(spelled.values())))


class BPE:
    """Words into ids. Threads may share it: there is at most one cache for each core, however many threads call."""

    def __init__(self, model: Json, dtype: np.dtype) -> None:
        self._merges, self._whole_words = word_model(model)
        self._dtype = dtype
        self._renew_caches()

    def _renew_caches(self) -> None:
        idle: queue.LifoQueue[WordEncoder | None] = queue.LifoQueue()  # the last one back is the warmest
        for _ in range(usable_cores()):
            idle.put(None)  # made when first needed
        self._idle = idle
        self._process = os.getpid()

    def encode(self, words: Ragged, first_words: Array) -> Ragged:
        """Row i has the ids of `words[first_words[i] : first_words[i + 1]]`."""
        if self._process != os.getpid():  # a fork copies no threads, so what they borrowed would never come back
            self._renew_caches()
        idle = self._idle
        encoder = idle.get()
        returned = None  # an interrupted encoder may be half way through emptying its cache
        try:
            encoder = encoder or WordEncoder(self._merges, self._dtype, self._whole_words)
            ids = encoder.encode(words, first_words)
            returned = encoder
        finally:
            idle.put(returned)
        return ids
