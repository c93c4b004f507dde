"""Run items on this machine: on threads, or where there are many cores and much text, on a process each."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any

from ..errors import TokenmillError
from ..progress import Progress
from .base import AbandonedError, Advance, Item, Result
from .threads import Threads
from .wire import Dispatcher, Reply, write_item

# Threads hold the GIL for about an eighth of their time (docs/performance.md), so past this many they queue for it.
MAX_THREADS = 8
# A process takes about a second to start, which less text than this would not win back.
MIN_BYTES_FOR_PROCESSES = 1 << 30


class Local(Threads):
    """With processes, each thread has a child, and only passes it items."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._dispatcher: Dispatcher | None = None
        self._children: dict[int, _Child] = {}

    def begin(self, shared_folder: Path, input_bytes: int) -> None:
        if self.workers > MAX_THREADS and input_bytes >= MIN_BYTES_FOR_PROCESSES:
            self._dispatcher = Dispatcher(shared_folder)

    def map(
        self, task: Callable[[Item, Advance], Result], items: Iterable[Item], progress: Progress, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        if self._dispatcher:
            task = functools.partial(self._run_in_child, task, self._dispatcher.describe(task))
        return super().map(task, items, progress, lead=lead)

    def _run_in_child(self, task: object, description: str, item: object, advance: Advance) -> Any:
        assert self._dispatcher
        if threading.get_ident() not in self._children:
            self._children[threading.get_ident()] = _Child()
        return self._dispatcher.result(task, self._children[threading.get_ident()].run(description, item, advance))

    def close(self) -> None:
        super().close()
        for child in self._children.values():
            child.stop()


class _Child:
    """See child.py for what the two say to each other."""

    def __init__(self) -> None:
        start = f"import sys; sys.path[:] = {sys.path!r}; from {__package__}.child import serve; serve()"
        environment = os.environ | {"RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )

    def run(self, description: str, item: object, advance: Advance) -> Reply:
        self._say([description, write_item(item)])
        for line in self._process.stdout or ():
            message = json.loads(line)
            if isinstance(message, dict):
                return message
            try:
                advance(message)
            except AbandonedError:
                self._say(None)
        raise TokenmillError(
            f"A worker process ended with status {self._process.wait()}, perhaps for lack of memory. "
            "Run the same command to resume, with a lower --num_workers if it happens again."
        )

    def _say(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # reading its answer tells that it has ended
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
