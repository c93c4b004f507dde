"""While a corpus is encoded natively, the reference encodes a sample of it again."""

import numpy as np

from ..corpus.split import hash_documents
from ..errors import TokenmillError
from ..kernels.ragged import Ragged
from ..tokenizer.reference import encode_by_reference
from ..tokenizer.tokenizer import Tokenizer

# The reference is some hundred times slower, so checking this much adds a few percent.
CHECKED_BYTES = 1 << 11
CHECK_EVERY_BATCHES = 8
MAX_CANDIDATES = 512  # of a batch's documents are hashed, since short ones come by the ten thousand


def cross_check(tokenizer: Tokenizer, documents: Ragged, ids: Ragged, *, source: str) -> None:
    """Stop if the reference gives other ids for the documents with the lowest hashes.

    Where the first is longer than `CHECKED_BYTES`, its start stands in for it.
    """
    if tokenizer.pre_tokenizer is None or not len(documents):
        return
    candidates = np.arange(0, len(documents), len(documents) // MAX_CANDIDATES + 1)
    order = candidates[np.argsort(hash_documents(documents.take(candidates), 0))]
    chosen = order[np.cumsum(documents.lengths[order]) <= CHECKED_BYTES]
    if len(chosen):
        sample = documents.take(chosen)
        ours = ids.take(chosen)
    else:
        start = documents[order[0]][:CHECKED_BYTES].tobytes().decode(errors="ignore")
        sample = Ragged.from_bytes([start.encode()])
        ours = tokenizer.encode_documents(sample)
    expected = encode_by_reference(tokenizer.reference, sample, tokenizer.name)
    for row, text in enumerate(sample.to_strings()):
        if not np.array_equal(ours[row], expected[row]):
            raise TokenmillError(
                f"Source {source}: the native engine and the tokenizers library give different ids for the document "
                f"that starts {text[:60]!r}. No token file was written. Pass --engine tokenizers, and report this bug."
            )
