"""Read a shard's documents in order, in bounded memory."""

import itertools
from collections.abc import Iterator

import numpy as np

from ..kernels.ragged import Ragged
from .bin import CHUNK_ITEMS, BinFormat, DamagedFileError, Shard

BATCH_TOKENS = 1 << 19


def read_documents(kind: BinFormat, shard: Shard, documents: range) -> Iterator[Ragged]:
    """Yield batches of those documents, cut as the index says. An index that cannot be right is an error."""
    index = kind.index_name(shard)
    for start in documents[::CHUNK_ITEMS]:
        stop = min(start + CHUNK_ITEMS, documents.stop)
        bounds = np.array(kind.open_ends(shard)[max(start - 1, 0) : stop])
        if start == 0:
            bounds = np.concatenate(([0], bounds))
        if bounds.max() > shard.num_tokens or bounds.min() < 0 or (np.diff(bounds) < 0).any():
            raise DamagedFileError(shard.folder, index, "is out of order, or points outside its shard")
        if stop == shard.num_documents and bounds[-1] != shard.num_tokens:
            raise DamagedFileError(shard.folder, index, f"ends at {bounds[-1]:,} of {shard.num_tokens:,} tokens")
        cuts = bounds.searchsorted(np.arange(bounds[0] + BATCH_TOKENS, bounds[-1], BATCH_TOKENS))
        for first, last in itertools.pairwise(np.unique([0, *cuts, len(bounds) - 1])):
            ids = kind.read_ids(shard, int(bounds[first]), int(bounds[last]))
            yield Ragged(ids, bounds[first : last + 1] - bounds[first])
