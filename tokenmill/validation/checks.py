"""A check passes, fails or does not apply."""

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import TokenmillError
from ..storage.retries import StoreError


class CheckFailedError(Exception):
    """Its message is the failed check's detail."""


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool  # it did not fail
    detail: str
    applies: bool = True

    @property
    def status(self) -> str:
        if not self.applies:
            return "not_applicable"
        return "pass" if self.passed else "fail"


def run_check(name: str, check: Callable[[], str], *, moot_because: str | None = None) -> Check:
    """`check` returns what it found, or raises. With `moot_because`, what it found is only a figure."""
    try:
        result = Check(name, True, check())
    except StoreError:  # which says nothing about the files
        raise
    except (CheckFailedError, TokenmillError) as failure:
        result = Check(name, False, str(failure))
    return not_applicable(name, f"{moot_because}: {result.detail}") if moot_because else result


def not_applicable(name: str, reason: str) -> Check:
    return Check(name, True, reason, applies=False)


def verify(condition: object, failure: str) -> None:
    if not condition:
        raise CheckFailedError(failure)
