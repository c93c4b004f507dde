"""Run items as Ray tasks. Ray places them, keeps its worker processes, and retries the item of one that is lost."""

import logging
import os
import pickle
from collections.abc import Generator, Iterable
from typing import Any

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray

from ..cores import usable_cores
from ..errors import TokenmillError
from ..progress import Progress
from ..storage.store import Store
from .base import Executor, Item, Result, Task, in_order
from .remote import Driver, PackedTask, Reply, forwarding_log, run_packed

RETRIES = 3
OBJECT_STORE_BYTES = 1 << 28  # of a Ray that we start: text and ids do not pass through it


def tokenmill_item(packed: PackedTask, pickled_item: bytes) -> Reply:
    os.environ.setdefault("RAYON_NUM_THREADS", "1")
    with forwarding_log():
        return run_packed(packed, pickled_item, f"node {ray.get_runtime_context().get_node_id()[:8]}")


class RayCluster(Executor):
    def __init__(self, address: str | None, workers: int | None) -> None:
        self._address = address
        self._wanted_workers = workers
        self._driver: Driver | None = None
        self._is_ours = False

    def begin(self, shared_folder: Store, input_bytes: int) -> None:
        self._driver = self._driver or Driver(shared_folder)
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

    def map(
        self, task: Task[Item, Result], items: Iterable[Item], progress: Progress | None = None, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        assert self._driver
        driver = self._driver
        packed = ray.put(driver.pack(task))

        def start(item: Item) -> Any:
            return self._remote.remote(packed, pickle.dumps(item))

        def finish(handle: Any) -> Result:
            try:
                reply = ray.get(handle)
            except ray.exceptions.RayError as error:
                raise TokenmillError(
                    f"Ray could not run a chunk ({_last_line(error)}). Check that every node is up, has memory to "
                    "spare and has tokenmill installed; then run the same command to resume."
                ) from None
            return driver.receive(reply, progress)

        def abandon(handles: list[Any]) -> None:
            for handle in handles:
                ray.cancel(handle)
            if handles:
                ray.wait(handles, num_returns=len(handles))

        return in_order(items, window=lead * self.workers, start=start, finish=finish, abandon=abandon)

    def close(self) -> None:
        if self._driver:
            self._driver.log_shares()
        if self._is_ours:
            ray.shutdown()


def _last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:300].rstrip(".")
