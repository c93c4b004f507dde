"""Read every byte of the token files, on all workers: their checksums, their ids and their index."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..corpus.hashing import wide_hashes
from ..executors.base import Advance, Executor
from ..formats.reading import TokenFolder
from ..formats.shard import DamagedFileError, Shard, chunks_of
from ..kernels.decode import mark_ids
from ..kernels.ragged import Array, Ragged, offsets_of
from ..storage.manifests import SPLITS, Delimiters, TokenManifest
from ..tokenizer.backend import Backend
from .hashes import Records, hash_masks
from .report import verify

RANGE_TOKENS = 1 << 24
RANGE_DOCUMENTS = 1 << 18
DocumentRange = tuple[str, Shard, range]  # a split, one of its shards, and documents of that


@dataclass
class Findings:
    """This holds what reading some documents turned up."""

    highest_id: int = 0
    faults: dict[str, str] = field(default_factory=dict)  # the first that each check has met, by the check's name
    learned_tokens: int = 0
    in_train: Array | bool = False  # whether the train split has each id
    hashes: list[dict[str, Array]] = field(default_factory=list)  # the columns of `FOUND`


@dataclass(frozen=True)
class _Rules:
    """The workers hold every document to these."""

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
    return f"{train:,} train and {val:,} val tokens, as {stored.manifest.dtype} in {stored.manifest.format}"


def scan(stored: TokenFolder, tokenizer: Backend, hashes: dict[str, Records], executor: Executor) -> Findings:
    """Read the token files. Each document's hash goes into its split's `hashes`."""
    manifest = stored.manifest
    is_delimited = has_delimiters_throughout(manifest)
    rules = _Rules(
        vocab_size=tokenizer.vocab_size,
        delimiters=manifest.delimiters if is_delimited else Delimiters(),
        never_in_text=_never_in_text(manifest, tokenizer) if is_delimited else frozenset(),
        must_learn=not any(source.overlong and source.overlong.split for source in manifest.sources.values()),
    )
    total = Findings()
    size = sum(shard.num_tokens * shard.dtype.itemsize for shard in stored.shards())
    with executor.progress("Reading token files", size) as progress:
        for (split, *_), found in executor.map(functools.partial(_scan_range, rules), _ranges(stored), progress):
            total.highest_id = max(total.highest_id, found.highest_id)
            total.faults = found.faults | total.faults
            total.learned_tokens += found.learned_tokens
            total.in_train |= found.in_train
            for columns in found.hashes:
                hashes[split].append(columns)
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
                yield split, shard, range(start, min(start + step, shard.num_documents))


def _scan_range(rules: _Rules, part: DocumentRange, advance: Advance) -> Findings:
    split, shard, numbers = part
    found = Findings()
    first = numbers.start
    is_used = np.zeros(rules.vocab_size, np.bool_)
    try:
        if not first:
            shard.check_second_index()
        for documents, masks in shard.documents(numbers):
            highest = int(_unsigned(documents.values).max(initial=0))
            found.highest_id = max(found.highest_id, highest)
            faults = {
                "token_id_range": "" if highest < rules.vocab_size else _id_fault(documents, rules, shard, first),
                "document_index": _delimiter_fault(documents, rules, shard, first),
                "loss_mask": "" if masks is None else _mask_fault(masks, rules, shard, first),
            }
            found.faults = {check: fault for check, fault in faults.items() if fault} | found.faults
            if split == "train" and not faults["token_id_range"]:
                mark_ids(documents.values, is_used)
            high, low = wide_hashes(documents)
            found.hashes.append({"high": high, "low": low, "mask_hash": hash_masks(masks, len(documents))})
            found.learned_tokens += 0 if masks is None else int(np.count_nonzero(masks.values))
            first += len(documents)
            advance(documents.values.nbytes)
    except DamagedFileError as error:
        found.faults["document_index"] = str(error)
    found.in_train = is_used
    return found


def _unsigned(ids: Array) -> Array:
    """Return a view in which a negative id is too large."""
    return ids.view(f"u{ids.itemsize}")


def _id_fault(documents: Ragged, rules: _Rules, shard: Shard, first: int) -> str:
    place = int((_unsigned(documents.values) >= rules.vocab_size).argmax())
    where = _document_at(place, documents, shard, first)
    return f"{where} has the id {documents.values[place]:,}, outside the vocabulary of {rules.vocab_size:,}"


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


def check_rows(stored: TokenFolder) -> str:
    """Check that packed rows hold whole documents, fit their length and leave none out."""
    packing = stored.manifest.packing
    assert packing
    shards = stored.shards()
    for shard in shards:
        _check_shard(shard, packing.length)
    rows = sum(shard.num_rows or 0 for shard in shards)
    verify(rows, "there are no rows")
    waste = 1 - sum(shard.num_tokens for shard in shards) / (rows * packing.length)
    return f"{rows:,} rows of whole documents have at most {packing.length:,} tokens each, and waste {waste:.2%}"


def _check_shard(shard: Shard, length: int) -> None:
    *_, document_ends, stored_ends = shard.open()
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
