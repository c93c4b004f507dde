"""Run items as Ray tasks. Ray places them, keeps its worker processes, and retries the item of one that is lost."""

import logging
import os
import pickle
from collections.abc import Callable
from typing import Any

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray

from ..cores import usable_cores
from ..errors import TokenmillError
from ..storage.store import Store
from .base import Advance, Item, Result, Task
from .processes import Driver, PackedTask, Reply, forwarding_log, run_packed

RETRIES = 3
OBJECT_STORE_BYTES = 1 << 28  # of a Ray that we start: text and ids do not pass through it


def tokenmill_item(packed: PackedTask, pickled_item: bytes) -> Reply:
    """Run one item on a worker. Ray shows this function's name in its process list."""
    os.environ.setdefault("RAYON_NUM_THREADS", "1")
    with forwarding_log():
        return run_packed(packed, pickled_item, f"node {ray.get_runtime_context().get_node_id()[:8]}")


class RayCluster(Driver):
    """This executor joins the cluster at an address, or the one that is connected, or else starts one here."""

    is_local = False

    def __init__(self, address: str | None, workers: int | None) -> None:
        super().__init__(workers or 1)
        self._address = address
        self._wanted_workers = workers
        self._is_ours = False

    def begin(self, shared_folder: Store, input_bytes: int) -> None:
        super().begin(shared_folder, input_bytes)
        if not ray.is_initialized():
            self._is_ours = True
            self._connect()
        self.workers = self._wanted_workers or max(int(ray.cluster_resources().get("CPU", 1)), 1)
        self._remote = ray.remote(num_cpus=1, max_retries=RETRIES, scheduling_strategy="SPREAD")(tokenmill_item)

    def _connect(self) -> None:
        options: dict[str, Any] = {"address": self._address}
        if self._address is None:
            cores = self._wanted_workers or usable_cores()
            options = {"address": "local", "num_cpus": cores, "object_store_memory": OBJECT_STORE_BYTES}
            options["include_dashboard"] = False
        try:
            ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:  # a node that is slow to start is a bare Exception
            what = f"join the Ray cluster at --ray_address {self._address}" if self._address else "start Ray"
            raise TokenmillError(f"Could not {what} ({_last_line(error)}). Check `ray status`.") from None

    def _starter(self, task: Task[Item, Result], advance: Advance) -> Callable[[Item], Any]:
        packed = ray.put(self._pack(task))
        return lambda item: self._remote.remote(packed, pickle.dumps(item))

    def _finish(self, future: Any, advance: Advance) -> Any:
        try:
            reply = ray.get(future)
        except ray.exceptions.RayError as error:
            raise TokenmillError(
                f"Ray could not run a chunk ({_last_line(error)}). Check that every node is up, has memory to "
                "spare and has tokenmill installed; then run the same command to resume."
            ) from None
        return self._receive(reply, advance)

    def _abandon(self, futures: list[Any]) -> None:
        for future in futures:
            ray.cancel(future)
        if futures:
            ray.wait(futures, num_returns=len(futures))

    def close(self) -> None:
        self._log_shares()
        if self._is_ours:
            ray.shutdown()


def _last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:300].rstrip(".")
