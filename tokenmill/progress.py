"""Show progress in bytes: a bar where someone is watching, and a line now and then in a log."""

import logging
import sys
import threading
import time
from typing import Self

from tqdm import tqdm

logger = logging.getLogger(__name__)
LOG_EVERY_SECONDS = 60


def can_draw_bars() -> bool:
    """Say whether someone is watching, on a terminal or in a notebook."""
    return bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules


class Progress:
    """This counts the bytes of one stage, for any number of threads. Use it as a context manager."""

    def __init__(self, label: str = "", total: int | None = None, *, shown: bool = False) -> None:
        self._label = label
        self._done = 0
        self._lock = threading.Lock()
        draws = shown and can_draw_bars()
        self._bar = tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=not draws, mininterval=0.5)
        self._next_line = time.monotonic() + LOG_EVERY_SECONDS if shown and not draws else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._bar.leave = kind is None and self._done > 0
        self._bar.close()

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            self._bar.update(size)
            if self._next_line is not None and time.monotonic() >= self._next_line:
                self._next_line = time.monotonic() + LOG_EVERY_SECONDS
                total = f" of {self._bar.total / 1e6:,.0f}" if self._bar.total else ""
                logger.info("%s: %s%s MB.", self._label, f"{self._done / 1e6:,.0f}", total)

    def correct(self, *, expected: int, found: int) -> None:
        """Mend an estimated total, once a part of the work has shown its real size."""
        with self._lock:
            if self._bar.total:
                self._bar.total += found - expected
