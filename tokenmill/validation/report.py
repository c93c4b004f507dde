"""The result of a validation, as report.json holds it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import TokenmillError

FORMAT_VERSION = 1
_OWN_KEYS = ("format_version", "passed", "checks", "domains", "info", "subject", "fingerprint")


class CheckFailedError(Exception):
    """Its message is the failed check's detail."""


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def run_check(name: str, check: Callable[[], str], *, only_a_figure: str | None = None) -> Check:
    """`check` returns what it found, or raises. With `only_a_figure`, a failure passes, for the reason given."""
    try:
        return Check(name, True, check())
    except (CheckFailedError, TokenmillError) as failure:
        if only_a_figure:
            return Check(name, True, f"{failure} (a figure, not a failure: {only_a_figure})")
        return Check(name, False, str(failure))


def verify(condition: object, failure: str) -> None:
    if not condition:
        raise CheckFailedError(failure)


@dataclass(frozen=True)
class Domain:
    """How well the tokenizer compresses one source. A word is what lies between whitespace."""

    documents: int
    bytes: int
    tokens: int
    tokens_per_word: float
    bytes_per_token: float
    held_out: bool  # known to be text that training did not read
    held_out_detail: str


@dataclass(frozen=True)
class ValidateResult:
    report_path: Path
    checks: list[Check]
    domains: dict[str, Domain]
    info: dict[str, Any]
    figures: dict[str, Any] = field(default_factory=dict)  # the rest of report.json: comparisons, audit, advice
    up_to_date: bool = False  # the report already covered these very files, so nothing was checked again

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def to_json(result: ValidateResult, keys: dict[str, str]) -> dict[str, Any]:
    body = {name: value for name, value in asdict(result).items() if name in ("checks", "domains", "info")}
    return {"format_version": FORMAT_VERSION, "passed": result.passed, **body, **result.figures, **keys}


def from_json(report: dict[str, Any], path: Path) -> ValidateResult | None:
    try:
        checks = [Check(**check) for check in report["checks"]]
        domains = {name: Domain(**domain) for name, domain in report["domains"].items()}
        figures = {name: value for name, value in report.items() if name not in _OWN_KEYS}
        return ValidateResult(path, checks, domains, dict(report["info"]), figures, up_to_date=True)
    except (KeyError, TypeError, AttributeError, ValueError):
        return None
