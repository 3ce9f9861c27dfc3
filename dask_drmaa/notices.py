"""Show a warning where its reader is looking."""

import contextvars
import logging
import sys
from typing import Any

logger = logging.getLogger("dask_drmaa")


def show(text: str, **extra: Any) -> None:
    """In a notebook, background work would write under the cell that once started it."""

    def under_the_current_cell() -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if hasattr(shell, "get_parent") and hasattr(sys.stderr, "set_parent"):
            sys.stderr.set_parent(shell.get_parent())  # type: ignore[union-attr]
        logger.warning(text, extra=extra)

    contextvars.Context().run(under_the_current_cell)
