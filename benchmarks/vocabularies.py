"""Sweeps, mixtures from stored counts, extension and superwords. Tokens are counted on held-out documents."""

import json
from collections.abc import Iterator
from pathlib import Path

import xxhash
from tokenizers import Tokenizer

from .chart import Panel
from .harness import Bench, sha256_of, table, texts_of

HELD_OUT = 0.02
SWEEP = [4096, 8192, 16384, 24576]
BASE, BASE_SIZE, ADDED = "openai-community/gpt2", 50257, 8000


def _fewer_tokens(bench: Bench, before: Tokenizer, after: Tokenizer) -> Iterator[str]:
    for path in bench.files:
        texts = [text for text in texts_of([path]) if xxhash.xxh3_64_intdigest(text.encode()) < HELD_OUT * 2**64]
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
    flags = json.dumps(
        {"sources": mixture(5), "output_dir": str(bench.folder / "trained"), "overwrite_output_dir": True}
    )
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


def superwords(bench: Bench) -> list[Panel]:
    files, options = bench.files, {"pre_tokenizer": "cl100k", "val_fraction": HELD_OUT}
    plain, superword = bench.compare(
        {
            "plain": lambda: bench.train(files, "plain", **options),
            "super": lambda: bench.train(files, "super", superword_fraction=0.2, **options),
        }
    ).values()
    rows = _fewer_tokens(bench, _load(bench.folder / "plain"), _load(bench.folder / "super"))
    table("Superwords, cl100k, the last 20% of 32,768", "Text | Plain | Superwords | Fewer | Round trip", rows)
    tokenizer, part = bench.folder / "super/tokenizer.json", bench.part(files, 20e6)
    bench.encode([part], tokenizer_name=tokenizer)
    reference = bench.job("encode_reference", tokenizer, files=[part]).answer
    verdict = bench.agree("superword ids", reference["ids"] == sha256_of(bench.folder / "encoded/tokens/train.bin"))
    seconds = bench.encode(files, tokenizer_name=tokenizer).seconds
    speed = bench.text_mb() / seconds
    ratio = superword.seconds / plain.seconds
    print(
        f"\nTraining: {superword.seconds:.1f} s and {superword.peak_gb:.2f} GB, {ratio:.2f}x "
        f"the plain time. Encoding, whole process: {speed:.0f} MB/s, {speed / reference['mb_per_second']:.0f}x "
        f"`encode_batch_fast`, ids {verdict}."
    )
    return []
