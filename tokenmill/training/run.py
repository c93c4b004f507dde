"""`train_tokenizer`, from the arguments to the published folder."""

import json
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..arguments.checks import as_list
from ..arguments.data import resolve_sources
from ..arguments.scripts import TrainArguments, output_folder
from ..arguments.vocabulary import resolve_vocabulary
from ..corpus.plan import MAX_UNIT_BYTES, SourcePlan, plan_corpus, require_inputs_unchanged
from ..executors.base import Executor
from ..executors.launching import run_job
from ..publishing.hub import Destination
from ..publishing.tiktoken import TIKTOKEN_FILES, export_tiktoken, tiktoken_pattern
from ..storage.files import fingerprint, sha256_of, write_json
from ..storage.output import Manifest, claim
from ..storage.stages import SWEEP_FOLDER, TRAINING
from ..tokenizer.building import (
    save_tokenizer,
    trained_tokenizer,
    untrained_config,
)
from ..tokenizer.names import TOKENIZER_FILES
from ..tokenizer.settings import transformers_config
from ..tokenizer.vocabulary import Vocabulary
from .census import text_identity
from .extending import Base
from .learning import Learned, Learner
from .sampling import sample_unit_bytes

logger = logging.getLogger(__name__)
# Left out of training.json, so that it is the same however and wherever the run was made.
_NO_EFFECT = {
    *("output_dir", "tokenizer_name", "tokens_dir", "overwrite_output_dir", "show_progress"),
    *("engine", "num_workers", "executor", "ray_address", "push_to_hub", "hub_model_id", "hub_private_repo"),
}


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    vocab_size: int  # the real one, which is smaller than asked where the corpus cannot fill it
    num_documents: int
    num_bytes: int
    engine: str
    up_to_date: bool  # the folder already held this tokenizer, so no training was done
    hub_url: str | None = None  # with push_to_hub


def train_tokenizer(arguments: TrainArguments) -> TrainResult:
    """Train a byte-level BPE tokenizer into `arguments.output_dir`. Bad input raises `TokenmillError`."""
    return run_job(arguments, TrainResult, lambda executor: _Job(arguments).run(executor))


