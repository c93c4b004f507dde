"""How well each tokenizer compresses the same documents."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..kernels.ragged import Array, Ragged
from ..tokenizer.tokenizer import Tokenizer

RENYI_ORDER = 2.5
BATCH_BYTES = 1 << 20
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han, which put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")
MAX_UNSPACED_SHARE = 0.05
MAX_WORD_CHARS = 20
Corpus = Mapping[str, Sequence[str]]  # documents by source


def renyi_efficiency(counts: Array) -> float:
    """Rényi entropy over the most that a vocabulary of `len(counts)` ids could have."""
    shares = counts[counts > 0] / counts.sum()
    return float(np.log2(np.sum(shares**RENYI_ORDER)) / (1 - RENYI_ORDER) / np.log2(max(len(counts), 2)))


def gini(values: Array) -> float:
    """0 where all are equal, and near 1 where one has everything."""
    return float(np.abs(values[:, None] - values).sum() / (2 * len(values) * values.sum()))


def has_words(texts: Sequence[str]) -> bool:
    """Whether what lies between whitespace is anything like a word."""
    chars = sum(map(len, texts))
    unspaced = sum(len(_UNSPACED.findall(text)) for text in texts)
    return unspaced <= MAX_UNSPACED_SHARE * chars and chars <= MAX_WORD_CHARS * _words(texts)


def _words(texts: Sequence[str]) -> int:
    return sum(len(text.split()) for text in texts)


def count_ids(tokenizer: Tokenizer, corpus: Corpus) -> dict[str, Array]:
    """How often each id occurs in each source."""
    counts = {name: np.zeros(tokenizer.vocab_size, np.int64) for name in corpus}
    for name, texts in corpus.items():
        for batch in Ragged.from_bytes([text.encode() for text in texts]).batches(BATCH_BYTES):
            ids = tokenizer.encode_documents(batch)
            counts[name] += np.bincount(ids.values, minlength=tokenizer.vocab_size)
    return counts


def measure(name: str, tokenizer: Tokenizer, corpus: Corpus, counts: dict[str, Array]) -> dict[str, Any]:
    figures: dict[str, Any] = {"name": name, "vocab_size": tokenizer.vocab_size, "lossy": not tokenizer.is_byte_level}
    figures["sources"] = {}
    for source, texts in corpus.items():
        tokens = int(counts[source].sum())
        size = sum(len(text.encode()) for text in texts)
        ratios = {"bytes_per_token": size / max(tokens, 1), "tokens_per_word": tokens / max(_words(texts), 1)}
        figures["sources"][source] = {"tokens": tokens, **ratios}
    total = np.sum([np.zeros(tokenizer.vocab_size, np.int64), *counts.values()], axis=0)
    if not total.any():
        return figures
    costs = np.array([1 / source["bytes_per_token"] for source in figures["sources"].values()])
    return figures | {
        "renyi_efficiency": renyi_efficiency(total),
        "vocabulary_use": np.count_nonzero(total) / len(total),
        "cost_ratio": float(costs.max() / costs.min()),
        "cost_gini": gini(costs),
    }
