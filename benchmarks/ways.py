"""Time whole encoding jobs on one text: each way of storing it, each option and each format, small and at full size."""

import csv
import functools
import gzip
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.corpus.compression import zstd
from tokenmill.formats import FORMATS

from .chart import Panel
from .harness import Bench, Run, sha256_of, table, texts_of

SMALL_BYTES = 1e6
RACED = ("JSONL", "Parquet", "`.jsonl.zst`", "`.jsonl.gz`")  # which gigatoken reads too
OPTIONS: dict[str, dict[str, Any]] = {
    "`text_template`": {"text_template": "{n}:{text}"},
    "`filters`": {"filters": '[["n", ">=", 0]]'},
    "`id_column`": {"id_column": "n"},
    "`val_fraction`": {"val_fraction": 0.01},
    "`shuffle`": {"shuffle": True},
    "`deduplicate`": {"deduplicate": True},
    "`pack_length`": {"pack_length": 2048},
    "`shard_tokens`": {"shard_tokens": 20_000_000},
    "`count_only`": {"count_only": True},
}
OPTIONS |= {f"`output_format {name}`": {"output_format": name} for name in FORMATS if name != "bin"}


def _store(files: list[Path], folder: Path) -> dict[str, dict[str, Any]]:
    """Write the documents in each way. Return the arguments that read those that must give the same ids."""
    records: list[dict[str, Any]] = [{"text": text, "n": number} for number, text in enumerate(texts_of(files))]
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    (folder / "dataset").mkdir(parents=True)
    (folder / "dataset/train.jsonl").write_bytes(lines)
    (folder / "a.jsonl.zst").write_bytes(zstd.compress(lines))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines, 4))
    (folder / "a.json").write_bytes(b"[" + lines.rstrip().replace(b"\n", b",\n") + b"]")
    pq.write_table(pa.Table.from_pylist(records), folder / "a.parquet", row_group_size=1000)
    with (folder / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([records[0].keys(), *(record.values() for record in records)])
    for record in records:
        path = folder / f"files/{record['n'] // 1000:06}/{record['n']:09}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(record["text"].encode())
    names = ("dataset/train.jsonl", "a.parquet", "a.jsonl.zst", "a.jsonl.gz", "a.csv", "a.json")
    return {
        way: {"files": [folder / name]} for way, name in zip((*RACED, "CSV", "A JSON array"), names, strict=True)
    } | {
        "`dataset_name`": {"files": [folder / "dataset"], "dataset_name": folder / "dataset"},
    }


def _jobs(bench: Bench, files: list[Path], folder: Path) -> dict[str, Callable[[], Run]]:
    """Return each job by its name. They must run in this order, since the last ones read what JSONL gave."""
    stored = _store(files, folder)
    lines = [line for text in texts_of(files) for line in text.splitlines() if line.strip()]
    (folder / "lines.txt").write_text("\n".join(lines), "utf-8")
    bench.write(f"{folder.name}/lines.jsonl", lines)
    (folder / "exam.txt").write_text("\n".join(lines[:: len(lines) // 1000 + 1]), "utf-8")
    plain = stored["JSONL"]
    others: dict[str, dict[str, Any]] = {
        # Its ids differ where a document starts with a byte order mark or holds a NUL.
        "A file for each document": {"files": [folder / "files"], "sample_by": "document"},
        "A line for each document, `.txt`": {"files": [folder / "lines.txt"], "sample_by": "line"},
        "A line for each document, JSONL": {"files": [folder / "lines.jsonl"]},
        "`decontaminate`": plain | {"decontaminate": folder / "exam.txt"},
    }
    others |= {name: plain | options for name, options in OPTIONS.items()}
    output = f"{folder.name}/output"

    def same_ids(way: str) -> Run:
        name = output if way == "JSONL" else "encoded"
        run = bench.encode(name=name, **stored[way])
        bench.agree(f"ids from {way}", bench.digest(name) == bench.digest(output))
        return run

    opening = f"import tokenmill; tokenmill.TokenDataset({str(bench.folder / output)!r}, seq_len=256)[0]"
    jobs: dict[str, Callable[[], Run]] = {way: functools.partial(same_ids, way) for way in stored}
    jobs |= {name: functools.partial(bench.encode, **options) for name, options in others.items()}
    jobs["Validating"] = lambda: bench.validate(plain["files"], output)
    jobs["`show --sample 5`"] = lambda: bench.run(
        [sys.executable, "-m", "tokenmill", "show", bench.folder / output, "--sample", 5]
    )
    jobs["Opening a `TokenDataset`"] = lambda: bench.run([sys.executable, "-c", opening])
    if bench.has_peers:
        jobs |= {f"gigatoken {way}": functools.partial(_race, bench, stored[way]["files"], output) for way in RACED}
    return jobs


def _race(bench: Bench, files: list[Path], ours: str) -> Run:
    """Run the gigatoken script, and compare its ids with those in the folder `ours`."""
    theirs = bench.folder / "theirs.bin"
    theirs.unlink(missing_ok=True)
    run = bench.job("encode_gigatoken", bench.tokenizer, theirs, files=files, peer=True)
    bench.agree(f"ids of gigatoken for {files[0].name}", sha256_of(theirs) == bench.digest(ours))
    return run


def ways(bench: Bench) -> list[Panel]:
    small = bench.compare(_jobs(bench, [bench.part(bench.files, SMALL_BYTES)], bench.folder / "small"))
    full = bench.compare(_jobs(bench, bench.files, bench.folder / "full"))

    def row(name: str) -> str:
        run = full[name]
        peer = full.get(f"gigatoken {name}")
        ratio = run.seconds / full["JSONL"].seconds
        lead = f"{peer.seconds / run.seconds:.2f}x" if peer else ""
        return f"{name} | {small[name].seconds:.2f} s | {run} | {run.cpu_seconds:.1f} s | {ratio:.2f} | {lead}"

    header = (
        f"Job | 1 MB | {bench.text_mb('full/output'):,.0f} MB | Peak | CPU | Over JSONL | gigatoken's time over ours"
    )
    table("Every way in and out", header, (row(name) for name in full if not name.startswith("gigatoken")))
    return []


def large(bench: Bench) -> list[Panel]:
    runs = bench.compare(
        {
            "tokenmill": lambda: bench.encode(bench.large),
            "gigatoken": lambda: _race(bench, bench.large, "encoded"),
            "Validating": lambda: bench.validate(bench.large, "encoded"),
        }
    )
    title = f"Encoding {bench.text_mb():,.0f} MB"
    ours = runs["tokenmill"].seconds
    rows = (f"{name} | {run} | {run.cpu_seconds:.1f} s | {run.seconds / ours:.2f}x" for name, run in runs.items())
    table(title, "Job | Time | Peak | CPU | Over tokenmill", rows)
    writing, hashing = bench.job("write_and_hash", files=[bench.folder / "encoded/tokens/train.bin"]).answer
    print(f"\nOn one core, writing and syncing those ids takes {writing:.2f} s, and their SHA-256 {hashing:.2f} s.")
    return [Panel(title, {name: runs[name].seconds for name in ("tokenmill", "gigatoken")})]
