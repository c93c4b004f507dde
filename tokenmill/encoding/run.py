"""`encode_corpus`, from the arguments to the published token files."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..arguments.data import names_held_out
from ..arguments.scripts import EncodeArguments, output_folder, tokens_folder
from ..corpus.plan import SourcePlan, plan_corpus, require_inputs_unchanged
from ..errors import TokenmillError
from ..executors.base import Executor
from ..executors.launching import run_job
from ..formats import FORMATS
from ..formats.reading import SPLITS
from ..formats.writing import listed
from ..progress import Progress
from ..storage.files import fingerprint
from ..storage.output import Manifest, Output, claim
from ..storage.stages import ENCODING
from ..storage.work import open_work
from ..tokenizer.names import CONFIG_FILE, TOKENIZER_FILE
from ..tokenizer.tokenizer import Tokenizer
from .budgets import DEFAULT_VAL_FRACTION, Supply, meet_budgets
from .delimiters import choose_delimiters
from .ledger import Ledger, count_shared_documents
from .parts import EncodeUnit, Part, PartStore, PartTally
from .shards import WriteShard, plan_shards
from .shuffle import shuffle
from .stretches import Stretch

logger = logging.getLogger(__name__)
MANY_WORKERS = 8  # more than one file's writer keeps up with


@dataclass(frozen=True)
class EncodeResult:
    tokens_dir: Path
    train_tokens: int
    train_documents: int
    val_tokens: int
    val_documents: int
    num_bytes: int
    dtype: str
    up_to_date: bool  # the folder already held these files, so nothing was done


def encode_corpus(arguments: EncodeArguments) -> EncodeResult:
    """Encode a corpus into token files. Bad input raises `TokenmillError`."""
    return run_job(arguments, EncodeResult, lambda executor: _encode_corpus(arguments, executor))


def _encode_corpus(arguments: EncodeArguments, executor: Executor) -> EncodeResult:
    job = _Job(arguments, executor)
    with claim(job.folder, ENCODING) as output:
        plans = plan_corpus(arguments)
        key = job.fingerprint(plans)
        meta = earlier = output.current(key, overwrite=arguments.overwrite_output_dir, may_be_edited=False)
        if meta is None:
            output.refuse_to_replace(job.first_names(), overwrite=arguments.overwrite_output_dir)
            meta = {"format_version": ENCODING.format_version, "fingerprint": key, **job.run(plans, output)}
            output.refuse_to_replace(ENCODING.checksums(meta), overwrite=arguments.overwrite_output_dir)
            require_inputs_unchanged(plans)
            output.publish(meta)
    train, val = (meta["splits"][split] for split in SPLITS)
    return EncodeResult(
        tokens_dir=job.folder,
        train_tokens=train["num_tokens"],
        train_documents=train["num_documents"],
        val_tokens=val["num_tokens"],
        val_documents=val["num_documents"],
        num_bytes=sum(source["bytes"] for source in meta["sources"].values()),
        dtype=meta["dtype"],
        up_to_date=earlier is not None,
    )


class _Job:
    """Creating one checks the arguments against the tokenizer and the format, before any text is read."""

    def __init__(self, arguments: EncodeArguments, executor: Executor) -> None:
        self.arguments, self.executor, self.folder = arguments, executor, tokens_folder(arguments)
        self.tokenizer = Tokenizer.from_pretrained(
            arguments.tokenizer_name or output_folder(arguments),
            parse_special_tokens=arguments.parse_special_tokens,
            cache_dir=arguments.cache_dir,
            engine=arguments.engine,
            flag="--tokenizer_name",
        )
        self.kind = FORMATS[arguments.output_format]
        self.dtype = self.kind.choose_dtype(arguments.dtype, self.tokenizer.vocab_size)
        self.delimiters = choose_delimiters(arguments, self.tokenizer, self.kind)
        if self.kind.max_shard_tokens and (arguments.shard_tokens or 0) > self.kind.max_shard_tokens:
            raise TokenmillError(f"--shard_tokens must be at most {self.kind.max_shard_tokens:,} for {self.kind.name}.")
        beside = self.tokenizer.folder
        if beside and beside.resolve() == self.folder.resolve() and not (beside / ENCODING.manifest).exists():
            raise TokenmillError(
                f"--tokens_dir {self.folder} is the tokenizer's own folder. Give the token files another."
            )
        # What a trainer can pass to AutoTokenizer. A lone JSON file will not do, but our copy's folder will.
        self.loadable_name = self.tokenizer.name if beside else str(self.folder.absolute())
        self.tokenizer.log_engine()

    def first_names(self) -> list[str]:
        """The files that are known before the run."""
        number = 0 if self.arguments.shard_tokens else None
        return [TOKENIZER_FILE, CONFIG_FILE, *(self.kind.shard_name(split, number) for split in SPLITS)]

    def _parts_key(self, plans: list[SourcePlan]) -> list[Any]:
        inputs = [[plan.train.identity, plan.validation.identity, plan.reading] for plan in plans]
        return [inputs, self.tokenizer.sha256, self.arguments.parse_special_tokens, self.arguments.split_seed]

    def fingerprint(self, plans: list[SourcePlan]) -> str:
        given = self.arguments
        has_budget, has_both = given.max_train_tokens or given.val_tokens, given.max_train_tokens and given.val_tokens
        shaping = [
            given.val_fraction if given.val_fraction is not None or has_both else DEFAULT_VAL_FRACTION,
            [given.max_train_tokens, given.val_tokens, given.allow_short_corpus] if has_budget else None,
            [plan.source.weight for plan in plans] if has_budget else None,
            given.seed if given.shuffle else None,
            given.shard_tokens,
        ]
        layout = [self.kind.name, self.dtype.name, asdict(self.delimiters)]
        named = self.loadable_name if self.kind.name == "datatrove" else None
        return fingerprint([ENCODING.format_version, self._parts_key(plans), shaping, layout, named])

    def run(self, plans: list[SourcePlan], output: Output) -> Manifest:
        given, tokenizer = self.arguments, self.tokenizer
        _warn_about_mixture(plans, given)
        units = [unit for plan in plans for unit in (*plan.train.units, *plan.validation.units)]
        self.executor.begin(output.scratch, size := sum(unit.size for unit in units))
        is_one_file = not (given.shard_tokens or self.kind.max_shard_tokens)
        if is_one_file and self.executor.workers >= MANY_WORKERS and size >= MANY_WORKERS << 30:
            logger.info("One file has one writer, which may hold back this many workers. Pass --shard_tokens.")
        tokenizer_files = self._copy_tokenizer(output.staging)
        (work,) = open_work(output.work, [[self._parts_key(plans), [unit.size for unit in units]]])
        task = EncodeUnit(tokenizer, given.split_seed, tokenizer.dtype.str, work)
        writer = WriteShard(
            output.staging,
            output.scratch,
            self.kind.name,
            self.dtype.str,
            self.delimiters,
            self.loadable_name,
            self.executor.workers > 2,
        )
        has_budget = given.max_train_tokens or given.val_tokens
        with Progress("Encoding", () if has_budget else units, shown=given.show_progress) as progress:
            store = PartStore(task, self.executor, progress)
            supplies = [Supply(plan, store, self.delimiters.count) for plan in plans]
            fraction = DEFAULT_VAL_FRACTION if given.val_fraction is None else given.val_fraction
            if has_budget:
                fraction = meet_budgets(supplies, given)
            ledgers = {supply.plan.source.name: Ledger(supply.quota) for supply in supplies}
            used: list[Part] = []

            def dealt(parts: Iterable[Part]) -> Iterator[dict[str, Stretch]]:
                for part in parts:
                    used.append(part)
                    yield ledgers[part.unit.source.name].deal(part, fraction, self.delimiters.count)

            with contextlib.closing(store.parts(() if has_budget else units)) as fresh:
                parts = [part for supply in supplies for part in supply.parts] or fresh
                files, stretches = self._write_early(dealt(parts), writer)
        splits = self._write_rest(files, stretches, writer)
        sources = {plan.source.name: _describe_source(plan, ledgers[plan.source.name]) for plan in plans}
        uses_hash = not all(names_held_out(plan.source) for plan in plans)
        _check_splits(splits, fraction if uses_hash else None, count_shared_documents(used))
        return {
            "format": self.kind.name,
            "dtype": self.dtype.name,
            "vocab_size": tokenizer.vocab_size,
            "eos_id": self.delimiters.eos_id,
            "bos_id": self.delimiters.bos_id,
            "delimiters": {"before": self.delimiters.before, "after": self.delimiters.after},
            "parse_special_tokens": given.parse_special_tokens,
            "val_fraction": fraction if uses_hash else None,
            "split_seed": given.split_seed,
            "shuffle_seed": given.seed if given.shuffle else None,
            "tokenizer_sha256": tokenizer.sha256,
            "tokenizer_files": tokenizer_files,
            "sources": sources,
            "splits": splits,
        }

    def _write_early(
        self, dealt: Iterator[dict[str, Stretch]], writer: WriteShard
    ) -> tuple[list[dict[str, Any]], dict[str, list[Stretch]]]:
        """The train files that are written by the time that all is dealt, and the stretches still to write.

        One file is one worker's job, so where it can be, it is written while later units are being encoded.
        """
        given, left = self.arguments, {split: list[Stretch]() for split in SPLITS}

        def train_stretches() -> Iterator[Stretch]:
            for stretches in dealt:
                left["val"] += [stretches["val"]] if "val" in stretches else []
                yield from [stretches["train"]] if "train" in stretches else []

        train = train_stretches()
        needs_plan = given.shuffle or given.shard_tokens or self.kind.header(self.dtype, 0)
        if needs_plan or not self.executor.is_local or self.executor.workers == 1:
            left["train"] += train
        elif first := next(train, None):
            return [writer.write("train", None, itertools.chain([first], train), 0, lambda size: None)], left
        return [], left

    def _write_rest(
        self, train_files: list[dict[str, Any]], stretches: dict[str, list[Stretch]], writer: WriteShard
    ) -> dict[str, Any]:
        """Returns `splits` for meta.json."""
        given, count, plans = self.arguments, self.delimiters.count, []
        for split, own in stretches.items():
            if given.shuffle:
                own = shuffle(own, split, given.seed, writer.scratch, self.executor, show_progress=given.show_progress)
            plans += plan_shards(split, own, self.kind, given.shard_tokens, count)
        size = sum(stretch.tokens(count) for plan in plans for stretch in plan.stretches) * self.dtype.itemsize
        files = {"train": train_files, "val": []}
        with Progress("Writing", shown=given.show_progress and not train_files, total=size) as progress:
            for plan, entry in self.executor.map(writer, plans, progress):
                files[plan.split].append(entry)
        return {
            split: {key: sum(file[key] for file in own) for key in ("num_tokens", "num_documents")} | {"files": own}
            for split, own in files.items()
        }

    def _copy_tokenizer(self, folder: Path) -> list[dict[str, str]]:
        roles = {role: token for role in ("eos_token", "bos_token") if (token := getattr(self.arguments, role))}
        files = self.tokenizer.copy_files(roles)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        return [listed(folder / name, folder) for name in files]


def _warn_about_mixture(plans: list[SourcePlan], arguments: EncodeArguments) -> None:
    if len(plans) > 1 and not arguments.shuffle:
        logger.warning(
            "The sources are written one after another, so a trainer sees each in turn. Pass --shuffle to mix them."
        )
    if plans[0].source.weight is not None and not arguments.max_train_tokens:
        logger.warning("Every source is encoded whole. Pass --max_train_tokens to apply the weights.")


def _describe_source(plan: SourcePlan, ledger: Ledger) -> dict[str, Any]:
    tally, name = PartTally.total(ledger.tallies), plan.source.name
    plan.require_documents(tally)
    if ledger.val_surplus.documents:
        count = f"{ledger.val_surplus.documents:,}"
        logger.info("%s: %s held-out document(s) are past --val_tokens, and go to neither split.", name, count)
    if tally.unspellable_bytes:
        logger.warning(
            "%s: %s byte(s) have no token in this vocabulary, and are lost as they are in the tokenizers library.",
            *(name, f"{tally.unspellable_bytes:,}"),
        )
    return ledger.describe() | plan.describe(tally) | {"bytes_without_token": tally.unspellable_bytes}


def _check_splits(splits: dict[str, Any], fraction: float | None, shared: int) -> None:
    if not splits["train"]["num_documents"]:
        raise TokenmillError("The train split is empty: every document is held out. Add text, or lower --val_fraction.")
    if not splits["val"]["num_documents"] and fraction != 0:
        cause = (
            f"no document fell under --val_fraction {fraction}" if fraction else "the validation data has no documents"
        )
        logger.warning(
            "The val split is empty: %s. Raise --val_fraction, or pass a --validation_file with text.", cause
        )
    if shared:
        logger.warning(
            "%s training document(s) are also in the validation data, so validation will fail. "
            "Remove them from one side, or use --val_fraction, which keeps duplicates together.",
            f"{shared:,}",
        )
