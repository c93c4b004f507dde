"""`validate`, from the arguments to report.json and report.html."""

import logging
from pathlib import Path
from typing import Any

from ..api.common import output_folder, require_arguments, tokens_folder
from ..arguments.checks import as_list
from ..arguments.scripts import ValidateArguments
from ..arguments.sources import source_specs
from ..corpus.plan import SourcePlan, plan_corpus
from ..errors import TokenmillError
from ..executors.cores import usable_cores
from ..formats import FORMATS
from ..formats.bin import DamagedFileError
from ..formats.reading import read_token_folder
from ..progress import Progress
from ..report.figures import Others, describe_token_files, gather, load_others
from ..report.page import GENERATOR, render_report
from ..report.pieces import token_text
from ..storage.folder import Folder
from ..storage.manifests import SPLITS, TokenManifest, TrainingManifest
from ..storage.spec import fingerprint
from ..tokenizer.files import BrokenTokenizerError
from ..tokenizer.finding import find_files
from ..tokenizer.names import TOKENIZER_FILES
from ..tokenizer.recognise import Engine
from ..tokenizer.samples import EXAMPLE, edge_cases, random_texts
from ..tokenizer.tokenizer import Tokenizer
from .documents import EvalDocuments, choose_documents
from .provenance import find_in_corpus
from .report import FORMAT_VERSION, Check, Domain, ValidateResult, from_json, run_check, to_json
from .round_trip import LOSSY, RoundTrip, Texts
from .token_files import TokenFileChecks
from .vocabulary import check_vocabulary

logger = logging.getLogger(__name__)
Checksums = dict[str, str | None]


def validate(arguments: ValidateArguments) -> ValidateResult:
    """Check a tokenizer, and its token files if there are any. A failed check is in the result, not raised."""
    require_arguments(arguments, ValidateArguments, "validate")
    path = output_folder(arguments) / "report.json"
    try:
        return _validate(arguments, path)
    except OSError as error:
        raise TokenmillError(
            f"{error.filename or path}: {error.strerror}. Mend that, or choose another folder."
        ) from error


def _validate(arguments: ValidateArguments, path: Path) -> ValidateResult:
    files = find_files(arguments.tokenizer_name or output_folder(arguments), arguments.cache_dir, "--tokenizer_name")
    tokenizer = Tokenizer(files, engine="tokenizers")  # one that is broken fails a check, so it is not parsed yet
    folder = _find_token_files(arguments)
    page = path.with_suffix(".html")
    if page.exists() and GENERATOR.encode() not in page.read_bytes() and not arguments.overwrite_output_dir:
        raise TokenmillError(f"tokenmill did not write {page}. Pass --overwrite_output_dir to replace it, or move it.")
    engine: Engine = "tokenizers" if arguments.engine == "tokenizers" else "auto"
    others = load_others(tokenizer, as_list(arguments.compare_with), arguments.cache_dir, engine)
    plans = plan_corpus(source_specs(arguments), path.parent, show_progress=False)
    # Every byte of what is validated is read, even to learn that it has not changed.
    tokenizer_sums = _checksums(tokenizer.folder, [*TOKENIZER_FILES, TrainingManifest.file_name], shown=False)
    listed = manifest.checksums() if folder and (manifest := TokenManifest.read(Folder(folder))) else {}
    token_sums = _checksums(folder, [TokenManifest.file_name, *listed], shown=arguments.show_progress)
    inputs = [[plan.train.identity, plan.validation.identity, plan.source.name, plan.source.reading] for plan in plans]
    settings = [arguments.val_fraction, arguments.split_seed, arguments.seed, arguments.max_eval_documents]
    compared = [[name, each.sha256] for name, each in others.compared.items()]
    keys = {
        "subject": fingerprint([tokenizer.sha256, tokenizer_sums, token_sums, [each.sha256 for each in others.swept]])
    }
    keys["fingerprint"] = fingerprint([FORMAT_VERSION, keys["subject"], inputs, settings, compared])
    result = _earlier_report(path, keys, overwrite=arguments.overwrite_output_dir)
    if result is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            result = _check(arguments, tokenizer, others, plans, folder, token_sums, path)
        except BrokenTokenizerError as error:
            result = ValidateResult(path, [Check("tokenizer_loads", False, str(error))], {}, {})
        Folder(path.parent).write_json(path.name, to_json(result, keys))
    html = render_report(to_json(result, keys))
    if not page.exists() or page.read_bytes() != html.encode():
        Folder(page.parent).write_bytes(page.name, html.encode(errors="backslashreplace"))
    return result


