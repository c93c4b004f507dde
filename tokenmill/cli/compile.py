"""`tokenmill compile` fills the cache of compiled kernels ahead of time, as for an image or a cluster."""

import argparse
import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

import tokenmill

from ..cores import usable_cores
from ..errors import TokenmillError
from ..kernels import jit
from ..kernels.compiling import ENCODING, TRAINING, prepare_kernels

TEMPLATE = "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>{% endfor %}"


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Run each job, and each call of `Tokenizer`, on a few lines of text."""
    parser.parse_args(argv)
    if not jit.cache_folder():
        raise TokenmillError("There is no folder to keep the kernels in. Set NUMBA_CACHE_DIR to a writable one.")
    prepare_kernels(tuple(dict.fromkeys(TRAINING + ENCODING)), jit.SMALL_WORK_BYTES + 1, usable_cores())
    logging.getLogger("tokenmill").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        _run_jobs(Path(name))
        _call_tokenizers(Path(name))
    print(f"The compiled kernels are in {jit.cache_folder()}.")


def _run_jobs(folder: Path) -> None:
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    records = [{"text": f"Line {number} of a café\n", "messages": chat} for number in range(50)]
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "a.json").write_text(json.dumps(records))
    (folder / "a.txt").write_text("A line of text\n")
    (folder / "a.csv").write_text("text\nA cell\n")
    (folder / "a.log").write_text(" ".join(map(str, range(20_000))))
    (folder / "a.jinja").write_text(TEMPLATE)
    shared: dict[str, Any] = {"show_progress": False, "overwrite_output_dir": True, "executor": "local"}
    shared |= {"num_workers": 1, "output_dir": folder / "out"}
    text: dict[str, Any] = shared | {"train_file": [folder / name for name in ("a.jsonl", "a.json", "a.txt", "a.csv")]}
    chats: dict[str, Any] = shared | {"train_file": folder / "a.jsonl", "messages_column": "messages"}
    own_pattern: dict[str, Any] = text | {"output_dir": folder / "pattern", "split_pattern": r"\w+|\W"}
    tokenmill.train_tokenizer(tokenmill.TrainArguments(**own_pattern, vocab_size=300))
    wide: dict[str, Any] = shared | {"train_file": folder / "a.log", "vocab_size": 1 << 17}  # merges in 32-bit cells
    tokenmill.train_tokenizer(tokenmill.TrainArguments(**wide))
    tokenmill.train_tokenizer(tokenmill.TrainArguments(**text, vocab_size=320, superword_fraction=0.05))
    for dtype in ("uint32", "uint16"):
        tokenmill.encode_corpus(tokenmill.EncodeArguments(**chats, dtype=dtype, chat_template=str(folder / "a.jinja")))
        tokenmill.encode_corpus(tokenmill.EncodeArguments(**text, dtype=dtype))
        tokenmill.validate(tokenmill.ValidateArguments(**text))


def _call_tokenizers(folder: Path) -> None:
    """Call the byte-level tokenizers, and two SentencePiece-style ones, of which one looks up whole words."""
    for whole_words in (False, True):
        pieces = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [], ignore_merges=whole_words))
        pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
        pieces.save(str(folder / f"{whole_words}.json"))
    for name in ("out", "pattern", "False.json", "True.json"):
        tokenizer = tokenmill.Tokenizer.from_pretrained(folder / name, parse_special_tokens=True)
        tokenizer.encode_batch(["a <|endoftext|>"])
        for _ in range(10):
            tokenizer.decode(tokenizer.encode("a"))
