"""Run items on threads of this process. The kernels release the GIL."""

import threading
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from ..progress import Progress
from .base import Executor, Item, Result, Task, in_order


class _AbandonedError(Exception):
    """Ends a task whose result nobody waits for."""


class Threads(Executor):
    is_local = True
    shares_memory = True

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="tokenmill")

    def map(
        self, task: Task[Item, Result], items: Iterable[Item], progress: Progress | None = None, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        abandoned = threading.Event()

        def advance(size: int) -> None:
            if abandoned.is_set():
                raise _AbandonedError
            if progress:
                progress.advance(size)

        def start(item: Item) -> Future[Result]:
            return self._pool.submit(task, item, advance)

        def abandon(futures: list[Future[Result]]) -> None:
            abandoned.set()
            cancel_or_wait(futures)

        return in_order(items, window=lead * self.workers, start=start, finish=Future.result, abandon=abandon)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def cancel_or_wait(futures: list[Future[Result]]) -> None:
    wait([future for future in futures if not future.cancel()])
