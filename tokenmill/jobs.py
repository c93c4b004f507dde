"""What the three functions share."""

import logging
from typing import Any

from .arguments.data import resolve_sources
from .arguments.scripts import RunArguments
from .arguments.sources import source_specs
from .cores import launched_rank
from .corpus.source import Source
from .errors import TokenmillError
from .executors.launching import Workers
from .storage.job import Destination
from .storage.locations import is_web, locate
from .storage.store import Store

logger = logging.getLogger(__name__)


def require_arguments(arguments: object, kind: type[RunArguments], function: str) -> None:
    if not isinstance(arguments, kind):
        raise TokenmillError(
            f"{function} takes {kind.__name__} first, not {type(arguments).__name__}. "
            f"Call {function}({kind.__name__}(...)), and pass any texts that are in memory as dataset=."
        )


def corpus_of(arguments: RunArguments, dataset: Any) -> tuple[Source, ...]:
    """The sources, each of which must have training data."""
    sources = source_specs(arguments, dataset)
    if not sources or not all(source.train for source in sources):
        raise TokenmillError(
            "No corpus was given. Pass --train_file or --dataset_name, or name one in each of --sources."
        )
    return sources


def output_folder(arguments: RunArguments) -> Store:
    return Store(locate(arguments.output_dir, "--output_dir"))


def tokens_folder(arguments: RunArguments) -> Store:
    if arguments.tokens_dir:
        return Store(locate(arguments.tokens_dir, "--tokens_dir"))
    return output_folder(arguments) / "tokens"


def workers_of(arguments: RunArguments) -> Workers:
    """A function cannot tell whether the other ranks of its caller's program will call it too.

    So it shares the work with them only when told to, which the scripts do under a launcher.
    """
    name = arguments.executor
    if name == "auto":
        name = "ray" if arguments.ray_address else "local"
    if _is_on_its_own(arguments):
        logger.info(
            "Working on this rank alone. To share the work, call this on every rank with executor='accelerate'."
        )
    holds_gil = any(each.messages_column or each.completion_column for each in (arguments, *resolve_sources(arguments)))
    return Workers(name, arguments.num_workers, arguments.ray_address, arguments.show_progress, holds_gil)


def destination_of(arguments: RunArguments, folder: Store) -> Destination:
    """Ranks that each run the job on their own take turns, so that the later ones find it done."""
    work_dir = Store(locate(arguments.work_dir, "--work_dir")) if arguments.work_dir else None
    for each in filter(None, (folder, work_dir)):
        if is_web(str(each)):
            raise TokenmillError(f"{each} is on a web server, which is only read. Write to a folder or a bucket.")
    return Destination(
        folder, arguments.overwrite_output_dir, _is_on_its_own(arguments), work_dir, output_folder(arguments)
    )


def _is_on_its_own(arguments: RunArguments) -> bool:
    return arguments.executor == "auto" and not arguments.ray_address and launched_rank() is not None
