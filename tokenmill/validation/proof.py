"""The checks of the token files, and the proof that they hold exactly the corpus's documents."""

import math
from dataclasses import dataclass, field, replace

import msgspec

from ..corpus.inputs import Input, SourcePlan
from ..corpus.spec import Files, Source
from ..encoding.duplicates import deduplicate
from ..encoding.overlong import overlong_of
from ..executors.base import Executor
from ..formats.reading import TokenFolder
from ..storage.manifests import SPLITS, EncodedSource, TokenManifest
from ..storage.store import Store
from ..tokenizer.tokenizer import Tokenizer
from .checks import Check, CheckFailedError, not_applicable, run_check, verify
from .expected import (
    DIFFERS_FROM_REFERENCE,
    DOES_NOT_DECODE,
    RE_ENCODED,
    CheckingEncoder,
    CorpusReader,
    Expected,
    decodes_exactly,
)
from .hashes import Difference, Differences, HashBuckets, Hashes, Side
from .meta import check_figures, check_tokenizer
from .naming import name_in_corpus, name_in_files
from .recorded import holds_its_template, recorded_encoding
from .rows import check_rows
from .token_files import Findings, check_checksums, check_sizes, has_delimiters_throughout, scan

SAME_ARGUMENTS = "if the files are sound, pass the corpus and the reading arguments that were encoded"


def record_of(source: Source, sources: int, manifest: TokenManifest) -> EncodedSource | None:
    """A source's entry in meta.json. Where there is one of each, their names do not matter."""
    if sources == len(manifest.sources) == 1:
        return next(iter(manifest.sources.values()))
    return manifest.sources.get(source.name)


def as_encoded(sources: tuple[Source, ...], manifest: TokenManifest) -> tuple[Source, ...]:
    """The sources, each cut to the `max_documents` that it was encoded with, unless it has its own."""
    limited = []
    for source in sources:
        record = record_of(source, len(sources), manifest)
        limit = source.reading.max_documents or (record and record.max_documents)
        reading = msgspec.structs.replace(source.reading, max_documents=limit)
        if not manifest.settings:  # that release read all plain text by line, and took every file for training data
            reading = reading if reading.names_layout else msgspec.structs.replace(reading, sample_by="line")
            if isinstance(source.train, Files):
                source = msgspec.structs.replace(
                    source, train=msgspec.structs.replace(source.train, ignore_splits=True)
                )
        limited.append(msgspec.structs.replace(source, reading=reading))
    return tuple(limited)


