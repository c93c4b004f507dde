"""A progress bar in bytes of text, which threads may share."""

import threading
from collections.abc import Sequence
from types import TracebackType

from tqdm import tqdm

from .corpus.units import Unit


class Progress:
    """Has a total only where `units` tell how much text they hold; it is corrected as they finish."""

    def __init__(self, label: str, units: Sequence[Unit] = (), *, shown: bool) -> None:
        is_known = units and all(
            unit.max_documents is None and all(piece.size_is_of_text for piece in unit.pieces) for unit in units
        )
        total = sum(unit.size for unit in units) if is_known else None
        self._bar = tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=not shown, mininterval=0.5)
        self._lock = threading.Lock()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.leave = error is None and self._bar.n > 0
        self._bar.close()

    def advance(self, text_bytes: int) -> None:
        with self._lock:
            self._bar.update(text_bytes)

    def settle(self, unit: Unit, text_bytes: int) -> None:
        with self._lock:
            if self._bar.total is not None:
                self._bar.total += text_bytes - unit.size
