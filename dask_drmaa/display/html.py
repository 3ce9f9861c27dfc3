"""Small pieces of HTML. All text is escaped, and the colours suit light and dark themes alike."""

import time
from collections.abc import Iterable, Sequence
from html import escape

from ..errors import printable

GREY, AMBER, RED = "#8a8a8a", "#e69f00", "#e0401a"
#: The text of a card starts to the right of its icon, as in Dask's own cards.
INDENT = "48px"
_CELL = "text-align: left; vertical-align: top; line-height: 1.4; padding: 3px 12px 3px 0"
_LONG_CELL = 80


def text(words: object, tag: str = "span", style: str = "") -> str:
    """Return an element that holds ``words``, escaped."""
    # Two dollar signs in a notebook's HTML would start a formula, unless it has these classes.
    attributes = f'class="tex2jax_ignore mathjax_ignore" style="{style}"'
    return f"<{tag} {attributes}>{escape(printable(str(words)))}</{tag}>"


def heading(words: str) -> str:
    return text(words, "div", "font-weight: bold; font-size: 110%; margin: 12px 0 2px")


def line(words: str, style: str = "") -> str:
    return text(words, "div", f"white-space: pre-wrap; overflow-wrap: anywhere; {style}")


def link(url: str) -> str:
    style = "color: var(--jp-content-link-color, revert); overflow-wrap: anywhere"
    return f'<a href="{escape(url)}" style="{style}" target="_blank">{escape(url)}</a>'


def alert(title: str, words: str, colour: str) -> str:
    """Return a tinted box, with a bold title above the text."""
    style = f"border-left: 4px solid {colour}; background: {colour}22; padding: 4px 8px"
    content = line(title, "font-weight: bold") + line(words)
    return f'<div style="{style}; margin: 4px 0">{content}</div>'


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table that fits a narrow page. A long last cell gets a line of its own."""

    def row(tag: str, cells: Sequence[str]) -> str:
        *others, last = cells
        start = '<tr style="background: none; border-top: {}">'
        first = start.format(f"1px solid {GREY}44" if tag == "td" else "none")
        first += "".join(text(cell, tag, _CELL) for cell in others)
        if len(last) <= _LONG_CELL:
            return f"{first}{text(last, tag, _CELL)}</tr>"
        below = f'<td colspan="{len(cells)}" style="{_CELL}; padding-left: 2em">{line(last)}</td>'
        return f"{first}<td></td></tr>{start.format('none')}{below}</tr>"

    body = "".join([row("th", headings), *(row("td", cells) for cells in rows)])
    style = "margin: 0; width: 100%; table-layout: auto; border-collapse: collapse"
    return f'<div style="overflow-x: auto"><table style="{style}">{body}</table></div>'


def clock(monotonic_time: float, pattern: str = "%H:%M:%S") -> str:
    """Return a monotonic time as the time of day, with the date unless that is today."""
    moment = time.localtime(time.time() + monotonic_time - time.monotonic())
    return time.strftime(
        pattern if moment[:3] == time.localtime()[:3] else f"%b %d {pattern}", moment
    )
