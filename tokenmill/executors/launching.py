"""Choose the executor from the arguments and from how this process was started, and run a job on it."""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ..arguments.scripts import RunArguments
from ..errors import TokenmillError
from .cores import usable_cores

if TYPE_CHECKING:
    from .base import Executor

Outcome = TypeVar("Outcome")
# As torchrun and accelerate launch set them, and as MPI launchers do.
_RANK_VARIABLES = {"WORLD_SIZE": "RANK", "PMI_SIZE": "PMI_RANK", "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK"}
_EXTRAS = {"accelerate": "distributed", "ray": "ray"}


class MainRankError(TokenmillError):
    """Raised on the other ranks when the job has failed on the main one, which reports it."""


def launched_rank() -> int | None:
    """This process's rank, if a launcher started it as one of several."""
    for size, rank in _RANK_VARIABLES.items():
        if os.environ.get(size, "1") != "1" and os.environ.get(rank, "").isdigit():
            return int(os.environ[rank])
    return None


def executor_name(arguments: RunArguments) -> str:
    if arguments.executor != "auto":
        return arguments.executor
    return "ray" if arguments.ray_address else "local" if launched_rank() is None else "accelerate"


def is_main(arguments: RunArguments) -> bool:
    return executor_name(arguments) != "accelerate" or not launched_rank()


def run_job(arguments: RunArguments, kind: type[Outcome], job: Callable[["Executor"], Outcome]) -> Outcome:
    """Under a launcher, only the main rank runs `job`; every rank returns its result."""
    name = executor_name(arguments)
    if name == "ray" and launched_rank() is not None:
        raise TokenmillError("Ray starts its own workers. Run the script once, without torchrun or accelerate launch.")
    if name in _EXTRAS and importlib.util.find_spec(name) is None:
        cause = f"--executor {name}" if launched_rank() is None else "Sharing the work between a launcher's ranks"
        raise TokenmillError(f"{cause} needs {name}. In tokenmill's folder, run: pip install '.[{_EXTRAS[name]}]'")
    if name == "accelerate":
        return _run_on_ranks(arguments, kind, job)
    if name == "ray":
        from .ray import RayCluster

        with RayCluster(arguments.ray_address, arguments.num_workers) as cluster:
            return job(cluster)
    from .local import Local

    with Local(arguments.num_workers or usable_cores()) as local:
        return job(local)


def _run_on_ranks(arguments: RunArguments, kind: type[Outcome], job: Callable[["Executor"], Outcome]) -> Outcome:
    from .ranks import Ranks
    from .wire import forwarding_log, from_plain, to_plain

    with Ranks(arguments.num_workers) as ranks:
        if not ranks.is_main:
            with forwarding_log():
                outcome = ranks.serve()
            if "error" in outcome:
                raise MainRankError(outcome["error"])
            return from_plain(outcome["result"], kind)
        try:
            result = job(ranks)
        except Exception as error:
            with contextlib.suppress(TokenmillError):
                ranks.dismiss({"error": str(error)})
            raise
        ranks.dismiss({"result": to_plain(result)})
        return result
