"""Read every byte of the token files, on all workers: their checksums, their ids and their index."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..corpus.hashing import wide_hashes
from ..executors.base import Advance, Executor
from ..formats.bin import BinFormat, DamagedFileError, Shard, chunks_of
from ..formats.documents import read_documents
from ..formats.reading import TokenFolder
from ..kernels.decode import mark_ids
from ..kernels.ragged import Array, Ragged, offsets_of
from ..storage.manifests import SPLITS, Delimiters, TokenManifest
from ..tokenizer.backend import Backend
from .hashes import Records
from .report import verify

RANGE_TOKENS = 1 << 24
RANGE_DOCUMENTS = 1 << 18


class DocumentRange(NamedTuple):
    split: str
    shard: Shard
    documents: range  # within the shard


@dataclass
class Findings:
    """This holds what reading some documents turned up. A fault is the first of its kind."""

    highest_id: int = 0
    id_fault: str = ""
    index_fault: str = ""
    mask_fault: str = ""
    learned_tokens: int = 0
    in_train: Array | bool = False  # whether the train split has each id
    hashes: list[dict[str, Array]] = field(default_factory=list)  # the columns of `FOUND`


@dataclass(frozen=True)
class _Rules:
    kind: BinFormat
    vocab_size: int
    delimiters: Delimiters
    never_in_text: frozenset[int]  # of the delimiters
    must_learn: bool  # every document has a token to learn


def check_checksums(stored: TokenFolder, executor: Executor) -> str:
    recorded = stored.manifest.checksums()
    for name in recorded:
        verify(stored.folder.is_file(name), f"{name} is missing")
    with executor.progress("Checksums", sum(map(stored.folder.size, recorded))) as progress:
        found = dict(executor.map(stored.folder.sha256, recorded, progress))
    for name, digest in recorded.items():
        verify(found[name] == digest, f"{name} does not have the SHA-256 in meta.json; encode again")
    return f"{len(recorded):,} files have the SHA-256 in meta.json"


def check_sizes(stored: TokenFolder) -> str:
    stored.check_layout()
    train, val = (stored.manifest.splits[split].num_tokens for split in SPLITS)
    return f"{train:,} train and {val:,} val tokens, as {stored.dtype.name} in {stored.kind.name}"


def scan(stored: TokenFolder, tokenizer: Backend, hashes: dict[str, Records], executor: Executor) -> Findings:
    """Read the token files. Each document's hash goes into its split's `hashes`."""
    manifest = stored.manifest
    is_delimited = has_delimiters_throughout(manifest)
    rules = _Rules(
        kind=stored.kind,
        vocab_size=tokenizer.vocab_size,
        delimiters=manifest.delimiters if is_delimited else Delimiters(),
        never_in_text=_never_in_text(manifest, tokenizer) if is_delimited else frozenset(),
        must_learn=not any(source.overlong and source.overlong.split for source in manifest.sources.values()),
    )
    total = Findings()
    size = sum(shard.num_tokens for shard in manifest.shards) * stored.dtype.itemsize
    with executor.progress("Reading token files", size) as progress:
        for part, found in executor.map(functools.partial(_scan_range, rules), _ranges(stored), progress):
            total.highest_id = max(total.highest_id, found.highest_id)
            total.id_fault = total.id_fault or found.id_fault
            total.index_fault = total.index_fault or found.index_fault
            total.mask_fault = total.mask_fault or found.mask_fault
            total.learned_tokens += found.learned_tokens
            total.in_train |= found.in_train
            for columns in found.hashes:
                hashes[part.split].append(columns)
    return total


def has_delimiters_throughout(manifest: TokenManifest) -> bool:
    """Conversations have none, and neither has a document that was cut to fit a row."""
    return not any(source.is_conversations or source.cut_documents for source in manifest.sources.values())


def _never_in_text(manifest: TokenManifest, tokenizer: Backend) -> frozenset[int]:
    """Return the delimiters that are special tokens. Plain text gives none of those but the unknown one."""
    if manifest.parse_special_tokens:
        return frozenset()
    model = tokenizer.config["model"]
    unknown = {model.get("unk_id"), tokenizer.vocab.get(model.get("unk_token"))}
    special = {tokenizer.vocab[token] for token in tokenizer.special_tokens} - unknown
    return frozenset(special & {manifest.delimiters.before, manifest.delimiters.after})


def _ranges(stored: TokenFolder) -> Iterator[DocumentRange]:
    for split in SPLITS:
        for shard in stored.shards(split):
            step = RANGE_TOKENS * shard.num_documents // max(shard.num_tokens, 1)
            step = min(max(step, 1), RANGE_DOCUMENTS)
            for start in range(0, shard.num_documents, step):
                yield DocumentRange(split, shard, range(start, min(start + step, shard.num_documents)))


def _scan_range(rules: _Rules, part: DocumentRange, advance: Advance) -> Findings:
    found = Findings()
    first = part.documents.start
    try:
        if not first:
            rules.kind.check_second_index(part.shard)
        token = int(rules.kind.open_ends(part.shard)[first - 1 : first][0]) if first else 0
        for documents in read_documents(rules.kind, part.shard, part.documents):
            found.highest_id = max(found.highest_id, int(documents.values.max(initial=0)))
            if not found.id_fault and (found.highest_id >= rules.vocab_size or documents.values.min(initial=0) < 0):
                found.id_fault = _describe_stray_id(documents, rules.vocab_size, part.shard, first)
            if part.split == "train" and not found.id_fault:
                is_used = np.zeros(rules.vocab_size, np.bool_)
                mark_ids(documents.values, is_used)
                found.in_train |= is_used
            found.index_fault = found.index_fault or _delimiter_fault(documents, rules, part.shard, first)
            high, low = wide_hashes(documents)
            found.hashes.append({"high": high, "low": low, "mask_hash": np.zeros(len(high), np.uint64)})
            if part.shard.has_mask:
                masks = Ragged(
                    rules.kind.read_mask(part.shard, token, token + len(documents.values)), documents.offsets
                )
                found.mask_fault = found.mask_fault or _mask_fault(masks, rules, part.shard, first)
                found.learned_tokens += int(np.count_nonzero(masks.values))
                found.hashes[-1]["mask_hash"] = wide_hashes(masks)[0]
            first += len(documents)
            token += len(documents.values)
            advance(documents.values.nbytes)
    except DamagedFileError as error:
        found.index_fault = str(error)
    return found


def _describe_stray_id(documents: Ragged, vocab_size: int, shard: Shard, first: int) -> str:
    place = int(((documents.values >= vocab_size) | (documents.values < 0)).argmax())
    where = _document_at(place, documents, shard, first)
    return f"{where} has the id {documents.values[place]:,}, outside the vocabulary of {vocab_size:,}"


def _delimiter_fault(documents: Ragged, rules: _Rules, shard: Shard, first: int) -> str:
    is_wrong = documents.lengths < rules.delimiters.count
    ends = [(rules.delimiters.before, documents.offsets[:-1]), (rules.delimiters.after, documents.offsets[1:] - 1)]
    wanted = [(token_id, places) for token_id, places in ends if token_id is not None]
    if not is_wrong.any():
        for token_id, places in wanted:
            is_wrong |= documents.values[places] != token_id
    if is_wrong.any():
        return f"document {first + int(is_wrong.argmax()):,} of {shard.name} lacks its delimiter"
    for token_id in rules.never_in_text:
        is_stray = documents.values == token_id
        for _, places in wanted:
            is_stray[places] = False
        if is_stray.any():
            where = _document_at(int(is_stray.argmax()), documents, shard, first)
            return f"{where} has a delimiter inside it, so the index misses a boundary"
    return ""


def _mask_fault(masks: Ragged, rules: _Rules, shard: Shard, first: int) -> str:
    if masks.values.max(initial=0) > 1:
        return f"{_document_at(int((masks.values > 1).argmax()), masks, shard, first)} has a mask that is not 0 or 1"
    is_idle = (np.diff(offsets_of(masks.values)[masks.offsets]) == 0) & (masks.lengths > 0)
    if rules.must_learn and is_idle.any():
        return f"document {first + int(is_idle.argmax()):,} of {shard.name} has no token to learn"
    return ""


def _document_at(place: int, documents: Ragged, shard: Shard, first: int) -> str:
    return f"document {first + int(documents.offsets.searchsorted(place, 'right')) - 1:,} of {shard.name}"


# Check that packed rows hold whole documents, fit their length and leave none out.


def check_rows(stored: TokenFolder) -> str:
    packing = stored.manifest.packing
    assert packing
    shards = stored.all_shards
    for shard in shards:
        _check_shard(stored.kind, shard, packing.length)
    rows = sum(shard.num_rows or 0 for shard in shards)
    verify(rows, "there are no rows")
    waste = 1 - sum(shard.num_tokens for shard in shards) / (rows * packing.length)
    return f"{rows:,} rows of whole documents have at most {packing.length:,} tokens each, and waste {waste:.2%}"


def _check_shard(kind: BinFormat, shard: Shard, length: int) -> None:
    document_ends = kind.open_ends(shard)
    stored_ends = kind.open_row_ends(shard)
    start = 0
    for chunk in chunks_of(shard.num_rows or 0):
        ends = np.asarray(stored_ends[chunk])
        lengths = np.diff(ends, prepend=start)
        around = slice(int(document_ends.searchsorted(start)), int(document_ends.searchsorted(int(ends[-1]))) + 1)
        faults = {
            "ends before it starts": lengths < 0,
            f"has more than {length:,} tokens": lengths > length,
            "ends inside a document": ~np.isin(ends, document_ends[around]),
        }
        for fault, is_faulty in faults.items():
            verify(not is_faulty.any(), f"row {chunk.start + int(is_faulty.argmax()):,} of {shard.name} {fault}")
        start = int(ends[-1])
    verify(start == shard.num_tokens, f"the rows of {shard.name} end at {start:,} of {shard.num_tokens:,} tokens")
