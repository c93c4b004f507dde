"""Read a shard's documents from first to last, in bounded memory."""

import itertools
from collections.abc import Iterator

import numpy as np

from ..kernels.ragged import Ragged
from .bin import BinFormat, DamagedFileError, Shard, chunks_of

BATCH_TOKENS = 1 << 22


def read_documents(kind: BinFormat, shard: Shard) -> Iterator[Ragged]:
    """Batches of documents with their delimiters, cut as the index says. An index that cannot be right is an error."""
    index = kind.companions(shard)[0]
    start = 0
    for chunk in chunks_of(shard.num_documents):
        bounds = np.concatenate(([start], kind.open_ends(shard)[chunk]))
        if bounds.max() > shard.num_tokens or bounds.min() < 0 or (np.diff(bounds) < 0).any():
            raise DamagedFileError(shard.folder, index, "is out of order, or points outside its shard")
        cuts = bounds.searchsorted(np.arange(start + BATCH_TOKENS, bounds[-1], BATCH_TOKENS))
        for first, last in itertools.pairwise(np.unique([0, *cuts, len(bounds) - 1])):
            ids = kind.read_ids(shard, int(bounds[first]), int(bounds[last]))
            yield Ragged(ids, bounds[first : last + 1] - bounds[first])
        start = int(bounds[-1])
    if start != shard.num_tokens:
        raise DamagedFileError(shard.folder, index, f"ends at {start:,} of {shard.num_tokens:,} tokens")
