"""Decontamination finds the training documents that overlap with evaluation data, and says which item each one met.

The items' words are hashed into one file. Reading gives each document the column `overlap`: a place in that file, or
-1. The selection leaves those documents out, since only it knows which are held out.
"""

import contextlib
import functools
import json
import logging
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk, LineCounter
from ..corpus.conversations import as_plain_text
from ..corpus.inputs import SourcePlan
from ..corpus.source import FIELD_END
from ..errors import Setting, TokenmillError
from ..executors.base import Advance, Executor
from ..formats.writing import GrowingFile
from ..kernels.overlap import ANCHOR_WORDS, OverlapIndex, hash_words
from ..kernels.ragged import Ragged
from ..storage.manifests import EvaluationSet, TokenManifest
from ..storage.store import Store
from .origin_writer import FileTable
from .select import Selector

logger = logging.getLogger(__name__)
MATCHES_FILE = "decontamination.jsonl"
WORDS_FILE = ".evaluation-words"  # kept with the token files, so that validation needs no evaluation data
_loading = threading.Lock()


class EvaluationData:
    """This reads the evaluation sets into `WORDS_FILE` in a folder, and remembers where each item's words lie."""

    def __init__(self, plans: list[SourcePlan], spec: TokenManifest, folder: Store, executor: Executor) -> None:
        self.sets = {plan.source.name: EvaluationSet() for plan in plans}
        self._table = FileTable(plans)
        least_words = min(spec.decontaminate_words or 0, ANCHOR_WORDS)
        items = []
        with about_evaluation_data(), folder.writing(WORDS_FILE) as file:
            for plan in plans:
                tally = Tally()
                lines = LineCounter()
                for chunk, batches in executor.map(_hash_items, [*plan.train.chunks, *plan.validation.chunks]):
                    lines.start(chunk)
                    for batch in map(lines.apply, batches):
                        file.write(batch["words"].values.data)
                        first = tally.documents + 1
                        tally += batch.tally
                        self.sets[chunk.source].short_items += int((batch["longest"] < least_words).sum())
                        numbers = np.arange(first, first + len(batch))
                        item = self._table.number(batch).with_columns(number=numbers, words=batch["words"].lengths)
                        items.append(Batch({name: item[name] for name in ("number", "file", "line", "words")}))
                plan.require_documents(tally)
                plan.describe(tally)
                self.sets[plan.source.name].items = tally.documents
        self._items = Batch.join(items)
        self._ends = np.cumsum(self._items["words"])
        for name, each in self.sets.items():
            if each.short_items == each.items:
                raise TokenmillError(
                    f"--decontaminate: no item of {name} has a text of {least_words} words, "
                    "so none could match. Check that it is the right data, or join its fields with a text_template."
                )
            if each.short_items:
                logger.warning(
                    "%s: %s of %s items are too short to match anything.",
                    name,
                    f"{each.short_items:,}",
                    f"{each.items:,}",
                )

    def record_matches(
        self, selectors: dict[str, Selector], table: FileTable, file: GrowingFile, earlier: TokenManifest, folder: Store
    ) -> None:
        """Have the selectors write what they leave out to a file, after the matches of the `earlier` output."""
        if earlier.decontamination and not file.size:
            file.append(memoryview(folder.read_bytes(MATCHES_FILE)))
        for selector in selectors.values():
            selector.on_overlap = functools.partial(self._write_matches, file, table)

    def _write_matches(self, file: GrowingFile, table: FileTable, documents: Batch) -> None:
        """Write a line for each of these documents, with the item that it overlaps with."""
        items = self._items.take(self._ends.searchsorted(documents["overlap"], "right"))
        ids = documents["id"].to_strings() if "id" in documents.columns else [""] * len(documents)
        for row, own_id in enumerate(ids):
            item_file = items["file"][row]
            match = {
                "source": documents.source,
                "file": table.names[documents["file"][row]],
                "line": int(documents["line"][row]) or None,
                "id": int(own_id) if own_id and documents["id_is_integer"][row] else own_id or None,
                "evaluation_set": self._table.sources[self._table.source_numbers[item_file]],
                "evaluation_file": self._table.names[item_file],
                "evaluation_line": int(items["line"][row]) or None,
                "evaluation_item": int(items["number"][row]),
            }
            file.append(memoryview(json.dumps(match).encode() + b"\n"))

    def summarize(self, matches: Path) -> dict[str, EvaluationSet]:
        """Count the lines of the finished file of matches, by evaluation set."""
        matched = set()
        with matches.open("rb") as file:
            for match in map(json.loads, file):
                self.sets[match["evaluation_set"]].documents += 1
                matched.add((match["evaluation_set"], match["evaluation_item"]))
        for name, _ in matched:
            self.sets[name].matched_items += 1
        return self.sets


def _hash_items(chunk: Chunk, advance: Advance) -> list[Batch]:
    """Give each item its `words`, with a 0 after each field, and the number of words in its `longest` field."""
    batches = []
    for batch in chunk.read():
        texts = (as_plain_text(batch) if chunk.reading.is_conversations else batch)["text"]
        edges = np.union1d(texts.offsets, np.flatnonzero(texts.values == ord(FIELD_END)))
        fields = hash_words(Ragged(texts.values, edges))
        firsts = edges.searchsorted(texts.offsets)
        words = Ragged(fields.values.copy(), fields.offsets[firsts])
        longest = np.maximum.reduceat(fields.lengths, firsts[:-1]) - 1 if len(batch) else firsts[:0]
        batches.append(batch.without("text").with_columns(words=words, longest=longest))
    return batches


def with_overlaps(plans: list[SourcePlan], folder: Store, length: int) -> list[SourcePlan]:
    """Return the same plans, whose training batches have `overlap`. All workers see `folder`, with the words."""
    digest = folder.sha256(WORDS_FILE)
    step = functools.partial(_mark_overlaps, folder, digest, length)
    return [
        replace(
            plan,
            train=plan.train.with_step(functools.partial(step, plan.source.reading.is_conversations), [digest, length]),
        )
        for plan in plans
    ]


def _mark_overlaps(
    folder: Store, digest: str, length: int, are_conversations: bool, batches: Iterator[Batch]
) -> Iterator[Batch]:
    with _loading:
        index = load_index(folder, digest, length)
    for batch in batches:
        yield batch.with_columns(overlap=index.find((as_plain_text(batch) if are_conversations else batch)["text"]))


@functools.lru_cache(maxsize=1)
def load_index(folder: Store, digest: str, length: int) -> OverlapIndex:
    """Build the index, once in each process."""
    return OverlapIndex(np.frombuffer(folder.read_bytes(WORDS_FILE), np.uint32), length)


@contextlib.contextmanager
def about_evaluation_data() -> Iterator[None]:
    """Reword an error from reading, whose flags would reach only the corpus."""
    try:
        yield
    except TokenmillError as error:
        message = str(error).replace("--train_file", "--decontaminate")
        if any(isinstance(remedy, Setting) for remedy in error.remedies):
            message += """ Give that as a key of the set's entry: --decontaminate '{"name": ..., "train_file": ...}'."""
        raise TokenmillError(message) from None
