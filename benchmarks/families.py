"""Whole encoding jobs with each family of tokenizers, and which peers can run it."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from .chart import Panel
from .harness import Bench, Run, sha256_of, table, texts_of
from .real_tokenizers import FAMILIES, OVER_LLAMA_3, config_of, write_tokenizer

CHECKED_BYTES = 1e6  # of text on which the reference, and every peer, is compared
RACED = ("Tekken", "Mistral 7B")  # the families whose files are real and whose pipelines are not Llama 3's
LARGE_VOCABULARY = 256_000
# The peers read a special token's text as that token, and add no EOS.
AS_THE_PEERS: dict[str, Any] = {"parse_special_tokens": True, "append_eos": False, "engine": "native"}


def families(bench: Bench) -> list[Panel]:
    paths = {family: write_tokenizer(config_of(family), bench.folder / f"{family}.json") for family in FAMILIES}
    bench.ours("train", bench.files, "large", extend_tokenizer=paths["Llama 3"], vocab_size=LARGE_VOCABULARY)
    size = bench.read("large/training.json")["vocab_size"]
    paths[f"Llama 3, extended to {size:,} ids"] = bench.folder / "large/tokenizer.json"
    checks = {family: _check(bench, family, path) for family, path in paths.items()}  # which also compiles
    jobs = {family: functools.partial(_encode, bench, path, bench.files) for family, path in paths.items()}
    runs = bench.compare(jobs)
    megabytes = bench.text_mb()

    def row(family: str) -> str:
        run = runs[family]
        share = f"{runs['Llama 3'].seconds / run.seconds:.2f}" if family in OVER_LLAMA_3 else ""
        return f"{family} | {run} | {megabytes / run.seconds:.0f} | {share} | {checks[family]}"

    header = "Family | Time | Peak | MB/s | Of Llama 3's speed | Ids, beside tokenizers | Peers with the same ids"
    table(f"Encoding {megabytes:,.0f} MB to a token file", header, map(row, paths))
    header = "Family | tokenmill | Peak | gigatoken | Peak | Time over ours | Ids"
    table("The same job beside a gigatoken script", header, (_race(bench, family, paths[family]) for family in RACED))
    return []


def _encode(bench: Bench, tokenizer: Path, files: list[Path]) -> Run:
    return bench.encode(files, tokenizer_name=tokenizer, **AS_THE_PEERS)


def _check(bench: Bench, family: str, tokenizer: Path) -> str:
    """Two cells: whether our ids for a part of the corpus are the reference's, and the peers whose are."""
    part = bench.part(bench.files, CHECKED_BYTES)
    reference = tokenizers.Tokenizer.from_file(str(tokenizer))
    encodings = reference.encode_batch_fast(list(texts_of([part])), add_special_tokens=False)
    expected = np.concatenate([encoding.ids for encoding in encodings]).astype(np.uint32)
    _encode(bench, tokenizer, [part])
    ours = np.fromfile(bench.folder / "encoded/tokens/train.bin", bench.read("encoded/tokens/meta.json")["dtype"])
    verdict = bench.agree(f"ids of {family}", np.array_equal(ours, expected))
    digests = bench.job("try_peers", tokenizer, files=[part], peer=True).answer
    exact = [peer for peer, digest in digests.items() if digest == hashlib.sha256(expected.data).hexdigest()]
    return f"{verdict} | {', '.join(exact) or 'none'}"


def _race(bench: Bench, family: str, tokenizer: Path) -> str:
    theirs = bench.folder / "theirs.bin"

    def script() -> Run:
        theirs.unlink(missing_ok=True)
        return bench.job("encode_gigatoken_bare", tokenizer, theirs, files=bench.files, peer=True)

    runs = bench.compare({"ours": lambda: _encode(bench, tokenizer, bench.files), "theirs": script})
    is_same = sha256_of(theirs) == sha256_of(bench.folder / "encoded/tokens/train.bin")
    verdict = bench.agree(f"ids of gigatoken for {family}", is_same)
    ratio = runs["theirs"].seconds / runs["ours"].seconds
    return f"{family} | {runs['ours']} | {runs['theirs']} | {ratio:.2f}x | {verdict}"
