"""Gather the figures that the report gives beside the checks: compression, the audit and the token files."""

import codecs
import itertools
import os
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec
import numpy as np

from ..corpus.source import DatasetSplit, Files, Source
from ..formats.reading import TokenFolder
from ..formats.split import TokenSplit
from ..kernels.ragged import Array, Ragged
from ..storage.locations import is_url, shown
from ..storage.manifests import SPLITS, SWEEP_FOLDER, TrainingManifest
from ..tokenizer.backend import Backend
from ..tokenizer.files import BASE_FILE, BYTE_OF, TOKENIZER_FILE, Engine
from .advice import Corpus, advise

RENYI_ORDER = 2.5
BATCH_BYTES = 1 << 20
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han, which put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")
MAX_UNSPACED_SHARE = 0.05
MAX_WORD_CHARS = 20
EXAMPLES = 12
NUMBERS = ("7", "42", "2024", "1234567", "3.14159", "1,000,000")
INDENTS = tuple(f"x:\n{indent}y" for indent in (" " * 2, " " * 4, " " * 8, " " * 16, "\t", "\t\t"))
_DIGITS = re.compile(rb"[0-9]+")
OWN_NAME = "this tokenizer"
BASE_NAME = "its base"
SAMPLES_PER_SOURCE = 2
SAMPLE_CHARS = 500
LENGTH_BITS = 33
Others = tuple[dict[str, Backend], list[Backend]]  # those to compare with, by name; and those of a sweep
SAMPLES = 3
SAMPLES_TRIED = 200  # in a corpus that is mostly text
SAMPLE_TOKENS = 400
CONTEXT_TOKENS = 40  # shown before the first token that is learned, which must lie above a sample's fold
CONTEXT_LINES = 5
LENGTH_BINS = 8
Piece = dict[str, Any]  # the "text" and "ids" of one token, or of the few that it takes to complete a character


def renyi_efficiency(counts: Array) -> float:
    """Return the Rényi entropy over the most that a vocabulary of `len(counts)` ids could have."""
    shares = counts[counts > 0] / counts.sum()
    return float(np.log2(np.sum(shares**RENYI_ORDER)) / (1 - RENYI_ORDER) / np.log2(max(len(counts), 2)))


def gini(values: Array) -> float:
    """Return the Gini coefficient: 0 where all are equal, and near 1 where one has everything."""
    return float(np.abs(values[:, None] - values).sum() / (2 * len(values) * values.sum()))


def has_words(texts: Sequence[str], words: int) -> bool:
    """Return whether what lies between whitespace is anything like a word."""
    chars = sum(map(len, texts))
    unspaced = sum(len(_UNSPACED.findall(text)) for text in texts if not text.isascii())
    return unspaced <= MAX_UNSPACED_SHARE * chars and chars <= MAX_WORD_CHARS * words


def count_ids(tokenizer: Backend, corpus: Corpus) -> dict[str, Array]:
    """Return how often each id occurs in each source."""
    counts = {name: np.zeros(tokenizer.vocab_size, np.int64) for name in corpus}
    for name, texts in corpus.items():
        for batch in Ragged.from_bytes([text.encode() for text in texts]).batches(BATCH_BYTES):
            ids = tokenizer.encode_documents(batch)
            counts[name] += np.bincount(ids.values, minlength=tokenizer.vocab_size)
    return counts


def measure(name: str, tokenizer: Backend, corpus: Corpus, words: dict[str, int]) -> dict[str, Any]:
    """Return how well a tokenizer compresses each source, which has that many `words`."""
    counts = count_ids(tokenizer, corpus)
    figures: dict[str, Any] = {"name": name, "vocab_size": tokenizer.vocab_size, "lossy": not tokenizer.is_byte_level}
    figures["sources"] = {}
    for source, texts in corpus.items():
        tokens = int(counts[source].sum())
        size = sum(len(text.encode()) for text in texts)
        ratios = {"bytes_per_token": size / max(tokens, 1), "tokens_per_word": tokens / max(words[source], 1)}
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


