"""Share items between the ranks that torchrun or accelerate started.

The main rank runs the job, and the others serve it. Work goes in rounds: the main rank announces some items,
each rank runs every nth on its own threads, and the main rank gathers the replies.
"""

import contextlib
import itertools
import os
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from accelerate import PartialState

from ..cores import MainRankError, launched_rank, usable_cores
from ..errors import TokenmillError
from ..progress import Progress
from .base import Advance, Executor, Item, Result, Task
from .processes import Driver, PackedTask, Reply, forwarding_log, run_packed

# The others wait while the main rank merges or downloads, for however long. A rank that dies is noticed at
# once all the same, by its closed connections. accelerate's own `broadcast_object_list` and `gather_object`
# take no group, so they would time out with the default one.
PATIENCE = timedelta(days=365)


class Ranks(Driver):
    """This executor exists on every rank. Each calls `run`."""

    is_local = False

    def __init__(self, threads: int | None) -> None:
        try:
            state = PartialState(cpu=True)  # or the state that the caller's program has already set up
        except (ValueError, RuntimeError) as error:
            raise TokenmillError(
                f"The launcher's ranks cannot find each other ({' '.join(str(error).split())[:200].rstrip('.')}). "
                "Start with torchrun, or set MASTER_ADDR and MASTER_PORT to the first rank's host and a free port."
            ) from None
        self._rank: int = state.process_index
        self._ranks: int = state.num_processes
        if self._ranks == 1 and launched_rank() is not None:
            raise TokenmillError("accelerate sees one process where the launcher started several. Start with torchrun.")
        self._group = dist.new_group(backend="gloo", timeout=PATIENCE) if self._ranks > 1 else None
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._own = Executor(threads or max(usable_cores() // ranks_here, 1))
        super().__init__(self._ranks * self._own.workers)
        self._next_rank = 0

    def run(self, job: Callable[[Executor], Result]) -> Result:
        """Every rank calls this. The main one runs `job`, and all return its result."""
        if self._rank:
            return self._serve()
        try:
            outcome = Reply("rank 0", job(self))
        except Exception as error:
            with contextlib.suppress(TokenmillError):
                self._broadcast(Reply("rank 0", error=MainRankError(str(error))))
            raise
        self._log_shares()
        return self._broadcast(outcome).result

    def map(
        self, task: Task[Item, Result], items: Iterable[Item], progress: Progress | None = None, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        packed = self._pack(task)
        waiting = iter(items)
        # A round ends with its slowest item, so it is long wherever reading ahead does no harm.
        while some := list(itertools.islice(waiting, lead * lead * self.workers)):
            announced = self._broadcast((packed, list(map(pickle.dumps, some)), self._next_rank))
            self._next_rank = (self._next_rank + len(some)) % self._ranks
            replies = self._run_round(*announced)
            for number, item in enumerate(some):  # a rank stops at its first error, which is raised before any gap
                yield item, self._receive(replies[number], progress.advance if progress else lambda size: None)

    def close(self) -> None:
        self._own.close()
        if self._group is not None:
            dist.destroy_process_group(self._group)
            self._group = None  # joins Gloo's threads: one still at work as Python exits aborts the process

    def _serve(self) -> Any:
        with forwarding_log():
            while not isinstance(message := self._broadcast(None), Reply):
                self._run_round(*message)
        if message.error:
            raise message.error
        return message.result

    def _run_round(self, task: PackedTask, items: list[bytes], first_rank: int) -> dict[int, Reply]:
        """Run this rank's share of the items, of which `first_rank` has the first. Only rank 0 gets the replies."""

        def run(number: int, advance: Advance) -> Reply:
            return run_packed(task, items[number], f"rank {self._rank}")

        first = (self._rank - first_rank) % self._ranks
        results = self._own.map(run, range(first, len(items), self._ranks))
        own = {}
        for number, reply in results:
            own[number] = reply
            if reply.error:
                results.close()
        return {number: reply for replies in self._gather(own) for number, reply in replies.items()}

    def _broadcast(self, message: Any) -> Any:
        """Return the main rank's message, on every rank."""
        box = [message]
        if self._group is not None:
            with _noticing_lost_ranks():
                dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def _gather(self, own: Any) -> list[Any]:
        if self._group is None:
            return [own]
        gathered = None if self._rank else [None] * self._ranks
        with _noticing_lost_ranks():
            dist.gather_object(own, gathered, 0, self._group)
        return gathered or []


@contextlib.contextmanager
def _noticing_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TokenmillError("Another rank has stopped. Run the same command to resume.") from error
