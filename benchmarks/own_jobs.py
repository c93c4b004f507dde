"""Jobs that time a part of tokenmill, or the reference, in a process of their own: `own_jobs JOB ARGUMENT ...`."""

import functools
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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


def kernel(tokenizer: str, threads: str, *files: str) -> dict[str, Any]:
    """From a list of byte strings to arrays of ids, with an empty cache, whose allocation is timed too."""
    from tokenmill import Tokenizer
    from tokenmill.kernels.ragged import Ragged

    documents = [text.encode() for text in texts_of([*map(Path, files)])]
    encode = Tokenizer.from_pretrained(tokenizer, engine="native").encode_documents
    encode(Ragged.from_bytes([b"a"]))
    started = time.perf_counter()
    ends = np.cumsum(list(map(len, documents)))
    cuts = [0, *(np.flatnonzero(np.diff(ends >> 20)) + 1), len(documents)]
    with ThreadPoolExecutor(int(threads)) as pool:
        batches = list(pool.map(lambda i, j: encode(Ragged.from_bytes(documents[i:j])), cuts, cuts[1:]))
    seconds = time.perf_counter() - started
    digest = hashlib.sha256(np.concatenate([batch.values for batch in batches]).astype(np.uint32).data)
    return {"mb_per_second": ends[-1] / 1e6 / seconds, "ids": digest.hexdigest()}


def time_batch(*words: str) -> dict[str, Any]:
    return peer_jobs.time_batch(*words)


def read(*files: str) -> float:
    """MB of text a second, on one core. The second pass is timed, once the kernels are loaded."""
    import pyarrow

    from tokenmill.corpus.plan import plan_corpus
    from tokenmill.corpus.spec import Files, Source
    from tokenmill.corpus.units import read_unit

    pyarrow.set_cpu_count(1)
    (plan,) = plan_corpus([Source(name="", train=Files(patterns=files))], Path(), show_progress=False)
    for _ in range(2):
        started = time.perf_counter()
        size = sum(batch.tally.bytes for unit in plan.train.units for batch in read_unit(unit))
    return size / 1e6 / (time.perf_counter() - started)


def _timed_part(script: str, output: str, options: dict[str, Any], clock: Callable[[], float]) -> float:
    """A whole encoding, or the counting in a training run, once imports are done and kernels loaded."""
    import tokenmill
    from tokenmill.training import word_counts

    seconds = []

    def timed(function: Callable[..., Any], *args: Any, **named: Any) -> Any:
        started = clock()
        result = function(*args, **named)
        seconds.append(clock() - started)
        return result

    vars(word_counts)["count_words"] = functools.partial(timed, vars(word_counts)["count_words"])
    options |= {"output_dir": output, "show_progress": False}
    for limit in (10, None):
        shutil.rmtree(output, ignore_errors=True)
        if script == "encode":
            timed(tokenmill.encode_corpus, tokenmill.EncodeArguments(**options, max_documents=limit))
        else:
            tokenmill.train_tokenizer(tokenmill.TrainArguments(**options, max_documents=limit, vocab_size=288))
    return seconds[-1]


def work(script: str, output: str, options: str, *files: str) -> float:
    """The process is held to as many cores as it has workers, so that no helper thread has one for free."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: json.loads(options)["num_workers"]])
    return _timed_part(script, output, json.loads(options) | {"train_file": list(files)}, time.perf_counter)


def driver_share(script: str, output: str, options: str, *files: str) -> list[float]:
    """With worker processes, as on a machine with many cores: the CPU seconds of their parent, and theirs."""
    import resource

    from tokenmill.executors import local

    local.MAX_THREADS, local.MIN_BYTES_FOR_PROCESSES = 0, 1 << 24
    settings = json.loads(options) | {"train_file": list(files)}
    own = _timed_part(script, output, settings, time.process_time)
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return [own, children.ru_utime + children.ru_stime]


def documents_read(options: str) -> int:
    """How many documents a training run takes from its readers."""
    import tokenmill
    from tokenmill.training import documents

    read_unit, count = vars(documents)["read_unit"], 0

    def counting(*args: Any) -> Any:
        nonlocal count
        for batch in read_unit(*args):
            count += len(batch)
            yield batch

    vars(documents)["read_unit"] = counting
    tokenmill.train_tokenizer(tokenmill.TrainArguments(**json.loads(options), show_progress=False))
    return count


if __name__ == "__main__":
    print(f"\n{json.dumps(globals()[sys.argv[1]](*sys.argv[2:]))}")