class _Job:
    """Creating one finds every fault that can be found before any text is read."""

    def __init__(self, arguments: TrainArguments) -> None:
        self.arguments, self.folder = arguments, output_folder(arguments)
        self.vocabulary = resolve_vocabulary(arguments)
        self.sweep = sorted(set(arguments.sweep_vocab_sizes or ()))
        smaller = [size for size in self.sweep if size < self.vocabulary.vocab_size]
        vocabularies = [self.vocabulary, *(resolve_vocabulary(arguments, size) for size in smaller)]
        self.base = Base(arguments, vocabularies) if arguments.extend_tokenizer else None
        self.learner = Learner(arguments, vocabularies, self.base)
        if arguments.export_tiktoken:
            tiktoken_pattern(self.base.tokenizer.config if self.base else untrained_config(self.vocabulary))
        self.destination = Destination(arguments) if arguments.push_to_hub else None

    def run(self, executor: Executor) -> TrainResult:
        given, overwrite = self.arguments, self.arguments.overwrite_output_dir
        with claim(self.folder, TRAINING) as output:
            budget = given.max_train_bytes
            unit_bytes = sample_unit_bytes(budget, len(resolve_sources(given))) if budget else MAX_UNIT_BYTES
            plans = plan_corpus(given, with_validation=False, max_unit_bytes=unit_bytes)
            key = self._fingerprint(plans, self.vocabulary, self.sweep)
            manifest = earlier = output.current(key, overwrite=overwrite, may_be_edited=True)
            if manifest is None:
                output.refuse_to_replace(self._first_names(), overwrite=overwrite)
                manifest = self._write_all(plans, self.learner.learn(plans, executor, output), output.staging)
                output.refuse_to_replace(manifest["files"], overwrite=overwrite)
                require_inputs_unchanged(plans)
                output.publish(manifest)
            hub_url = self.destination.upload(self.folder, manifest) if self.destination else None
        return TrainResult(
            output_dir=self.folder,
            vocab_size=manifest["vocab_size"],
            num_documents=sum(source["documents"] for source in manifest["sources"].values()),
            num_bytes=sum(source["bytes"] for source in manifest["sources"].values()),
            engine=manifest["engine"],
            up_to_date=earlier is not None,
            hub_url=hub_url,
        )

    def _first_names(self) -> list[str]:
        """The files that are known before the run."""
        names = [*TOKENIZER_FILES, *(TIKTOKEN_FILES if self.arguments.export_tiktoken else ())]
        return names + [f"{SWEEP_FOLDER}/{size}/{name}" for size in self.sweep for name in names]

    def _fingerprint(self, plans: list[SourcePlan], vocabulary: Vocabulary, sweep: list[int]) -> str:
        given = self.arguments
        sources = [[p.source.name, p.source.weight, p.train.identity, text_identity(p, given)] for p in plans]
        sampling = [given.max_train_bytes, given.seed] if given.max_train_bytes or given.superword_fraction else None
        extras = [sweep, given.export_tiktoken, self.base and self.base.identity]
        return fingerprint([TRAINING.format_version, sources, sampling, asdict(vocabulary), extras])

    def _write_all(self, plans: list[SourcePlan], learned: Learned, staging: Path) -> Manifest:
        for size in self.sweep:
            folder = staging / SWEEP_FOLDER / str(size)
            folder.mkdir(parents=True)
            alone = replace(self.arguments, vocab_size=size, sweep_vocab_sizes=None)
            write_json(folder / TRAINING.manifest, self._write(plans, alone, learned, folder))
        manifest = self._write(plans, self.arguments, learned, staging)
        if manifest["vocab_size"] < self.vocabulary.vocab_size:
            logger.warning(
                "The corpus cannot fill the vocabulary: it has %d tokens, not the %d of --vocab_size. "
                "Add text, or lower --min_frequency.",
                *(manifest["vocab_size"], self.vocabulary.vocab_size),
            )
        if any(left.startswith("#version") for left, _ in learned.merges[self.vocabulary.vocab_size]):
            logger.warning("A merge starts with '#version', which readers of merges.txt skip. Load tokenizer.json.")
        return manifest

    def _write(self, plans: list[SourcePlan], given: TrainArguments, learned: Learned, folder: Path) -> Manifest:
        """Write one tokenizer's files. Returns its training.json."""
        vocabulary = resolve_vocabulary(given)
        merges = learned.merges[vocabulary.vocab_size]
        if self.base:
            self.base.save_extended(merges, vocabulary, folder)
            size = self.base.tokenizer.vocab_size + len(merges)
        else:
            settings = transformers_config(untrained_config(vocabulary), vocabulary.roles, vocabulary.model_max_length)
            save_tokenizer(trained_tokenizer(vocabulary, merges), settings, folder)
            size = len(vocabulary.special_tokens) + 256 + len(merges)
        if given.export_tiktoken:
            export_tiktoken(folder)
        files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        base = self.base and {"vocab_size": self.base.tokenizer.vocab_size, "sha256": self.base.tokenizer.sha256}
        return {
            "format_version": TRAINING.format_version,
            "fingerprint": self._fingerprint(plans, vocabulary, sorted(set(given.sweep_vocab_sizes or ()))),
            "vocab_size": size,
            "engine": learned.engine,
            "base": base,
            "sources": learned.sources,
            "arguments": _recorded(given),
            "vocabulary": asdict(vocabulary),
            "files": {name: sha256_of(folder / name) for name in files},
        }


def _recorded(arguments: TrainArguments) -> dict[str, Any]:
    """The same whether they came as flags, as JSON or from Python."""
    values = {name: value for name, value in asdict(arguments).items() if name not in _NO_EFFECT}
    for name in ("train_file", "validation_file", "data_files", "special_tokens"):
        values[name] = values[name] and as_list(values[name])
    return values | ({"sources": json.loads(arguments.sources)} if isinstance(arguments.sources, str) else {})
