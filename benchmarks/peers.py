"""tokenmill beside its peers and the reference, with every output compared."""

import json
from pathlib import Path

from tokenmill.tokenizer.files import to_bytes

from .chart import Panel
from .harness import VOCAB_SIZE, Bench, Run, sha256_of, table, texts_of

REFERENCE_BYTES = 30e6  # the reference encodes about 3 MB a second


def _learned(tokenizer: Path) -> list[str]:
    merges = json.loads(tokenizer.read_bytes())["model"]["merges"]
    return [(to_bytes("".join(pair).replace(" ", "")) or b"").hex() for pair in merges]


def training(bench: Bench) -> list[Panel]:
    ours, files, plain, output = (
        _learned(bench.tokenizer),
        bench.files,
        bench.folder / "plain.txt",
        bench.folder / "out.json",
    )
    with plain.open("w", encoding="utf-8", newline="") as file:  # gigabpe reads nothing else
        file.writelines(f"{text}\n" for text in texts_of(files))
    runs = bench.compare(
        {
            "tokenmill": lambda: bench.train(files),
            "tokenmill, cl100k": lambda: bench.train(files, pre_tokenizer="cl100k"),
            "tokenmill, o200k": lambda: bench.train(files, pre_tokenizer="o200k"),
            "gigabpe": lambda: bench.job("train_gigabpe", VOCAB_SIZE, output, files=[plain], peer=True),
        }
    )
    learned = {"gigabpe": _learned(output)}
    for name in () if bench.quick else ("gigatoken", "ffbpe", "rustbpe"):
        runs[name] = bench.job(f"train_{name}", VOCAB_SIZE, files=files, peer=True)
        learned[name] = runs[name].answer
    verdicts = {
        name: "identical" if tokens == ours else f"{len(set(tokens) & set(ours)) / len(ours):.1%} of tokens shared"
        for name, tokens in learned.items()
    }
    if not bench.quick:
        runs["tokenizers"] = bench.job("train_reference", VOCAB_SIZE, files=files)
        merges = bench.read("tokenizer/tokenizer.json")["model"]["merges"]
        verdicts["tokenizers"] = bench.agree("merges of tokenizers", runs["tokenizers"].answer == merges)
    size = bench.read("tokenizer/training.json")["sources"]["default"]["bytes"] / 1e6
    return [_timings(f"Training on {size:,.0f} MB", "Merges", runs, verdicts)]


def reference(bench: Bench) -> list[Panel]:
    bench.encode([part := bench.part(bench.files, REFERENCE_BYTES)])
    answer = bench.job("encode_reference", bench.tokenizer, files=[part]).answer
    verdict = bench.agree("ids of tokenizers", answer["ids"] == sha256_of(bench.folder / "encoded/tokens/train.bin"))
    print(f"\n`encode_batch_fast` on {bench.text_mb():.0f} MB: {answer['mb_per_second']:.1f} MB/s, ids {verdict}.")
    return []


def _timings(title: str, compared: str, runs: dict[str, Run], verdicts: dict[str, str]) -> Panel:
    ours = runs["tokenmill"].seconds
    rows = (
        f"{name} | {run} | {run.cpu_seconds:.1f} s | {run.seconds / ours:.2f}x | {verdicts.get(name, '')}"
        for name, run in runs.items()
    )
    table(title, f"Tool | Time | Peak | CPU | Time over ours | {compared}", rows)
    return Panel(title, {name: run.seconds for name, run in runs.items() if not name.startswith("tokenmill,")})
