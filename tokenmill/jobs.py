"""What the three jobs take from their arguments alike: the sources, the folders and the executor."""

import importlib.util
import logging
from collections.abc import Callable
from typing import Any

from .arguments import RunArguments
from .arguments.data import resolve_sources
from .arguments.sources import source_specs
from .cores import launched_rank, usable_cores
from .corpus.source import Source
from .errors import TokenmillError
from .executors.base import Executor, Result
from .executors.processes import Local
from .storage.job import Destination
from .storage.locations import is_web, locate
from .storage.store import Store

logger = logging.getLogger(__name__)
_EXTRAS = {"accelerate": "distributed", "ray": "ray"}


def require_arguments(arguments: object, kind: type[RunArguments], function: str) -> None:
    if not isinstance(arguments, kind):
        raise TokenmillError(
            f"{function} takes {kind.__name__} first, not {type(arguments).__name__}. "
            f"Call {function}({kind.__name__}(...)), and pass any texts that are in memory as dataset=."
        )


def corpus_of(arguments: RunArguments, dataset: Any) -> tuple[Source, ...]:
    """Return the sources, each of which must have training data."""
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


def run_job(arguments: RunArguments, job: Callable[[Executor], Result]) -> Result:
    """Run a job on the executor that the arguments choose. Under accelerate, every rank returns the main rank's result.

    A function cannot tell whether the other ranks of its caller's program will call it too. So it shares the work with
    them only when told to, which the scripts do under a launcher.
    """
    name = arguments.executor
    if name == "auto":
        name = "ray" if arguments.ray_address else "local"
    if _is_on_its_own(arguments):
        logger.info(
            "Working on this rank alone. To share the work, call this on every rank with executor='accelerate'."
        )
    _require_usable(name)

    def run(executor: Executor) -> Result:
        executor.show_progress = arguments.show_progress
        return job(executor)

    if name == "accelerate":
        from .executors.ranks import Ranks

        with Ranks(arguments.num_workers) as ranks:
            return ranks.run(run)
    if name == "ray":
        from .executors.ray import RayCluster

        with RayCluster(arguments.ray_address, arguments.num_workers) as cluster:
            return run(cluster)
    holds_gil = any(each.messages_column or each.completion_column for each in (arguments, *resolve_sources(arguments)))
    with Local(arguments.num_workers or usable_cores(), holds_gil=holds_gil) as local:
        return run(local)


def _require_usable(name: str) -> None:
    is_launched = launched_rank() is not None
    if name == "ray" and is_launched:
        raise TokenmillError("Ray starts its own workers. Run the script once, without torchrun or accelerate launch.")
    if name in _EXTRAS and importlib.util.find_spec(name) is None:
        cause = "Sharing the work between a launcher's ranks" if is_launched else f"--executor {name}"
        raise TokenmillError(f"{cause} needs {name}. In tokenmill's folder, run: pip install '.[{_EXTRAS[name]}]'")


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
