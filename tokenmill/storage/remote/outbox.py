"""Upload finished files in the background, so that a run needs local disk for a few of them only."""

import collections
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from ..store import Store
from .commit import Inbox

MAX_SENDING = 3  # sets of files; whoever has another one waits


class Outbox:
    """Use it as a context manager."""

    def __init__(self, inbox: Inbox, local: Store) -> None:
        self.inbox = inbox
        self._local = local
        self._pool = ThreadPoolExecutor(MAX_SENDING, "tokenmill-upload")
        self._sending: collections.deque[Future[None]] = collections.deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def send(self, names: Sequence[str], *, spent: Sequence[str]) -> None:
        """Once all of `names` are uploaded, they and the `spent` files are removed here."""

        def upload() -> None:
            self.inbox.upload(self._local, names)
            for name in (*names, *spent):
                self._local.remove(name)

        self.wait(until_left=MAX_SENDING - 1)
        self._sending.append(self._pool.submit(upload))

    def wait(self, until_left: int = 0) -> None:
        """An upload's error is raised here."""
        while len(self._sending) > until_left:
            self._sending.popleft().result()
