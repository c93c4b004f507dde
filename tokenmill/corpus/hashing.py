"""The hash split chooses a document's side by its text alone, and the seeded numbers here never change."""

import itertools
import math

import numpy as np
import xxhash

from ..kernels.ragged import Array, Ragged

_MIX = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))  # SplitMix64's multipliers


def hash_documents(documents: Ragged, seed: int) -> Array:
    """Return the XXH3-64 of each document's bytes."""
    digests = map(xxhash.xxh3_64_intdigest, documents.buffers(), itertools.repeat(seed))
    return np.fromiter(digests, np.uint64, len(documents))


def wide_hashes(documents: Ragged) -> tuple[Array, Array]:
    """Return the XXH3-128 of each document, as two halves. Among ten billion documents, no two share one by chance."""
    halves = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, documents.buffers())), np.uint64).reshape(-1, 2)
    return halves[:, 0].copy(), halves[:, 1].copy()


def held_out(hashes: Array, fraction: float) -> Array:
    """Mark the hashes that are under `fraction` x 2^64."""
    return hashes < np.uint64(math.ceil(fraction * 2**64))


def random_keys(seed: int, stream: str, start: int, count: int) -> Array:
    """Return the numbers `start` to `start + count` of a seeded stream of uint64, which are all distinct.

    This is SplitMix64. NumPy's generators may change between releases, and our output may not.
    """
    origin = xxhash.xxh3_64_intdigest(stream.encode(errors="replace"), seed)
    keys = np.arange(start, start + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(origin)
    keys = (keys ^ keys >> np.uint64(30)) * _MIX[0]
    keys = (keys ^ keys >> np.uint64(27)) * _MIX[1]
    return keys ^ keys >> np.uint64(31)


def seeded_order(seed: int, count: int) -> list[int]:
    """Return the numbers below `count`, shuffled."""
    return np.argsort(random_keys(seed, "order", 0, count)).tolist()
