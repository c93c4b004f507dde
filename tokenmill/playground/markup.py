"""The parts of the page that are HTML. They are macros of playground.html, which escape every value."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from ..report import page

TEMPLATES = Path(__file__).with_name("templates")
STYLE_SHEETS = [page.TEMPLATES / "tokens.css", TEMPLATES / "playground.css"]


@functools.cache
def _macros() -> Any:
    environment = page.templates().overlay(loader=jinja2.FileSystemLoader([TEMPLATES, page.TEMPLATES]))
    return environment.get_template("playground.html").module


def html(macro: str, *args: object, **named: object) -> str:
    """Gradio reads some characters of a value as template syntax, so those become references too."""
    text = str(getattr(_macros(), macro)(*args, **named))
    return text.translate({ord(char): f"&#{ord(char)};" for char in "${}`\\"})


def script(name: str) -> str:
    return (TEMPLATES / name).read_text("utf-8")
