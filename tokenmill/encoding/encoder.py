"""Documents into ids on either engine, with the reference looking over the kernels' shoulder."""

import numpy as np

from ..errors import TokenmillError
from ..kernels.ragged import Array, Ragged
from ..tokenizer.loading import LoadedTokenizer, encode_by_reference
from ..tokenizer.native import NativeEncoder
from ..tokenizer.recognise import Pipeline, missing_bytes

# The reference is some fifty times slower, so checking this much of each unit adds a few percent.
CHECKED_BYTES = 1 << 13
CHECK_EVERY_BYTES = 1 << 24


class Encoder:
    def __init__(self, tokenizer: LoadedTokenizer, pipeline: Pipeline | None, *, parse_special_tokens: bool) -> None:
        self._reference = tokenizer.reference(parse_special_tokens=parse_special_tokens)
        self._native = pipeline and NativeEncoder(tokenizer.config, pipeline, parse_special_tokens=parse_special_tokens)
        self._unspellable = np.zeros(256, np.bool_)
        self._unspellable[missing_bytes(tokenizer.vocab) if tokenizer.is_byte_level else []] = True

    def encode(self, documents: Ragged) -> Ragged:
        return self._native.encode(documents) if self._native else encode_by_reference(self._reference, documents)

    def count_unspellable(self, documents: Ragged) -> int:
        """The bytes that a byte-level vocabulary has no token for. The reference drops them without a word."""
        return int(np.count_nonzero(self._unspellable[documents.values])) if self._unspellable.any() else 0

    def cross_check(self, documents: Ragged, ids: Ragged, hashes: Array, where: str) -> None:
        """Compare the documents with the lowest hashes. Where the first is long, its start stands in for it."""
        if not self._native:
            return
        order = np.argsort(hashes)
        chosen = order[np.cumsum(documents.lengths[order]) <= CHECKED_BYTES]
        if len(chosen):
            sample, ours = documents.take(chosen), ids.take(chosen)
        else:
            sample = Ragged.from_bytes([documents[order[0]][:CHECKED_BYTES].tobytes().decode(errors="ignore").encode()])
            ours = self._native.encode(sample)
        expected = encode_by_reference(self._reference, sample)
        for row, text in enumerate(sample.to_strings()):
            if not np.array_equal(ours[row], expected[row]):
                raise TokenmillError(
                    f"{where}: the native engine and the tokenizers library give different ids for the document that "
                    f"starts {text[:60]!r}. No token file was written. Pass --engine tokenizers, and report this bug."
                )
