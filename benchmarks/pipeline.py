"""Whole encoding jobs: each way of storing a corpus, what validation and deduplication add, and the floor."""

import functools
import gzip
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.corpus.compression import zstd

from .chart import Panel
from .harness import Bench, Run, lines_of, sha256_of, table, texts_of


def _stored_forms(bench: Bench) -> dict[str, list[Path]]:
    folder = bench.folder / "forms"
    (folder / "dataset").mkdir(parents=True, exist_ok=True)
    parquet = folder / "dataset/train.parquet"
    pq.write_table(pa.table({"text": list(texts_of(bench.files))}), parquet, row_group_size=1000)
    forms = {"JSONL": bench.files, "Parquet": [parquet]}
    openers: dict[str, Callable[..., Any]] = {"zst": zstd.open, "gz": functools.partial(gzip.open, compresslevel=4)}
    for suffix, open_file in openers.items():
        forms[f"One .jsonl.{suffix}"] = [folder / f"corpus.jsonl.{suffix}"]
        with open_file(folder / f"corpus.jsonl.{suffix}", "wb") as file:
            file.writelines(lines_of(bench.files))
    return forms


def encoding(bench: Bench) -> list[Panel]:
    theirs = bench.folder / "theirs.bin"
    forms = _stored_forms(bench) | {"Large JSONL": bench.large}
    last_runs: dict[str, Run] = {}

    def script(files: list[Path]) -> Run:
        theirs.unlink(missing_ok=True)
        return bench.job("encode_gigatoken", bench.tokenizer, theirs, files=files, peer=True)

    def row(form: str, files: list[Path]) -> str:
        jobs = {"tokenmill": bench.encode, "gigatoken script": script}
        last_runs.update(bench.compare({name: functools.partial(job, files) for name, job in jobs.items()}))
        ours, peer = last_runs.values()
        is_same = sha256_of(theirs) == sha256_of(bench.folder / "encoded/tokens/train.bin")
        verdict = bench.agree(f"ids of the gigatoken script for {form}", is_same)
        return f"{form} | {bench.text_mb():,.0f} | {ours} | {peer} | {peer.seconds / ours.seconds:.2f}x | {verdict}"

    header = "Stored as | MB of text | tokenmill | Peak | gigatoken script | Peak | Its time over ours | Ids"
    table("Encoding to a token file", header, (row(*form) for form in forms.items()))
    panel = Panel(f"Encoding {bench.text_mb():,.0f} MB", {name: run.seconds for name, run in last_runs.items()})
    _through_load_dataset(bench, forms["Parquet"])
    return [panel]


def _through_load_dataset(bench: Bench, parquet: list[Path]) -> None:
    cache = bench.folder / "hub-cache"

    def by_name() -> Run:
        shutil.rmtree(cache, ignore_errors=True)
        source = f'[{{"name": "default", "dataset_name": "{parquet[0].parent}", "cache_dir": "{cache}"}}]'
        return bench.encode(parquet, "by-name", sources=source)

    runs = bench.compare({"`train_file`": lambda: bench.encode(parquet), "`dataset_name`": by_name})
    digests = {sha256_of(bench.folder / name / "tokens/train.bin") for name in ("encoded", "by-name")}
    bench.agree("ids through load_dataset", len(digests) == 1)
    copied = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    _against_first(f"The same Parquet file, with {copied / 1e6:.0f} MB left in the cache", "Through", runs)


def extras(bench: Bench) -> list[Panel]:
    large = bench.large
    held_out: dict[str, Any] = {"val_fraction": 0.001}
    runs = bench.compare(
        {
            "Encoding": lambda: bench.encode(large, **held_out),
            "Validating that against the corpus": lambda: bench.ours(
                "validate", large, "encoded", fresh=False, tokenizer_name=bench.tokenizer, **held_out
            ),
            "Encoding with `deduplicate`": lambda: bench.encode(large, "other", deduplicate=True, **held_out),
            "Encoding with `count_only`": lambda: bench.encode(large, "other", count_only=True, **held_out),
        }
    )
    _against_first(f"Around an encoding of {bench.text_mb():,.0f} MB", "Job", runs)
    origins, whole = bench.job("origins_share", bench.tokenizer, bench.folder / "other", files=large).answer
    print(f"\nRecording origins took {origins:.2f} of {whole:.1f} CPU seconds: {origins / whole:.1%}.")
    return []


def floor(bench: Bench) -> list[Panel]:
    """What no encoder can do without, each part on one core."""

    def rows() -> Iterator[str]:
        one_line = [bench.write("one-line.jsonl", ["One line."])]
        runs = bench.compare(
            {
                "Starting Python with NumPy": lambda: bench.run([sys.executable, "-c", "import numpy"]),
                "Encoding one line": lambda: bench.encode(one_line),
                "Training on one line": lambda: bench.train(one_line),
            }
        )
        yield from (f"{name} | {run.seconds:.2f} s" for name, run in runs.items())
        bench.encode(bench.large)
        reading = bench.text_mb() / bench.job("read", files=bench.large).answer
        yield f"Reading and parsing the large file | {reading:.2f} s"
        writing, hashing = bench.job("write_and_hash", files=[bench.folder / "encoded/tokens/train.bin"]).answer
        yield f"Writing and syncing its ids | {writing:.2f} s"
        yield f"Their SHA-256 | {hashing:.2f} s"

    table("The floor", "Part | Time", rows())
    return []


def _against_first(title: str, label: str, runs: dict[str, Run]) -> None:
    first = next(iter(runs.values())).seconds
    table(
        title,
        f"{label} | Time | Peak | Ratio",
        (f"{name} | {run} | {run.seconds / first:.2f}x" for name, run in runs.items()),
    )
