"""Print a validation's result. Users' text goes in as `Text`, which rich never reads as markup."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..errors import printable
from ..report.page import source_label
from ..validation.report import ValidateResult

_STATUSES = {
    "pass": Text("pass", "green"),
    "fail": Text("FAIL", "bold red"),
    "not_applicable": Text("does not apply", "dim"),
}


def _plain(text: str) -> Text:
    return Text(printable(text).replace("\n", "\\n"))


def _label(source: str, result: ValidateResult) -> str:
    return source_label(source, result.figures.get("names"))


def _by_source(title: str, result: ValidateResult, rows: dict[str, list[float]]) -> Table:
    table = Table(title, box=box.SIMPLE_HEAD)
    for source in result.domains:
        table.add_column(_plain(_label(source, result)), justify="right")
    for label, values in rows.items():
        table.add_row(_plain(label), *(f"{value:.3f}" for value in values))
    return table


def print_result(result: ValidateResult) -> None:
    """Print the checks, each source's figures, any comparisons, and the advice."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 140
    checks = Table(box=box.SIMPLE_HEAD)
    checks.add_column("Check", no_wrap=True)
    checks.add_column("Result", no_wrap=True)
    checks.add_column("Detail", overflow="fold")
    for check in result.checks:
        checks.add_row(check.name, _STATUSES[check.status], _plain(check.detail))
    console.print(checks)
    if result.domains:
        domains = Table("Source", box=box.SIMPLE_HEAD)
        for heading in ("Documents", "Tokens", "Tokens/word", "Bytes/token"):
            domains.add_column(heading, justify="right", no_wrap=True)
        domains.add_column("Held out")
        for name, domain in result.domains.items():
            counts = (f"{domain.documents:,}", f"{domain.tokens:,}")
            ratios = (f"{domain.tokens_per_word:.3f}", f"{domain.bytes_per_token:.3f}")
            held_out = f"{'yes' if domain.held_out else 'no'} ({domain.held_out_detail})"
            domains.add_row(_plain(_label(name, result)), *counts, *ratios, _plain(held_out))
        console.print(domains)
    compared = result.figures.get("tokenizers", [])
    sweep = result.figures.get("sweep", [])
    if result.domains and len(compared) > 1:
        rows = {each["name"]: [source["bytes_per_token"] for source in each["sources"].values()] for each in compared}
        console.print(_by_source("Bytes/token by tokenizer", result, rows))
    for source, change in result.figures.get("change_from_base", {}).items():
        amount = f"{abs(change):.1%} {'more' if change > 0 else 'fewer'}"
        console.print(_plain(f"{_label(source, result)} needs {amount} tokens than before."))
    if result.domains and sweep:
        rows = {f"{each['vocab_size']:,}": list(each["bytes_per_token"].values()) for each in sweep}
        console.print(_by_source("Bytes/token by size", result, rows))
    for advice in result.figures.get("advice", []):
        console.print(_plain(f"Advice: {advice['text']}"))
    if result.info:
        fit = "fit" if result.info["fits_uint16"] else "do not fit"
        console.print(f"The {result.info['vocab_size']:,} ids {fit} in uint16.")
        console.print(_plain(f"Example: {'|'.join(result.info['example']['tokens'])}"), soft_wrap=True)