def audit(tokenizer: Backend) -> dict[str, Any]:
    """Look for tokens that waste an id or would surprise. A figure that does not apply to the tokenizer is None."""
    ordinary = {token_id: token for token, token_id in tokenizer.vocab.items() if token_id not in tokenizer.added_ids}
    spelled = {token_id: tokenizer.token_bytes(token_id) for token_id in sorted(ordinary)}

    def listing(ids: list[int]) -> dict[str, Any]:
        shown = [
            {"id": each, "text": token_text(tokenizer, each), "bytes": len(spelled[each])} for each in ids[:EXAMPLES]
        ]
        return {"count": len(ids), "examples": shown}

    unreachable = partial = None
    if tokenizer.is_byte_level:
        learned = [token_id for token_id in spelled if ordinary[token_id] not in BYTE_OF]
        partial = listing([each for each in learned if spelled[each].decode(errors="ignore").encode() != spelled[each]])
        if tokenizer.config["model"]["type"] == "BPE":
            cut = tokenizer.reference.model.tokenize
            unreachable = listing([each for each in learned if [token.id for token in cut(ordinary[each])] != [each]])
    return {
        "unreachable": unreachable,
        "partial_characters": partial,
        "longest": listing(sorted(spelled, key=lambda each: -len(spelled[each])))["examples"],
        "most_digits": max((len(run) for text in spelled.values() for run in _DIGITS.findall(text)), default=0),
        "digits": [pieces_of(tokenizer, text) for text in NUMBERS],
        "indentation": [pieces_of(tokenizer, text) for text in INDENTS],
    }


def load_others(tokenizer: Backend, names: Sequence[str], cache_dir: str | None, engine: Engine) -> Others:
    """Load the tokenizers to compare with, by name and with any base that was kept; and those of a sweep."""
    folder = tokenizer.folder
    swept = sorted(folder.glob(f"{SWEEP_FOLDER}/*/{TOKENIZER_FILE}")) if folder else []
    compared = {}
    kept = tokenizer.files.read_settings(TrainingManifest.file_name).get("files", ())
    if folder and BASE_FILE in kept and (folder / BASE_FILE).is_file():  # and not a user's own folder of that name
        compared[BASE_NAME] = Backend.from_pretrained(folder / BASE_FILE, engine=engine)
    for name in names:
        compared[shown(name)] = Backend.from_pretrained(name, cache_dir=cache_dir, engine=engine, flag="--compare_with")
    return compared, [Backend.from_pretrained(path.parent, engine=engine) for path in swept]


def names_of(tokenizer: Backend, sources: Sequence[Source]) -> dict[str, Any]:
    """Return what a report is about. Reports are passed on, so a path gives only its last part."""
    name = _last_part(tokenizer.name) if os.path.isabs(tokenizer.name) or is_url(tokenizer.name) else tokenizer.name
    return {"tokenizer": name, "corpus": [each for source in sources for each in _names_in(source)]}


def _names_in(source: Source) -> list[str]:
    location = source.validation or source.train
    if source.name == "default" and isinstance(location, Files):
        return [_last_part(pattern) for pattern in location.patterns]
    if source.name == "default" and isinstance(location, DatasetSplit):
        return [_last_part(location.name)]
    return [source.name]


def _last_part(path: str) -> str:
    """Return a path's last part. An address loses its query too, which may hold a credential."""
    return os.path.basename(urlsplit(path).path.rstrip("/") if "://" in path else os.path.abspath(path)) or "files"


