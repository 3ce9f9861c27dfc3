"""Output for the user: warnings, and tables as plain text."""

import contextvars
import logging
import re
import sys
from collections.abc import Sequence
from typing import Any

logger = logging.getLogger("dask_drmaa")


def show_warning(text: str, **extra: Any) -> None:
    """Log a warning. In a notebook it appears under the running cell.

    With the logger alone, a background task would write under the cell that once started it.
    """

    def under_the_current_cell() -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if hasattr(shell, "get_parent") and hasattr(sys.stderr, "set_parent"):
            sys.stderr.set_parent(shell.get_parent())  # type: ignore[union-attr]
        logger.warning(printable(text), extra=extra)

    contextvars.Context().run(under_the_current_cell)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as lines of text, with their columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 task" or "2,000 tasks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Return text with its control codes spelt out, so that a terminal does not act on them."""
    codes = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(codes, lambda match: ascii(match[0])[1:-1], text)
