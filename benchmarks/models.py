"""Which tokenizer makes the better model? Train a tiny Llama with each at equal FLOPs, and compare bits per byte.

    .envs/full/bin/python -m benchmarks.models prose.jsonl output/models

It needs torch and accelerate, and takes about half an hour on one core. The same command goes on after a stop.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import tokenmill

from .harness import EOS, ROOT, table

TOKENIZERS: dict[str, dict[str, Any]] = {
    "plain-2048": {"vocab_size": 2048},
    "plain-8192": {"vocab_size": 8192},
    "superwords-8192": {"vocab_size": 8192, "superword_fraction": 0.2},
}
SEEDS = (0, 1, 2)
MODEL = {"width": 128, "layers": 2, "seq_len": 128, "batch_size": 8}
STEP_TOKENS = MODEL["seq_len"] * MODEL["batch_size"]
HELD_OUT = 0.005
EVERY_WINDOW = 10**9  # so that every model is measured on the same text


def flops_per_token(vocab_size: int) -> int:
    """Forward and backward: 6 for each weight that is multiplied, the output layer's too, and attention's own."""
    width = MODEL["width"]
    weights_per_layer = 4 * width**2 + 3 * width * (3 * width)
    weights = MODEL["layers"] * weights_per_layer + vocab_size * width
    return 6 * weights + 12 * MODEL["layers"] * width * MODEL["seq_len"]


def steps_for(name: str, flops: float) -> int:
    return round(flops / flops_per_token(TOKENIZERS[name]["vocab_size"]) / STEP_TOKENS)


def prepare(name: str, corpus: Path, folder: Path) -> None:
    """Train the tokenizer and encode the corpus. Both do nothing if that is done."""
    shared: dict[str, Any] = {"train_file": corpus, "output_dir": folder, "val_fraction": HELD_OUT}
    vocabulary: dict[str, Any] = {"pre_tokenizer": "cl100k", "special_tokens": EOS, "num_reserved_tokens": 0}
    vocabulary |= TOKENIZERS[name]
    tokenmill.train_tokenizer(tokenmill.TrainArguments(show_progress=False, **shared, **vocabulary))
    tokenmill.encode_corpus(tokenmill.EncodeArguments(show_progress=False, **shared))


def pretrain(folder: Path, steps: int, seed: int) -> str:
    """What examples/pretrain.py prints."""
    options = MODEL | {"steps": steps, "seed": seed, "eval_windows": EVERY_WINDOW}
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, str(ROOT / "examples/pretrain.py"), str(folder), *flags]
    return subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def log_of(folder: Path, steps: int, seed: int) -> Path:
    return folder / f"steps-{steps}-seed-{seed}.log"


def describe(name: str, folder: Path, steps: int) -> str:
    logs = [log_of(folder, steps, seed).read_text() for seed in SEEDS]
    bits = [float(log.rpartition("val: ")[2].split()[0]) for log in logs]
    (source,) = tokenmill.load_tokens(folder).meta["sources"].values()
    bytes_per_token = source["train"]["bytes"] / source["train"]["tokens"]
    megabytes = steps * STEP_TOKENS * bytes_per_token / 1e6
    spread = f"{min(bits):.3f} to {max(bits):.3f}"
    return f"{name} | {bytes_per_token:.2f} | {steps:,} | {megabytes:.1f} | {statistics.mean(bits):.3f} | {spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path, help="for the tokenizers, the token files and each run's log")
    parser.add_argument("--flops", type=float, default=6e12, help="to train each model with (default: 6e12)")
    parser.add_argument("--max_runs", type=int, help="stop after training this many models")
    given = parser.parse_args()
    steps = {name: steps_for(name, given.flops) for name in TOKENIZERS}
    runs = [(name, seed) for seed in SEEDS for name in TOKENIZERS]
    to_do = [(name, seed) for name, seed in runs if not log_of(given.folder / name, steps[name], seed).exists()]
    for name, seed in to_do[: given.max_runs]:
        folder = given.folder / name
        prepare(name, given.corpus, folder)
        log_of(folder, steps[name], seed).write_text(pretrain(folder, steps[name], seed))
    if given.max_runs is None or given.max_runs >= len(to_do):
        header = "Tokenizer | Bytes per token | Steps | MB read | Bits per byte | Range of the seeds"
        rows = (describe(name, given.folder / name, steps[name]) for name in TOKENIZERS)
        table(f"Models trained with {given.flops:.0e} FLOPs", header, rows)


if __name__ == "__main__":
    main()
