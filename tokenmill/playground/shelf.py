"""Load each tokenizer on offer in the background when it is first chosen, so that a slow Hub holds nobody up."""

import multiprocessing
import threading
from collections.abc import Sequence
from functools import cached_property
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Final

from ..errors import TokenmillError
from ..tokenizer.backend import Backend
from ..tokenizer.files import TokenizerFiles
from ..tokenizer.loading import find_files

YOURS = "Your tokenizer"
ENGINE: Final = "tokenizers"  # typed texts are short, and the kernels would keep a cache for each visitor


class Choice:
    """This is one tokenizer, with both ways to read a special token's text."""

    def __init__(self, label: str, files: TokenizerFiles) -> None:
        self.label = label
        self.files = files

    def tokenizer(self, *, special_as_text: bool) -> Backend:
        return self._literal if special_as_text else self._parsing

    @cached_property
    def _parsing(self) -> Backend:
        return Backend(self.files, parse_special_tokens=True, engine=ENGINE)

    @cached_property
    def _literal(self) -> Backend:
        return Backend(self.files, parse_special_tokens=False, engine=ENGINE)


class Shelf:
    """This offers tokenizers by label, so that a visitor never sees or names a path."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = _by_label(names)
        self.labels = list(self._names)
        self._pool = ThreadPool(len(self._names))  # unlike an executor's, its threads do not delay the server's exit
        self._loads: dict[str, AsyncResult[Choice]] = {}
        self._lock = threading.Lock()

    def get(self, label: str, *, wait: float | None, retry: bool = False) -> Choice | None:
        """Return a tokenizer, or None if it is still loading after `wait` seconds. A failure lasts until a `retry`."""
        with self._lock:
            load = self._loads.get(label)
            if load is None or (retry and load.ready() and not load.successful()):
                load = self._loads[label] = self._pool.apply_async(_load, (label, self._names[label]))
        try:
            return load.get(wait)
        except multiprocessing.TimeoutError:
            return None


def _load(label: str, name: str) -> Choice:
    choice = Choice(label, find_files(name, flag="TOKENIZER"))
    if not choice.tokenizer(special_as_text=False).vocab_size:
        raise TokenmillError(f"{name} has no tokens. Offer another tokenizer.")
    return choice


def _by_label(names: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name in names:
        path = Path(name).resolve()
        label = (path.parent if path.name == "tokenizer.json" else path).name if path.exists() else name
        labels[f"{label} ({len(labels) + 1})" if label in (*labels, YOURS) else label] = name
    return labels
