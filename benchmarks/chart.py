"""Bars of seconds, as an SVG that reads on a light page and on a dark one."""

from html import escape
from typing import NamedTuple

WIDTH, LABEL, ROW, LONGEST = 640, 130, 26, 430
OURS, OTHERS, TEXT = "#2f81f7", "#9198a1", "#7d8590"


class Panel(NamedTuple):
    title: str
    seconds: dict[str, float]


def draw(panels: list[Panel]) -> str:
    shapes, y = [], 0
    for title, seconds in panels:
        y += ROW
        shapes.append(f'<text x="0" y="{y}" font-weight="bold">{escape(title)} (shorter is better)</text>')
        for name, value in sorted(seconds.items(), key=lambda item: item[1]):
            y += ROW
            length, colour = LONGEST * value / max(seconds.values()), OURS if name == "tokenmill" else OTHERS
            shapes += [
                f'<text x="{LABEL - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LABEL}" y="{y - 14}" width="{length:.1f}" height="18" rx="2" fill="{colour}"/>',
                f'<text x="{LABEL + length + 6:.1f}" y="{y}">{value:.1f} s</text>',
            ]
        y += ROW // 2
    size = f'width="{WIDTH}" height="{y}" font-family="sans-serif" font-size="14" fill="{TEXT}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])
