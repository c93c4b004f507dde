"""Work out what the token files should hold: read and encode the corpus again, and arrange it as meta.json records."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import structs

from ..conversations.template import find_chat
from ..corpus.batch import Batch
from ..corpus.chunks import Chunk
from ..corpus.hashing import hash_documents, wide_hashes
from ..corpus.inputs import SourcePlan
from ..corpus.source import Files, Source
from ..encoding.encoder import Encoder, Numbered
from ..encoding.origin_writer import FileTable
from ..encoding.overlaps import load_index
from ..encoding.select import Selector
from ..encoding.stream import EncodedCorpus, arrange, without_unwanted
from ..executors.base import Advance, Executor
from ..formats.reading import TokenFolder
from ..kernels.decode import Spellings
from ..kernels.ragged import Array, Ragged
from ..storage.manifests import EncodedSource, Packing, Selection, TokenManifest
from ..storage.store import Store
from ..tokenizer.backend import Backend
from ..tokenizer.reference import encode_by_reference
from .hashes import hash_masks
from .meta import copied_settings

# Of every eighth batch, the reference encodes some documents again: about this much, or one that is not too long.
REFERENCE_BYTES = 1 << 12
MAX_REFERENCE_DOCUMENT_BYTES = 1 << 14
REFERENCE_EVERY_BATCHES = 8
# The bits of the column `findings`.
RE_ENCODED = 1
DIFFERS_FROM_REFERENCE = 2
DOES_NOT_DECODE = 4
IS_CUT = 8  # to fit a packed row, or after an answer, so two documents that differ may well have a piece in common


def decodes_exactly(tokenizer: Backend) -> bool:
    """Whether the bytes of a document's tokens must be the document."""
    return tokenizer.is_byte_level and tokenizer.lossless


@dataclass(frozen=True)
class CheckingEncoder(Encoder):
    """This gives the hash of each document's ids as `high` and `low`, and the `findings` of checking them another way.

    `ids` is left empty. In place of `mask` comes its hash.
    """

    joins_pieces: bool = True  # False for the release that chose each piece of a split document on its own

    def encode(self, chunk: Chunk, numbered: Numbered, advance: Advance) -> Batch:
        batch = super().encode(chunk, numbered, advance)
        high, low = wide_hashes(Ragged(batch["ids"].values.astype(self.spec.dtype, copy=False), batch["ids"].offsets))
        masks = hash_masks(batch.columns.get("mask"), len(batch))
        no_ids = Ragged(batch["ids"].values[:0].copy(), np.zeros(len(batch) + 1, np.int64))
        batch = batch.without("mask", *["is_piece"] * (not self.joins_pieces))
        return batch.with_columns(ids=no_ids, high=high, low=low, mask_hash=masks)

    def check(self, chunk: Chunk, number: int, batch: Batch, tokenizer: Backend) -> Batch:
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
        if "is_piece" in batch.columns:  # all but a conversation's last document are only its start
            findings[np.roll(batch["is_piece"], -1)] |= IS_CUT
        if self.spec.packing:
            delimiters = 0 if chunk.reading.is_conversations else self.spec.delimiters.count
            findings[ids.lengths + delimiters > self.spec.packing.length] |= IS_CUT
        return batch.with_columns(findings=findings)

    @cached_property
    def _spellings(self) -> Spellings | None:
        if not decodes_exactly(self.tokenizer):
            return None
        return Spellings(self.tokenizer.spellings())


def _sample_rows(texts: Ragged, hashes: Array) -> Array:
    rows = np.argsort(hashes)
    rows = rows[texts.lengths[rows] <= MAX_REFERENCE_DOCUMENT_BYTES]
    lengths = texts.lengths[rows]
    return rows[np.cumsum(lengths) - lengths < REFERENCE_BYTES]


def record_of(name: str, sources: int, manifest: TokenManifest) -> EncodedSource | None:
    """Return a source's entry in meta.json. Where there is one of each, their names do not matter."""
    return (
        next(iter(manifest.sources.values())) if sources == len(manifest.sources) == 1 else manifest.sources.get(name)
    )