@dataclass
class Proof:
    """`tokenizer` reads special tokens as the encoding did. `plans` is empty if there is no corpus."""

    stored: TokenFolder
    plans: list[SourcePlan]
    tokenizer: Tokenizer
    scratch: Store
    executor: Executor
    checks: list[Check] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    expected: Expected | None = None  # once the corpus has been read
    learned_tokens: int | None = None  # where there is a mask

    def run(self) -> None:
        stored = self.stored
        figures = run_check("token_file_meta", lambda: check_figures(stored))
        checksums = run_check("token_file_checksums", lambda: check_checksums(stored, self.executor))
        sizes = run_check("token_file_sizes", lambda: check_sizes(stored))
        same_tokenizer = run_check("token_file_tokenizer", lambda: check_tokenizer(stored.manifest, self.tokenizer))
        self.checks += [figures, checksums, sizes, same_tokenizer]
        if not sizes.passed:
            self.not_checked.append("the ids and documents in the token files, since their sizes are wrong")
            return
        documents = sum(shard.num_documents for shard in stored.manifest.shards)
        of_ids, with_masks = (HashBuckets(self.scratch / name, 2 * documents) for name in ("hashes", "masked-hashes"))
        buckets = Hashes(of_ids, with_masks if stored.manifest.has_mask else None)
        found = scan(stored, self.tokenizer, buckets, self.executor)
        self.checks.append(run_check("token_id_range", lambda: self._id_range(found)))
        self.checks.append(run_check("document_index", lambda: self._index(found, documents)))
        if found.index_fault:
            self.not_checked.append("the documents in the token files, since their index is wrong")
            return
        if stored.manifest.packing:
            self.checks.append(run_check("packed_rows", lambda: check_rows(stored)))
        if stored.manifest.has_mask:
            self.learned_tokens = found.learned_tokens
            self.checks.append(run_check("loss_mask", lambda: self._mask(found)))
        if obstacle := self._obstacle_to_proof(same_tokenizer):
            self.not_checked.append(f"that the token files hold the corpus, since {obstacle}")
        else:
            self.expected = self._read_corpus(buckets)
        differences = of_ids.compare(self.executor)
        self.checks.append(self._splits_disjoint(differences.in_both_splits))
        if expected := self.expected:
            self.checks.append(run_check("documents_in_corpus", lambda: self._same_documents(expected, differences)))
            if buckets.with_masks and self.checks[-1].passed:
                self.checks.append(run_check("masks_of_corpus", lambda: self._same_masks(with_masks)))
            self.checks.append(self._documents_decode(expected))

    def compare_engines(self) -> int:
        """Raise if the reference disagreed on a document of the corpus. Returns how many it encoded."""
        if self.expected is None:
            return 0
        self._require_none(self.expected, DIFFERS_FROM_REFERENCE, "get other ids from the native engine")
        return self.expected.findings.get(RE_ENCODED, 0)

    def _obstacle_to_proof(self, same_tokenizer: Check) -> str | None:
        manifest = self.stored.manifest
        if not self.plans or not all(plan.source.train for plan in self.plans):
            return "no corpus was given"
        if not same_tokenizer.passed:
            return "they come from another tokenizer"
        if manifest.deduplicate and any(map(self._lacks_named_val, self.plans)):
            return "they were deduplicated against validation data that was not given"
        if not all(0 < source.epochs < math.inf for source in manifest.sources.values()):
            return "meta.json has impossible epochs"
        if not (0 <= (manifest.val_fraction or 0) < 1 and 0 <= manifest.split_seed < 2**64):
            return "meta.json has an impossible split"
        if manifest.packing and manifest.packing.length < 1:
            return "meta.json has an impossible packing"
        if not manifest.loss_on and any(plan.source.reading.is_conversations for plan in self.plans):
            return "they were not made from conversations"
        if manifest.loss_on and not holds_its_template(self.stored):
            return "their copy of the chat template is damaged"
        return None

    def _read_corpus(self, buckets: Hashes) -> Expected:
        manifest = self.stored.manifest
        plans = [replace(plan, validation=Input()) if self._is_split_by_hash(plan) else plan for plan in self.plans]
        if manifest.deduplicate:
            plans = deduplicate(plans, self.scratch, self.executor)
        encoder = CheckingEncoder(self.tokenizer, recorded_encoding(self.stored))
        reader = CorpusReader(manifest, encoder, buckets, self.scratch, self.executor)
        size = sum(source.bytes for source in manifest.sources.values())
        with self.executor.progress("Encoding the corpus again", size) as progress:
            for plan in plans:
                reader.read(plan, self._record_of(plan), by_hash=self._is_split_by_hash(plan), progress=progress)
        return reader.expected

    def _record_of(self, plan: SourcePlan) -> EncodedSource | None:
        return record_of(plan.source, len(self.plans), self.stored.manifest)

    def _is_split_by_hash(self, plan: SourcePlan) -> bool:
        manifest = self.stored.manifest
        record = self._record_of(plan)
        if record and record.held_out_by:
            return record.held_out_by == "hash"
        return manifest.val_fraction is not None and (len(manifest.sources) == 1 or not plan.has_named_val)

    def _lacks_named_val(self, plan: SourcePlan) -> bool:
        return not self._is_split_by_hash(plan) and not plan.has_named_val

    def _id_range(self, found: Findings) -> str:
        verify(not found.id_fault, found.id_fault)
        return f"the highest id is {found.highest_id:,}, in a vocabulary of {self.tokenizer.vocab_size:,}"

    def _index(self, found: Findings, documents: int) -> str:
        verify(not found.index_fault, found.index_fault)
        detail = f"{documents:,} documents cover every token"
        manifest = self.stored.manifest
        is_delimited = manifest.delimiters.count and has_delimiters_throughout(manifest)
        return f"{detail}, each with its delimiters" if is_delimited else detail

    def _mask(self, found: Findings) -> str:
        verify(not found.mask_fault, found.mask_fault)
        verify(found.learned_tokens, "no token is learned")
        tokens = sum(shard.num_tokens for shard in self.stored.manifest.shards)
        return f"{found.learned_tokens:,} of {tokens:,} tokens are learned ({found.learned_tokens / tokens:.1%})"

    def _same_masks(self, buckets: HashBuckets) -> str:
        """The documents are known to be right."""
        extra = buckets.compare(self.executor).extra
        for split in self._proven_splits:
            if first := extra[split].first:
                example = name_in_files(split, first.number, self.stored, self.tokenizer)
                raise CheckFailedError(f"{extra[split].documents:,} document(s) have a wrong mask, such as {example}")
        return f"every mask is the one that the template gives with loss_on {self.stored.manifest.loss_on}"

    @property
    def _proven_splits(self) -> tuple[str, ...]:
        return ("train",) if any(map(self._lacks_named_val, self.plans)) else SPLITS

    def _splits_disjoint(self, shared: Difference) -> Check:
        if not self.stored.shards("val"):
            return not_applicable("splits_disjoint", "the val split is empty")
        if shared.first is None:
            return Check("splits_disjoint", True, "no document is in both splits")
        if not self.expected and any(source.cut_documents for source in self.stored.manifest.sources.values()):
            return not_applicable("splits_disjoint", "without the corpus, a cut document's piece cannot be told apart")
        example = name_in_files("train", shared.first.number, self.stored, self.tokenizer)
        detail = f"{shared.documents:,} train document(s) have the same ids as one in val, such as {example}"
        return Check("splits_disjoint", False, detail)

    def _same_documents(self, expected: Expected, differences: Differences) -> str:
        splits = self._proven_splits
        if "val" not in splits:
            self.not_checked.append("the val split's documents, since the validation data that it holds was not given")
        faults = [fault for split in splits for fault in self._describe(split, expected, differences)]
        verify(not faults, "; ".join([*faults, SAME_ARGUMENTS]))
        for plan in self.plans:
            self._compare_figures(plan, expected, splits)
        counts = " and ".join(f"{self.stored.manifest.splits[split].num_documents:,} {split}" for split in splits)
        is_whole = not expected.cut_short
        return (
            f"the {counts} documents are exactly {'those of the corpus' if is_whole else 'those that the budget takes'}"
        )

    def _describe(self, split: str, expected: Expected, differences: Differences) -> list[str]:
        faults = []
        missing = differences.missing[split]
        extra = differences.extra[split]
        if missing.first:
            example = name_in_corpus(missing.first.number, expected, self.executor)
            other = "val" if split == "train" else "train"
            is_misplaced = missing.first.times[Side[f"FILES_{other.upper()}"]] > 0
            faults.append(
                f"{missing.documents:,} document(s) of the corpus are missing from {split} or have other ids there, "
                f"such as {example}" + f", which is in {other}" * is_misplaced
            )
        if extra.first:
            example = name_in_files(split, extra.first.number, self.stored, self.tokenizer)
            stored, wanted = (extra.first.times[Side[f"{side}_{split.upper()}"]] for side in ("FILES", "CORPUS"))
            faults.append(
                f"{extra.documents:,} document(s) in {split} do not belong there, such as {example}, "
                f"which is there {stored:,} time(s) and should be {wanted:,}"
            )
        return faults

    def _compare_figures(self, plan: SourcePlan, expected: Expected, splits: tuple[str, ...]) -> None:
        name = plan.source.name
        record = self._record_of(plan)
        if record is None:
            return
        for split in splits:
            found = getattr(expected.selected[name], split)
            recorded = getattr(record, split)
            verify(
                found == recorded,
                f"{name} gives {split} {found.documents:,} documents of {found.bytes:,} bytes and {found.tokens:,} "
                f"tokens, and meta.json says {recorded.documents:,}, {recorded.bytes:,} and {recorded.tokens:,}",
            )
        if record.overlong and splits == SPLITS and record.train_quota is None and record.val_quota is None:
            overlong = overlong_of(expected.selected[name].tally, record.overlong.action)
            verify(overlong == record.overlong, f"meta.json miscounts the overlong documents of {name}")
        if self.stored.manifest.budget is None and name in expected.cut_short:
            files = sum(plan.train.file_kinds.values()) + sum(plan.validation.file_kinds.values())
            encoded = sum(record.files.values()) + record.skipped["binary_files"] + record.skipped["empty_files"]
            verify(files <= encoded, f"{name} has {files:,} files, and {encoded:,} were encoded; {SAME_ARGUMENTS}")
            self.not_checked.append(
                f"that {name} was meant to end early, since the release that wrote these files recorded no budget"
            )

    def _documents_decode(self, expected: Expected) -> Check:
        if not decodes_exactly(self.tokenizer):
            return not_applicable("documents_decode", "this tokenizer changes or drops some text by design")

        def check() -> str:
            self._require_none(expected, DOES_NOT_DECODE, "do not decode to their text")
            return f"the ids of all {expected.documents:,} documents spell their text"

        return run_check("documents_decode", check)

    def _require_none(self, expected: Expected, bit: int, fault: str) -> None:
        if bit in expected.findings:
            example = name_in_corpus(expected.first_with[bit], expected, self.executor)
            raise CheckFailedError(f"{expected.findings[bit]:,} document(s) {fault}, such as {example}")
