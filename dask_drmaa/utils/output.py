"""Output for the user: warnings, and tables as plain text."""

import contextvars
import logging
import sys
from collections.abc import Sequence
from typing import Any

from ..errors import printable

logger = logging.getLogger("dask_drmaa")


def show_warning(text: str, **extra: Any) -> None:
    """Log a warning. In a notebook it appears under the running cell.

    With the logger alone, a background task would write under the cell that once started it.
    """

    def under_the_current_cell() -> None:
        shell = ipython_shell()
        if hasattr(shell, "get_parent") and hasattr(sys.stderr, "set_parent"):
            sys.stderr.set_parent(shell.get_parent())
        logger.warning(printable(text), extra=extra)

    contextvars.Context().run(under_the_current_cell)


def ipython_shell() -> Any:
    """Return the shell of the notebook or the IPython that this process is, or else None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def echo(text: object, is_error: bool = False) -> None:
    """Print a line of a command's output. It may quote a log, a task or the batch system."""
    print(printable(str(text)), file=sys.stderr if is_error else sys.stdout, flush=True)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as lines of text, with their columns aligned."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 task" or "2,000 tasks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
