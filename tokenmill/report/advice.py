"""Give plain advice, each piece only where a figure calls for it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from ..errors import Setting, with_remedies
from ..tokenizer.backend import Backend

MIN_MARK_SHARE = 0.01  # of a source's characters; Indic scripts and Thai have about a quarter
MAX_COST_RATIO = 2
MIN_VOCABULARY_USE = 0.5
TOKENS_FOR_EACH_ID = 20  # fewer tokens than that say little about use
MAX_DIGITS = 3
MIN_LONG_NUMBER_SHARE = 0.02  # of a source's characters, in numbers of more digits than that; years in prose are less
MAX_TOKEN_BYTES = 100
UINT16_IDS = 1 << 16
Corpus = Mapping[str, Sequence[str]]  # documents by source


class Advice(NamedTuple):
    topic: str
    problem: str
    remedies: Sequence[str | Setting]


def advise(
    figures: dict[str, Any], corpus: Corpus, training: dict[str, Any], tokenizer: Backend
) -> list[dict[str, Any]]:
    """Return the advice, worded for the scripts and in parts. `training` is training.json, or empty."""
    own = figures["tokenizers"][0]
    found = list(_on_costs(own, is_trained_here=bool(training)))
    if training and not training.get("base"):  # the pattern and the old tokens of any other are not the user's choice
        found += [*_on_text(corpus, training, tokenizer, figures["audit"]), *_on_tokens(own, figures["audit"])]
    if training:
        found += _on_size(own["vocab_size"], training)
    if count := (figures["audit"]["unreachable"] or {}).get("count"):
        found.append(Advice("unreachable", f"{count:,} token(s) are never produced, so no model trains them", []))
    return [describe_advice(advice, training.get("arguments", {})) for advice in found]


def describe_advice(advice: Advice, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return advice as report.json holds it, without the remedies that training's `arguments` already use."""

    def is_in_use(remedy: str | Setting) -> bool:
        return isinstance(remedy, Setting) and arguments.get(remedy.argument) == (remedy.value or True)

    remedies = [remedy for remedy in advice.remedies if not is_in_use(remedy)]
    text = with_remedies(advice.problem, remedies) if remedies else f"{advice.problem}."
    return {"topic": advice.topic, "text": text, "problem": advice.problem, "remedies": msgspec.to_builtins(remedies)}


def _on_text(corpus: Corpus, training: dict[str, Any], tokenizer: Backend, audit: dict[str, Any]) -> Iterator[Advice]:
    trained = training.get("sources", {}).values()
    if trained and not any(source.get("has_newlines", True) for source in trained):
        problem = "Training never saw a newline, so each line break and indent costs extra tokens"
        remedies: list[str | Setting] = ["train on documents of several lines"]
        if any("text" in source.get("files", ()) for source in trained):
            remedies += [Setting("sample_by", "paragraph"), Setting("sample_by", "document")]
        yield Advice("newlines", problem, remedies)
    splits = tokenizer.reference.pre_tokenizer
    if splits and len(splits.pre_tokenize_str("\u0915\u093e\u092e")) > 1:  # a letter, its vowel sign, and a letter
        for name, texts in corpus.items():
            chars = Counter("".join(text[:2000] for text in texts))
            marks = sum(count for char, count in chars.items() if unicodedata.category(char).startswith("M"))
            if marks > MIN_MARK_SHARE * chars.total():
                where = name if len(corpus) > 1 else "the corpus"
                problem = (
                    f"{marks / chars.total():.0%} of the characters in {where} are combining marks, "
                    "which this pattern cuts from their letters"
                )
                yield Advice("marks", problem, [Setting("pre_tokenizer", "o200k")])
    if audit["most_digits"] > MAX_DIGITS and any(map(_has_many_long_numbers, corpus.values())):
        problem = f"A token holds up to {audit['most_digits']} digits, so similar numbers are cut in unlike ways"
        remedies = [Setting("individual_digits"), Setting("pre_tokenizer", "cl100k", "if arithmetic matters")]
        yield Advice("digits", problem, remedies)


def _has_many_long_numbers(texts: Sequence[str]) -> bool:
    sample = "\n".join(text[:2000] for text in texts)
    return sum(map(len, re.findall(rf"\d{{{MAX_DIGITS + 1},}}", sample))) > MIN_LONG_NUMBER_SHARE * len(sample)


def _on_costs(own: dict[str, Any], *, is_trained_here: bool) -> Iterator[Advice]:
    sources = own["sources"]
    if own.get("cost_ratio", 1) > MAX_COST_RATIO:
        order = sorted(sources, key=lambda name: sources[name]["bytes_per_token"])
        problem = f"A byte of {order[0]} costs {own['cost_ratio']:.1f} times as many tokens as a byte of {order[-1]}"
        weigh = Setting("sources", clause="with more weight for it, if it matters as much")
        extend = Setting("extend_tokenizer", clause="to training, to add tokens for it")
        yield Advice("cost", problem, [weigh if is_trained_here else extend])


def _on_tokens(own: dict[str, Any], audit: dict[str, Any]) -> Iterator[Advice]:
    has_enough = sum(source["tokens"] for source in own["sources"].values()) > TOKENS_FOR_EACH_ID * own["vocab_size"]
    if has_enough and own["vocabulary_use"] < MIN_VOCABULARY_USE:
        problem = f"These documents use only {own['vocabulary_use']:.0%} of the vocabulary"
        sweep = Setting("sweep_vocab_sizes", clause="to compare several")
        yield Advice("use", problem, ["if they are typical, train a smaller one", sweep])
    if audit["longest"] and (longest := audit["longest"][0]["bytes"]) > MAX_TOKEN_BYTES:
        problem = f"The longest token has {longest:,} bytes, which usually comes from repeated boilerplate"
        yield Advice("length", problem, ["deduplicate the corpus", Setting("max_token_length")])


def _on_size(size: int, training: dict[str, Any]) -> Iterator[Advice]:
    if size < (asked := training.get("vocabulary", {}).get("vocab_size", 0)):
        problem = f"The corpus filled only {size:,} of {asked:,} ids"
        yield Advice("size", problem, ["add text", Setting("min_frequency", clause="with a lower count")])
    if UINT16_IDS < size <= 1.1 * UINT16_IDS:
        problem = f"With {size - UINT16_IDS:,} fewer ids, token files would fit uint16 and be half the size"
        yield Advice("dtype", problem, [])
