"""A worker process of the local executor. It reads and writes lines of JSON.

In: [task, item] to run one, or null to abandon it. Out: a number for each step of progress, then the reply.
It ends when its input does, so it never outlives its parent.
"""

import json
import os
import queue
import signal
import sys
import threading

from .base import AbandonedError
from .wire import forwarding_log, run_item


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # so that no library's print lands among the answers
    requests: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
    abandoned = threading.Event()

    def listen() -> None:
        for line in sys.stdin.buffer:
            if not line.endswith(b"\n"):
                break
            if (request := json.loads(line)) is None:
                abandoned.set()
            else:
                abandoned.clear()
                requests.put(request)
        os._exit(0)

    def answer(message: object) -> None:
        try:
            answers.write(json.dumps(message) + "\n")
        except BrokenPipeError:
            os._exit(0)

    def advance(size: int) -> None:
        if abandoned.is_set():
            raise AbandonedError
        answer(size)

    threading.Thread(target=listen, daemon=True).start()
    with forwarding_log():
        for description, item in iter(requests.get, None):
            answer(run_item(description, item, f"process {os.getpid()}", advance))
