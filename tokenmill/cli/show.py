"""`tokenmill show FOLDER` says what token files hold, and where a token or a document came from."""

import argparse
import contextlib
import json
import os
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..arguments.checks import whole_number
from ..errors import TokenmillError, counted, printable
from ..formats.dataset import TokenDataset
from ..formats.reading import TokenFolder, open_token_folder
from ..formats.shard import DamagedFileError
from ..formats.split import TokenSplit
from ..storage.manifests import SPLITS
from ..tokenizer.backend import Backend

SHOWN_TOKENS = 2000  # of a longer document, around the token that was asked for
SAMPLE_TOKENS = 200
MAX_SHOWN_ROWS = 1 << 16
CONTEXT_TOKENS = 20  # around a text that was found
LEARNED = ("⟦", "⟧")  # around tokens that a loss mask has on


def _number(text: str) -> int:
    """Parse a number as the other commands spell one: 1000, 1_000 or 1e3."""
    with contextlib.suppress(ValueError):
        value = whole_number(text)
        if value % 1 == 0:
            return int(value)
    raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f'must be JSON, such as {{"web": 0.7, "code": 0.3}}, not {text!r}') from None


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Print a summary, or the documents that the flags choose."""
    parser.add_argument("folder", help="the token files' folder or URL, or the output_dir that holds it")
    parser.add_argument("--split", choices=SPLITS, help="(default: train, and both for --find)")
    parser.add_argument("--seed", type=int, default=0, help="seeds --sample; for --step, the dataset's seed")
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--token", type=_number, metavar="N", help="the document that holds token N, from 0")
    chosen.add_argument("--document", type=_number, metavar="N", help="document N, from 0, whole")
    chosen.add_argument("--sample", type=_number, metavar="K", help="the start of K random documents")
    chosen.add_argument("--find", metavar="TEXT", help="every document that holds this text, however it was tokenized")
    chosen.add_argument("--step", type=_number, metavar="N", help="the documents in TokenDataset's batch of step N")
    parser.add_argument("--batch_size", type=_number, metavar="N", help="for --step: the global batch, in rows")
    parser.add_argument("--seq_len", type=_number, metavar="N", help="for --step: as given to TokenDataset")
    parser.add_argument("--weights", type=_json, metavar="JSON", help="for --step: as given to TokenDataset")
    given = parser.parse_args(argv)
    if (given.step is None) != (given.batch_size is None) or (given.step is None and (given.seq_len or given.weights)):
        parser.error("--step needs --batch_size; and that, --seq_len and --weights have no use without --step")
    if given.find == "":
        parser.error("--find needs some text")
    splits = [given.split] if given.split else SPLITS
    given.split = splits[0]
    with open_token_folder(given.folder) as stored:
        split = stored.split(given.split)
        stored.check_layout()
    if all(choice is None for choice in (given.token, given.document, given.sample, given.find, given.step)):
        lines = _summary(stored)
    else:
        tokenizer = Backend.from_pretrained(stored.folder.location, engine="tokenizers")
        if given.find:
            lines = _found(given.find, stored, splits, tokenizer)
        else:
            lines = (
                _documents(given, split, tokenizer) if given.step is None else _batch(given, stored, split, tokenizer)
            )
    for line in lines:
        print("\t".join(map(printable, line.split("\t"))))


def _summary(stored: TokenFolder) -> Iterator[str]:
    manifest = stored.manifest
    order = "in the corpus's order" if manifest.shuffle_seed is None else f"shuffled with seed {manifest.shuffle_seed}"
    yield f"{stored.folder}: {manifest.format}, {manifest.dtype}, a vocabulary of {manifest.vocab_size:,}, {order}"
    for name, split in manifest.splits.items():
        documents = counted(split.num_documents, "document")
        yield f"{name}: {split.num_tokens:,} tokens in {documents}, {counted(len(split.files), 'file')}"
        for source, figures in manifest.sources.items():
            amount = getattr(figures, name)
            share = amount.tokens / max(split.num_tokens, 1)
            yield f"  {source}: {amount.tokens:,} tokens ({share:.1%}) in {counted(amount.documents, 'document')}"
        if manifest.packing and (rows := sum(file.num_rows or 0 for file in split.files)):
            waste = 1 - split.num_tokens / max(rows * manifest.packing.length, 1)
            yield f"  packed into {rows:,} rows of up to {manifest.packing.length:,} tokens, which waste {waste:.2%}"
    if manifest.has_mask:
        yield f"The loss is on {manifest.loss_on}. --sample 3 shows what is learned, between {' and '.join(LEARNED)}."


def _documents(given: argparse.Namespace, split: TokenSplit, tokenizer: Backend) -> Iterator[str]:
    if given.token is not None:
        token = _checked("token", given.token, len(split), given.split)
        number = split.locate(token).document
        place = token - split.first_token(number)
        ids = split.document(number)
        yield _heading(given.split, split, number)
        yield f"token {token:,} is number {place:,} of it: id {ids[place]}, {tokenizer.decode([ids[place]])!r}"
        yield _excerpt(split, number, max(place - SHOWN_TOKENS // 2, 0), SHOWN_TOKENS, tokenizer)
    elif given.document is not None:
        number = _checked("document", given.document, split.num_documents, given.split)
        yield _heading(given.split, split, number)
        yield _excerpt(split, number, 0, len(split), tokenizer)
    else:
        if given.sample < 1:
            raise TokenmillError(f"--sample must be a whole number of at least 1, not {given.sample}.")
        count = min(given.sample, split.num_documents)
        for number in sorted(random.Random(given.seed).sample(range(split.num_documents), count)):
            yield _heading(given.split, split, number)
            yield _excerpt(split, number, 0, SAMPLE_TOKENS, tokenizer) + "\n"


def _batch(given: argparse.Namespace, stored: TokenFolder, split: TokenSplit, tokenizer: Backend) -> Iterator[str]:
    data = TokenDataset(stored, given.seq_len, given.split, given.seed, weights=given.weights)
    if given.batch_size > MAX_SHOWN_ROWS:
        raise TokenmillError(f"--batch_size counts rows, not tokens, and must be at most {MAX_SHOWN_ROWS:,}.")
    yield f"With seq_len {data.seq_len:,}, seed {given.seed} and {'these' if given.weights else 'no'} weights:"
    ids = data.batch(given.step, given.batch_size)["input_ids"]
    for row, origins in enumerate(data.origins(given.step, given.batch_size)):
        yield f"##### step {given.step:,}, row {row}: {counted(len(origins), 'document')}"
        yield from (_heading(given.split, split, origin.document) for origin in origins)
        yield tokenizer.decode(ids[row][:SAMPLE_TOKENS]) + "[...]" * (data.seq_len > SAMPLE_TOKENS) + "\n"


def _found(text: str, stored: TokenFolder, splits: Sequence[str], tokenizer: Backend) -> Iterator[str]:
    """Yield the documents that hold a text, which is sought in their ids spelled out as bytes."""
    from ..kernels.decode import Spellings  # numba is slow to import

    spellings = Spellings(tokenizer.spellings())
    normalizer = tokenizer.reference.normalizer if tokenizer.is_byte_level else None
    wanted = os.fsencode(text).decode(errors="replace")
    needle = (normalizer.normalize_str(wanted) if normalizer else wanted).encode()
    shown_tokens = 2 * CONTEXT_TOKENS + len(text) // 2
    count = 0
    for name in splits:
        split = stored.split(name)
        for number, place in _search(needle, stored, name, spellings):
            count += 1
            yield _heading(name, split, number)
            yield _excerpt(split, number, max(place - CONTEXT_TOKENS, 0), shown_tokens, tokenizer) + "\n"
    yield f"Found the text in {counted(count, 'document')}."
    if cut := sum(source.cut_documents for source in stored.manifest.sources.values()):
        yield f"Packing cut {counted(cut, 'document')}, and text that spans a cut is not found. Try a shorter text too."


def _search(needle: bytes, stored: TokenFolder, split: str, spellings: Any) -> Iterator[tuple[int, int]]:
    """Yield the number of each document that holds the needle, and the token in it at which that first starts."""

    first = 0
    for shard in stored.shards(split):
        for documents, _ in shard.documents():
            if not 0 <= documents.values.min(initial=0) <= documents.values.max(initial=0) < len(spellings.lengths):
                raise DamagedFileError(shard.folder, shard.name, "has an id outside the vocabulary")
            spelled = spellings.decode(documents)
            haystack = spelled.values.tobytes()
            at = 0
            while (at := haystack.find(needle, at)) >= 0:
                row = int(spelled.offsets.searchsorted(at, "right")) - 1
                start, end = spelled.offsets[row : row + 2].tolist()
                if at + len(needle) <= end:
                    yield first + row, int(spellings.lengths[documents[row]].cumsum().searchsorted(at - start, "right"))
                at = end
            first += len(documents)


def _checked(noun: str, value: int, count: int, split: str) -> int:
    if not 0 <= value < count:
        raise TokenmillError(
            f"--{noun} {value} does not exist: the {split} split has {count:,} {noun}s, numbered from 0."
        )
    return value


def _heading(name: str, split: TokenSplit, number: int) -> str:
    origin = split.origin(number)
    known = {"source": origin.source, "file": origin.file, "line": origin.line, "id": origin.id}
    parts = [f"{label} {value}".replace("\n", "\\n") for label, value in known.items() if value is not None]
    size = f"{len(split.document(number)):,} tokens from token {split.first_token(number):,}"
    return f"=== {name} document {number:,} ({size}): {', '.join(parts) or 'its origin is not recorded'}"


def _excerpt(split: TokenSplit, number: int, start: int, count: int, tokenizer: Backend) -> str:
    ids = split.document(number)
    shown = ids[start : start + count]
    if split.loss_mask is None:
        text = tokenizer.decode(shown)
    else:
        first = split.first_token(number) + start
        text = _with_learned(shown, split.loss_mask[first : first + len(shown)], tokenizer)
    before = "[...]" if start else ""
    after = "[...]" if start + count < len(ids) else ""
    return before + text + after


def _with_learned(ids: np.ndarray, mask: np.ndarray, tokenizer: Backend) -> str:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    runs = map(tokenizer.decode, np.split(ids, edges))
    return "".join(run.join(LEARNED) if place % 2 else run for place, run in enumerate(runs))
