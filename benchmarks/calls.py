"""Time each call of a tokenizer on one core: `calls.py TOOL TOKENIZER.json FILE.jsonl` prints the figures as JSON.

It runs in the peers' environment too, so it imports nothing of the project but what it times. Every tool goes from
Python's str to a list of int and back, or from a list of str to a flat array, in its own fastest way.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

SIZES = (80, 4000)  # characters
Calls = tuple[Callable[[str], list[int]], Callable[[list[int]], str], Callable[[list[str]], Any]]


def load(tool: str, path: str) -> Calls:
    """Return the tool's encode, decode and batch call."""
    if tool == "tokenmill":
        import tokenmill

        ours = tokenmill.Tokenizer.from_pretrained(path, parse_special_tokens=True)
        return ours.encode, ours.decode, ours.encode_batch
    if tool == "tokenizers":
        import tokenizers

        editable: Any = tokenizers.Tokenizer.from_file(path)
        editable.post_processor = None
        compiled = editable.compile()
        return lambda text: compiled.encode(text).ids, compiled.decode, compiled.encode_batch
    if tool == "gigatoken":
        import gigatoken

        giga = gigatoken.Tokenizer(path)
        return (
            lambda text: giga.encode(text).tolist(),
            lambda ids: giga.decode(ids).decode(),
            lambda texts: giga.encode_batch(texts, parallel=False),
        )
    if tool == "splintr":
        import splintr

        loaded = splintr.from_json(path)
        return loaded.encode_raw, loaded.decode, loaded.encode_batch
    encoding = _as_tiktoken(path)
    return encoding.encode_ordinary, encoding.decode, lambda texts: list(map(encoding.encode_to_numpy, texts))


def _as_tiktoken(path: str) -> Any:
    import tiktoken

    with open(path, "rb") as file:
        config = json.load(file)
    kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = {256 + i: byte for i, byte in enumerate(byte for byte in range(256) if byte not in kept)}
    ranks = {token.translate(moved).encode("latin-1"): rank for token, rank in config["model"]["vocab"].items()}
    pattern = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    if steps := config["pre_tokenizer"].get("pretokenizers"):
        pattern = steps[0]["pattern"]["Regex"]
    return tiktoken.Encoding("peer", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def _seconds(call: Callable[[Any], Any], items: list[Any]) -> float:
    """Return the processor time for one item, on average."""
    started = time.process_time()
    for item in items:
        call(item)
    return (time.process_time() - started) / len(items)


def measure(tool: str, path: str, corpus: str) -> dict[str, Any]:
    """Return the seconds for each call, and a digest of the ids. Each text is encoded once, as a server would."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    started = time.process_time()
    encode, decode, encode_batch = load(tool, path)
    encode("Hello, world")
    seconds = {"start": time.process_time() - started}

    def documents() -> list[str]:  # anew each time, since a str keeps its UTF-8 once a tool has asked for it
        with open(corpus, "rb") as file:
            return [json.loads(line)["text"].replace("<|", "< |").replace("s>", "s >") for line in file]

    texts = documents()
    warming, timed = "\n".join(texts[::2])[: 4 * 10**6], "\n".join(texts[1::2])[: 4 * 10**6]
    digest = hashlib.sha256()
    for size in SIZES:
        for at in range(0, len(warming), 2 * size):
            decode(encode(warming[at : at + size]))
        parts = [timed[at : at + size] for at in range(0, len(timed), size)][size == SIZES[0] :: 2]
        seconds[f"encode {size}"] = _seconds(encode, parts)
        rows = list(map(encode, parts))
        seconds[f"decode {size}"] = _seconds(decode, rows)
        digest.update(repr(rows).encode())
    encode_batch = load(tool, path)[2]  # with an empty cache
    encode_batch(["warm up " * 10**4] * 40)
    for cache in ("cold", "warm"):
        seconds[f"batch {cache}"] = _seconds(encode_batch, [documents()])
    return {"seconds": seconds, "ids": digest.hexdigest()}


if __name__ == "__main__":
    print(f"\n{json.dumps(measure(*sys.argv[1:]))}")
