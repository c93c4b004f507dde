"""A task runs in another process in three steps: the driver packs it, a worker runs it, and a reply comes back.

Tasks, items and results are pickled, between this job's own processes only. Bulk data goes through files.
"""

import contextlib
import functools
import logging
import os
import pickle
import socket
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import __version__
from ..errors import TokenmillError
from ..storage.locations import Location
from ..storage.retries import StoreError
from ..storage.store import Store, unique_name

logger = logging.getLogger(__name__)
MAX_LISTED_WORKERS = 16
KEPT_TASKS = 2  # a stream can take turns at two: encoding chunks, and writing shards


class PackedTask(NamedTuple):
    """A packed task holds the pickled task, and what a worker checks before it opens that."""

    version: str
    working_directory: str
    shared_folder: Location  # absolute
    token: str  # a file there
    pickled: bytes


@dataclass
class Reply:
    worker: str
    result: Any = None
    error: Exception | None = None
    bytes: int = 0  # of progress
    log: list[tuple[int, str]] = field(default_factory=list)


class Driver:
    """The driver sends tasks. It leaves a token in the shared folder, which each worker must be able to see."""

    def __init__(self, shared_folder: Store) -> None:
        self._folder = shared_folder.location if shared_folder.is_remote else shared_folder.path.absolute()
        self._token = f"token-{unique_name()}"
        shared_folder.write_bytes(self._token, b"")
        self._done_by: Counter[str] = Counter()

    def pack(self, task: object) -> PackedTask:
        return PackedTask(__version__, os.getcwd(), self._folder, self._token, pickle.dumps(task))

    def receive(self, reply: Reply, advance: Callable[[int], None]) -> Any:
        """Return what the task returned on its worker. What it logged or raised there happens here."""
        for level, message in reply.log:
            logger.log(level, "%s", message)
        if reply.error:
            raise reply.error
        advance(reply.bytes)
        self._done_by[reply.worker] += 1
        return reply.result

    def log_shares(self) -> None:
        shares = sorted(self._done_by.items())
        if len(shares) > MAX_LISTED_WORKERS:
            counts = self._done_by.values()
            logger.info("Work items: %d to %d on each of %d workers.", min(counts), max(counts), len(shares))
        elif shares:
            logger.info("Work items: %s.", ", ".join(f"{count:,} on {worker}" for worker, count in shares))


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
    reply.log = _held_log.take()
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


class _HeldLog(logging.Handler):
    """This handler holds a worker's log records until its next reply."""

    def __init__(self) -> None:
        super().__init__()
        self._records: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._records.append((record.levelno, record.getMessage()))

    def take(self) -> list[tuple[int, str]]:
        records, self._records = self._records, []
        return records


_held_log = _HeldLog()
_unpacking = threading.Lock()  # so that threads that start together share one task


@contextlib.contextmanager
def forwarding_log() -> Iterator[None]:
    """Meanwhile, what tokenmill logs in this process goes to the driver."""
    package = logging.getLogger("tokenmill")
    usual = (package.level, package.handlers, package.propagate)
    package.setLevel(logging.INFO)
    package.handlers = [_held_log]
    package.propagate = False
    try:
        yield
    finally:
        level, package.handlers, package.propagate = usual
        package.setLevel(level)
