"""Conversations beside `datasets.map` with `apply_chat_template`. Run as a module, it is that job."""

import hashlib
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .chart import Panel
from .harness import ROOT, Bench, Run, sha256_of, table, texts_of

MODEL = "HuggingFaceTB/SmolLM3-3B"  # for its 128,256 ids, which are Llama 3's
TEMPLATE = ROOT / "tests/fixtures/chat_templates/qwen.jinja"  # it has no generation marks
CORPUS_BYTES = 205_000_000
PACK_LENGTHS = (2048, 8192)
Chat = list[dict[str, str]]


def conversations(bench: Bench) -> list[Panel]:
    real = _chitchat(bench.folder)
    corpora = {
        "Long messages": _write(bench.folder / "long.jsonl", _cut_into_chats(texts_of(bench.files))),
        "Short messages": _write(bench.folder / "short.jsonl", itertools.cycle(real)),
    }
    _encode(bench, bench.part([corpora["Long messages"]], 1e6))  # compiles the kernels

    def row(name: str, path: Path) -> str:
        runs = bench.compare({"ours": lambda: _encode(bench, path), "theirs": lambda: _map(bench, path)})
        ours, theirs = runs["ours"], runs["theirs"]
        same = bench.agree(name, theirs.answer["ids"] == sha256_of(bench.folder / "encoded/tokens/train.bin"))
        seconds = theirs.answer["seconds"]
        times = f"{ours} | {seconds:.1f} s | {seconds / ours.seconds:.1f}x"
        return f"{name} | {path.stat().st_size / 1e6:.0f} | {times} | {same}"

    header = "Conversations | MB | tokenmill | Peak, all processes | datasets.map | Its time over ours | Ids"
    table("Conversations", header, itertools.starmap(row, corpora.items()))
    corpora["Short messages"] = _write(bench.folder / "short.jsonl", real)

    def waste(path: Path, length: int) -> str:
        _encode(bench, path, pack_length=length, on_overlong="drop")
        train = bench.read("encoded/tokens/meta.json")["splits"]["train"]
        return f"{1 - train['num_tokens'] / (length * train['files'][0]['num_rows']):.3%}"

    rows = (" | ".join([name, *(waste(path, length) for length in PACK_LENGTHS)]) for name, path in corpora.items())
    table("Room that packed rows waste", " | ".join(["Conversations", *map("{:,}".format, PACK_LENGTHS)]), rows)
    return []


def _encode(bench: Bench, path: Path, **options: Any) -> Run:
    """Special tokens in a message are parsed, since transformers parses them."""
    options |= {"messages_column": "messages", "chat_template": TEMPLATE, "parse_special_tokens": True}
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(bench.encode, [path], tokenizer_name=MODEL, **options)
        peak = 0
        while not wait([run], timeout=0.5).done:
            peak = max(peak, sum(map(_resident_bytes, psutil.Process().children(recursive=True))))
    return run.result()._replace(peak_gb=peak / 1e9)


def _resident_bytes(process: psutil.Process) -> int:
    """Pages that several processes share count once. The harness itself knows only the largest process's peak."""
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0


def _map(bench: Bench, path: Path) -> Run:
    return bench.run([sys.executable, "-m", __name__, path], [path], TOKENIZERS_PARALLELISM="false")


def _chitchat(folder: Path) -> list[Chat]:
    """Chats between people, from the Perception, Control and Cognition Lab at BYU (MIT licence)."""
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", str(folder)]
    subprocess.check_call([*download, "chitchat-dataset==0.9.0"], stdout=sys.stderr)
    with zipfile.ZipFile(next(folder.glob("chitchat*.whl"))) as wheel:
        stored = json.loads(wheel.read("chitchat_dataset/dataset.json"))
    turns = (["\n".join(each["text"] for each in turn) for turn in chat["messages"]] for chat in stored.values())
    return [_alternating(texts) for texts in turns if len(texts) > 1]


def _cut_into_chats(texts: Iterable[str]) -> Iterator[Chat]:
    """One to three exchanges each, of a short question and a longer answer. No text comes twice."""
    rng = random.Random(0)
    for text in texts:
        start = 0
        while start + 1000 < len(text):
            sizes = [rng.randrange(50, most) for _ in range(rng.randint(1, 3)) for most in (500, 2000)]
            edges = list(itertools.accumulate(sizes, initial=start))
            yield _alternating([text[first:last] for first, last in itertools.pairwise(edges) if first < len(text)])
            start = edges[-1]


def _alternating(texts: list[str]) -> Chat:
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)]


def _write(path: Path, chats: Iterable[Chat]) -> Path:
    with path.open("wb") as file:
        for chat in itertools.takewhile(lambda _: file.tell() < CORPUS_BYTES, chats):
            file.write(json.dumps({"messages": chat}, ensure_ascii=False).encode() + b"\n")
    return path


def map_with_transformers(path: str) -> dict[str, Any]:
    """Batched, on a process for each core. Only loading the file and the map are timed, and it makes no mask."""
    import datasets
    from transformers import AutoTokenizer

    from tokenmill.cores import usable_cores

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE.read_text()

    def encode(chats: list[Chat]) -> dict[str, Any]:
        return {"input_ids": tokenizer.apply_chat_template(chats, return_dict=False)}

    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        data = datasets.Dataset.from_json(path, cache_dir=cache)
        data = data.map(
            encode, input_columns="messages", remove_columns="messages", batched=True, num_proc=usable_cores()
        )
        seconds = time.perf_counter() - started
        digest = hashlib.sha256()
        for chunk in data.data["input_ids"].chunks:
            digest.update(np.asarray(chunk.flatten(), "<u4").data)
    return {"seconds": seconds, "ids": digest.hexdigest()}


if __name__ == "__main__":
    print(f"\n{json.dumps(map_with_transformers(sys.argv[1]))}")
