"""The validation job goes from the tokenizer, the token files and the corpus to the report."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..arguments import ValidateArguments
from ..arguments.checks import as_list
from ..arguments.sources import source_specs
from ..corpus.inputs import SourcePlan, require_inputs_unchanged
from ..corpus.plan import plan_corpus
from ..corpus.source import Source
from ..encoding.stream import CHUNK_BYTES
from ..errors import TokenmillError
from ..executors.base import Executor
from ..formats import FORMATS
from ..formats.reading import META_FILE, TokenFolder, read_token_folder
from ..formats.shard import DamagedFileError
from ..jobs import destination_of, output_folder, require_arguments, run_job, tokens_folder
from ..report.figures import (
    describe_mask,
    describe_packing,
    describe_token_files,
    gather,
    load_others,
    names_of,
    token_text,
)
from ..storage.fingerprints import fingerprint
from ..storage.job import scratch_folder
from ..storage.manifests import SPLITS, TokenManifest, TrainingManifest
from ..storage.publishing import committed
from ..storage.store import Store
from ..tokenizer.backend import Backend
from ..tokenizer.files import BrokenTokenizerError, Engine
from ..tokenizer.loading import find_files
from ..tokenizer.samples import EXAMPLE
from .eval_documents import EvalDocuments, choose_documents
from .expected import as_encoded
from .proof import Proof
from .report import JSON_FILE, Check, Domain, ValidateResult, not_applicable, remove_report, run_check, write_report
from .round_trip import Quirk, RoundTrip
from .vocabulary import StoredVocabulary, check_vocabulary

MAX_UNSEEN_SHOWN = 100


def validate(arguments: ValidateArguments, *, dataset: Any = None) -> ValidateResult:
    """Check a tokenizer, and its token files if there are any. A failed check is in the result, not raised.

    `dataset` takes the place of `train_file`: a `Dataset`, an `IterableDataset` or any iterable of str.
    """
    require_arguments(arguments, ValidateArguments, "validate")
    sources = source_specs(arguments, dataset)
    return run_job(arguments, lambda executor: _validate(arguments, sources, executor))


def _validate(arguments: ValidateArguments, sources: tuple[Source, ...], executor: Executor) -> ValidateResult:
    folder = output_folder(arguments)
    destination = destination_of(arguments, folder)
    tokens = _token_files(arguments)
    with scratch_folder(destination, "validate", is_shared=not executor.is_local) as scratch:
        remove_report(folder, overwrite=destination.overwrite)
        files = find_files(arguments.tokenizer_name or folder.location, arguments.cache_dir, "--tokenizer_name")
        meta_version = tokens.version(META_FILE)
        stored = _open_token_files(committed(tokens, META_FILE).snapshot())
        sources = as_encoded(sources, stored.manifest) if isinstance(stored, TokenFolder) else sources
        plans = plan_corpus(
            sources, folder.location, scratch=scratch, show_progress=executor.draws_bars, max_chunk_bytes=CHUNK_BYTES
        )
        executor.begin(scratch, sum(plan.train.size for plan in plans))
        try:
            result = _check(arguments, Backend(files, engine=_engine_of(arguments)), stored, plans, scratch, executor)
        except BrokenTokenizerError as error:
            checks = [Check("tokenizer_loads", False, str(error))]
            not_checked = ["anything else, since the tokenizer cannot be loaded"]
            result = ValidateResult((folder / JSON_FILE).location, checks, {}, {}, not_checked=not_checked)
        require_inputs_unchanged(plans)
        if tokens.version(META_FILE) != meta_version:
            raise TokenmillError(f"{tokens} was encoded again during the validation. Validate it once more.")
        subject = fingerprint([files.digest, tokens.read_json(META_FILE)])
        inputs = [
            [plan.source.name, plan.source.reading, plan.train.content_hashes, plan.validation.content_hashes]
            for plan in plans
        ]
        choice = [arguments.max_eval_documents, arguments.val_fraction, arguments.split_seed, arguments.seed]
        write_report(result, folder, subject=subject, fingerprint=fingerprint([subject, choice, inputs]))
    return result


def _token_files(arguments: ValidateArguments) -> Store:
    """As for `load_tokens`, the token files' folder and the one above it are both understood."""
    expected = tokens_folder(arguments)
    meant = expected / "tokens" if arguments.tokens_dir else output_folder(arguments)
    if not expected.is_file(TokenManifest.file_name) and TokenManifest.read(meant):
        return meant
    return expected


def _engine_of(arguments: ValidateArguments) -> Engine:
    return "tokenizers" if arguments.engine == "tokenizers" else "auto"


def _open_token_files(folder: Store) -> TokenFolder | Check | None:
    """Return None if there are no token files; the failed check if they have lost their meta.json, or it is damaged."""
    names = [kind.name_for(split, number) for kind in FORMATS.values() for split in SPLITS for number in (None, 0)]
    if not any(map(folder.exists, (META_FILE, *names))):
        return None  # one JSON file may drive all three scripts, so validation may come before encoding
    try:
        return read_token_folder(folder)
    except TokenmillError as error:
        if folder.exists(META_FILE) and not isinstance(error, DamagedFileError):
            raise
        return Check("token_file_meta", False, str(error))


