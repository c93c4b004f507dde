"""An executor maps a task over items, in order. This one uses threads, and the others change where an item runs."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

from ..progress import Progress, can_draw_bars
from ..storage.store import Store

Item = TypeVar("Item")
Result = TypeVar("Result")
# A task calls this with the bytes that it has just worked through.
Advance = Callable[[int], None]
# A task may run on another machine, so it must pickle: a function of a module, or a `functools.partial` of one.
# A worker keeps it between items, with whatever it has cached. Running an item twice must do no harm.
Task = Callable[[Item, Advance], Result]


class Executor:
    """An executor runs items on threads of this process, since the kernels release the GIL. Use it in a `with`."""

    is_local = True  # all workers are on this machine
    shares_memory = True  # they are threads, so a large result costs nothing to hand over
    show_progress = False

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="tokenmill")

    def begin(self, shared_folder: Store, input_bytes: int) -> None:
        """Call this before the first `map`, with a folder that every worker must see and the size of the job."""

    def map(
        self, task: Task[Item, Result], items: Iterable[Item], progress: Progress | None = None, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        """Yield each item with its result, in order, so that the first error in the corpus is the one raised.

        About `lead` items for each worker are started ahead. Closing the generator stops those, and waits.
        """
        is_abandoned = threading.Event()

        def advance(size: int) -> None:
            if is_abandoned.is_set():
                raise CancelledError
            if progress:
                progress.advance(size)

        start = self._starter(task, advance)
        waiting = iter(items)
        started: deque[tuple[Item, Any]] = deque()
        try:
            while True:
                for item in itertools.islice(waiting, lead * self.workers - len(started)):
                    started.append((item, start(item)))
                if not started:
                    return
                item, future = started.popleft()
                yield item, self._finish(future, advance)
        finally:
            is_abandoned.set()
            self._abandon([future for _, future in started])

    def _starter(self, task: Task[Item, Result], advance: Advance) -> Callable[[Item], Any]:
        """Return a function that starts an item, and gives its future."""
        return lambda item: self._threads.submit(task, item, advance)

    def _finish(self, future: Any, advance: Advance) -> Any:
        return future.result()

    def _abandon(self, futures: list[Any]) -> None:
        wait([future for future in futures if not future.cancel()])

    def progress(self, label: str, total: int | None = None) -> Progress:
        return Progress(label, total, shown=self.show_progress)

    @property
    def draws_bars(self) -> bool:
        """Libraries that draw progress bars of their own may do so."""
        return self.show_progress and can_draw_bars()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