def as_encoded(sources: tuple[Source, ...], manifest: TokenManifest) -> tuple[Source, ...]:
    """Put the sources in their recorded order, and fill in the recorded arguments that validation was not given."""
    places = {name: place for place, name in enumerate(manifest.sources)}
    completed = []
    for source in sorted(sources, key=lambda source: places.get(source.name, len(places))):
        record = record_of(source.name, len(sources), manifest)
        reading = structs.replace(
            source.reading, max_documents=source.reading.max_documents or (record and record.max_documents)
        )
        if not manifest.settings:  # those releases read all plain text by line, and every file as training data
            reading = reading if reading.names_layout else structs.replace(reading, sample_by="line")
            reading = structs.replace(reading, verbatim_messages=True)
            if isinstance(source.train, Files):
                source = structs.replace(source, train=structs.replace(source.train, ignore_splits=True))
        completed.append(structs.replace(source, reading=reading, epochs=record and record.epochs))
    return tuple(completed)


def selector_of(plan: SourcePlan, record: EncodedSource | None, manifest: TokenManifest) -> Selector:
    """Return what chose a source's documents."""
    return Selector(_selection_of(plan, record, manifest), manifest.val_fraction or 0, manifest.shuffle_seed or 0)


def _selection_of(plan: SourcePlan, record: EncodedSource | None, manifest: TokenManifest) -> Selection:
    """Return the recorded selection. Where an earlier release did not record it, its counts stand in."""
    by_hash = manifest.val_fraction is not None and (len(manifest.sources) == 1 or not plan.has_named_val)
    held_out_by = (record and record.held_out_by) or ("hash" if by_hash else "name")
    if record is None:
        return Selection(held_out_by=held_out_by)
    if manifest.budget is None:
        return Selection(
            held_out_by=held_out_by, train_quota=record.train.tokens, val_quota=record.val.tokens, reads_whole=True
        )
    selection = Selection(**{name: getattr(record, name) for name in Selection.__struct_fields__})
    if record.max_documents and held_out_by == "name" and not manifest.settings:  # it cut held-out data too
        selection.val_quota = record.val.tokens
    return selection


def replay(
    installments: list[list[SourcePlan]],
    selectors: dict[str, Selector],
    encoder: CheckingEncoder,
    files: FileTable,
    scratch: Store,
    executor: Executor,
) -> Iterator[Batch]:
    """Yield the documents that the token files should hold, in their order. `files` lists the first installment's."""
    manifest = encoder.spec
    files.has_epochs &= bool(manifest.settings)
    is_read_once = all(
        each.selection == Selection(held_out_by=each.selection.held_out_by) for each in selectors.values()
    )
    seen = scratch.local_scratch()
    with executor.progress(
        "Encoding the corpus again", sum(each.bytes for each in manifest.sources.values())
    ) as progress:
        for number, plans in enumerate(installments):
            if number:
                files.add(plans)
            if manifest.deduplicate or manifest.settings:
                plans = without_unwanted(plans, encoder, scratch, executor, seen, is_appended=number > 0)
            own = scratch / f"installment-{number}"
            corpus = EncodedCorpus(plans, encoder, executor, own / "parts", progress, needs_parts=not is_read_once)
            with contextlib.closing(corpus.select_all(selectors, files.number)) as chosen:
                batches = chosen if files.has_epochs else (batch.without("epoch") for batch in chosen)
                yield from arrange(batches, manifest, own, executor)
    load_index.cache_clear()


def checking_encoder(stored: TokenFolder, tokenizer: Backend) -> CheckingEncoder:
    """Return an encoder that does as the token files' own did."""
    manifest = stored.manifest
    spec = structs.replace(manifest, splits={}, inputs={})  # workers get a copy
    if manifest.packing:  # the first releases recorded these with the sources alone
        actions = {each.is_conversations: each.overlong.action for each in manifest.sources.values() if each.overlong}
        spec.packing = Packing(manifest.packing.length, 0, actions.get(False, "split"), actions.get(True, "drop"))
    chat = (
        find_chat(copied_settings(stored), manifest.loss_on, verbatim=not manifest.settings)
        if manifest.loss_on
        else None
    )
    return CheckingEncoder(tokenizer, spec, chat, joins_pieces=bool(manifest.settings))
