"""Small pieces of HTML. All text is escaped, and takes its colour from the page's theme."""

from collections.abc import Iterable, Sequence
from html import escape

_CELL = "text-align: left; vertical-align: top; line-height: 1.4; padding: 2px 16px 2px 0"


def text(words: object, tag: str = "span", style: str = "") -> str:
    """Return an element that holds ``words``, escaped."""
    # Two dollar signs in a notebook's HTML would start a formula, unless it has these classes.
    attributes = f'class="tex2jax_ignore mathjax_ignore" style="{style}"'
    return f"<{tag} {attributes}>{escape(str(words))}</{tag}>"


def heading(words: str) -> str:
    return text(words, "div", "font-weight: bold; margin: 12px 0 2px; line-height: 1.4")


def line(words: str, style: str = "") -> str:
    return text(words, "div", f"line-height: 1.5; white-space: pre-wrap; {style}")


def link(url: str) -> str:
    style = "color: inherit; text-decoration: underline"
    return f'<a href="{escape(url)}" style="{style}" target="_blank">{escape(url)}</a>'


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table in which only the last column wraps."""
    styles = [f"{_CELL}; white-space: nowrap"] * (len(headings) - 1) + [_CELL]

    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(map(text, cells, [tag] * len(cells), styles))}</tr>"

    body = "".join([row("th", headings), *(row("td", cells) for cells in rows)])
    return f'<table style="margin: 0; border-collapse: collapse">{body}</table>'
