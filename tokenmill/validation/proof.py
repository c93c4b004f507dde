"""Check the token files, and prove that they hold exactly the corpus's documents, in order and with their origins."""

import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from ..corpus.hashing import hash_documents
from ..corpus.inputs import SourcePlan
from ..encoding.appending import installments_of
from ..encoding.origin_writer import FileTable
from ..encoding.overlaps import WORDS_FILE
from ..encoding.packing import overlong_of
from ..executors.base import Executor
from ..formats.reading import TokenFolder
from ..storage.manifests import SPLITS
from ..storage.store import Store
from ..tokenizer.backend import Backend
from .expected import (
    DIFFERS_FROM_REFERENCE,
    DOES_NOT_DECODE,
    IS_CUT,
    RE_ENCODED,
    checking_encoder,
    decodes_exactly,
    record_of,
    replay,
    selector_of,
)
from .hashes import EXPECTED, FOUND, Records, among, first_mismatch, surplus
from .meta import check_figures, check_tokenizer, holds_file, holds_its_template
from .origins import check_origins, has_same_inputs
from .report import Check, CheckFailedError, not_applicable, run_check, verify
from .token_files import Findings, check_checksums, check_rows, check_sizes, has_delimiters_throughout, scan

SAME_ARGUMENTS = "if the files are sound, pass the corpus and the reading arguments that were encoded"
QUOTED_CHARS = 80
IDS = ("high", "low")


