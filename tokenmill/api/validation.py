"""`validate`."""

from typing import Any

from ..arguments.checks import as_list
from ..arguments.scripts import ValidateArguments
from ..arguments.sources import source_specs
from ..executors.launching import run_job
from ..storage.manifests import TokenManifest
from ..storage.store import Store
from ..validation.eval_documents import Evaluation
from ..validation.report import ValidateResult
from ..validation.run import ValidateJob, run_validation
from .common import destination_of, output_folder, require_arguments, tokens_folder, workers_of


def validate(arguments: ValidateArguments, *, dataset: Any = None) -> ValidateResult:
    """Check a tokenizer, and its token files if there are any. A failed check is in the result, not raised.

    `dataset` takes the place of `train_file`: a `Dataset`, an `IterableDataset` or any iterable of str.
    """
    require_arguments(arguments, ValidateArguments, "validate")
    folder = output_folder(arguments)
    evaluation = Evaluation(
        max_documents=arguments.max_eval_documents,
        val_fraction=arguments.val_fraction,
        split_seed=arguments.split_seed,
        seed=arguments.seed,
    )
    job = ValidateJob(
        sources=source_specs(arguments, dataset),
        tokenizer_name=arguments.tokenizer_name or folder.location,
        tokens=_token_files(arguments),
        evaluation=evaluation,
        compare_with=tuple(as_list(arguments.compare_with)),
        engine="tokenizers" if arguments.engine == "tokenizers" else "auto",
        cache_dir=arguments.cache_dir,
        destination=destination_of(arguments, folder),
    )
    return run_job(workers_of(arguments), lambda executor: run_validation(job, executor))


def _token_files(arguments: ValidateArguments) -> Store:
    """As for `load_tokens`, the token files' folder and the one above it are both understood."""
    expected = tokens_folder(arguments)
    meant = expected / "tokens" if arguments.tokens_dir else output_folder(arguments)
    if not expected.is_file(TokenManifest.file_name) and TokenManifest.read(meant):
        return meant
    return expected