def _check(
    arguments: ValidateArguments,
    tokenizer: Backend,
    stored: TokenFolder | Check | None,
    plans: list[SourcePlan],
    scratch: Store,
    executor: Executor,
) -> ValidateResult:
    path = (output_folder(arguments) / JSON_FILE).location
    vocabulary = StoredVocabulary.of(tokenizer)
    if not vocabulary.can_be_run:
        not_checked = ["anything else, since a tokenizer with such ids cannot be run"]
        return ValidateResult(path, [vocabulary.check_ids()], {}, {}, not_checked=not_checked)
    others = load_others(tokenizer, tuple(as_list(arguments.compare_with)), arguments.cache_dir, _engine_of(arguments))
    tokenizer.log_engine()
    training = TrainingManifest.read(Store(tokenizer.folder)) if tokenizer.folder else None
    chosen = {plan.source.name: choose_documents(plan, arguments, training, executor) for plan in plans}
    corpus = {name: each.texts for name, each in chosen.items()}
    documents = [text for texts in corpus.values() for text in texts]
    manifest = stored.manifest if isinstance(stored, TokenFolder) else None
    round_trip = RoundTrip(tokenizer, documents, seed=arguments.seed, cache_dir=arguments.cache_dir)
    if "datasets" in sys.modules:
        round_trip.load_libraries()
    proof = None
    with ThreadPoolExecutor(1) as beside_proof:  # these take seconds of one core
        vocabulary_checks = beside_proof.submit(check_vocabulary, tokenizer, vocabulary, documents, manifest)
        round_trip_checks = beside_proof.submit(round_trip.checks)
        gathered = beside_proof.submit(gather, tokenizer, corpus, others)
        if isinstance(stored, TokenFolder):
            proof = Proof(stored, plans, _as_in_encoding(tokenizer, stored), scratch, executor)
            proof.run()
    checks = [*vocabulary_checks.result(), *round_trip_checks.result(), _check_engines(tokenizer, round_trip, proof)]
    figures = gathered.result()
    figures["advice"] += [check.advice for check in checks if isinstance(check, Quirk)]
    figures["names"] = names_of(tokenizer, [plan.source for plan in plans])
    figures["token_files"] = _describe_files(proof, tokenizer) if proof else None

    not_checked = [] if plans else ["the tokenizer on your own text, since no corpus was given"]
    if proof:
        checks += proof.checks
        not_checked += proof.not_checked
    elif isinstance(stored, Check):
        checks.append(stored)
        not_checked.append("the token files, since their meta.json cannot be read")
    else:
        not_checked.append("token files, since none were found")  # no path, since reports are passed on
    domains = {name: _measure(each, figures["tokenizers"][0]["sources"][name]) for name, each in chosen.items()}
    info = _describe(tokenizer) | {"token_files_checked": stored is not None}
    return ValidateResult(path, checks, domains, info, figures, not_checked=not_checked)


def _describe_files(proof: Proof, tokenizer: Backend) -> dict[str, Any] | None:
    """Return None for files that are not sound enough to be measured."""
    if not all(check.passed for check in proof.checks if check.name.startswith(("token_", "document_index"))):
        return None
    return describe_token_files(proof.stored) | {
        "unseen_ids": proof.unseen_ids,
        "unseen_examples": [
            {"id": each, "text": token_text(tokenizer, each)}
            for each in sorted(proof.unseen_ids, key=lambda each: -len(tokenizer.token_bytes(each)))[:MAX_UNSEEN_SHOWN]
        ],
        "loss_mask": describe_mask(proof.stored, tokenizer, proof.learned_tokens),
        "packing": describe_packing(proof.stored),
    }


def _as_in_encoding(tokenizer: Backend, stored: TokenFolder) -> Backend:
    if not stored.manifest.parse_special_tokens:
        return tokenizer
    tokenizer.drop_caches()
    return tokenizer.special_token_parser


def _check_engines(tokenizer: Backend, round_trip: RoundTrip, proof: Proof | None) -> Check:
    if tokenizer.pre_tokenizer is None:
        return not_applicable("reference_same_ids", "the tokenizers library made every id itself")

    def check() -> str:
        texts = round_trip.compare_engines() + (proof.compare_engines() if proof else 0)
        return f"{texts:,} texts get the same ids from the native engine and the tokenizers library"

    return run_check("reference_same_ids", check)


def _measure(documents: EvalDocuments, figures: dict[str, Any]) -> Domain:
    size = sum(len(text.encode()) for text in documents.texts)
    return Domain(len(documents.texts), size, **figures, held_out=documents.held_out, held_out_detail=documents.detail)


def _describe(tokenizer: Backend) -> dict[str, Any]:
    ids = tokenizer.encode(EXAMPLE)
    return {
        "vocab_size": tokenizer.vocab_size,
        "fits_uint16": tokenizer.vocab_size <= 2**16,
        "example": {"text": EXAMPLE, "ids": ids, "tokens": [token_text(tokenizer, token_id) for token_id in ids]},
    }
