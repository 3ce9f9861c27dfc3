"""Find the user's own modules on the driver and on the nodes."""

import os
import re
import site
import sys
import sysconfig
from collections.abc import Sequence

#: Packages that are installed elsewhere, files from ``client.upload_file``, and this package.
_NOT_OWN = re.compile(
    r"/(site-packages|dist-packages|dask-scratch-space[^/]*)/"
    f"|^{re.escape(os.path.dirname(os.path.dirname(__file__)))}/"
)
#: This is not left until its first use, which may be in our import hook: sysconfig imports too.
_LIBRARIES = tuple(
    f"{directory}/"
    for directory in (
        sysconfig.get_path("stdlib"),
        os.path.dirname(os.__file__),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


def search_path(same_python: bool) -> tuple[list[str], list[str]]:
    """Return the driver's directories to search on a node: before its libraries, and after them.

    Directories keep their side of the libraries only if the node runs the same Python. Otherwise
    they all come last, so that they cannot hide the node's own packages.
    """
    first: list[str] = []
    last: list[str] = []
    side = first if same_python else last
    for directory in map(os.path.abspath, sys.path):
        if is_library(directory):
            side = last
        elif os.path.exists(directory):
            side.append(directory)
    return first, last


def extend_path(first: Sequence[str], last: Sequence[str]) -> None:
    """Add the directories from ``search_path`` to this process's ``sys.path``.

    A directory that is there already is moved to its proper side. It may have come through
    ``PYTHONPATH``, which Slurm passes on.
    """
    added = [directory for directory in (*first, *last) if not is_library(directory)]
    own = [directory for directory in map(os.path.abspath, sys.path) if directory not in added]
    sys.path[:] = dict.fromkeys([*first, *own, *last])


def is_library(path: str) -> bool:
    """Return whether a path is in the standard library, or among the installed packages."""
    return f"{path}/".startswith(_LIBRARIES)


def is_own_source(path: str) -> bool:
    """Return whether a path is that of a Python file which the user may edit at any time."""
    return path.endswith(".py") and not (is_library(path) or _NOT_OWN.search(path))
