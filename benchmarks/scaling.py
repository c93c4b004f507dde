"""How time and memory follow cores, text, vocabulary and text that never repeats."""

import functools
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from tokenmill.cores import usable_cores

from .chart import Panel
from .harness import Bench, Run, peers_python, table

UNREPEATING_MB = (10, 100)
SAMPLES = 500  # a second, of who holds the GIL


def cores(bench: Bench) -> list[Panel]:
    """Time whole jobs on 1, 2, 4 ... cores. The serial share is the one that gives that speed-up by Amdahl's law."""
    counts = [1 << power for power in range(usable_cores().bit_length())]
    files = bench.large
    theirs = bench.folder / "theirs.bin"
    jobs: dict[str, Callable[[Bench], Run]] = {
        "Training": lambda held: held.train(files),
        "Encoding into shards": lambda held: held.encode(files, shard_tokens=50_000_000),
        "Encoding into one file": lambda held: held.encode(files),
        "Validating that": lambda held: held.validate(files, "encoded"),
    }
    if bench.has_peers:
        jobs["gigatoken"] = lambda held: held.job("encode_gigatoken", held.tokenizer, theirs, files=files, peer=True)

    def row(name: str) -> str:
        runs = bench.compare({str(n): functools.partial(jobs[name], replace(bench, cores=n)) for n in counts})
        seconds = [run.seconds for run in runs.values()]
        share = (counts[-1] * seconds[-1] / seconds[0] - 1) / max(counts[-1] - 1, 1)
        return " | ".join([name, *(f"{each:.1f} s" for each in seconds), f"{share:.0%}"])

    size = sum(path.stat().st_size for path in files) / 1e6
    table(f"{size:,.0f} MB on more cores", " | ".join(["Cores", *map(str, counts), "Serial share"]), map(row, jobs))
    return []


def serial(bench: Bench) -> list[Panel]:
    """Measure what more cores cannot share in encoding. Each figure is a large job's less a tiny job's."""
    tiny = [bench.part(bench.large, 1e7)]
    output = bench.folder / "serial"
    options = {"tokenizer_name": str(bench.tokenizer), "val_fraction": 0, "output_dir": str(output)}

    def growth(measure: Callable[[list[Path]], list[float]]) -> list[float]:
        def once(files: list[Path]) -> list[float]:
            shutil.rmtree(output, ignore_errors=True)
            return measure(files)

        rounds = [np.subtract(once(bench.large), once(tiny)) for _ in range(bench.repeats)]
        return np.median(rounds, axis=0).tolist()

    def holding_gil(files: list[Path]) -> list[float]:
        samples = bench.folder / "samples.txt"
        spy = [peers_python().with_name("py-spy"), "record", "--gil", "--nonblocking", "-r", SAMPLES, "-f", "raw"]
        flags = [word for key, value in options.items() for word in (f"--{key}", value)]
        job = [sys.executable, "-m", "tokenmill", "encode", *flags, "--num_workers", 1, "--train_file", *files]
        bench.run([*spy, "-o", samples, "--", *job], files)
        return [sum(int(line.rpartition(" ")[2]) for line in samples.read_text().splitlines()) / SAMPLES]

    def in_processes(files: list[Path], **more: int) -> list[float]:
        given = json.dumps(options | more | {"train_file": list(map(str, files))})
        return bench.job("driver_seconds", given, files=[]).answer

    (work,) = growth(lambda files: [bench.encode(files).cpu_seconds])
    (gil,) = growth(holding_gil)
    driver, one_file = growth(in_processes)
    shard_driver, shards = growth(functools.partial(in_processes, shard_tokens=50_000_000))
    bench.encode(bench.large)
    _, hashing = bench.job("write_and_hash", files=[bench.folder / "encoded/tokens/train.bin"]).answer
    ways = {
        "Threads": (work, {"the GIL": gil, "SHA-256": hashing}),
        "Processes, one file": (one_file, {"the driver": driver, "SHA-256": hashing}),
        "Processes, shards": (shards, {"the driver": shard_driver}),
    }

    def row(way: str) -> str:
        total, stages = ways[way]
        shares = ", ".join(f"{stage} {seconds / total:.1%}" for stage, seconds in stages.items())
        gains = (f"{work / max(total / cores, *stages.values()):.1f}x" for cores in (8, 16, 64))
        return " | ".join([way, f"{total:.1f} s", shares, *gains])

    table("What more cores cannot share", "Workers | CPU | Serial stages | 8 cores, at most | 16 | 64", map(row, ways))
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
