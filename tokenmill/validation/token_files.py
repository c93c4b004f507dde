"""Checks of token files, in bounded memory but for one hash of each val document."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..corpus.split import count_known, hash_documents
from ..formats.bin import Shard, chunks_of
from ..formats.reading import TokenFolder
from ..kernels.ragged import Array, Ragged
from ..progress import Progress
from ..tokenizer.tokenizer import Tokenizer
from .report import Check, CheckFailedError, run_check, verify

BATCH_TOKENS = 1 << 22


@dataclass
class _Findings:
    """What one reading of every file turned up."""

    lowest_id: int = 0
    highest_id: int = 0
    index_fault: str = ""
    val_hashes: list[Array] = field(default_factory=list)
    shared_documents: int = 0


class TokenFileChecks:
    def __init__(self, folder: TokenFolder, tokenizer: Tokenizer, checksums: dict[str, str | None]) -> None:
        """`checksums` has each listed file's SHA-256 as it is now, or None if it is missing."""
        self._folder, self._tokenizer, self._checksums = folder, tokenizer, checksums
        self._meta = folder.manifest.to_dict()
        delimiters = self._meta.get("delimiters") or {}
        self.before, self.after = delimiters.get("before"), delimiters.get("after")
        self.is_readable = False

    def run(self, progress: Progress, *, keeps_text: bool) -> list[Check]:
        sizes = run_check("token_file_sizes", self._sizes)
        checks = [run_check("token_file_checksums", self._same_checksums), sizes]
        checks.append(run_check("token_file_tokenizer", self._same_tokenizer))
        if not sizes.passed:
            return checks
        found = self._scan(progress)
        self.is_readable = not found.index_fault and all(check.passed for check in checks[1:])
        may_coincide = None if keeps_text else "this tokenizer can give different texts the same ids"
        return [
            *checks,
            run_check("token_id_range", lambda: self._id_range(found)),
            run_check("document_index", lambda: self._index(found)),
            run_check("splits_disjoint", lambda: self._disjoint(found), only_a_figure=may_coincide),
        ]

    def _same_checksums(self) -> str:
        recorded = self._folder.manifest.checksums()
        verify(recorded, "meta.json lists no checksums")
        for name, digest in recorded.items():
            verify(self._checksums[name], f"{name} is missing")
            verify(self._checksums[name] == digest, f"{name} does not have the SHA-256 in meta.json; encode again")
        return f"{len(recorded)} files have the SHA-256 in meta.json"

    def _sizes(self) -> str:
        self._folder.check_layout()
        train, val = self._folder.split("train"), self._folder.split("val")
        layout = f"{self._folder.dtype.name} in {self._folder.kind.name}"
        return f"{len(train):,} train and {len(val):,} val tokens, as {layout}"

    def _same_tokenizer(self) -> str:
        remedy = "encode again, or pass the right --tokenizer_name"
        verify(
            self._meta.get("tokenizer_sha256") == self._tokenizer.sha256, f"they come from another tokenizer; {remedy}"
        )
        verify(self._meta.get("vocab_size") == self._tokenizer.vocab_size, "meta.json has the wrong vocab_size")
        roles = (None, self._meta.get("eos_id"), self._meta.get("bos_id"))
        verify(
            self.before in roles and self.after in roles, "meta.json has a delimiter that is neither eos_id nor bos_id"
        )
        return f"made by this tokenizer (SHA-256 {self._tokenizer.sha256[:12]})"

    def _id_range(self, found: _Findings) -> str:
        size = self._tokenizer.vocab_size
        outside = found.lowest_id if found.lowest_id < 0 else found.highest_id
        verify(0 <= outside < size, f"id {outside:,} is outside the vocabulary of {size:,}")
        return f"the highest id is {found.highest_id:,}, in a vocabulary of {size:,}"

    def _index(self, found: _Findings) -> str:
        verify(not found.index_fault, found.index_fault)
        count = sum(shard.num_documents for shard in self._folder.manifest.shards)
        has_delimiters = (self.before, self.after) != (None, None)
        return f"{count:,} documents cover every token" + ", each with its delimiters" * has_delimiters

    def _disjoint(self, found: _Findings) -> str:
        verify(not found.shared_documents, f"{found.shared_documents:,} train document(s) are also in val")
        return "no document is in both splits" if found.val_hashes else "the val split is empty"

    def _scan(self, progress: Progress) -> _Findings:
        found = _Findings()
        for split in ("val", "train"):
            known = np.unique(np.concatenate(found.val_hashes)) if found.val_hashes else None
            for shard in self._folder.shards(split):
                for chunk in chunks_of(shard.num_tokens):
                    ids = self._read(shard, chunk.start, chunk.stop)
                    found.lowest_id = min(found.lowest_id, int(ids.min()))
                    found.highest_id = max(found.highest_id, int(ids.max()))
                    progress.advance(ids.nbytes)
                check = run_check("", lambda: self._scan_documents(shard, split, known, found))  # noqa: B023
                found.index_fault = found.index_fault or ("" if check.passed else check.detail)
        return found

    def _scan_documents(self, shard: Shard, split: str, known: Array | None, found: _Findings) -> str:
        fault = ""
        for first, documents in self._documents(shard):
            fault = fault or self._delimiter_fault(documents, Path(shard.name), first)
            if split == "val":
                found.val_hashes.append(hash_documents(documents, 0))
            elif known is not None:
                found.shared_documents += count_known(hash_documents(documents, 0), known)
        verify(not fault, fault)
        return ""

    def _read(self, shard: Shard, start: int, stop: int) -> Array:
        """Read, not mapped, so that memory does not grow with the file."""
        return self._folder.kind.read_ids(shard, start, stop)

    def _documents(self, shard: Shard) -> Iterator[tuple[int, Ragged]]:
        """Batches of documents by the index, each with the number of its first."""
        start = 0
        for chunk in chunks_of(shard.num_documents):
            bounds = np.concatenate(([start], self._folder.kind.open_ends(shard)[chunk]))
            if bounds.min() < 0 or bounds.max() > shard.num_tokens or (np.diff(bounds) < 0).any():
                raise CheckFailedError(f"the index of {shard.name} is out of order, or points outside the file")
            cuts = bounds.searchsorted(np.arange(start + BATCH_TOKENS, bounds[-1], BATCH_TOKENS))
            for i, j in itertools.pairwise(np.unique([0, *cuts, len(bounds) - 1])):
                yield chunk.start + i, Ragged(self._read(shard, bounds[i], bounds[j]), bounds[i : j + 1] - bounds[i])
            start = int(bounds[-1])
        verify(
            start == shard.num_tokens,
            f"the index of {shard.name} ends at {start:,} of {shard.num_tokens:,} tokens",
        )

    def _delimiter_fault(self, documents: Ragged, path: Path, first: int) -> str:
        ends = [(self.before, documents.offsets[:-1]), (self.after, documents.offsets[1:] - 1)]
        wanted = [(token_id, places) for token_id, places in ends if token_id is not None]
        wrong = documents.lengths < len(wanted)
        for token_id, places in wanted if not wrong.any() else ():
            wrong |= documents.values[places] != token_id
        if wrong.any():
            return f"document {first + int(wrong.argmax()):,} of {path.name} lacks its delimiter"
        # Only a special token of a byte-level vocabulary can be sure never to come out of plain text.
        if self._tokenizer.is_byte_level and not self._meta.get("parse_special_tokens"):
            ids = [token_id for token_id, _ in wanted]
            for token_id in set(ids) & {self._tokenizer.vocab[token] for token in self._tokenizer.special_tokens}:
                if np.count_nonzero(documents.values == token_id) != ids.count(token_id) * len(documents):
                    return f"{path.name} has a delimiter inside a document, so its index misses a boundary"
        return ""
