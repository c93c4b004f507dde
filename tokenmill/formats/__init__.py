"""Token files have one of these formats, each a subclass of `Shard`. All are little-endian."""

import numpy as np

from ..storage.manifests import ListedShard, TokenManifest
from ..storage.store import Store
from .shard import Shard
from .trainers import DatatroveShard, LlmcShard, MegatronShard, NpyShard, OlmoShard, ParquetShard

FORMATS: dict[str, type[Shard]] = {
    kind.format: kind for kind in (Shard, NpyShard, MegatronShard, LlmcShard, DatatroveShard, ParquetShard, OlmoShard)
}


def shard_name(spec: TokenManifest, split: str, number: int) -> str:
    """Name a split's shard with that number."""
    return FORMATS[spec.format].name_for(split, number if spec.shard_tokens else None)


def shard_of(spec: TokenManifest, folder: Store, entry: ListedShard) -> Shard:
    """Return the shard that an entry of meta.json describes."""
    dtype = np.dtype(spec.dtype).newbyteorder("<")
    rows = (entry.num_rows or 0) if spec.packing else None
    return FORMATS[spec.format](folder, entry.path, dtype, entry.num_tokens, entry.num_documents, spec.has_mask, rows)
