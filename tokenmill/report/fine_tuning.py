"""Gather the report's figures for token files that have a loss mask, or packed rows."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..formats.reading import TokenFolder
from ..formats.split import TokenSplit
from ..tokenizer.tokenizer import Tokenizer
from .pieces import marked_pieces

SAMPLES = 3
SAMPLES_TRIED = 200  # in a corpus that is mostly text
SAMPLE_TOKENS = 400
CONTEXT_TOKENS = 40  # shown before the first token that is learned, which must lie above a sample's fold
CONTEXT_LINES = 5
LENGTH_BINS = 8


def describe_mask(folder: TokenFolder, tokenizer: Tokenizer, learned_tokens: int | None) -> dict[str, Any] | None:
    if learned_tokens is None:
        return None
    tokens = sum(shard.num_tokens for shard in folder.manifest.shards)
    split = folder.split("train")
    numbers = random.Random(0).sample(range(split.num_documents), min(SAMPLES_TRIED, split.num_documents))
    return {
        "loss_on": folder.manifest.loss_on,
        "learned_tokens": learned_tokens,
        "learned_share": learned_tokens / max(tokens, 1),
        "samples": list(_samples(split, tokenizer, numbers)),
    }


def _samples(split: TokenSplit, tokenizer: Tokenizer, numbers: list[int]) -> Iterator[dict[str, Any]]:
    """Yield samples of the first few documents that are learned only in part."""
    assert split.loss_mask is not None
    count = 0
    for number in numbers:
        ids = split.document(number)
        first = split.first_token(number)
        mask = split.loss_mask[first : first + len(ids)]
        if mask.all():
            continue
        learned = int(mask.argmax())
        start = max(learned - CONTEXT_TOKENS, 0)
        while b"".join(map(tokenizer.token_bytes, ids[start:learned].tolist())).count(b"\n") > CONTEXT_LINES:
            start += 1
        shown = slice(start, start + SAMPLE_TOKENS)
        yield {
            "document": number,
            "tokens": len(ids),
            "first_shown": start,
            "is_cut": start + SAMPLE_TOKENS < len(ids),
            "pieces": marked_pieces(tokenizer, ids[shown].tolist(), mask[shown].tolist()),
        }
        count += 1
        if count == SAMPLES:
            return


def describe_packing(folder: TokenFolder) -> dict[str, Any] | None:
    """Return document lengths as eighths of a row, the room that the rows leave empty, and what did not fit."""
    manifest = folder.manifest
    if manifest.packing is None or manifest.packing.length < 1:
        return None
    length = manifest.packing.length
    edges = np.unique(-(-np.arange(1, LENGTH_BINS + 1) * length // LENGTH_BINS))
    counts = np.zeros(len(edges), np.int64)
    for lengths in folder.document_lengths():
        counts += np.bincount(edges[:-1].searchsorted(lengths), minlength=len(edges))
    rows = sum(shard.num_rows or 0 for shard in manifest.shards)
    overlong = [source.overlong for source in manifest.sources.values() if source.overlong]
    kinds = ("split", "truncated", "dropped", "lost_tokens")
    return {
        "pack_length": length,
        "rows": rows,
        "waste": 1 - sum(shard.num_tokens for shard in manifest.shards) / max(rows * length, 1),
        "document_lengths": [
            {"from": int(low) + 1, "to": int(high), "documents": int(count)}
            for low, high, count in zip([0, *edges], edges, counts, strict=False)
        ],
        "overlong": {kind: sum(getattr(each, kind) for each in overlong) for kind in kinds},
    }
