"""Reading alone, and encoding inputs and outputs of awkward shapes."""

import itertools
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from .chart import Panel
from .harness import Bench, table, texts_of

SMALL_FILES, SMALL_FILE_CHARS, SHORT_LINES = 100_000, 2000, 10_000_000


def reading(bench: Bench) -> list[Panel]:
    parquet = bench.folder / "corpus.parquet"
    pq.write_table(pa.table({"text": list(texts_of(bench.files))}), parquet, row_group_size=1000)
    cases = {"JSONL": bench.files, "Parquet (Snappy)": [parquet]}
    rows = (f"{kind} | {bench.job('read', files=files).answer:,.0f}" for kind, files in cases.items())
    table("Reading alone, on one core", "Format | MB/s", rows)
    return []


def shapes(bench: Bench) -> list[Panel]:
    def endless() -> Iterator[str]:
        while True:
            yield from texts_of(bench.files)

    small, lines = bench.folder / "small", bench.folder / "lines.txt"
    pages = (text[at : at + SMALL_FILE_CHARS] for text in endless() for at in range(0, len(text), SMALL_FILE_CHARS))
    for number, page in enumerate(itertools.islice(pages, SMALL_FILES)):
        (small / str(number // 1000)).mkdir(parents=True, exist_ok=True)
        (small / str(number // 1000) / f"{number}.txt").write_bytes(page.encode())
    with lines.open("w", encoding="utf-8") as file:
        short = (f"{line[:60]}\n" for text in endless() for line in text.splitlines() if line[:60].strip())
        file.writelines(itertools.islice(short, SHORT_LINES))
    third = [bench.part(bench.large, sum(path.stat().st_size for path in bench.large) / 3)]
    runs = bench.compare(
        {
            "Large file": lambda: bench.encode(bench.large, "0"),
            "A third of it": lambda: bench.encode(third, "1"),
            "Large file, shuffled and sharded": lambda: bench.encode(
                bench.large, "2", shuffle=True, shard_tokens=10**8
            ),
            f"{SMALL_FILES:,} small files": lambda: bench.encode([small], "3", sample_by="document"),
            f"{SHORT_LINES:,} short lines": lambda: bench.encode([lines], "4"),
        }
    )
    sizes = [bench.text_mb(str(number)) for number in range(len(runs))]
    rows = (
        f"{name} | {mb:,.0f} | {run} | {mb / run.seconds:.0f}"
        for (name, run), mb in zip(runs.items(), sizes, strict=True)
    )
    table("Encoding other shapes", "Input | MB | Time | Peak | MB/s", rows)
    return []
