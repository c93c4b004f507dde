"""How time and memory follow workers, text, vocabulary and text that never repeats."""

import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .chart import Panel
from .harness import Bench, table

UNREPEATING_MB = (10, 100)


def workers(bench: Bench) -> list[Panel]:
    encode: dict[str, object] = {"tokenizer_name": str(bench.tokenizer)}
    sharded = encode | {"shard_tokens": 20_000_000}
    cases = [("Counting", "train", {}), ("Encoding", "encode", encode), ("Encoding into shards", "encode", sharded)]

    def job(name: str, script: str, options: dict[str, object], count: int) -> functools.partial:
        settings = json.dumps(options | {"num_workers": count})
        return functools.partial(bench.job, name, script, bench.folder / "part", settings, files=bench.large)

    def speedups() -> Iterator[str]:
        for label, script, options in cases:
            runs = bench.compare({str(n): job("work", script, options, n) for n in (1, 2)}, by=lambda run: run.answer)
            one, two = (run.answer for run in runs.values())
            own, children = job("driver_share", script, options, 2)().answer
            yield f"{label} | {one:.1f} s | {two:.1f} s | {one / two:.2f}x | {own:.2f} s of {own + children:.1f} s"

    table("Workers", "Job | One | Two | Speed-up | Serial CPU time, with processes", speedups())
    return []


def sizes(bench: Bench) -> list[Panel]:
    def rows() -> Iterator[str]:
        tenth = [bench.part(bench.large, sum(path.stat().st_size for path in bench.large) / 10)]
        cases = {
            "Training, ten times the text": (lambda: bench.train(tenth), lambda: bench.train(bench.large)),
            "Encoding, ten times the text": (lambda: bench.encode(tenth), lambda: bench.encode(bench.large)),
            "Training, 32,768 to 262,144 ids": (
                lambda: bench.train(bench.files),
                lambda: bench.train(bench.files, vocab_size=262_144),
            ),
        }
        for label, (small, big) in cases.items():
            before, after = bench.compare({"small": small, "big": big}).values()
            yield f"{label} | {before} | {after} | {after.seconds / before.seconds:.2f}x"

    table("Sizes", "Change | Time before | Peak | Time after | Peak | Ratio", rows())
    return []


def _unrepeating(kind: str, size: int) -> list[str]:
    rng = np.random.default_rng(size)
    if kind == "CJK with no spaces":
        text, length = rng.integers(0x4E00, 0x5A00, size // 3, np.uint32).tobytes().decode("utf-32-le"), 2000
    elif kind == "random identifiers":
        letters = rng.integers(ord("a"), ord("z") + 1, size, np.uint8)
        letters[::13] = ord(" ")
        text, length = letters.tobytes().decode(), 4000
    else:
        text = np.frombuffer(b"ACGT", np.uint8)[rng.integers(0, 4, size, np.uint8)].tobytes().decode()
        length = 10_000 if kind == "DNA" else size
    return [text[start : start + length] for start in range(0, len(text), length)]


def unrepeating(bench: Bench) -> list[Panel]:
    def row(kind: str, megabytes: int) -> str:
        files = [bench.write("unrepeating.jsonl", _unrepeating(kind, megabytes * 10**6))]
        trained = bench.train(files)
        return f"{kind} | {megabytes} | {trained} | {bench.encode(files, tokenizer_name=bench.folder / 'trained')}"

    cases = [(kind, size) for kind in ("random identifiers", "DNA", "CJK with no spaces") for size in UNREPEATING_MB]
    rows = (row(*case) for case in [*cases, ("one word", 1), ("one word", 10)])
    table("Text that never repeats", "Text | MB | Training | Peak | Encoding | Peak", rows)
    return []


def startup(bench: Bench) -> list[Panel]:
    tiny, cache = bench.part(bench.files, 1e6), bench.folder / "kernels"
    command = [sys.executable, "-m", "tokenmill"]

    def all_three(output: Path) -> list[float]:
        flags = ["--train_file", tiny, "--output_dir", output]
        scripts = ("train", "encode", "validate")
        return [bench.run([*command, script, *flags], NUMBA_CACHE_DIR=str(cache)).seconds for script in scripts]

    compiling = np.subtract(all_three(bench.folder / "first"), all_three(bench.folder / "second"))
    helping = bench.compare({"": lambda: bench.run([*command, "train", "--help"])})[""].seconds
    rows = [f"`--help` | {helping:.2f} s", f"Compiling for training, once | {compiling[0]:.1f} s"]
    table("Starting", "Step | Time", [*rows, f"Compiling for the other two, once | {compiling[1:].sum():.1f} s"])
    return []
