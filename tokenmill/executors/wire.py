"""Tasks, items and results as JSON, and the worker's side of running one.

Only tokenmill's own `Task` classes can be named, and their annotations say what each value is.
"""

import contextlib
import functools
import importlib
import json
import logging
import os
import secrets
import socket
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from .. import __version__
from ..errors import TokenmillError
from .base import AbandonedError, Advance, Task

logger = logging.getLogger(__name__)
Reply = dict[str, Any]
_PACKAGE = __name__.partition(".")[0]
_MAX_LISTED_WORKERS = 16


def to_plain(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=os.fspath)


def from_plain(plain: Any, kind: Any) -> Any:
    return msgspec.convert(plain, kind, dec_hook=lambda _, path: Path(path))


class Dispatcher:
    """The driver's side. It leaves a token in the shared folder, which each worker must be able to read."""

    def __init__(self, shared_folder: Path) -> None:
        self._token = shared_folder.absolute() / f"token-{secrets.token_hex(8)}"
        self._token.touch()
        self._done_by: Counter[str] = Counter()

    def describe(self, task: object) -> str:
        name = f"{type(task).__module__}:{type(task).__name__}"
        return json.dumps([__version__, os.getcwd(), str(self._token), name, to_plain(task)])

    def result(self, task: object, reply: Reply) -> Any:
        """What the task returned on its worker. What it logged or raised there happens here."""
        for level, message in reply["log"]:
            logger.log(level, "%s", message)
        match reply.get("error"):
            case None:
                self._done_by[reply["worker"]] += 1
                return from_plain(reply["result"], _hints(type(task))["return"])
            case ["input", message]:
                raise TokenmillError(message)
            case ["system", *details]:
                raise OSError(*details)
            case ["memory"]:
                raise MemoryError
            case ["abandoned"]:
                raise AbandonedError
            case error:
                raise RuntimeError(f"A task failed on {reply['worker']}:\n{error[1]}")

    def log_shares(self) -> None:
        shares = sorted(self._done_by.items())
        if len(shares) > _MAX_LISTED_WORKERS:
            counts = self._done_by.values()
            logger.info("Work items: %d to %d on each of %d workers.", min(counts), max(counts), len(shares))
        elif shares:
            logger.info("Work items: %s.", ", ".join(f"{count:,} on {worker}" for worker, count in shares))


def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind.__call__)


class _Notes(logging.Handler):
    """Holds a worker's log records until its next reply."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.levelno, record.getMessage()))


_notes, _loading = _Notes(), threading.Lock()


@contextlib.contextmanager
def forwarding_log() -> Iterator[None]:
    """Meanwhile, what tokenmill logs in this process goes to the driver."""
    package = logging.getLogger(_PACKAGE)
    level, handlers, propagates = package.level, package.handlers, package.propagate
    package.setLevel(logging.INFO)
    package.handlers, package.propagate = [_notes], False
    try:
        yield
    finally:
        package.setLevel(level)
        package.handlers, package.propagate = handlers, propagates


@functools.lru_cache(maxsize=1)
def _load_task(description: str) -> Any:
    version, folder, token, name, fields = json.loads(description)
    if version != __version__:
        raise TokenmillError(f"A worker has tokenmill {__version__}, and the driver {version}. Install the same one.")
    if not os.path.exists(token):
        raise TokenmillError(
            f"A worker on {socket.gethostname()} does not see the folder {Path(token).parent.parent.parent} as the "
            "driver does. Put the output and the corpus on a file system that every machine mounts at the same path."
        )
    with contextlib.suppress(OSError):  # it matters to relative paths only, and those then name the fault
        os.chdir(folder)
    module, _, class_name = name.partition(":")
    kind = getattr(importlib.import_module(module), class_name) if module.startswith(f"{_PACKAGE}.") else object
    if not issubclass(kind, Task):
        raise TypeError(f"{name} is not a task")
    return from_plain(fields, kind)


def run_item(description: str, item: str, worker: str, advance: Advance = lambda size: None) -> Reply:
    reply: Reply = {"worker": worker, "bytes": 0}

    def counted(size: int) -> None:
        reply["bytes"] += size
        advance(size)

    try:
        with _loading:
            task = _load_task(description)
        item_type = next(iter(_hints(type(task)).values()))
        reply["result"] = to_plain(task(from_plain(json.loads(item), item_type), counted))
    except TokenmillError as error:
        reply["error"] = ["input", str(error)]
    except OSError as error:
        reply["error"] = ["system", error.errno, error.strerror or str(error), error.filename and str(error.filename)]
    except MemoryError:
        reply["error"] = ["memory"]
    except AbandonedError:
        reply["error"] = ["abandoned"]
    except Exception:
        reply["error"] = ["bug", traceback.format_exc()]
    reply["log"], _notes.records = _notes.records, []
    return reply


def write_item(item: object) -> str:
    return json.dumps(to_plain(item))
