"""Time `Tokenizer`'s calls beside the peers', on one core."""

import functools
import statistics
import sys
from pathlib import Path

from .chart import Panel
from .harness import ROOT, Bench, peers_python, table
from .real_tokenizers import config_of, write_tokenizer

TEXT_BYTES = 40e6
MAP_BYTES = 20e6
TOOLS = ("tokenmill", "gigatoken", "fastokens", "snaptokens")
CALL_PEERS = ("tokenizers", "gigatoken", "splintr", "tiktoken")


def calls(bench: Bench) -> list[Panel]:
    """Time each call of calls.py at its best, with a byte-level vocabulary of ours, Llama 3's and Mistral 7B's."""
    vocabularies = {"32,768 ids": bench.tokenizer}
    for family in ("Llama 3", "Mistral 7B"):
        vocabularies[family] = write_tokenizer(config_of(family), bench.folder / f"{family}.json")
    bench.run([sys.executable, "-m", "tokenmill", "compile"])
    corpus = bench.part(bench.files, TEXT_BYTES / 2)
    for name, path in vocabularies.items():
        tools = ["tokenmill", *CALL_PEERS[: 3 if name == "Mistral 7B" else None]]  # tiktoken is byte-level only
        pythons = {tool: sys.executable if tool == "tokenmill" else peers_python() for tool in tools}
        commands = {tool: [pythons[tool], ROOT / "benchmarks/calls.py", tool, path, corpus] for tool in tools}
        jobs = {tool: functools.partial(bench.run, words, RAYON_NUM_THREADS="1") for tool, words in commands.items()}
        answers = [[run.answer for run in runs] for runs in bench.take_turns(jobs).values()]
        same = [tool for tool, runs in zip(tools, answers, strict=True) if runs[0]["ids"] == answers[0][0]["ids"]]
        bench.agree(f"ids of single calls with {name}", "tokenizers" in same)
        rows = []
        for call in answers[0][0]["seconds"]:
            ours, *theirs = (min(each["seconds"][call] for each in runs) for runs in answers)
            cells = (f"{each * 1e6:.2f} µs" if each < 1e-3 else f"{each * 1e3:.0f} ms" for each in (ours, *theirs))
            rows.append(" | ".join([call, *cells, f"{min(theirs) / ours:.2f}x"]))
        table(f"Calls with {name} (same ids: {', '.join(same)})", " | ".join(["Call", *tools, "Over the best"]), rows)
    return []


def batches(bench: Bench) -> list[Panel]:
    vocabularies = {
        "32,768": bench.tokenizer,
        "128,000": write_tokenizer(config_of("Llama 3"), bench.folder / "llama_3.json"),
    }

    def row(size: str, path: Path) -> str:
        job = functools.partial(bench.job, "time_batch", files=[bench.part([path], TEXT_BYTES)], RAYON_NUM_THREADS="1")
        jobs = {tool: functools.partial(job, tool, vocabularies[size], peer=tool != "tokenmill") for tool in TOOLS}
        repeats = bench.take_turns(jobs).values()
        cells = [path.stem, size]
        for cache in ("cold", "warm"):
            ours, *theirs = (statistics.median(run.answer[cache] for run in runs) for runs in repeats)
            cells += [", ".join(f"{speed:.0f}" for speed in (ours, *theirs)), f"{ours / max(theirs):.2f}x"]
        digests = {run.answer["ids"] for runs in repeats for run in runs}
        verdict = bench.agree(f"ids of {path.name} with {size} ids", len(digests) == 1)
        return " | ".join([*cells, verdict])

    header = "Text | Vocabulary | Cold cache | Over the best peer | Warm cache | Over the best peer | Ids"
    rows = (row(size, path) for size in vocabularies for path in bench.files)
    table(f"encode_batch on one core, in MB/s: {', '.join(TOOLS)}", header, rows)
    return []


def strings(bench: Bench) -> list[Panel]:
    tokenizer = bench.tokenizer
    files = [bench.part(bench.files, MAP_BYTES)]
    runs = {tool: bench.job("time_map", tool, tokenizer, files=files).answer for tool in ("tokenmill", "tokenizers")}
    verdict = bench.agree("ids from datasets.map", len({answer["ids"] for answer in runs.values()}) == 1)
    rows = (f"{tool} | {answer['mb_per_second']:.1f} | {verdict}" for tool, answer in runs.items())
    table("In `datasets.map`", "Tool | MB/s | Ids", rows)
    return []
