"""Run items in other processes: the driver packs a task, a worker runs it, and a reply comes back.

Tasks, items and results are pickled, between this job's own processes only. Bulk data goes through files. On this
machine the processes are loky's, which unlike multiprocessing never runs the user's script again.
"""

import contextlib
import functools
import gc
import logging
import logging.handlers
import os
import pickle
import queue
import signal
import socket
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm

from .. import __version__
from ..cores import YOUNG_OBJECTS
from ..errors import TokenmillError
from ..storage.locations import Location
from ..storage.network import StoreError
from ..storage.store import Store, unique_name
from .base import Advance, Executor, Item, Result, Task

logger = logging.getLogger(__name__)
# Threads hold the GIL for about an eighth of their time, so past this many they queue for it.
MAX_THREADS = 8
# A process takes about a second to start, which less text than this would not win back.
MIN_BYTES_FOR_PROCESSES = 1 << 30
MIN_PYTHON_BYTES_FOR_PROCESSES = 1 << 28  # times the further workers, where tasks are Python, as for conversations
MAX_LISTED_WORKERS = 16
KEPT_TASKS = 2  # a stream can take turns at two: encoding chunks, and writing shards
_unsent_log: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()  # of a worker, until its next reply
_unpacking = threading.Lock()  # so that threads that start together share one task


class PackedTask(NamedTuple):
    """A packed task holds the pickled task, and what a worker checks before it opens that."""

    version: str
    working_directory: str
    shared_folder: Location  # absolute
    token: str  # a file there
    pickled: bytes


@dataclass
class Reply:
    """A reply holds what a task returned, raised and logged on a worker."""

    worker: str
    result: Any = None
    error: Exception | None = None
    bytes: int = 0  # of progress
    log: list[logging.LogRecord] = field(default_factory=list)


class Driver(Executor):
    """A driver sends tasks to other processes. It leaves a token in the shared folder, which each must see."""

    shares_memory = False

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._done_by: Counter[str] = Counter()

    def begin(self, shared_folder: Store, input_bytes: int) -> None:
        self._folder = shared_folder.location if shared_folder.is_remote else shared_folder.path.absolute()
        self._token = f"token-{unique_name()}"
        shared_folder.write_bytes(self._token, b"")

    def _pack(self, task: object) -> PackedTask:
        return PackedTask(__version__, os.getcwd(), self._folder, self._token, pickle.dumps(task))

    def _receive(self, reply: Reply, advance: Advance) -> Any:
        """Return what the task returned on its worker. What it logged or raised there happens here."""
        for record in reply.log:
            logger.log(record.levelno, "%s", record.message)
        if reply.error:
            raise reply.error
        advance(reply.bytes)
        self._done_by[reply.worker] += 1
        return reply.result

    def _log_shares(self) -> None:
        shares = sorted(self._done_by.items())
        if len(shares) > MAX_LISTED_WORKERS:
            counts = self._done_by.values()
            logger.info("Work items: %d to %d on each of %d workers.", min(counts), max(counts), len(shares))
        elif shares:
            logger.info("Work items: %s.", ", ".join(f"{count:,} on {worker}" for worker, count in shares))


class Local(Driver):
    """This executor stays on this machine: on threads, or where there are many cores and much text, on processes."""

    shares_memory = True  # until `begin` starts processes

    def __init__(self, workers: int, *, holds_gil: bool) -> None:
        """Tasks that are mostly Python hold the GIL, so threads cannot run them at once."""
        super().__init__(workers)
        self._holds_gil = holds_gil
        self._processes: Any = None

    def begin(self, shared_folder: Store, input_bytes: int) -> None:
        if not self._processes and self._is_worth_processes(input_bytes):
            import loky
            from loky.backend import get_context

            super().begin(shared_folder, input_bytes)
            self._lifeline = get_context().Pipe(duplex=False)  # only this process holds the end that writes
            one_thread_each = {"RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            self._processes = loky.ProcessPoolExecutor(
                self.workers, initializer=_set_up, initargs=self._lifeline[:1], env=one_thread_each
            )
            self.shares_memory = False

    def _is_worth_processes(self, input_bytes: int) -> bool:
        if self._holds_gil:
            return input_bytes * (self.workers - 1) > MIN_PYTHON_BYTES_FOR_PROCESSES
        return self.workers > MAX_THREADS and input_bytes >= MIN_BYTES_FOR_PROCESSES

    def _starter(self, task: Task[Item, Result], advance: Advance) -> Callable[[Item], Any]:
        if not self._processes:
            return super()._starter(task, advance)
        packed = self._pack(task)

        def start(item: Item) -> Any:
            with _noticing_lost_workers():
                return self._processes.submit(_run, packed, pickle.dumps(item))

        return start

    def _finish(self, future: Any, advance: Advance) -> Any:
        with _noticing_lost_workers():
            result = future.result()
        return self._receive(result, advance) if isinstance(result, Reply) else result

    def close(self) -> None:
        super().close()
        if self._processes:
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


def run_packed(packed: PackedTask, pickled_item: bytes, worker: str) -> Reply:
    """Run an item on this worker. An error is not raised, but is part of the reply."""
    reply = Reply(worker)

    def advance(size: int) -> None:
        reply.bytes += size

    try:
        with _unpacking:
            task = _unpack(packed)
        reply.result = task(pickle.loads(pickled_item), advance)
    except TokenmillError as error:
        kind = StoreError if isinstance(error, StoreError) else TokenmillError
        reply.error = kind(str(error))
    except OSError as error:
        reply.error = OSError(error.errno, error.strerror or str(error), error.filename)
    except MemoryError:
        reply.error = MemoryError()
    except Exception:
        reply.error = RuntimeError(f"A task failed on {worker}:\n{traceback.format_exc()}")
    with contextlib.suppress(queue.Empty):
        while True:
            reply.log.append(_unsent_log.get_nowait())
    return reply


@functools.lru_cache(maxsize=KEPT_TASKS)
def _unpack(packed: PackedTask) -> Any:
    if packed.version != __version__:
        raise TokenmillError(
            f"A worker has tokenmill {__version__}, and the driver {packed.version}. Install the same one."
        )
    shared_folder = Store(packed.shared_folder)
    if not shared_folder.is_file(packed.token):
        folder = str(shared_folder).rpartition("/.tokenmill-")[0]
        raise TokenmillError(
            f"A worker on {socket.gethostname()} does not see the folder {folder} as the driver does. Put the "
            "output and the corpus in a bucket, or on a file system that every machine mounts at the same path."
        )
    with contextlib.suppress(OSError):  # it matters to relative paths only, and those then name the fault
        os.chdir(packed.working_directory)
    return pickle.loads(packed.pickled)


@contextlib.contextmanager
def forwarding_log() -> Iterator[None]:
    """Send what tokenmill logs in this process to the driver, while the `with` block runs."""
    package = logging.getLogger("tokenmill")
    usual = (package.level, package.handlers, package.propagate)
    package.setLevel(logging.INFO)
    package.handlers = [logging.handlers.QueueHandler(_unsent_log)]
    package.propagate = False
    try:
        yield
    finally:
        level, package.handlers, package.propagate = usual
        package.setLevel(level)
