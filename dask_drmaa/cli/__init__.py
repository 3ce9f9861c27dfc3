"""The ``dask-drmaa`` command. Dask is imported only after the arguments are understood."""

from __future__ import annotations

import importlib
import signal
import sys

from ..errors import BatchSystemError
from .arguments import parse


def main(argv: list[str] | None = None) -> int:
    command, own, keywords = parse(sys.argv[1:] if argv is None else argv)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        status: int = importlib.import_module(f".{command}", __name__).run(keywords, **own)
    except KeyboardInterrupt:
        return 130
    except (BatchSystemError, OSError, TypeError, ValueError) as error:
        print(f"dask-drmaa: {error}", file=sys.stderr)
        return 1
    return status