def gather(tokenizer: Backend, corpus: Corpus, others: Others) -> dict[str, Any]:
    """Return the report's figures for a tokenizer on some documents, beside the others'."""

    def measured(name: str, other: Backend) -> dict[str, Any]:
        figures = measure(name, other, corpus, words)
        other.drop_caches()
        return figures

    named, swept = others
    words = {name: sum(len(text.split()) for text in texts) for name, texts in corpus.items()}
    own = measure(OWN_NAME, tokenizer, corpus, words)
    by_size = {each["vocab_size"]: each for each in [*(measured("", other) for other in swept), own]}
    compared = {name: measured(name, other) for name, other in named.items()}
    figures = {
        "tokenizers": [own, *compared.values()],
        "change_from_base": _changes(own, compared[BASE_NAME]) if BASE_NAME in compared else {},
        "sources_without_words": [name for name, texts in corpus.items() if not has_words(texts, words[name])],
        "sweep": [
            {"vocab_size": size, "bytes_per_token": {k: v["bytes_per_token"] for k, v in each["sources"].items()}}
            for size, each in sorted(by_size.items())
            if swept
        ],
        "special_tokens": [{"text": token, "ids": [tokenizer.vocab[token]]} for token in tokenizer.special_tokens],
        "audit": audit(tokenizer),
        "samples": [
            {"source": name, "is_cut": len(text) > SAMPLE_CHARS, "pieces": pieces_of(tokenizer, text[:SAMPLE_CHARS])}
            for name, texts in corpus.items()
            for text in texts[:: max(-(-len(texts) // SAMPLES_PER_SOURCE), 1)]
        ],
    }
    return figures | {
        "advice": advise(figures, corpus, tokenizer.files.read_settings(TrainingManifest.file_name), tokenizer)
    }


def _changes(own: dict[str, Any], base: dict[str, Any]) -> dict[str, float]:
    """Return for each source the share of tokens that it needs more than with the base: -0.25 is a quarter fewer."""
    return {
        name: (own["sources"][name]["tokens"] - source["tokens"]) / max(source["tokens"], 1)
        for name, source in base["sources"].items()
    }


def describe_token_files(folder: TokenFolder) -> dict[str, Any]:
    """Return document lengths over both splits, in bins that double, and each source's share of the train split."""
    bins = np.zeros(LENGTH_BITS, np.int64)
    longest = 0
    for lengths in folder.document_lengths():
        _, bits = np.frexp(np.maximum(lengths, 1))
        bins += np.bincount(bits - 1, minlength=LENGTH_BITS)
        longest = max(longest, int(lengths.max()))
    splits = {name: folder.split(name) for name in SPLITS}
    used = np.flatnonzero(bins)
    total = max(splits["train"].num_tokens, 1)
    return {
        "format": folder.manifest.format,
        "dtype": folder.manifest.dtype,
        "splits": {name: {"tokens": each.num_tokens, "documents": each.num_documents} for name, each in splits.items()},
        "longest_document": longest,
        "document_lengths": [
            {"from": 1 << bit, "to": (2 << bit) - 1, "documents": int(bins[bit])}
            for bit in (range(int(used[0]), int(used[-1]) + 1) if len(used) else ())
        ],
        "decontamination": msgspec.to_builtins(folder.manifest.decontamination),
        "source_shares": {name: source.train.tokens / total for name, source in folder.manifest.sources.items()},
    }


def describe_mask(folder: TokenFolder, tokenizer: Backend, learned_tokens: int | None) -> dict[str, Any] | None:
    """Return how much of the token files is learned, with samples; or None if they have no mask."""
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


def _samples(split: TokenSplit, tokenizer: Backend, numbers: list[int]) -> Iterator[dict[str, Any]]:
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


def token_text(tokenizer: Backend, token_id: int) -> str:
    return tokenizer.token_bytes(token_id).decode(errors="backslashreplace")


def pieces_of(tokenizer: Backend, text: str) -> list[Piece]:
    """Encode a text: "a 語" -> [{"text": "a", "ids": [64]}, {"text": " 語", "ids": [5525, 103, 252]}]"""
    return pieces_of_ids(tokenizer, tokenizer.encode(text))


def marked_pieces(tokenizer: Backend, ids: list[int], mask: list[bool]) -> list[dict[str, Any]]:
    """Return the pieces of some ids, each of which also says whether its last token is `learned`."""
    pieces = pieces_of_ids(tokenizer, ids)
    ends = itertools.accumulate(len(piece["ids"]) for piece in pieces)
    return [{**piece, "learned": bool(mask[end - 1])} for piece, end in zip(pieces, ends, strict=True)]


def pieces_of_ids(tokenizer: Backend, ids: list[int]) -> list[Piece]:
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    pieces: list[Piece] = []
    for number, token_id in enumerate(ids, 1):
        pending_bytes, _ = decoder.getstate()
        if not pending_bytes:
            pieces.append({"text": "", "ids": []})
        pieces[-1]["text"] += decoder.decode(tokenizer.token_bytes(token_id), final=number == len(ids))
        pieces[-1]["ids"].append(token_id)
    return pieces
