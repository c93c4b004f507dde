"""Run items on this machine: on threads, or where there are many cores and much text, on a process each."""

from collections.abc import Generator, Iterable

from ..progress import Progress
from ..storage.store import Store
from .base import Executor, Item, Result, Task
from .threads import Threads

# Threads hold the GIL for about an eighth of their time (docs/performance.md), so past this many they queue for it.
MAX_THREADS = 8
# A process takes about a second to start, which less text than this would not win back.
MIN_BYTES_FOR_PROCESSES = 1 << 30
MIN_PYTHON_BYTES_FOR_PROCESSES = 1 << 25  # where Python goes through all of it, as it does through conversations


class Local(Executor):
    is_local = True
    shares_memory = True

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._pool: Executor = Threads(workers)

    def begin(self, shared_folder: Store, input_bytes: int) -> None:
        if self.shares_memory and self._is_worth_processes(input_bytes):
            from .processes import Processes

            self._pool.close()
            self._pool = Processes(self.workers, shared_folder)
            self.shares_memory = False

    def _is_worth_processes(self, input_bytes: int) -> bool:
        if self.holds_gil:
            return self.workers > 1 and input_bytes >= MIN_PYTHON_BYTES_FOR_PROCESSES
        return self.workers > MAX_THREADS and input_bytes >= MIN_BYTES_FOR_PROCESSES

    def map(
        self, task: Task[Item, Result], items: Iterable[Item], progress: Progress | None = None, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        return self._pool.map(task, items, progress, lead=lead)

    def close(self) -> None:
        self._pool.close()
