"""The user's own modules: where the driver finds them, and which of them a worker has imported."""

import functools
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path


def search_path(same_python: bool) -> tuple[list[str], list[str]]:
    """In the driver: its directories that a node should search before its own libraries, and after."""
    first: list[str] = []
    last: list[str] = []
    place = first if same_python else last
    for directory in map(os.path.abspath, sys.path):
        if is_library(directory):
            place = last
        elif os.path.exists(directory):
            place.append(directory)
    return first, last


def extend_path(first: Sequence[str], last: Sequence[str]) -> None:
    """On a node. A directory that is there already moves, as Slurm passes on ``PYTHONPATH``."""
    added = [directory for directory in (*first, *last) if not is_library(directory)]
    own = [directory for directory in map(os.path.abspath, sys.path) if directory not in added]
    sys.path[:] = dict.fromkeys([*first, *own, *last])


def is_library(path: str) -> bool:
    """Whether it belongs to this Python, or to the packages that are installed in it."""
    return f"{path}/".startswith(_libraries())


@functools.cache
def _libraries() -> tuple[str, ...]:
    standard = [sysconfig.get_path("stdlib"), os.path.dirname(os.__file__)]
    directories = [*standard, *site.getsitepackages(), site.getusersitepackages()]
    return tuple(f"{directory}/" for directory in directories)


def digest(path: str) -> str | None:
    """Of a file's content, if it can be read."""
    try:
        facts = os.stat(path)
        return _digest(path, facts.st_mtime_ns, facts.st_size)
    except OSError:
        return None


@functools.lru_cache(10_000)
def _digest(path: str, *_version: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
