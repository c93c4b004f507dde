"""Jobs that time a part of tokenmill, or the reference, in a process of their own: `own_jobs JOB ARGUMENT ...`."""

import hashlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from . import peer_jobs
from .harness import EOS, texts_of


def train_reference(size: str, *files: str) -> Any:
    from tokenizers import ByteLevelBPETokenizer

    tokenizer, texts = ByteLevelBPETokenizer(), texts_of([*map(Path, files)])
    tokenizer.train_from_iterator(texts, vocab_size=int(size), special_tokens=[EOS], show_progress=False)
    return json.loads(tokenizer.to_str())["model"]["merges"]


def encode_reference(tokenizer: str, *files: str) -> dict[str, Any]:
    """The digest is that of a token file with EOS, id 0, after each document."""
    from tokenizers import Tokenizer

    reference, texts = Tokenizer.from_file(tokenizer), list(texts_of([*map(Path, files)]))
    reference.encode_special_tokens = True
    seconds, digest = 0.0, hashlib.sha256()
    for first in range(0, len(texts), 1000):
        started = time.perf_counter()
        encodings = reference.encode_batch_fast(texts[first : first + 1000])
        seconds += time.perf_counter() - started
        for encoding in encodings:
            digest.update(np.array([*encoding.ids, 0], "<u2").data)
    return {"mb_per_second": sum(len(text.encode()) for text in texts) / 1e6 / seconds, "ids": digest.hexdigest()}


def time_batch(*words: str) -> dict[str, Any]:
    return peer_jobs.time_batch(*words)


def time_map(tool: str, tokenizer: str, *files: str) -> dict[str, Any]:
    import datasets
    import tokenizers

    import tokenmill

    ours = tokenmill.Tokenizer.from_pretrained(tokenizer, parse_special_tokens=True)
    theirs = tokenizers.Tokenizer.from_file(tokenizer)
    ours.encode_batch(["a"])

    def by_ours(table: Any) -> Any:
        return table.append_column("input_ids", ours.encode_batch(table["text"]))

    def by_theirs(rows: Any) -> Any:
        return {"input_ids": [encoding.ids for encoding in theirs.encode_batch_fast(rows["text"])]}

    data = datasets.Dataset.from_dict({"text": list(texts_of([*map(Path, files)]))})
    formatted, add_ids = (data.with_format("arrow"), by_ours) if tool == "tokenmill" else (data, by_theirs)
    started = time.perf_counter()
    mapped = formatted.map(add_ids, batched=True)
    seconds = time.perf_counter() - started
    ids = mapped.data["input_ids"].combine_chunks().flatten().to_numpy().astype("<u4")
    return {"mb_per_second": data.data.nbytes / 1e6 / seconds, "ids": hashlib.sha256(ids.data).hexdigest()}


def write_and_hash(token_file: str) -> list[float]:
    """The seconds to write and sync a copy of a file that is in memory, and to take its SHA-256."""
    data = Path(token_file).read_bytes()
    started = time.perf_counter()
    with tempfile.TemporaryFile(dir=Path(token_file).parent) as copy:
        copy.write(data)
        copy.flush()
        os.fsync(copy.fileno())
        written = time.perf_counter()
        hashlib.sha256(data)
        return [written - started, time.perf_counter() - written]


def driver_seconds(options: str) -> list[float]:
    """The CPU seconds of the driver's thread and of the whole job, with processes for workers as on many cores."""
    from tokenmill import EncodeArguments, encode_corpus
    from tokenmill.executors import processes

    processes.MAX_THREADS = processes.MIN_BYTES_FOR_PROCESSES = 0
    started = time.thread_time()
    encode_corpus(EncodeArguments(**json.loads(options), show_progress=False))
    return [time.thread_time() - started, sum(os.times()[:4])]


def documents_read(options: str) -> int:
    """How many documents a training run takes from its readers."""
    import tokenmill
    from tokenmill.corpus.chunks import Chunk

    read, count = Chunk.read, 0

    def counting(*args: Any) -> Any:
        nonlocal count
        for batch in read(*args):
            count += len(batch)
            yield batch

    Chunk.read = counting  # type: ignore[assignment, method-assign]
    tokenmill.train_tokenizer(tokenmill.TrainArguments(**json.loads(options), show_progress=False))
    return count


if __name__ == "__main__":
    print(f"\n{json.dumps(globals()[sys.argv[1]](*sys.argv[2:]))}")
