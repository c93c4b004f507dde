"""Run units on threads of this process. The kernels release the GIL."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ..corpus.units import Unit
from ..progress import Progress

Result = TypeVar("Result")
# A task calls this with the bytes of text that it has just worked through.
Advance = Callable[[int], None]


class _AbandonedError(Exception):
    """Ends a task whose result nobody waits for."""


def map_units(
    task: Callable[[Unit, Advance], Result], units: Iterable[Unit], workers: int, progress: Progress, *, lead: int = 4
) -> Generator[tuple[Unit, Result], None, None]:
    """Yield results in the units' order, so that the first error in the corpus is the one raised.

    At most `lead` units for each worker are started ahead. Closing the generator stops those.
    """
    abandoned = threading.Event()

    def run(unit: Unit) -> Result:
        done = 0

        def advance(text_bytes: int) -> None:
            nonlocal done
            if abandoned.is_set():
                raise _AbandonedError
            done += text_bytes
            progress.advance(text_bytes)

        result = task(unit, advance)
        progress.settle(unit, done)
        return result

    waiting = iter(units)
    started: deque[tuple[Unit, Future[Result]]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="tokenmill")
    try:
        while True:
            for unit in itertools.islice(waiting, lead * workers - len(started)):
                started.append((unit, pool.submit(run, unit)))
            if not started:
                return
            unit, future = started.popleft()
            yield unit, future.result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
