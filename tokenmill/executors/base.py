"""What all executors share."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from ..progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")
Handle = TypeVar("Handle")
# A task calls this with the bytes that it has just worked through.
Advance = Callable[[int], None]


class AbandonedError(Exception):
    """Ends a task whose result nobody waits for."""


class Task:
    """Marks a dataclass that may run on another machine, with `__call__(self, item: A, advance: Advance) -> B`.

    Its fields, A and B travel as JSON, and are small: text, ids and counts go through files. A worker keeps
    the task between items, and with it whatever it has cached. Running an item twice must do no harm.
    """


class Executor:
    workers: int
    is_local = False

    def begin(self, shared_folder: Path, input_bytes: int) -> None:
        """Called once it is known that there is work to do, and where its files go."""

    def map(
        self, task: Callable[[Item, Advance], Result], items: Iterable[Item], progress: Progress, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        """Yield results in the items' order, so that the first error in the corpus is the one raised.

        About `lead` items for each worker are started ahead. Closing the generator stops those, and waits.
        """
        raise NotImplementedError

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()


def in_order(
    items: Iterable[Item],
    window: int,
    start: Callable[[Item], Handle],
    finish: Callable[[Item, Handle], Result],
    abandon: Callable[[list[Handle]], Any],
) -> Generator[tuple[Item, Result], None, None]:
    waiting = iter(items)
    started: deque[tuple[Item, Handle]] = deque()
    try:
        while True:
            started.extend((item, start(item)) for item in itertools.islice(waiting, window - len(started)))
            if not started:
                return
            item, handle = started.popleft()
            yield item, finish(item, handle)
    finally:
        abandon([handle for _, handle in started])
