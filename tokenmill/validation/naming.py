"""Say which document a check failed on, so that its owner can find it."""

import bisect
import contextlib

import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk, LineCounter
from ..executors.base import Advance, Executor
from ..formats.reading import TokenFolder
from ..tokenizer.tokenizer import Tokenizer
from .expected import Expected

QUOTED_CHARS = 80


def name_in_corpus(number: int, expected: Expected, executor: Executor) -> str:
    """This reads the document's input again, up to the document."""
    first, source, data = expected.inputs[bisect.bisect_right(expected.inputs, number, key=lambda each: each[0]) - 1]
    left = number - first
    lines = LineCounter()
    with contextlib.closing(executor.map(_tally_batches, data.chunks, lead=1)) as results:
        for chunk, tallies in results:
            lines.start(chunk)
            count = sum(tally.documents - tally["duplicates"] for tally in tallies)
            if left < count:
                label = f"held-out data of {source}" if chunk.split == "val" else f"source {source}"
                place = _describe(chunk, left, lines, data.file_names)
                return f"document {number - first + 1:,} of the {label}, {place}"
            left -= count
            for tally in tallies:
                lines.apply(Batch({"line": np.empty(0, np.int64)}, tally))
    return f"document {number - first + 1:,} of the source {source}"


def _tally_batches(chunk: Chunk, advance: Advance) -> list[Tally]:
    return [batch.tally for batch in chunk.read()]


def _describe(chunk: Chunk, row: int, lines: LineCounter, file_names: list[str]) -> str:
    """The file, line and start of a chunk's document. `lines` has seen the chunks before."""
    for batch in map(lines.apply, chunk.read()):
        if row < len(batch):
            start = batch["text"][row][: 4 * QUOTED_CHARS + 4].tobytes().decode(errors="ignore")
            return f"at {file_names[batch['file'][row]]}, line {batch['line'][row]}, {_quoted(start)}"
        row -= len(batch)
    return "which has changed since it was read"


def name_in_files(split: str, number: int, stored: TokenFolder, tokenizer: Tokenizer) -> str:
    """`number` is as `TokenSplit.document` takes it."""
    ids = stored.split(split).document(number)
    delimiters = stored.manifest.delimiters
    body = ids[delimiters.before is not None : len(ids) - (delimiters.after is not None)][: QUOTED_CHARS + 1]
    known = [token_id for token_id in body.tolist() if 0 <= token_id < tokenizer.vocab_size]
    return f"{split} document {number:,}, {_quoted(tokenizer.reference.decode(known, skip_special_tokens=False))}"


def _quoted(text: str) -> str:
    return repr(text[:QUOTED_CHARS]) + "..." * (len(text) > QUOTED_CHARS)
