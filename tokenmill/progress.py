"""A progress bar in bytes of text, which threads may share."""

import threading
from collections.abc import Sequence
from types import TracebackType
from typing import Any

from tqdm import tqdm

from .corpus.units import Unit


class Progress:
    """Has a total only where `units` tell how much text they hold; it is corrected as they finish."""

    def __init__(self, label: str, units: Sequence[Unit] = (), *, shown: bool, total: int | None = None) -> None:
        is_known = units and all(
            unit.max_documents is None and all(piece.size_is_of_text for piece in unit.pieces) for unit in units
        )
        total = sum(unit.size for unit in units) if is_known else total
        self._bar = tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=not shown, mininterval=0.5)
        self._lock, self._is_estimate = threading.Lock(), is_known

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.leave = error is None and self._bar.n > 0
        self._bar.close()

    def advance(self, text_bytes: int) -> None:
        with self._lock:
            self._bar.update(text_bytes)

    def settle(self, item: Any, text_bytes: int) -> None:
        """`item` is a unit, or has its unit's `size`."""
        if self._is_estimate:
            with self._lock:
                self._bar.total += text_bytes - item.size
