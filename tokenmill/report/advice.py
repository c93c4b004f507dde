"""Plain advice, each piece given only where a figure calls for it."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..tokenizer.tokenizer import Tokenizer
from .compression import Corpus

MIN_MARK_SHARE = 0.01  # of a source's characters; Indic scripts and Thai have about a quarter
MAX_COST_RATIO = 2
MIN_VOCABULARY_USE, TOKENS_FOR_EACH_ID = 0.5, 20  # fewer tokens than that say little about use
MAX_DIGITS, MAX_TOKEN_BYTES = 3, 100
UINT16_IDS = 1 << 16


def advise(
    figures: dict[str, Any], corpus: Corpus, training: dict[str, Any], tokenizer: Tokenizer
) -> list[dict[str, str]]:
    """`training` is training.json, or empty."""
    found = [
        *_on_text(corpus, training, tokenizer),
        *_on_vocabulary(figures["tokenizers"][0], figures["audit"], training),
    ]
    return [{"topic": topic, "text": text} for topic, text in found]


def _on_text(corpus: Corpus, training: dict[str, Any], tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    trained = training.get("sources", {}).values()
    if trained and not training.get("base") and not any(source.get("has_newlines", True) for source in trained):
        remedy = "Train plain text with --sample_by paragraph or --sample_by document."
        yield "newlines", f"Training never saw a newline, so each line break and indent costs extra tokens. {remedy}"
    splits = tokenizer.reference.pre_tokenizer
    if splits and len(splits.pre_tokenize_str("\u0915\u093e\u092e")) > 1:  # a letter, its vowel sign, and a letter
        for name, texts in corpus.items():
            chars = Counter("".join(text[:2000] for text in texts))
            marks = sum(count for char, count in chars.items() if unicodedata.category(char).startswith("M"))
            if marks > MIN_MARK_SHARE * chars.total():
                problem = f"{marks / chars.total():.0%} of the characters in {name} are combining marks"
                yield "marks", f"{problem}, which this pattern cuts from their letters. Use --pre_tokenizer o200k."


def _on_vocabulary(own: dict[str, Any], audit: dict[str, Any], training: dict[str, Any]) -> Iterator[tuple[str, str]]:
    size, sources = own["vocab_size"], own["sources"]
    if own.get("cost_ratio", 1) > MAX_COST_RATIO:
        order = sorted(sources, key=lambda name: sources[name]["bytes_per_token"])
        problem = f"A byte of {order[0]} costs {own['cost_ratio']:.1f} times as many tokens as a byte of {order[-1]}."
        yield "cost", f"{problem} If it matters as much, give it more weight in --sources."
    has_enough = sum(source["tokens"] for source in sources.values()) > TOKENS_FOR_EACH_ID * size
    if has_enough and own["vocabulary_use"] < MIN_VOCABULARY_USE:
        problem = f"These documents use only {own['vocabulary_use']:.0%} of the vocabulary."
        yield "use", f"{problem} If they are typical, a smaller one would do; --sweep_vocab_sizes compares several."
    if size < (asked := training.get("vocabulary", {}).get("vocab_size", 0)):
        yield "size", f"The corpus filled only {size:,} of {asked:,} ids. Add text, or lower --min_frequency."
    if UINT16_IDS < size <= 1.1 * UINT16_IDS:
        yield "dtype", f"With {size - UINT16_IDS:,} fewer ids, token files would fit uint16 and be half the size."
    if audit["most_digits"] > MAX_DIGITS:
        problem = f"A token holds up to {audit['most_digits']} digits, so similar numbers are cut in unlike ways."
        yield "digits", f"{problem} For arithmetic, use --individual_digits or --pre_tokenizer cl100k."
    if audit["longest"] and (longest := audit["longest"][0]["bytes"]) > MAX_TOKEN_BYTES:
        problem = f"The longest token has {longest:,} bytes, which usually comes from repeated boilerplate."
        yield "length", f"{problem} Deduplicate the corpus, or pass --max_token_length."
    if audit["unreachable"] and audit["unreachable"]["count"]:
        problem = f"{audit['unreachable']['count']:,} token(s) are never produced."
        yield "unreachable", f"{problem} A model will not train their embeddings."
