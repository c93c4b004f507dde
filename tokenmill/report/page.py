"""Render report.html from what report.json holds. Templates escape every value, and the page may load nothing."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from .. import __version__
from ..errors import counted, printable

TEMPLATES = Path(__file__).with_name("templates")
_WHITESPACE = {" ": "space", "\t": "tab", "\n": "newline"}
_INVISIBLE = re.compile("[\xa0\xad\u200b\u200e\u200f\u2060\ufeff]")
_JOINERS = re.compile("[\u200c\u200d\ufe0e\ufe0f]+")  # which show only in what they do to their neighbours
_CHART = {"left": 44, "right": 455, "top": 12, "bottom": 216}  # in a box of 480 by 260
_LABEL_WIDTH = 56


def _visible(text: str) -> Markup:
    """Mark up text so that whitespace gets a mark in its place, and what else cannot be seen is spelled out."""
    if _JOINERS.fullmatch(text):
        return Markup('<i class="joiner">{}</i>').format(text.encode("unicode_escape").decode())
    parts = []
    for part in filter(None, re.split("([ \t\n])", text)):
        if part in _WHITESPACE:
            parts.append(Markup('<i class="{}">{}</i>').format(_WHITESPACE[part], " " if part == "\t" else part))
        else:
            parts.append(escape(_INVISIBLE.sub(lambda found: f"\\u{ord(found.group()):04x}", printable(part))))
    return Markup().join(parts)


def source_label(source: str, names: dict[str, Any] | None) -> str:
    """Return what to call a source. One that was given no name goes by its files, from report.json's `names`."""
    corpus = names["corpus"] if names else []
    if source != "default" or source in corpus:
        return source
    return ", ".join(corpus[:3]) + ", ..." * (len(corpus) > 3) or "the corpus"


def _with_flags(text: str) -> Markup:
    return Markup(re.sub(r"(?<= )--[a-z_]+", r"<code>\g<0></code>", str(escape(printable(text)))))


def _sweep_chart(sweep: list[dict[str, Any]]) -> dict[str, Any]:
    """Return coordinates for a line chart with sizes on a log scale."""
    values = [value for row in sweep for value in row["bytes_per_token"].values()]
    step = next(step for step in (0.1, 0.2, 0.5, 1, 2, 5, max(values)) if (max(values) - min(values)) / step <= 5)
    low = math.floor(min(values) / step)
    high = math.floor(max(values) / step) + 1
    logs = [math.log(row["vocab_size"]) for row in sweep]
    xs = [_scale(log, logs[0], logs[-1], _CHART["left"] + 10, _CHART["right"]) for log in logs]

    def y_of(value: float) -> float:
        return _scale(value, low * step, high * step, _CHART["bottom"], _CHART["top"])

    labelled = [len(sweep) - 1]
    for i in reversed(range(len(sweep) - 1)):
        if xs[labelled[-1]] - xs[i] > _LABEL_WIDTH:
            labelled.append(i)
    return _CHART | {
        "x_ticks": [(xs[i], sweep[i]["vocab_size"]) for i in labelled],
        "y_ticks": [(y_of(tick * step), tick * step) for tick in range(low, high + 1)],
        "lines": {
            source: [(x, y_of(row["bytes_per_token"][source])) for x, row in zip(xs, sweep, strict=True)]
            for source in sweep[0]["bytes_per_token"]
        },
    }


def _scale(value: float, low: float, high: float, start: float, end: float) -> float:
    return round(start + (end - start) * (value - low) / (high - low or 1), 1)


@functools.cache
def templates() -> jinja2.Environment:
    """Return the Jinja environment of the report, which the playground shares."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"visible": _visible, "number": "{:,}".format, "percent": "{:.1%}".format}
    environment.filters |= {"ratio": "{:.2f}".format, "sweep_chart": _sweep_chart, "with_flags": _with_flags}
    environment.filters["counted"] = counted
    environment.tests["starting_with"] = str.startswith
    return environment


def render_report(report: dict[str, Any]) -> str:
    """Return report.html for the content of report.json."""
    label = functools.partial(source_label, names=report.get("names"))
    return templates().get_template("report.html").render(report, label=label, version=__version__)
