"""Run items on threads of this process. The kernels release the GIL."""

import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from ..progress import Progress
from .base import AbandonedError, Advance, Executor, Item, Result, in_order


class Threads(Executor):
    is_local = True

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="tokenmill")

    def map(
        self, task: Callable[[Item, Advance], Result], items: Iterable[Item], progress: Progress, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        abandoned = threading.Event()

        def run(item: Item) -> Result:
            done = 0

            def advance(size: int) -> None:
                nonlocal done
                if abandoned.is_set():
                    raise AbandonedError
                done += size
                progress.advance(size)

            result = task(item, advance)
            progress.settle(item, done)
            return result

        def abandon(futures: list[Future[Result]]) -> None:
            abandoned.set()
            wait([future for future in futures if not future.cancel()])

        def start(item: Item) -> Future[Result]:
            return self._pool.submit(run, item)

        return in_order(items, lead * self.workers, start, lambda _, future: future.result(), abandon)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def map_units(
    task: Callable[[Item, Advance], Result], units: Iterable[Item], workers: int, progress: Progress, *, lead: int = 4
) -> Generator[tuple[Item, Result], None, None]:
    """`Threads.map`, for a task that never leaves this process."""
    with Threads(workers) as threads:
        yield from threads.map(task, units, progress, lead=lead)
