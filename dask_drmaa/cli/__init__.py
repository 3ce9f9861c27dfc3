"""The ``dask-drmaa`` command. Dask is imported only after the arguments are understood."""

import importlib
import os
import signal
import sys

import click

from ..errors import BatchSystemError, ClosedError
from .arguments import parse


def main(argv: list[str] | None = None) -> int:
    try:
        command, own, keywords = parse(sys.argv[1:] if argv is None else argv)
    except click.exceptions.Exit:  # after --help or --version
        return 0
    except click.UsageError as error:
        guesses = getattr(error, "possibilities", None)  # for a flag that does not exist
        hint = f"Did you mean {guesses[0]!r}?" if guesses else "See --help."
        print(
            f"dask-drmaa: {(error.message or error.format_message()).rstrip('.')}. {hint}",
            file=sys.stderr,
        )
        return 2
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        status: int = importlib.import_module(f".{command}", __name__).run(keywords, **own)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as into head; Python would try to write once more at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (BatchSystemError, ClosedError, OSError, TypeError, ValueError) as error:
        print(f"dask-drmaa: {error}", file=sys.stderr)
        return 1
    return status