@dataclass
class Proof:
    """`tokenizer` reads special tokens as the encoding did. `plans` is empty if there is no corpus."""

    stored: TokenFolder
    plans: list[SourcePlan]
    tokenizer: Backend
    scratch: Store
    executor: Executor
    checks: list[Check] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    learned_tokens: int | None = None  # where there is a mask
    unseen_ids: list[int] = field(default_factory=list)  # that the train split lacks

    def __post_init__(self) -> None:
        manifest = self.stored.manifest
        self._local = self.scratch.local_scratch().path
        self._found = {split: Records(self._local / f"found-{split}", FOUND) for split in SPLITS}
        self._faults: dict[str, str] = {}  # that the scan has met, by the check's name
        self._expected: dict[str, Records] = {}  # once the corpus has been read
        # Without the files that were appended, the order cannot be known.
        self._installments = (
            installments_of(self.plans, manifest, self.stored.folder) if manifest.appended_after else [self.plans]
        )
        self._files = FileTable((self._installments or [self.plans])[0])
        self._records = {
            plan.source.name: record_of(plan.source.name, len(self.plans), manifest) for plan in self.plans
        }
        self._selectors = {
            each.source.name: selector_of(each, self._records[each.source.name], manifest) for each in self.plans
        }

    def run(self) -> None:
        """Add the checks that can be made, and say why any other cannot."""
        self._check("token_file_meta", lambda: check_figures(self.stored))
        # A file's SHA-256 takes one core, so on one machine the rest goes on beside it.
        with Executor(self.executor.workers) as threads, ThreadPoolExecutor(1) as beside:
            check = functools.partial(
                check_checksums, self.stored, threads if self.executor.is_local else self.executor
            )
            checksums = beside.submit(run_check, "token_file_checksums", check)
            if not self.executor.is_local:
                checksums.result()
            self._check_contents()
        self.checks.insert(1, checksums.result())

    def _check_contents(self) -> None:
        stored = self.stored
        has_sizes = self._check("token_file_sizes", lambda: check_sizes(stored))
        has_tokenizer = self._check("token_file_tokenizer", lambda: check_tokenizer(stored, self.tokenizer))
        if not has_sizes:
            self.not_checked.append("the ids and documents in the token files, since their sizes are wrong")
            return
        found = scan(stored, self.tokenizer, self._found, self.executor)
        self.unseen_ids = np.flatnonzero(np.logical_not(found.in_train)).tolist()
        self._faults = found.faults
        self._check("token_id_range", lambda: self._id_range(found))
        if not self._check("document_index", self._index):
            self.not_checked.append("the documents in the token files, since their index is wrong")
            return
        if stored.manifest.packing:
            self._check("packed_rows", lambda: check_rows(stored))
        if stored.manifest.has_mask:
            self.learned_tokens = found.learned_tokens
            self._check("loss_mask", lambda: self._mask(found))
        if obstacle := self._obstacle_to_proof(has_tokenizer):
            self.not_checked.append(f"that the token files hold the corpus, since {obstacle}")
        else:
            self._read_corpus()
        self.checks.append(self._splits_disjoint())
        if self._expected:
            self._compare()

    def compare_engines(self) -> int:
        """Raise if the reference disagreed on a document of the corpus. Return how many it encoded."""
        self._require_none(DIFFERS_FROM_REFERENCE, "get other ids from the native engine")
        return sum(each.find(lambda records: records["findings"] & RE_ENCODED)[0] for each in self._expected.values())

    def _check(self, name: str, check: Callable[[], str]) -> bool:
        fault = self._faults.get(name)
        self.checks.append(Check(name, False, fault) if fault else run_check(name, check))
        return self.checks[-1].passed

    def _compare(self) -> None:
        if self._check("documents_in_corpus", self._same_documents):
            if self.stored.manifest.has_mask:
                self._check("masks_of_corpus", self._same_masks)
            if not self._installments:
                self.not_checked.append(
                    "the order and the origins, since the corpus is not in the files that were appended"
                )
            elif self._check("document_order", self._same_order) and self.stored.manifest.origins:
                if len(self._installments) > 1 or has_same_inputs(self.stored, self.plans, self._files):
                    expected = {split: self._expected[split] for split in self._proven_splits}
                    self._check("origins", lambda: check_origins(self.stored, expected, self._files))
                else:
                    self.not_checked.append("the origins, since the corpus is not in the files that were encoded")
        if decodes_exactly(self.tokenizer):
            self._check("documents_decode", self._documents_decode)
        else:
            self.checks.append(
                not_applicable("documents_decode", "this tokenizer changes or drops some text by design")
            )

    def _obstacle_to_proof(self, has_tokenizer: bool) -> str | None:
        manifest = self.stored.manifest
        if not self.plans or not all(plan.source.train for plan in self.plans):
            return "no corpus was given"
        if not has_tokenizer:
            return "they come from another tokenizer"
        has_copies = any((source.left_out or {}).get("also_held_out") for source in manifest.sources.values())
        if (manifest.deduplicate or has_copies) and "val" not in self._proven_splits:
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
        if manifest.decontaminate_words and not (
            manifest.decontaminate_words > 1 and holds_file(self.stored, WORDS_FILE)
        ):
            return "their record of the evaluation data is damaged"
        return None

    @property
    def _proven_splits(self) -> tuple[str, ...]:
        is_named = (
            self._selectors[plan.source.name].selection.held_out_by == "name"
            for plan in self.plans
            if not plan.has_named_val
        )
        return ("train",) if any(is_named) else SPLITS

    def _read_corpus(self) -> None:
        manifest = self.stored.manifest
        by_hash = {name for name, selector in self._selectors.items() if selector.selection.held_out_by == "hash"}
        installments = [
            [
                replace(plan, validation=replace(plan.validation, chunks=())) if plan.source.name in by_hash else plan
                for plan in plans
            ]
            for plans in self._installments or [self.plans]
        ]
        encoder = checking_encoder(self.stored, self.tokenizer)
        if manifest.decontaminate_words:
            self.scratch.write_bytes(WORDS_FILE, self.stored.folder.read_bytes(WORDS_FILE))
        self._expected = {split: Records(self._local / f"expected-{split}", EXPECTED) for split in SPLITS}
        for batch in replay(installments, self._selectors, encoder, self._files, self.scratch, self.executor):
            ids = hash_documents(batch["id"], 0) if "id" in batch.columns else np.zeros(len(batch), np.uint64)
            self._expected[batch.split].append({**batch.columns, "id_hash": ids})

    def _id_range(self, found: Findings) -> str:
        return f"the highest id is {found.highest_id:,}, in a vocabulary of {self.tokenizer.vocab_size:,}"

    def _index(self) -> str:
        detail = f"{sum(map(len, self._found.values())):,} documents cover every token"
        manifest = self.stored.manifest
        is_delimited = manifest.delimiters.count and has_delimiters_throughout(manifest)
        return f"{detail}, each with its delimiters" if is_delimited else detail

    def _mask(self, found: Findings) -> str:
        verify(found.learned_tokens, "no token is learned")
        tokens = sum(shard.num_tokens for shard in self.stored.manifest.shards)
        return f"{found.learned_tokens:,} of {tokens:,} tokens are learned ({found.learned_tokens / tokens:.1%})"

    def _splits_disjoint(self) -> Check:
        """The hashes of the val split are held in memory."""
        if not self.stored.shards("val"):
            return not_applicable("splits_disjoint", "the val split is empty")
        val = self._found["val"].read(0, -1)
        for records in self._expected.values():
            for _, block in records.blocks():
                val = val[~among(block[block["findings"] & IS_CUT > 0])(val)]
        count, first = self._found["train"].find(among(val))
        if not count:
            return Check("splits_disjoint", True, "no document is in both splits")
        manifest = self.stored.manifest
        has_pieces = manifest.loss_on == "each_assistant" or any(
            each.cut_documents for each in manifest.sources.values()
        )
        if not self._expected and has_pieces:
            return not_applicable("splits_disjoint", "without the corpus, a cut document's piece cannot be told apart")
        detail = (
            f"{count:,} train document(s) have the same ids as one in val, such as {self._name_found('train', first)}"
        )
        return Check("splits_disjoint", False, detail)

    def _same_documents(self) -> str:
        splits = self._proven_splits
        if "val" not in splits:
            self.not_checked.append("the val split's documents, since the validation data that it holds was not given")
        faults = [fault for split in splits for fault in self._faults_in(split)]
        verify(not faults, "; ".join([*faults, SAME_ARGUMENTS]))
        for plan in self.plans:
            self._compare_figures(plan, splits)
        counts = " and ".join(f"{self.stored.manifest.splits[split].num_documents:,} {split}" for split in splits)
        is_whole = not any(map(self._is_cut_short, self._selectors))
        return (
            f"the {counts} documents are exactly {'those of the corpus' if is_whole else 'those that the budget takes'}"
        )

    def _is_cut_short(self, source: str) -> bool:
        selector = self._selectors[source]
        has_rest = any(selector.so_far.tally[reason] for reason in ("unread", "past_quota", "val_surplus"))
        return has_rest or not (selector.selection.reads_whole or selector.selection.train_quota is None)

    def _faults_in(self, split: str) -> Iterator[str]:
        found, expected = self._found[split], self._expected[split]
        if first_mismatch(found, expected, IDS) is None:
            return
        missing, first, _ = surplus(expected, found)
        if missing:
            other = "val" if split == "train" else "train"
            is_misplaced = self._found[other].find(among(expected.read(first, 1)))[0] > 0
            yield (
                f"{missing:,} document(s) of the corpus are missing from {split} or have other ids there, "
                f"such as {self._name_expected(split, first)}" + f", which is in {other}" * is_misplaced
            )
        extra, first, times = surplus(found, expected)
        if extra:
            yield (
                f"{extra:,} document(s) in {split} do not belong there, such as {self._name_found(split, first)}, "
                f"which is there {times[0]:,} time(s) and should be {times[1]:,}"
            )

    def _compare_figures(self, plan: SourcePlan, splits: tuple[str, ...]) -> None:
        name = plan.source.name
        record = self._records[name]
        if record is None:
            return
        for split in splits:
            found = getattr(self._selectors[name].so_far, split)
            recorded = getattr(record, split)
            verify(
                found == recorded,
                f"{name} gives {split} {found.documents:,} documents of {found.bytes:,} bytes and {found.tokens:,} "
                f"tokens, and meta.json says {recorded.documents:,}, {recorded.bytes:,} and {recorded.tokens:,}",
            )
        left_out = self._selectors[name].so_far.tally["contaminated"]
        verify(
            left_out == (record.left_out or {}).get("contaminated", 0),
            f"meta.json miscounts the documents of {name} that overlap with evaluation data",
        )
        if record.overlong and splits == SPLITS and record.train_quota is None and record.val_quota is None:
            overlong = overlong_of(self._selectors[name].so_far.tally, record.overlong.action)
            verify(overlong == record.overlong, f"meta.json miscounts the overlong documents of {name}")
        if self.stored.manifest.budget is None and self._is_cut_short(name):
            files = sum(plan.train.file_kinds.values()) + sum(plan.validation.file_kinds.values())
            encoded = sum(record.files.values()) + record.skipped["binary_files"] + record.skipped["empty_files"]
            verify(files <= encoded, f"{name} has {files:,} files, and {encoded:,} were encoded; {SAME_ARGUMENTS}")
            self.not_checked.append(
                f"that {name} was meant to end early, since the release that wrote these files recorded no budget"
            )

    def _same_masks(self) -> str:
        for split in self._proven_splits:
            if first_mismatch(self._found[split], self._expected[split], (*IDS, "mask_hash")) is not None:
                wrong, first, _ = surplus(self._found[split], self._expected[split], with_masks=True)
                if wrong:
                    example = self._name_found(split, first)
                    raise CheckFailedError(f"{wrong:,} document(s) have a wrong mask, such as {example}")
        return f"every mask is the one that the template gives with loss_on {self.stored.manifest.loss_on}"

    def _same_order(self) -> str:
        for split in self._proven_splits:
            if (number := first_mismatch(self._found[split], self._expected[split], IDS)) is not None:
                raise CheckFailedError(
                    f"{self._name_found(split, number)} stands where {self._name_expected(split, number)} should"
                )
        seed = self.stored.manifest.shuffle_seed
        order = "the corpus's order" if seed is None else f"the order of the shuffle with seed {seed}"
        return f"the documents are {'packed from' if self.stored.manifest.packing else 'in'} {order}"

    def _documents_decode(self) -> str:
        self._require_none(DOES_NOT_DECODE, "do not decode to their text")
        return f"the ids of all {sum(map(len, self._expected.values())):,} documents spell their text"

    def _require_none(self, bit: int, fault: str) -> None:
        found = {split: each.find(lambda records: records["findings"] & bit) for split, each in self._expected.items()}
        if examples := [self._name_expected(split, first) for split, (count, first) in found.items() if count]:
            raise CheckFailedError(
                f"{sum(count for count, _ in found.values()):,} document(s) {fault}, such as {examples[0]}"
            )

    def _name_expected(self, split: str, number: int) -> str:
        (record,) = self._expected[split].read(number, 1)
        source = self._files.sources[self._files.source_numbers[record["file"]]]
        return f"the document of {source} at {self._files.names[record['file']]}" + f", line {record['line']}" * bool(
            record["line"]
        )

    def _name_found(self, split: str, number: int) -> str:
        ids = self.stored.split(split).document(number)
        delimiters = self.stored.manifest.delimiters
        body = ids[delimiters.before is not None : len(ids) - (delimiters.after is not None)][: QUOTED_CHARS + 1]
        known = [token_id for token_id in body.tolist() if 0 <= token_id < self.tokenizer.vocab_size]
        text = self.tokenizer.reference.decode(known, skip_special_tokens=False)
        return f"{split} document {number:,}, {text[:QUOTED_CHARS]!r}" + "..." * (len(text) > QUOTED_CHARS)
