"""Compare args/new_model_32k.json with the three named patterns: bytes per token, junk tokens and bits per byte.

    .envs/full/bin/python -m benchmarks.recipe output/recipe prose.jsonl code.jsonl multilingual.jsonl

The models are those of `benchmarks.models`, with 8,192 ids, trained on all the files and measured on held-out text.
"""

import argparse
import json
import re
import statistics
from pathlib import Path
from typing import Any

import tokenmill

from .harness import ROOT, table
from .models import SEEDS, STEP_TOKENS, flops_per_token, log_of, pretrain

RECIPE = json.loads((ROOT / "args/new_model_32k.json").read_bytes())
NAMED = {"split_pattern": None, "max_token_length": None}
CHOICES: dict[str, Any] = {name: NAMED | {"pre_tokenizer": name} for name in ("gpt2", "cl100k", "o200k")}
CHOICES["recipe"] = {}
MODEL_IDS = 8192
JUNK = re.compile(r"(.)\1{16}", re.DOTALL)  # more than 16 of one character in a row


def row(name: str, files: list[Path], folder: Path, steps: int) -> str:
    sources = [{"name": path.stem, "train_file": str(path)} for path in files]
    shared: dict[str, Any] = {"sources": sources, "output_dir": folder, "show_progress": False}
    shared["val_fraction"] = RECIPE["val_fraction"]
    options: dict[str, Any] = RECIPE | CHOICES[name] | shared | {"train_file": None, "sweep_vocab_sizes": [MODEL_IDS]}
    tokenmill.train_tokenizer(tokenmill.TrainArguments(**options))
    domains = tokenmill.validate(tokenmill.ValidateArguments(**shared, tokens_dir=str(folder / "none"))).domains
    tokenizer = tokenmill.Tokenizer.from_pretrained(folder)
    junk = sum(bool(JUNK.search(tokenizer.decode([each]))) for each in range(len(tokenizer)))
    small = folder.with_name(f"{name}-model")
    shared |= {"output_dir": small, "tokenizer_name": folder / f"sweep/{MODEL_IDS}"}
    tokenmill.encode_corpus(tokenmill.EncodeArguments(**shared, shuffle=True))
    for seed in SEEDS:
        if not log_of(small, steps, seed).exists():
            log_of(small, steps, seed).write_text(pretrain(small, steps, seed))
    bits = [float(log_of(small, steps, seed).read_text().rpartition("val: ")[2].split()[0]) for seed in SEEDS]
    cells = [name, *(f"{domain.bytes_per_token:.2f}" for domain in domains.values()), str(junk)]
    return " | ".join([*cells, f"{statistics.mean(bits):.3f} ({min(bits):.3f} to {max(bits):.3f})"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the tokenizers, the token files and each run's log")
    parser.add_argument("files", nargs="+", type=Path, help="a JSONL file for each kind of text")
    parser.add_argument("--flops", type=float, default=2e12, help="to train each model with (default: 2e12)")
    given = parser.parse_args()
    steps = round(given.flops / flops_per_token(MODEL_IDS) / STEP_TOKENS)
    header = ["Pattern", *(f"Bytes per token, {path.stem}" for path in given.files), "Junk tokens", "Bits per byte"]
    rows = (row(name, given.files, given.folder / name, steps) for name in CHOICES)
    table(f"Patterns, and models trained with {given.flops:.0e} FLOPs", " | ".join(header), rows)


if __name__ == "__main__":
    main()
