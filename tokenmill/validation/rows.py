"""Check that packed rows hold whole documents, fit their length and leave none out."""

import numpy as np

from ..formats.bin import BinFormat, Shard, chunks_of
from ..formats.reading import TokenFolder
from .checks import verify


def check_rows(stored: TokenFolder) -> str:
    packing = stored.manifest.packing
    assert packing
    shards = stored.all_shards
    for shard in shards:
        _check_shard(stored.kind, shard, packing.length)
    rows = sum(shard.num_rows or 0 for shard in shards)
    verify(rows, "there are no rows")
    waste = 1 - sum(shard.num_tokens for shard in shards) / (rows * packing.length)
    return f"{rows:,} rows of whole documents have at most {packing.length:,} tokens each, and waste {waste:.2%}"


def _check_shard(kind: BinFormat, shard: Shard, length: int) -> None:
    document_ends = kind.open_ends(shard)
    stored_ends = kind.open_row_ends(shard)
    start = 0
    for chunk in chunks_of(shard.num_rows or 0):
        ends = np.asarray(stored_ends[chunk])
        lengths = np.diff(ends, prepend=start)
        around = slice(int(document_ends.searchsorted(start)), int(document_ends.searchsorted(int(ends[-1]))) + 1)
        faults = {
            "ends before it starts": lengths < 0,
            f"has more than {length:,} tokens": lengths > length,
            "ends inside a document": ~np.isin(ends, document_ends[around]),
        }
        for fault, is_faulty in faults.items():
            verify(not is_faulty.any(), f"row {chunk.start + int(is_faulty.argmax()):,} of {shard.name} {fault}")
        start = int(ends[-1])
    verify(start == shard.num_tokens, f"the rows of {shard.name} end at {start:,} of {shard.num_tokens:,} tokens")
