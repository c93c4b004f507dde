"""Compile a large job's kernels before it starts, on all cores. numba compiles on one core in each process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from . import jit
from .bpe import new_model
from .chars import blank_rows
from .count import WordCounter, WordCounts, count_words
from .encode import WordEncoder, encode_words
from .json_lines import extract_field, read_lines
from .merge import BYTE_TOKENS, learn_merges, merge_pairs
from .pair_index import index_byte_pairs, lay_out, prune
from .ragged import Ragged
from .split import GPT2, Splitter, find_words, split_words

# The largest kernels of each job, in an order that shares them evenly between two processes.
TRAINING = (find_words, merge_pairs, read_lines, count_words)
ENCODING = (find_words, encode_words, read_lines)


def prepare_kernels(kernels: tuple, text_bytes: int, cores: int) -> None:
    """Compile those of `kernels` that are not cached, side by side, unless the job is too small to need them."""
    if text_bytes <= jit.SMALL_WORK_BYTES:
        return
    jit.always_compile()
    missing = [kernel.__name__ for kernel in kernels if not kernel.overloads and not jit.is_cached(kernel)]
    processes = min(len(missing), cores)
    if processes < 2 or not jit.cache_folder():
        return
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    commands = ([sys.executable, "-m", __name__, *missing[first::processes]] for first in range(1, processes))
    # One that fails leaves its kernels to be compiled here, when they are first called.
    helpers = [subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) for command in commands]
    for name in missing[::processes]:
        _call_once(name)
    for helper in helpers:
        helper.wait()


def _call_once(name: str) -> None:
    """Call a kernel and those around it as a job does, on one word."""
    words = Ragged.from_bytes([b"word"])
    counted = WordCounts(words, np.array([2]))
    if name == find_words.__name__:
        split_words(words, Splitter(GPT2))
    elif name == read_lines.__name__:
        extract_field(b"{}", b"text")
        blank_rows(words)
    elif name == count_words.__name__:
        counter = WordCounter()
        counter.add(words)
        counter.export()
    elif name == merge_pairs.__name__:
        laid_out = lay_out(counted, np.arange(BYTE_TOKENS), BYTE_TOKENS + 1)
        prune(index_byte_pairs(laid_out, 1, 4), 1, 4)
        learn_merges(laid_out, 1, 2)
    else:
        model = new_model(np.arange(BYTE_TOKENS), np.empty((0, 3), np.int64))
        WordEncoder(model, np.dtype(np.uint16), slot_bits=8).encode(words, np.arange(2))


if __name__ == "__main__":
    jit.always_compile()
    for each in sys.argv[1:]:
        _call_once(each)
