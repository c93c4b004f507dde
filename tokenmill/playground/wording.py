"""State the playground's limits, and word errors and reports for a page that has controls in place of flags."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from ..errors import Setting, TokenmillError, with_remedies
from ..report import page

MAX_UPLOAD_MB = 20
MAX_UPLOAD_BYTES = MAX_UPLOAD_MB * 10**6
FILE_TYPES = (".txt", ".md", ".jsonl", ".json", ".csv", ".tsv")
MIN_VOCAB_SIZE = 512
MAX_VOCAB_SIZE = 65_536
MAX_SPECIAL_TOKENS = 32
MAX_TOKEN_CHARS = 64
MAX_TEXT_CHARS = 10_000
MAX_WAITING = 16
# No event waits in Gradio's queue, which drops a visitor's place at a reload. Trainings have a queue of their own.
AT_ONCE: dict[str, Any] = {"queue": False, "show_progress": "hidden", "trigger_mode": "always_last"}
MAX_SESSIONS = 1000  # Gradio keeps what it last sent to each, which may be a report and its download
KEPT_SECONDS = 3600
POLL_SECONDS = 0.5


# Each control's label, by the argument that it sets.
LABELS = {
    "sample_by": "A document in plain text is a",
    "text_column": "Text column",
    "on_bad_record": "Skip bad records",
    "vocab_size": "Vocabulary size",
    "pre_tokenizer": "Split pattern",
    "individual_digits": "Every digit on its own",
    "special_tokens": "Special tokens",
}
UPLOAD_TEXT = f"upload uncompressed text, as {', '.join(FILE_TYPES)}"
DOCUMENT_KINDS = ("paragraph", "line")
# What to do to the file, for an argument that has no control.
_TO_THE_FILE = {
    "text_encoding": "save the file as UTF-8",
    "delimiter": "if the cells are cut wrongly, save the file with commas between them",
    "quoting": "save the table as JSON lines",
    "json_field": "save those records alone, as JSON lines",
    "messages_column": "give each record a field of plain text",
    "prompt_column": "give each record a field of plain text",
    "max_train_bytes": "upload a smaller file",
}


def kept(name: str) -> dict[str, Any]:
    """Return the options of a control whose value connection.js keeps across a reload."""
    return {"elem_id": name, "elem_classes": "mill-kept"}


def explain(error: TokenmillError) -> str:
    """Return an error's message, with its remedies worded by the page's controls."""
    return _sentences(error.problem, error.remedies) if error.remedies else error.problem


def _sentences(problem: str, remedies: Iterable[str | Setting]) -> str:
    ways = [way for way in dict.fromkeys(map(_on_the_page, remedies)) if way]
    return with_remedies(problem, ways) if ways else f"{problem}."


def _on_the_page(remedy: str | Setting) -> str | None:
    """Word a remedy by the page's controls. Returns None for what a visitor cannot do."""
    if isinstance(remedy, str):
        return remedy
    control = f"“{LABELS.get(remedy.argument)}”"
    match remedy:
        case Setting("text_column", "" | "NAME"):
            return f"fill in {control} with the one that holds the text"
        case Setting("text_column", column):
            return f"fill in {control} with {column}"
        case Setting("on_bad_record" | "individual_digits"):
            return f"tick {control}"
        case Setting("sample_by", kind) if kind in DOCUMENT_KINDS:
            return f"choose {kind} under {control}"
        case Setting("pre_tokenizer", pattern, clause):
            return f"choose {pattern} under {control} {clause}".rstrip()
        case Setting("file_type", kind) if f".{kind}" in FILE_TYPES:
            return f"rename the file to end in .{kind}"
        case Setting("file_type", "parquet" | "arrow"):
            return UPLOAD_TEXT
    return _TO_THE_FILE.get(remedy.argument)


def reword_report(report: dict[str, Any], *, name: str, compared: str | None, helps: Callable[[Any], bool]) -> None:
    """Change report.json's content in place. It gets the tokenizers' names too, where it had this server's folders."""
    report["names"]["tokenizer"] = name
    if compared:
        report["tokenizers"][1]["name"] = compared
    report["not_checked"] = []  # only token files, which the playground does not make
    for advice in report["advice"]:
        remedies = msgspec.convert(advice["remedies"], list[str | Setting])
        advice["text"] = _sentences(advice["problem"], filter(helps, remedies))
    for domain in report["domains"].values():
        too_few = "the file has too few documents to spare any, so this is training text"
        domain["held_out_detail"] = "held out from training" if domain["held_out"] else too_few


TEMPLATES = Path(__file__).with_name("templates")
STYLE_SHEETS = [page.TEMPLATES / "tokens.css", TEMPLATES / "playground.css"]


@functools.cache
def _macros() -> Any:
    environment = page.templates().overlay(loader=jinja2.FileSystemLoader([TEMPLATES, page.TEMPLATES]))
    return environment.get_template("playground.html").module


def html(macro: str, *args: object, **named: object) -> str:
    """Render a macro of playground.html. Characters that Gradio reads as template syntax become references too."""
    text = str(getattr(_macros(), macro)(*args, **named))
    return text.translate({ord(char): f"&#{ord(char)};" for char in "${}`\\"})


def script(name: str) -> str:
    return (TEMPLATES / name).read_text("utf-8")
