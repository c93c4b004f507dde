"""`Tokenizer.encode_batch` beside the peers' batch calls: a list of str to flat ids, on one core."""

import functools
import statistics
from pathlib import Path

from .chart import Panel
from .harness import Bench, table
from .real_tokenizers import config_of, write_tokenizer

TEXT_BYTES = 40e6
MAP_BYTES = 20e6
TOOLS = ("tokenmill", "gigatoken", "fastokens", "snaptokens")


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
    calls = bench.job("time_short_string", tokenizer, files=[]).answer
    rows = (f"{tool} | {microseconds:.1f} µs" for tool, microseconds in calls.items())
    table("Encoding one short string", "Tool | Time for a call", rows)
    files = [bench.part(bench.files, MAP_BYTES)]
    runs = {tool: bench.job("time_map", tool, tokenizer, files=files).answer for tool in ("tokenmill", "tokenizers")}
    verdict = bench.agree("ids from datasets.map", len({answer["ids"] for answer in runs.values()}) == 1)
    rows = (f"{tool} | {answer['mb_per_second']:.1f} | {verdict}" for tool, answer in runs.items())
    table("In `datasets.map`", "Tool | MB/s | Ids", rows)
    return []
