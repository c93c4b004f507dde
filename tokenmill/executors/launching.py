"""Choose the executor, and run a job on it."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

from ..cores import launched_rank, usable_cores
from ..errors import TokenmillError
from .base import Executor, Result
from .local import Local

_EXTRAS = {"accelerate": "distributed", "ray": "ray"}


@dataclass(frozen=True)
class Workers:
    """This says where a job runs. None of this affects its result."""

    executor: str = "local"  # or accelerate, or ray
    count: int | None = None  # of cores; under accelerate, for each rank
    ray_address: str | None = None
    show_progress: bool = False
    holds_gil: bool = False  # the job's tasks are mostly Python, which threads cannot run at once


def run_job(workers: Workers, job: Callable[[Executor], Result]) -> Result:
    """Under accelerate, only the main rank runs `job`; every rank returns its result."""
    _require_usable(workers.executor)

    def run(executor: Executor) -> Result:
        executor.show_progress = workers.show_progress
        return job(executor)

    if workers.executor == "accelerate":
        from .ranks import Ranks

        with Ranks(workers.count) as ranks:
            return ranks.run(run)
    if workers.executor == "ray":
        from .ray import RayCluster

        with RayCluster(workers.ray_address, workers.count) as cluster:
            return run(cluster)
    with Local(workers.count or usable_cores(), holds_gil=workers.holds_gil) as local:
        return run(local)


def _require_usable(name: str) -> None:
    is_launched = launched_rank() is not None
    if name == "ray" and is_launched:
        raise TokenmillError("Ray starts its own workers. Run the script once, without torchrun or accelerate launch.")
    if name in _EXTRAS and importlib.util.find_spec(name) is None:
        cause = "Sharing the work between a launcher's ranks" if is_launched else f"--executor {name}"
        raise TokenmillError(f"{cause} needs {name}. In tokenmill's folder, run: pip install '.[{_EXTRAS[name]}]'")
