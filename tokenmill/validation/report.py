"""A validation's checks make up its result, which is written to report.json and report.html."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from ..errors import TokenmillError
from ..report.page import render_report
from ..storage.locations import Location
from ..storage.manifests import REPORT_FILES, own_reports
from ..storage.network import StoreError
from ..storage.store import Store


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


FORMAT_VERSION = 1
JSON_FILE, PAGE_FILE = REPORT_FILES


@dataclass(frozen=True)
class Domain:
    """A domain says how well the tokenizer compresses one source. A word is what lies between whitespace."""

    documents: int
    bytes: int
    tokens: int
    tokens_per_word: float
    bytes_per_token: float
    held_out: bool  # known to be text that training did not read
    held_out_detail: str


@dataclass(frozen=True)
class ValidateResult:
    report_path: Location  # a Path, or a URL as a str
    checks: list[Check]
    domains: dict[str, Domain]
    info: dict[str, Any]
    figures: dict[str, Any] = field(default_factory=dict)  # the rest of report.json: comparisons, audit, advice
    not_checked: list[str] = field(default_factory=list)  # what the verdict does not cover, and why

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        """The verdict is a sentence such as "All 15 checks passed; 2 more do not apply"."""
        applied = [check for check in self.checks if check.applies]
        failed = sum(not check.passed for check in applied)
        verdict = f"{failed} of {len(applied)} checks failed" if failed else f"All {len(applied)} checks passed"
        moot = len(self.checks) - len(applied)
        return f"{verdict}; {moot} more {'does' if moot == 1 else 'do'} not apply" if moot else verdict


def remove_report(folder: Store, *, overwrite: bool) -> None:
    """Remove the folder's report. Call this first, so that no earlier verdict outlives a run that fails."""
    for name in own_reports(folder):
        folder.remove(name)
    for name in filter(folder.exists, () if overwrite else REPORT_FILES):
        raise TokenmillError(
            f"tokenmill did not write {folder / name}. Pass --overwrite_output_dir to replace it, or move it."
        )


def write_report(result: ValidateResult, folder: Store, *, subject: str, fingerprint: str) -> None:
    """`subject` is a digest of the tokenizer and the token files, and `fingerprint` of those and the corpus."""
    report = {
        "format_version": FORMAT_VERSION,
        "passed": result.passed,
        "verdict": result.verdict,
        "not_checked": result.not_checked,
        "checks": [
            {"name": check.name, "passed": check.passed, "status": check.status, "detail": check.detail}
            for check in result.checks
        ],
        "domains": {name: asdict(domain) for name, domain in result.domains.items()},
        "info": result.info,
        **result.figures,
        "subject": subject,
        "fingerprint": fingerprint,
    }
    page = render_report(report).encode(errors="backslashreplace")
    folder.write_json(JSON_FILE, report)
    folder.write_bytes(PAGE_FILE, page)
