"""What all executors share."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, Self, TypeVar

from ..progress import Progress, can_draw_bars
from ..storage.store import Store

Item = TypeVar("Item")
Result = TypeVar("Result")
Handle = TypeVar("Handle")
# A task calls this with the bytes that it has just worked through.
Advance = Callable[[int], None]
# A task may run on another machine, so it must pickle: a function of a module, or a `functools.partial` of one.
# A worker keeps it between items, with whatever it has cached. Running an item twice must do no harm.
Task = Callable[[Item, Advance], Result]


class Executor:
    """Use it as a context manager."""

    workers: int
    is_local = False  # all workers are on this machine
    shares_memory = False  # they are threads, so a large result costs nothing to hand over
    show_progress = False
    holds_gil = False  # the job's tasks are mostly Python, which threads cannot run side by side

    def begin(self, shared_folder: Store, input_bytes: int) -> None:
        """Called before the first `map`, with a folder that every worker must see and the size of the job."""

    def map(
        self, task: Task[Item, Result], items: Iterable[Item], progress: Progress | None = None, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        """Yield each item with its result, in order, so that the first error in the corpus is the one raised.

        About `lead` items for each worker are started ahead. Closing the generator stops those, and waits.
        """
        raise NotImplementedError

    def progress(self, label: str, total: int | None = None) -> Progress:
        return Progress(label, total, shown=self.show_progress)

    @property
    def draws_bars(self) -> bool:
        """For the libraries that draw progress bars of their own."""
        return self.show_progress and can_draw_bars()

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def in_order(
    items: Iterable[Item],
    *,
    window: int,
    start: Callable[[Item], Handle],
    finish: Callable[[Handle], Result],
    abandon: Callable[[list[Handle]], Any],
) -> Generator[tuple[Item, Result], None, None]:
    """The loop of `Executor.map`: keep `window` items started, and finish the oldest."""
    waiting = iter(items)
    started: deque[tuple[Item, Handle]] = deque()
    try:
        while True:
            for item in itertools.islice(waiting, window - len(started)):
                started.append((item, start(item)))
            if not started:
                return
            item, handle = started.popleft()
            yield item, finish(handle)
    finally:
        abandon([handle for _, handle in started])
