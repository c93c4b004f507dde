"""Many requests run at once on threads, since each spends most of its time waiting."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
MAX_REQUESTS = 32


def thread_map(call: Callable[[Item], Result], items: Iterable[Item], at_once: int = MAX_REQUESTS) -> Iterator[Result]:
    """Yield each item's result in order, with that many calls started ahead on threads."""
    waiting = iter(items)
    pool = ThreadPoolExecutor(at_once, "tokenmill-request")
    try:
        started = collections.deque(pool.submit(call, item) for item in itertools.islice(waiting, at_once))
        while started:
            result = started.popleft().result()
            started.extend(pool.submit(call, item) for item in itertools.islice(waiting, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


def for_each(call: Callable[[Item], object], items: Iterable[Item]) -> None:
    collections.deque(thread_map(call, items), maxlen=0)


def prefetch_first(items: Iterator[Item]) -> Iterator[Item]:
    """Return the same items, of which the first is made now, on this thread."""
    return itertools.chain(list(itertools.islice(items, 1)), items)


def background() -> ThreadPoolExecutor:
    """Return the pool for single requests that start no others."""
    return _pool_of(os.getpid())


@functools.cache
def _pool_of(process: int) -> ThreadPoolExecutor:
    """A forked process inherits a pool, and none of its threads."""
    return ThreadPoolExecutor(2 * MAX_REQUESTS, "tokenmill-fetch")
