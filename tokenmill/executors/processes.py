"""Run items on a process each, through loky, which unlike multiprocessing never runs the user's script again."""

import gc
import os
import pickle
import signal
import threading
import time
from collections.abc import Generator, Iterable
from concurrent.futures import BrokenExecutor, Future

import loky
from tqdm import tqdm

from ..cores import YOUNG_OBJECTS
from ..errors import TokenmillError
from ..progress import Progress
from ..storage.store import Store
from .base import Executor, Item, Result, Task, in_order
from .remote import Driver, PackedTask, Reply, forwarding_log, run_packed
from .threads import cancel_or_wait

WATCH_SECONDS = 0.2


class Processes(Executor):
    is_local = True

    def __init__(self, workers: int, shared_folder: Store) -> None:
        self.workers = workers
        self._driver = Driver(shared_folder)
        one_thread_each = {"RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._pool = loky.ProcessPoolExecutor(
            workers, initializer=_set_up, initargs=(os.getpid(),), env=one_thread_each
        )

    def map(
        self, task: Task[Item, Result], items: Iterable[Item], progress: Progress | None = None, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        packed = self._driver.pack(task)

        def start(item: Item) -> Future[Reply]:
            return self._pool.submit(_run, packed, pickle.dumps(item))

        def finish(future: Future[Reply]) -> Result:
            return self._driver.receive(future.result(), progress)

        try:
            yield from in_order(items, window=lead * self.workers, start=start, finish=finish, abandon=cancel_or_wait)
        except BrokenExecutor:
            raise TokenmillError(
                "A worker process has ended, perhaps for lack of memory. "
                "Run the same command to resume, with a lower --num_workers if it happens again."
            ) from None

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


def _run(packed: PackedTask, pickled_item: bytes) -> Reply:
    with forwarding_log():
        return run_packed(packed, pickled_item, f"process {os.getpid()}")


def _set_up(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive one that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(WATCH_SECONDS)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(YOUNG_OBJECTS)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would be reported as leaked
    threading.Thread(target=watch, daemon=True).start()
