"""What the token files should hold: the corpus, read and encoded again, and selected as meta.json records."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk
from ..corpus.inputs import Input, SourcePlan
from ..corpus.split import hash_documents, wide_hashes
from ..encoding.encode import Encoder, Numbered, encode_in_memory
from ..encoding.epochs import repeat
from ..encoding.parts import LazyParts
from ..encoding.select import Selected, Selection, is_full, select
from ..encoding.stream import has_large_archives
from ..executors.base import Advance, Executor
from ..kernels.decode import Spellings
from ..kernels.ragged import Array, Ragged
from ..progress import Progress
from ..storage.manifests import EncodedSource, TokenManifest
from ..storage.store import Store
from ..tokenizer.reference import encode_by_reference
from ..tokenizer.tokenizer import Tokenizer
from .hashes import Hashes, Side, with_masks

# Of every eighth batch, the reference encodes some documents again: about this much, or one that is not too long.
REFERENCE_BYTES = 1 << 12
MAX_REFERENCE_DOCUMENT_BYTES = 1 << 14
REFERENCE_EVERY_BATCHES = 8
# The bits of the column `findings`.
RE_ENCODED = 1
DIFFERS_FROM_REFERENCE = 2
DOES_NOT_DECODE = 4
Batches = Generator[Batch, None, None]


def decodes_exactly(tokenizer: Tokenizer) -> bool:
    """Whether the bytes of a document's tokens must be the document."""
    return tokenizer.is_byte_level and tokenizer.lossless


@dataclass(frozen=True)
class CheckingEncoder(Encoder):
    """In place of `ids`, it gives their hash as `high` and `low`, and the `findings` of checking them another way.

    In place of `mask`, it gives the hash of both. `row` is a document's place in the batch that was read.
    """

    def encode(self, chunk: Chunk, numbered: Numbered, advance: Advance) -> Batch:
        number, read = numbered
        batch = super().encode(chunk, (number, read.with_columns(row=np.arange(len(read)))), advance)
        high, low = wide_hashes(batch["ids"])
        hashed = batch.without("ids", "mask").with_columns(high=high, low=low)
        if self.spec.has_mask:
            masked_high, masked_low = with_masks((high, low), batch["mask"])
            hashed = hashed.with_columns(masked_high=masked_high, masked_low=masked_low)
        return hashed

    def check(self, chunk: Chunk, number: int, batch: Batch, tokenizer: Tokenizer) -> Batch:
        texts = batch["text"]
        ids = batch["ids"]
        findings = np.zeros(len(texts), np.uint16)
        if self._spellings and decodes_exactly(tokenizer):
            findings[~self._spellings.spell(ids, texts)] |= DOES_NOT_DECODE
        if number % REFERENCE_EVERY_BATCHES == 0 and tokenizer.pre_tokenizer:
            rows = _sample_rows(texts, hash_documents(texts, 1))
            if "literals" in batch.columns:  # the reference has made those ids itself
                rows = rows[batch["literals"][rows] == 0]
            expected = encode_by_reference(tokenizer.reference, texts.take(rows), tokenizer.name)
            for place, row in enumerate(rows.tolist()):
                is_same = np.array_equal(ids[row], expected[place])
                findings[row] |= RE_ENCODED if is_same else RE_ENCODED | DIFFERS_FROM_REFERENCE
        if self.spec.packing:
            delimiters = 0 if chunk.reading.is_conversations else self.spec.delimiters.count
            batch = batch.with_columns(is_cut=(ids.lengths + delimiters > self.spec.packing.length).astype(np.uint16))
        return batch.with_columns(findings=findings)

    @cached_property
    def _spellings(self) -> Spellings | None:
        if not decodes_exactly(self.tokenizer):
            return None
        return Spellings(list(map(self.tokenizer.token_bytes, range(self.tokenizer.vocab_size))))


def _sample_rows(texts: Ragged, hashes: Array) -> Array:
    rows = np.argsort(hashes)
    rows = rows[texts.lengths[rows] <= MAX_REFERENCE_DOCUMENT_BYTES]
    lengths = texts.lengths[rows]
    return rows[np.cumsum(lengths) - lengths < REFERENCE_BYTES]


@dataclass
class Expected:
    """Documents are numbered through all inputs, as far as each was read."""

    selected: dict[str, Selected] = field(default_factory=dict)  # by source
    inputs: list[tuple[int, str, Input]] = field(default_factory=list)  # its first document's number, and its source
    documents: int = 0
    cut_short: list[str] = field(default_factory=list)  # sources with more text than the files' own counts cover
    findings: dict[int, int] = field(default_factory=dict)  # how many documents have each bit
    first_with: dict[int, int] = field(default_factory=dict)  # and the number of the first

    def note(self, findings: Array, numbers: Array) -> None:
        for bit in (RE_ENCODED, DIFFERS_FROM_REFERENCE, DOES_NOT_DECODE):
            found = numbers[findings & bit != 0]
            if len(found):
                self.findings[bit] = self.findings.get(bit, 0) + len(found)
                self.first_with.setdefault(bit, int(found[0]))


