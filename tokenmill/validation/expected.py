"""What the token files should hold: the corpus, read and encoded again, and selected as meta.json records."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ..corpus.batch import Batch, Tally
from ..corpus.plan import Input, SourcePlan
from ..corpus.split import wide_hashes
from ..corpus.units import Unit
from ..encoding.encode import Encoder, encode_in_memory
from ..encoding.epochs import repeat
from ..encoding.parts import LazyParts
from ..encoding.select import Selected, Selection, is_full, select
from ..encoding.spec import Encoding
from ..encoding.stream import has_large_archives
from ..executors.base import Executor
from ..kernels.decode import Spellings
from ..kernels.ragged import Array, Ragged
from ..progress import Progress
from ..storage.manifests import EncodedSource, TokenManifest
from ..tokenizer.reference import encode_by_reference
from ..tokenizer.tokenizer import Tokenizer
from .hashes import HashBuckets, Side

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
    """In place of `ids`, it gives their hash as `high` and `low`, and the `findings` of checking them another way."""

    def columns(self, unit: Unit, number: int, texts: Ragged, ids: Ragged) -> dict[str, Array | Ragged]:
        findings = np.zeros(len(texts), np.uint16)
        if self._spellings:
            findings[~self._spellings.spell(ids, texts)] |= DOES_NOT_DECODE
        high, low = wide_hashes(self.with_delimiters(ids))
        if number % REFERENCE_EVERY_BATCHES == 0 and self.tokenizer.pre_tokenizer:
            rows = _sample_rows(texts, high)
            expected = encode_by_reference(self.tokenizer.reference, texts.take(rows), self.tokenizer.name)
            for place, row in enumerate(rows.tolist()):
                is_same = np.array_equal(ids[row], expected[place])
                findings[row] |= RE_ENCODED if is_same else RE_ENCODED | DIFFERS_FROM_REFERENCE
        return {"high": high, "low": low, "findings": findings}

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


class CorpusReader:
    """Feeds the hashes of the documents that belong in the token files to `buckets`."""

    def __init__(
        self, manifest: TokenManifest, tokenizer: Tokenizer, buckets: HashBuckets, scratch: Path, executor: Executor
    ) -> None:
        encoding = Encoding(
            tokenizer_sha256=tokenizer.sha256,
            parse_special_tokens=manifest.parse_special_tokens,
            delimiters=manifest.delimiters,
            dtype=manifest.dtype,
            hash_seed=manifest.split_seed if manifest.val_fraction else None,
        )
        self._encoder = CheckingEncoder(tokenizer, encoding)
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
                    side = Side[f"CORPUS_{batch.split.upper()}"]
                    self._buckets.add(side, batch["number"], batch["high"], batch["low"])
        if selected.tally.documents - selected.tally.duplicates > selected.train.documents + selected.val.documents:
            self.expected.cut_short.append(name)

    def _selection_of(self, record: EncodedSource | None, *, by_hash: bool) -> Selection:
        fraction = (self._manifest.val_fraction or 0.0) if by_hash else None
        if record is None:
            return Selection(fraction)
        if self._manifest.budget is None:  # the first release recorded none, so its own counts are the quotas
            return Selection(fraction, record.train.tokens, record.val.tokens)
        quotas = [math.inf if quota is None else quota for quota in (record.train_quota, record.val_quota)]
        return Selection(fraction, quotas[0], quotas[1], record.epochs)

    def _reader_of(self, source: str, data: Input, selection: Selection, progress: Progress) -> Callable[[], Batches]:
        """What gives the input's batches from its start, once for each epoch."""
        executor = self._executor
        first = self.expected.documents
        self.expected.inputs.append((first, source, data))
        is_read_once = selection == Selection(selection.val_fraction)
        if is_read_once and executor.shares_memory and not has_large_archives([data], executor):
            encode = functools.partial(encode_in_memory, data.units, self._encoder, executor, progress)
        else:
            folder = self._scratch / f"input-{len(self.expected.inputs)}"
            folder.mkdir()
            parts = LazyParts(data.units, folder, self._encoder, executor, progress)
            encode = functools.partial(parts.batches, selection.train_tokens / (1 - (selection.val_fraction or 0)))
        return lambda: self._numbered(encode(), first)

    def _numbered(self, batches: Batches, first: int) -> Batches:
        """Adds the column `number`, and notes the findings of documents that are seen for the first time."""
        expected = self.expected
        with contextlib.closing(batches):
            for batch in batches:
                for bit in (RE_ENCODED, DIFFERS_FROM_REFERENCE, DOES_NOT_DECODE) if first == expected.documents else ():
                    rows = np.flatnonzero(batch["findings"] & bit)
                    if len(rows):
                        expected.findings[bit] = expected.findings.get(bit, 0) + len(rows)
                        expected.first_with.setdefault(bit, first + int(rows[0]))
                numbers = np.arange(first, first + len(batch))
                first += len(batch)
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
