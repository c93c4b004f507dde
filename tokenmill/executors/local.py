"""Items run on this machine: on threads, or where there are many cores and much text, on a process each.

The processes are loky's, which unlike multiprocessing never runs the user's script again.
"""

import contextlib
import gc
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from typing import Any

from tqdm import tqdm

from ..cores import YOUNG_OBJECTS
from ..errors import TokenmillError
from ..storage.store import Store
from .base import Advance, Executor, Item, Result, Task
from .remote import Driver, PackedTask, Reply, forwarding_log, run_packed

# Threads hold the GIL for about an eighth of their time, so past this many they queue for it.
MAX_THREADS = 8
# A process takes about a second to start, which less text than this would not win back.
MIN_BYTES_FOR_PROCESSES = 1 << 30
MIN_PYTHON_BYTES_FOR_PROCESSES = 1 << 28  # times the further workers, where tasks are Python, as for conversations


class Local(Executor):
    def __init__(self, workers: int, *, holds_gil: bool) -> None:
        """Tasks that are mostly Python hold the GIL, so threads cannot run them at once."""
        super().__init__(workers)
        self._holds_gil = holds_gil

    def begin(self, shared_folder: Store, input_bytes: int) -> None:
        if self._driver is None and self._is_worth_processes(input_bytes):
            import loky
            from loky.backend import get_context

            self._driver = Driver(shared_folder)
            self._lifeline = get_context().Pipe(duplex=False)  # only this process holds the end that writes
            one_thread_each = {"RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            self._processes = loky.ProcessPoolExecutor(
                self.workers, initializer=_set_up, initargs=self._lifeline[:1], env=one_thread_each
            )

    def _is_worth_processes(self, input_bytes: int) -> bool:
        if self._holds_gil:
            return input_bytes * (self.workers - 1) > MIN_PYTHON_BYTES_FOR_PROCESSES
        return self.workers > MAX_THREADS and input_bytes >= MIN_BYTES_FOR_PROCESSES

    def _starter(self, task: Task[Item, Result], advance: Advance) -> Callable[[Item], Any]:
        if self._driver is None:
            return super()._starter(task, advance)
        packed = self._driver.pack(task)

        def start(item: Item) -> Any:
            with _noticing_lost_workers():
                return self._processes.submit(_run, packed, pickle.dumps(item))

        return start

    def _finish(self, future: Any, advance: Advance) -> Any:
        with _noticing_lost_workers():
            result = future.result()
        return self._driver.receive(result, advance) if isinstance(result, Reply) and self._driver else result

    def close(self) -> None:
        super().close()
        if self._driver:
            self._processes.shutdown(kill_workers=True)


@contextlib.contextmanager
def _noticing_lost_workers() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise TokenmillError(
            "A worker process has ended, perhaps for lack of memory. "
            "Run the same command to resume, with a lower --num_workers if it happens again."
        ) from None


def _run(packed: PackedTask, pickled_item: bytes) -> Reply:
    with forwarding_log():
        return run_packed(packed, pickled_item, f"process {os.getpid()}")


def _set_up(lifeline: Any) -> None:
    """A worker leaves Ctrl-C to its parent, and ends with it: on any system, a pipe closes when its holder ends."""

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(YOUNG_OBJECTS)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would be reported as leaked
    threading.Thread(target=watch, daemon=True).start()