def _find_token_files(arguments: ValidateArguments) -> Path | None:
    """The token folder, if there is one to check. Token files that have lost their meta.json count."""
    folder = tokens_folder(arguments)
    names = [kind.shard_name(split, number) for kind in FORMATS.values() for split in SPLITS for number in (None, 0)]
    if any((folder / name).exists() for name in (TokenManifest.file_name, *names)):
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
            sums[name] = Folder(path.parent).sha256(path.name, progress.advance) if path.is_file() else None
    return sums


def _earlier_report(path: Path, keys: dict[str, str], *, overwrite: bool) -> ValidateResult | None:
    """A report on files that have since changed is out of date, and is replaced without being asked."""
    report = Folder(path.parent).read_json(path.name) or {}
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
    tokenizer: Tokenizer,
    others: Others,
    plans: list[SourcePlan],
    folder: Path | None,
    token_sums: Checksums,
    path: Path,
) -> ValidateResult:
    round_trip, workers = RoundTrip(tokenizer, arguments.cache_dir), arguments.num_workers or usable_cores()
    training = tokenizer.files.read_settings(TrainingManifest.file_name)
    with Progress("Finding held-out text", shown=arguments.show_progress and bool(plans)) as progress:
        chosen = {plan.source.name: choose_documents(plan, arguments, training, workers, progress) for plan in plans}
    groups: Texts = {"documents": [text for each in chosen.values() for text in each.texts]} if chosen else {}
    groups |= {"edge cases": edge_cases(tokenizer.special_tokens), "random texts": random_texts(arguments.seed)}
    checks = [*round_trip.checks(groups), *check_vocabulary(tokenizer)]
    corpus = {name: each.texts for name, each in chosen.items()}
    figures = gather(tokenizer, round_trip.encode, corpus, others)
    figures["token_files"] = None
    if folder:
        found = _check_token_files(arguments, folder, token_sums, plans, tokenizer, round_trip, workers)
        checks += found
        if all(check.passed for check in found if check.name != "documents_in_corpus"):
            figures["token_files"] = describe_token_files(read_token_folder(Folder(folder)))
    domains = {name: _measure(each, figures["tokenizers"][0]["sources"][name]) for name, each in chosen.items()}
    info = _describe(tokenizer) | {"token_files_checked": bool(folder)}
    return ValidateResult(path, checks, domains, info, figures)


def _check_token_files(
    arguments: ValidateArguments,
    path: Path,
    checksums: Checksums,
    plans: list[SourcePlan],
    tokenizer: Tokenizer,
    round_trip: RoundTrip,
    workers: int,
) -> list[Check]:
    try:
        folder = read_token_folder(Folder(path))
    except TokenmillError as error:
        if checksums[TokenManifest.file_name] and not isinstance(error, DamagedFileError):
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


def _measure(documents: EvalDocuments, figures: dict[str, Any]) -> Domain:
    size = sum(len(text.encode()) for text in documents.texts)
    return Domain(len(documents.texts), size, **figures, held_out=documents.held_out, held_out_detail=documents.detail)


def _describe(tokenizer: Tokenizer) -> dict[str, Any]:
    ids = tokenizer.encode(EXAMPLE)
    tokens = [token_text(tokenizer, token_id) for token_id in ids]
    return {
        "vocab_size": tokenizer.vocab_size,
        "fits_uint16": tokenizer.vocab_size <= 2**16,
        "example": {"text": EXAMPLE, "ids": ids, "tokens": tokens},
    }
