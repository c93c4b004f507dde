"""A dataset as the planner sees it, whether it was named or passed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .filesystem import Stamp
from .pieces import Piece


@dataclass(frozen=True, kw_only=True)
class Plannable:
    size: int
    cut: Callable[[int], list[Piece]]  # into pieces of about that size
    stamps: list[Stamp]  # of its files that can change
    identity: Any  # of the rest
    file_names: list[str]
    is_remote: bool = False  # reading it means downloading it
    size_is_of_text: bool = False
