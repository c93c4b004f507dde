"""`validate`, from the arguments to report.json."""

import logging
from pathlib import Path
from typing import Any

from ..arguments.scripts import ValidateArguments, output_folder, tokens_folder
from ..corpus.plan import SourcePlan, plan_corpus
from ..errors import TokenmillError
from ..executors.cores import usable_cores
from ..formats import FORMATS
from ..formats.bare import DamagedFileError
from ..formats.reading import SPLITS, read_token_folder
from ..progress import Progress
from ..storage.files import fingerprint, read_json, sha256_of, write_json
from ..storage.stages import ENCODING, TRAINING
from ..tokenizer.alphabet import to_bytes
from ..tokenizer.building import TOKENIZER_FILES
from ..tokenizer.loading import BrokenTokenizerError, LoadedTokenizer, load_tokenizer
from .documents import EvalDocuments, choose_documents
from .provenance import find_in_corpus
from .report import FORMAT_VERSION, Check, Domain, ValidateResult, from_json, run_check, to_json
from .round_trip import LOSSY, RoundTrip, Texts
from .samples import EXAMPLE, edge_cases, random_texts
from .token_files import TokenFileChecks
from .vocabulary import check_vocabulary

logger = logging.getLogger(__name__)
Checksums = dict[str, str | None]


def validate(arguments: ValidateArguments) -> ValidateResult:
    """Check a tokenizer, and its token files if there are any. A failed check is in the result, not raised."""
    path = output_folder(arguments) / "report.json"
    try:
        return _validate(arguments, path)
    except OSError as error:
        raise TokenmillError(
            f"{error.filename or path}: {error.strerror}. Mend that, or choose another folder."
        ) from error


def _validate(arguments: ValidateArguments, path: Path) -> ValidateResult:
    tokenizer = load_tokenizer(arguments.tokenizer_name, output_folder(arguments), arguments.cache_dir)
    folder = _find_token_files(arguments)
    plans = plan_corpus(arguments)
    # Every byte of what is validated is read, even to learn that it has not changed.
    tokenizer_sums = _checksums(tokenizer.folder, [*TOKENIZER_FILES, TRAINING.manifest], shown=False)
    listed = ENCODING.files_of(read_json(folder / ENCODING.manifest), folder) if folder else {}
    token_sums = _checksums(folder, [ENCODING.manifest, *listed], shown=arguments.show_progress)
    inputs = [[plan.train.identity, plan.validation.identity, plan.reading] for plan in plans]
    settings = [arguments.val_fraction, arguments.split_seed, arguments.seed, arguments.max_eval_documents]
    keys = {"subject": fingerprint([tokenizer.sha256, tokenizer_sums, token_sums])}
    keys["fingerprint"] = fingerprint([FORMAT_VERSION, keys["subject"], inputs, settings])
    if earlier := _earlier_report(path, keys, overwrite=arguments.overwrite_output_dir):
        return earlier
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        result = _check(arguments, tokenizer, plans, folder, token_sums, path)
    except BrokenTokenizerError as error:
        result = ValidateResult(path, [Check("tokenizer_loads", False, str(error))], {}, {})
    write_json(path, to_json(result, keys))
    return result


def _find_token_files(arguments: ValidateArguments) -> Path | None:
    """The token folder, if there is one to check. Token files that have lost their meta.json count."""
    folder = tokens_folder(arguments)
    names = [kind.shard_name(split, number) for kind in FORMATS.values() for split in SPLITS for number in (None, 0)]
    if any((folder / name).exists() for name in (ENCODING.manifest, *names)):
        return folder
    # One JSON file may drive all three scripts, so validation may come before encoding.
    log = logger.warning if arguments.tokens_dir else logger.info
    log("There are no token files in %s, so only the tokenizer is checked.", folder)
    return None


def _checksums(folder: Path | None, names: list[str], *, shown: bool) -> Checksums:
    sums: Checksums = {}
    with Progress("Checksums", shown=shown and folder is not None) as progress:
        for name in names if folder else ():
            path = Path(folder or "", name)
            sums[name] = sha256_of(path, progress.advance) if path.is_file() else None
    return sums


