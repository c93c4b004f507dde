"""Sweeps, mixtures from stored counts, adapted tokenizers and superwords. Tokens are counted on held-out documents."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import Tokenizer

import tokenmill

from .chart import Panel
from .harness import VOCAB_SIZE, Bench, Run, sha256_of, table, texts_of

HELD_OUT = 0.02
SWEEP = [4096, 8192, 16384, 24576]
BASE, BASE_SIZE, ADDED = "openai-community/gpt2", 50257, 8000
SUPERBPE_PATTERN = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"


def _held_out(path: Path) -> list[str]:
    return [text for text in texts_of([path]) if xxhash.xxh3_64_intdigest(text.encode()) < HELD_OUT * 2**64]


def _fewer_tokens(bench: Bench, before: Tokenizer, after: Tokenizer) -> Iterator[str]:
    for path in bench.files:
        texts = _held_out(path)
        old, new = ([each.ids for each in tokenizer.encode_batch_fast(texts)] for tokenizer in (before, after))
        counts = sum(map(len, old)), sum(map(len, new))
        verdict = bench.agree(f"round trip of {path.name}", after.decode_batch(new, skip_special_tokens=False) == texts)
        yield f"{path.stem} | {counts[0]:,} | {counts[1]:,} | {1 - counts[1] / counts[0]:.1%} | {verdict}"


def _load(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def counting_once(bench: Bench) -> list[Panel]:
    def mixture(first_weight: int) -> str:
        weights = [first_weight] + [1] * len(bench.files)
        pairs = zip(bench.files, weights, strict=False)
        return json.dumps([{"name": path.stem, "train_file": str(path), "weight": weight} for path, weight in pairs])

    files = bench.files
    runs = bench.compare(
        {
            "One size": lambda: bench.train(files),
            "Five sizes": lambda: bench.train(files, sweep_vocab_sizes=SWEEP),
            "A mixture, counted": lambda: bench.train(files, sources=mixture(1)),
            "Another mixture, from its counts": lambda: bench.train(
                files, sources=mixture(3), fresh=False, overwrite_output_dir=True
            ),
        }
    )
    first = runs["One size"].seconds
    table(
        "Counting once",
        "Run | Time | Peak | Ratio",
        (f"{k} | {run} | {run.seconds / first:.2f}x" for k, run in runs.items()),
    )
    folders = {"output_dir": str(bench.folder / "trained"), "cache_dir": str(bench.folder / "trained/cache")}
    flags = json.dumps({"sources": mixture(5), "overwrite_output_dir": True, **folders})
    print(f"\nDocuments read for a third mixture: {bench.job('documents_read', flags, files=[]).answer}.")
    return []


def extension(bench: Bench) -> list[Panel]:
    """On the last of the files."""
    options = {"extend_tokenizer": BASE, "vocab_size": BASE_SIZE + ADDED, "val_fraction": HELD_OUT}
    run = bench.ours("train", bench.files[-1:], "extended", **options)  # type: ignore[arg-type]
    rows = _fewer_tokens(bench, Tokenizer.from_pretrained(BASE), _load(bench.folder / "extended"))
    title = f"GPT-2 with {ADDED:,} tokens from {bench.files[-1].stem} ({run.seconds:.1f} s)"
    table(title, "Text | GPT-2 | Extended | Fewer | Round trip", rows)
    return []


def adaptation(bench: Bench) -> list[Panel]:
    """Pruning is for the last of the files, and replacing for the first and the last."""
    last = bench.files[-1:]
    both = list(dict.fromkeys([bench.files[0], *last]))
    jobs: dict[str, tuple[list[Path], dict[str, Any]]] = {
        "pruned": (last, {"prune_tokenizer": BASE, "vocab_size": BASE_SIZE // 2}),
        "replaced": (both, {"extend_tokenizer": BASE, "replace_tokens": ADDED}),
        "retrained": (both, {"pipeline_from": BASE, "vocab_size": VOCAB_SIZE}),
    }
    for name, (files, options) in jobs.items():
        plain, adapted = bench.compare(
            {
                "plain": functools.partial(bench.train, files, val_fraction=HELD_OUT),
                name: functools.partial(bench.ours, "train", files, name, val_fraction=HELD_OUT, **options),
            }
        ).values()
        rows = _fewer_tokens(bench, Tokenizer.from_pretrained(BASE), _load(bench.folder / name))
        timing = f"{adapted.seconds:.1f} s, {adapted.seconds / plain.seconds:.2f}x the plain time"
        title = f"GPT-2, {name} for {' and '.join(path.stem for path in files)} ({timing})"
        table(title, f"Text | GPT-2 | {name.capitalize()} | Fewer | Round trip", rows)
    return []


def superwords(bench: Bench) -> list[Panel]:
    files, options = bench.files, {"pre_tokenizer": "cl100k", "val_fraction": HELD_OUT}
    longer = options | {"superword_fraction": 0.2}
    runs = bench.compare(
        {
            "plain": lambda: bench.train(files, "plain", **options),
            "lines": lambda: bench.train(files, "lines", **longer),
            "multiline": lambda: bench.train(files, "multiline", multiline_superwords=True, **longer),
        }
    )
    part = bench.part(files, 20e6)

    def row(name: str, run: Run) -> str:
        tokenizer = bench.folder / name / "tokenizer.json"
        bench.encode([part], tokenizer_name=tokenizer)
        reference = bench.job("encode_reference", tokenizer, files=[part]).answer
        verdict = bench.agree(f"{name} ids", reference["ids"] == sha256_of(bench.folder / "encoded/tokens/train.bin"))
        seconds = bench.encode(files, tokenizer_name=tokenizer).seconds
        speed = bench.text_mb() / seconds
        return f"{name} | {run} | {speed:.0f} | {speed / reference['mb_per_second']:.0f}x | {verdict}"

    header = "Tokenizer | Training | Peak | Encoding, MB/s | Over `encode_batch_fast` | Ids"
    table("Superwords, cl100k, the last 20% of 32,768", header, (row(name, run) for name, run in runs.items()))
    return []


def superword_recipes(bench: Bench) -> list[Panel]:
    """Other shares, and SuperBPE's own pattern. For that, a plain tokenizer gets the pattern and is then extended."""
    files = bench.files
    shared: dict[str, Any] = {"val_fraction": HELD_OUT, "cache_dir": bench.folder / "recipe-counts"}
    held_out = [_held_out(path) for path in files]

    def count_tokens() -> list[int]:
        tokenizer = tokenmill.Tokenizer.from_pretrained(bench.folder / "recipe")
        return [len(tokenizer.encode_batch(texts).values) for texts in held_out]

    bench.train(files, "recipe", pre_tokenizer="cl100k", **shared)
    plain = count_tokens()
    counts = {}
    for share in (0.1, 0.2, 0.3, 0.5):
        bench.train(files, "recipe", pre_tokenizer="cl100k", superword_fraction=share, **shared)
        counts[f"Lines | {share:.0%}"] = count_tokens()
    for share in (0.2, 0.3):
        bench.train(
            files, "recipe", pre_tokenizer="cl100k", superword_fraction=share, multiline_superwords=True, **shared
        )
        counts[f"Multiline | {share:.0%}"] = count_tokens()
    for share in (0.2, 0.3):
        bench.train(files, "words", pre_tokenizer="cl100k", vocab_size=VOCAB_SIZE - round(share * VOCAB_SIZE), **shared)
        config = bench.read("words/tokenizer.json")
        config["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": SUPERBPE_PATTERN}
        base = bench.folder / "superbpe.json"
        base.write_text(json.dumps(config))
        options: dict[str, Any] = {"extend_tokenizer": base, "vocab_size": VOCAB_SIZE, "max_train_bytes": 64_000_000}
        bench.ours("train", files, "recipe", **shared | options)
        counts[f"SuperBPE's | {share:.0%}"] = count_tokens()
    rows = (
        " | ".join([name, *(f"{1 - new / old:.1%}" for old, new in zip(plain, tokens, strict=True))])
        for name, tokens in counts.items()
    )
    table("Fewer tokens than plain BPE", " | ".join(["Pattern", "Share", *(path.stem for path in files)]), rows)
    return []
