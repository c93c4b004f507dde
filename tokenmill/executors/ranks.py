"""Share items between the ranks that torchrun or accelerate started.

The main rank runs the job, and the others serve it. Work goes in rounds: the main rank announces some items,
each rank runs every nth on its own threads, and all exchange their replies.
"""

import itertools
import json
import os
from collections.abc import Callable, Generator, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState

from ..errors import TokenmillError
from ..progress import Progress
from .base import Advance, Executor, Item, Result
from .cores import usable_cores
from .launching import launched_rank
from .threads import Threads
from .wire import Dispatcher, Reply, run_item, write_item

# The others wait while the main rank merges or downloads, for however long. A rank that dies is noticed at
# once all the same, by its closed connections.
PATIENCE = timedelta(days=365)


class Ranks(Executor):
    def __init__(self, threads: int | None) -> None:
        self._state = PartialState(cpu=True)  # or the state that the caller's program has already set up
        self.is_main: bool = self._state.is_main_process
        self._ranks: int = self._state.num_processes
        if self._ranks == 1 and launched_rank() is not None:
            raise TokenmillError("accelerate sees one process where the launcher started several. Start with torchrun.")
        self._group = dist.new_group(backend="gloo", timeout=PATIENCE) if self._ranks > 1 else None
        self._threads = Threads(threads or max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))
        self.workers = self._ranks * self._threads.workers
        self._dispatcher: Dispatcher | None = None
        self._turn = 0  # the rank that gets the next item

    def begin(self, shared_folder: Path, input_bytes: int) -> None:
        self._dispatcher = Dispatcher(shared_folder)

    def map(
        self, task: Callable[[Item, Advance], Result], items: Iterable[Item], progress: Progress, *, lead: int = 4
    ) -> Generator[tuple[Item, Result], None, None]:
        assert self._dispatcher
        description, waiting = self._dispatcher.describe(task), iter(items)
        # A round ends with its slowest item, so it is long wherever reading ahead does no harm.
        while batch := list(itertools.islice(waiting, lead * lead * self.workers)):
            request = {"task": description, "items": [write_item(item) for item in batch], "turn": self._turn}
            self._turn = (self._turn + len(batch)) % self._ranks
            replies = self._run_round(self._announce(request))
            for number, item in enumerate(batch):
                reply = replies[str(number)]  # a rank stops at its first error, which is raised before any gap
                progress.advance(reply["bytes"])
                progress.settle(item, reply["bytes"])
                yield item, self._dispatcher.result(task, reply)

    def serve(self) -> dict[str, Any]:
        """On the other ranks: work until the main one announces the outcome."""
        while "items" in (message := self._announce(None)):
            self._run_round(message)
        return message

    def dismiss(self, outcome: dict[str, Any]) -> None:
        if self._dispatcher:
            self._dispatcher.log_shares()
        self._announce(outcome)

    def close(self) -> None:
        self._threads.close()

    def _run_round(self, request: dict[str, Any]) -> dict[str, Reply]:
        rank = self._state.process_index

        def run(number: int, advance: Advance) -> Reply:
            return run_item(request["task"], request["items"][number], f"rank {rank}", advance)

        mine, numbers = {}, range((rank - request["turn"]) % self._ranks, len(request["items"]), self._ranks)
        results = self._threads.map(run, numbers, Progress("", shown=False))
        for number, reply in results:
            mine[number] = reply
            if "error" in reply:
                results.close()
        return {number: reply for replies in self._exchange(mine) for number, reply in replies.items()}

    def _announce(self, message: dict[str, Any] | None) -> dict[str, Any]:
        if self._group is None:
            return message or {}
        data = _to_tensor(message)
        size = torch.tensor([len(data)])
        self._collective(dist.broadcast, size, 0)
        data = data if self.is_main else torch.empty(int(size), dtype=torch.uint8)
        self._collective(dist.broadcast, data, 0)
        return dict(_from_tensor(data))

    def _exchange(self, mine: object) -> list[Any]:
        """The main rank gets every rank's value, and the others nothing."""
        data = _to_tensor(mine)
        if self._group is None:
            return [_from_tensor(data)]
        size = torch.tensor([len(data)])
        self._collective(dist.all_reduce, size, dist.ReduceOp.MAX)
        padded = torch.nn.functional.pad(data, (0, int(size) - len(data)), value=ord(" "))
        gathered = [torch.empty_like(padded) for _ in range(self._ranks)] if self.is_main else None
        self._collective(dist.gather, padded, gathered, 0)
        return [_from_tensor(each) for each in gathered or ()]

    def _collective(self, operation: Callable[..., object], *args: object) -> None:
        try:
            operation(*args, group=self._group)
        except RuntimeError as error:
            raise TokenmillError("Another rank has stopped. Run the same command to resume.") from error


def _to_tensor(value: object) -> Any:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _from_tensor(data: Any) -> Any:
    return json.loads(data.numpy().tobytes())
