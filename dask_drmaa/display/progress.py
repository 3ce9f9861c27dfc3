"""A line that shows a person how a wait is going, and is gone afterwards."""

import contextlib
import shutil
import sys
from collections.abc import Callable
from time import monotonic

_QUIET_SECONDS = 3


class ProgressLine:
    def __init__(self) -> None:
        self._began = monotonic()
        self._show_at = self._began + _QUIET_SECONDS
        self._line = ""

    @property
    def waited(self) -> float:
        return monotonic() - self._began

    def show(self, describe: Callable[[], str]) -> None:
        if monotonic() > self._show_at and someone_watches():
            self._show_at = monotonic() + 1
            self._write(" ".join(describe().split())[: _width() - 1])

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._line:
            self._write("")
            _print("\r")

    def _write(self, line: str) -> None:
        _print(f"\r{line:{len(self._line)}}")
        self._line = line


def someone_watches() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


def _width() -> int:
    return shutil.get_terminal_size((120, 0)).columns


def _print(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal has gone, and the wait goes on
        print(text, end="", file=sys.stderr, flush=True)