def _earlier_report(path: Path, keys: dict[str, str], *, overwrite: bool) -> ValidateResult | None:
    """A report on files that have since changed is out of date, and is replaced without being asked."""
    report = read_json(path) or {}
    if report.get("fingerprint") == keys["fingerprint"]:
        return from_json(report, path)
    if path.exists() and not overwrite and report.get("subject", keys["subject"]) == keys["subject"]:
        raise TokenmillError(
            f"{path} comes from another corpus or other arguments. "
            "Pass --overwrite_output_dir to replace it, or choose another --output_dir."
        )
    return None


def _check(
    arguments: ValidateArguments,
    tokenizer: LoadedTokenizer,
    plans: list[SourcePlan],
    folder: Path | None,
    token_sums: Checksums,
    path: Path,
) -> ValidateResult:
    round_trip, workers = RoundTrip(tokenizer, arguments.cache_dir), arguments.num_workers or usable_cores()
    training = tokenizer.read_settings(TRAINING.manifest)
    with Progress("Finding held-out text", shown=arguments.show_progress and bool(plans)) as progress:
        chosen = {plan.source.name: choose_documents(plan, arguments, training, workers, progress) for plan in plans}
    groups: Texts = {"documents": [text for each in chosen.values() for text in each.texts]} if chosen else {}
    groups |= {"edge cases": edge_cases(tokenizer.special_tokens), "random texts": random_texts(arguments.seed)}
    checks = [*round_trip.checks(groups), *check_vocabulary(tokenizer)]
    if folder:
        checks += _check_token_files(arguments, folder, token_sums, plans, tokenizer, round_trip, workers)
    domains = {name: _measure(documents, round_trip) for name, documents in chosen.items()}
    return ValidateResult(
        path, checks, domains, _describe(tokenizer, round_trip) | {"token_files_checked": bool(folder)}
    )


def _check_token_files(
    arguments: ValidateArguments,
    path: Path,
    checksums: Checksums,
    plans: list[SourcePlan],
    tokenizer: LoadedTokenizer,
    round_trip: RoundTrip,
    workers: int,
) -> list[Check]:
    try:
        folder = read_token_folder(path)
    except TokenmillError as error:
        if checksums[ENCODING.manifest] and not isinstance(error, DamagedFileError):
            raise
        return [Check("token_file_meta", False, str(error))]
    files = TokenFileChecks(folder, tokenizer, checksums)
    with Progress("Checking token files", shown=arguments.show_progress) as progress:
        checks = files.run(progress, keeps_text=round_trip.keeps_text)
    if files.is_readable and plans and all(plan.train.units for plan in plans):
        with Progress("Searching the corpus", shown=arguments.show_progress) as progress:

            def search() -> str:
                return find_in_corpus(
                    folder, plans, tokenizer, round_trip, seed=arguments.seed, workers=workers, progress=progress
                )

            checks.append(
                run_check("documents_in_corpus", search, only_a_figure=None if tokenizer.is_byte_level else LOSSY)
            )
    return checks


def _measure(documents: EvalDocuments, round_trip: RoundTrip) -> Domain:
    size = sum(len(text.encode()) for text in documents.texts)
    words = sum(len(text.split()) for text in documents.texts)
    tokens = sum(map(len, round_trip.encode(documents.texts)))
    per_word, per_token = tokens / max(words, 1), size / max(tokens, 1)
    return Domain(len(documents.texts), size, tokens, per_word, per_token, documents.held_out, documents.detail)


def _describe(tokenizer: LoadedTokenizer, round_trip: RoundTrip) -> dict[str, Any]:
    def readable(token: str) -> str:
        spelled = to_bytes(token) if tokenizer.is_byte_level else None
        return token if spelled is None else spelled.decode(errors="backslashreplace")

    (ids,) = round_trip.encode([EXAMPLE])
    tokens = [readable(round_trip.reference.id_to_token(token_id) or "") for token_id in ids]
    return {
        "vocab_size": tokenizer.vocab_size,
        "fits_uint16": tokenizer.vocab_size <= 2**16,
        "example": {"text": EXAMPLE, "ids": ids, "tokens": tokens},
    }