class CorpusReader:
    """Feeds the hashes of the documents that belong in the token files to `buckets`."""

    def __init__(
        self, manifest: TokenManifest, encoder: CheckingEncoder, buckets: Hashes, scratch: Store, executor: Executor
    ) -> None:
        self._encoder = encoder
        self._manifest = manifest
        self._buckets = buckets
        self._scratch = scratch
        self._executor = executor
        self.expected = Expected()

    def read(self, plan: SourcePlan, record: EncodedSource | None, *, by_hash: bool, progress: Progress) -> None:
        """`record` is the source's entry in meta.json, if it has one."""
        name = plan.source.name
        selection = self._selection_of(record, by_hash=by_hash)
        selected = self.expected.selected[name] = Selected()
        for data in [plan.train] if by_hash else [plan.train, plan.validation]:
            own = selection if data is plan.train else replace(selection, epochs=1)
            with contextlib.closing(repeat(self._reader_of(name, data, own, progress), own)) as encoded:
                for batch in select(
                    self._until_full(encoded, selection, selected), {name: selection}, {name: selected}
                ):
                    self._add(batch)
        if (
            selected.tally.documents + selected.tally["added_pieces"] - sum(selected.tally.left_out.values())
            > selected.train.documents + selected.val.documents
        ):
            self.expected.cut_short.append(name)

    def _add(self, batch: Batch) -> None:
        side = Side[f"CORPUS_{batch.split.upper()}"]
        self._buckets.of_ids.add(side, batch["number"], batch["high"], batch["low"])
        if self._buckets.with_masks:
            self._buckets.with_masks.add(side, batch["number"], batch["masked_high"], batch["masked_low"])
        if "is_cut" in batch.columns:
            cut = batch.take(batch["is_cut"] > 0)
            self._buckets.of_ids.add(Side.CUT, cut["number"], cut["high"], cut["low"])

    def _selection_of(self, record: EncodedSource | None, *, by_hash: bool) -> Selection:
        fraction = (self._manifest.val_fraction or 0.0) if by_hash else None
        if record is None:
            return Selection(fraction)
        if self._manifest.budget is None:  # the first release recorded none, so its own counts are the quotas
            return Selection(fraction, record.train.tokens, record.val.tokens)
        quotas = [math.inf if quota is None else quota for quota in (record.train_quota, record.val_quota)]
        if record.max_documents and not by_hash and not self._manifest.settings:  # that release cut held-out data too
            quotas[1] = record.val.tokens
        return Selection(fraction, quotas[0], quotas[1], record.epochs)

    def _reader_of(self, source: str, data: Input, selection: Selection, progress: Progress) -> Callable[[], Batches]:
        """What gives the input's batches from its start, once for each epoch."""
        executor = self._executor
        first = self.expected.documents
        self.expected.inputs.append((first, source, data))
        is_read_once = selection == Selection(selection.val_fraction)
        if is_read_once and executor.shares_memory and not has_large_archives([data], executor):
            encode = functools.partial(encode_in_memory, data.chunks, self._encoder, executor, progress)
        else:
            folder = self._scratch / f"input-{len(self.expected.inputs)}"
            parts = LazyParts(data.chunks, folder, self._encoder, executor, progress)
            encode = functools.partial(parts.batches, selection.train_tokens / (1 - (selection.val_fraction or 0)))
        return lambda: self._numbered(encode(), first)

    def _numbered(self, batches: Batches, first: int) -> Batches:
        """Adds the column `number`, and notes the findings of documents that are seen for the first time."""
        expected = self.expected
        with contextlib.closing(batches):
            for batch in batches:
                numbers = first + batch["row"]
                if first == expected.documents:
                    expected.note(batch["findings"], numbers)
                first += batch.tally.documents - batch.tally["duplicates"]
                expected.documents = max(expected.documents, first)
                yield batch.with_columns(number=numbers)

    def _until_full(self, batches: Iterator[Batch], selection: Selection, selected: Selected) -> Iterator[Batch]:
        for batch in batches:
            if is_full(selection, selected, batch.split):  # reached only to learn whether there is more
                selected.tally += Tally(documents=len(batch))
                return
            yield batch
            if self._manifest.budget and is_full(selection, selected, batch.split):
                return
