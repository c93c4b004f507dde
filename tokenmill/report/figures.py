"""Gather the figures that report.json and report.html give beside the checks."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from ..corpus.spec import DatasetSplit, Files, Source
from ..formats.reading import TokenFolder
from ..storage.locations import is_url, shown
from ..storage.manifests import SPLITS, SWEEP_FOLDER, TrainingManifest
from ..tokenizer.names import BASE_FILE, TOKENIZER_FILE
from ..tokenizer.recognise import Engine
from ..tokenizer.tokenizer import Tokenizer
from .advice import advise
from .audit import audit
from .compression import Corpus, count_ids, has_words, measure
from .pieces import pieces_of

OWN_NAME = "this tokenizer"
BASE_NAME = "its base"
SAMPLES_PER_SOURCE = 2
SAMPLE_CHARS = 500
LENGTH_BITS = 33


class Others(NamedTuple):
    compared: dict[str, Tokenizer]
    swept: list[Tokenizer]


def load_others(tokenizer: Tokenizer, names: Sequence[str], cache_dir: str | None, engine: Engine) -> Others:
    """Those in `compare_with`, those of a sweep, and a base that was kept. One that cannot be loaded is bad input."""
    folder = tokenizer.folder
    swept = sorted(folder.glob(f"{SWEEP_FOLDER}/*/{TOKENIZER_FILE}")) if folder else []
    compared = {}
    kept = tokenizer.files.read_settings(TrainingManifest.file_name).get("files", ())
    if folder and BASE_FILE in kept and (folder / BASE_FILE).is_file():  # and not a user's own folder of that name
        compared[BASE_NAME] = Tokenizer.from_pretrained(folder / BASE_FILE, engine=engine)
    for name in names:
        compared[shown(name)] = Tokenizer.from_pretrained(
            name, cache_dir=cache_dir, engine=engine, flag="--compare_with"
        )
    return Others(compared, [Tokenizer.from_pretrained(path.parent, engine=engine) for path in swept])


def names_of(tokenizer: Tokenizer, sources: Sequence[Source]) -> dict[str, Any]:
    """What a report is about. Reports are passed on, so a path gives only its last part."""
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
    """An address loses its query too, which may hold a credential."""
    return os.path.basename(urlsplit(path).path.rstrip("/") if "://" in path else os.path.abspath(path)) or "files"


def gather(tokenizer: Tokenizer, corpus: Corpus, others: Others) -> dict[str, Any]:
    def measured(name: str, other: Tokenizer) -> dict[str, Any]:
        counts = count_ids(other, corpus)
        other.drop_caches()
        return measure(name, other, corpus, counts)

    own = measure(OWN_NAME, tokenizer, corpus, count_ids(tokenizer, corpus))
    by_size = {each["vocab_size"]: each for each in [*(measured("", other) for other in others.swept), own]}
    compared = {name: measured(name, other) for name, other in others.compared.items()}
    figures = {
        "tokenizers": [own, *compared.values()],
        "change_from_base": _changes(own, compared[BASE_NAME]) if BASE_NAME in compared else {},
        "sources_without_words": [name for name, texts in corpus.items() if not has_words(texts)],
        "sweep": [
            {"vocab_size": size, "bytes_per_token": {k: v["bytes_per_token"] for k, v in each["sources"].items()}}
            for size, each in sorted(by_size.items())
            if others.swept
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
    """For each source, the share of tokens that it needs more than with the base: -0.25 is a quarter fewer."""
    return {
        name: (own["sources"][name]["tokens"] - source["tokens"]) / max(source["tokens"], 1)
        for name, source in base["sources"].items()
    }


def describe_token_files(folder: TokenFolder) -> dict[str, Any]:
    """Document lengths over both splits, in bins that double, and each source's share of the train split."""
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
        "format": folder.kind.name,
        "dtype": folder.dtype.name,
        "splits": {name: {"tokens": each.num_tokens, "documents": each.num_documents} for name, each in splits.items()},
        "longest_document": longest,
        "document_lengths": [
            {"from": 1 << bit, "to": (2 << bit) - 1, "documents": int(bins[bit])}
            for bit in (range(int(used[0]), int(used[-1]) + 1) if len(used) else ())
        ],
        "source_shares": {name: source.train.tokens / total for name, source in folder.manifest.sources.items()},
    }
