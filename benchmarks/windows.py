"""TokenDataset beside datatrove's dataset, and at a trillion tokens. Run as a module, it is one of their jobs."""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from .chart import Panel
from .harness import ROOT, Bench, table

SEQ_LEN = 2048
READS = 20_000
TRILLION = 10**12
TOKENS_PER_DOCUMENT = 1000


def windows(bench: Bench) -> list[Panel]:
    bench.encode(bench.files, output_format="datatrove", shard_tokens=20_000_000)
    folder = bench.folder / "encoded/tokens"
    python = ROOT / ".envs/full/bin/python"  # from `make environments`

    def read_by(name: str, order: str) -> Any:
        return lambda: bench.run([python, "-m", __name__, "read", name, order, folder], [folder])

    def row(order: str) -> str:
        runs = bench.compare(
            {name: read_by(name, order) for name in ("tokenmill", "datatrove")}, by=lambda run: run.answer
        )
        ours, theirs = (run.answer for run in runs.values())
        return f"{order} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f}x"

    header = "Order | TokenDataset | DatatroveFolderDataset | Ratio"
    table(f"Windows of {SEQ_LEN:,} tokens a second, with positions", header, map(row, ("sequential", "random")))

    def opening(shards: int) -> str:
        sparse = _sparse_folder(bench.folder / f"sparse-{shards}", shards)
        run = bench.compare({"": lambda: bench.run([sys.executable, "-m", __name__, "first_batch", sparse])})[""]
        return f"{shards:,} | {run.seconds:.2f} s | {run.peak_gb:.2f} GB"

    table(
        "Opening a trillion tokens and reading a batch, as a process", "Shards | Time | Peak", map(opening, (1, 10_000))
    )
    return []


def _sparse_folder(folder: Path, shards: int) -> Path:
    """Files of zeros that take no room. Every document in them is empty but the last, which reading does not mind."""
    folder.mkdir()
    tokens = TRILLION // shards
    counts = {"num_tokens": tokens, "num_documents": tokens // TOKENS_PER_DOCUMENT}
    files = [{"path": f"train_{number:05d}.bin", **counts} for number in range(shards)]
    for file in files:
        with (folder / f"{file['path']}").open("wb") as ids, (folder / f"{file['path']}.index").open("wb") as index:
            ids.truncate(2 * tokens)
            index.seek(8 * (counts["num_documents"] - 1))
            index.write(np.int64(tokens).tobytes())
    train = {name: count * shards for name, count in counts.items()} | {"files": files}
    splits = {"train": train, "val": {"num_tokens": 0, "num_documents": 0, "files": []}}
    (folder / "meta.json").write_text(json.dumps({"format": "bin", "dtype": "uint16", "splits": splits}))
    return folder


def read(name: str, order: str, folder: str) -> float:
    """Windows a second."""
    if name == "datatrove":
        from datatrove.utils.dataset import DatatroveFolderDataset

        data = DatatroveFolderDataset(f"{folder}/train", seq_len=SEQ_LEN - 1, return_positions=True)
    else:
        from tokenmill import TokenDataset

        data = TokenDataset(folder, SEQ_LEN)
    count = min(READS, len(data))
    indices = random.Random(0).sample(range(len(data)), count) if order == "random" else range(count)
    started = time.perf_counter()
    for index in indices:
        data[index]
    return count / (time.perf_counter() - started)


def first_batch(folder: str) -> int:
    from tokenmill import TokenDataset

    return int(TokenDataset(folder, SEQ_LEN).batch(10**6, 32)["input_ids"].size)


if __name__ == "__main__":
    print(f"\n{json.dumps(globals()[sys.argv[1]](*sys.argv[2:]))}")
