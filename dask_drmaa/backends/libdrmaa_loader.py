"""Find libdrmaa on this machine, and import the ``drmaa`` package so that it uses that library."""

import ctypes
import glob
import importlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from ..errors import LibraryLoadError, LibraryNotFoundError
from . import registry
from .system import Library

#: Starts a line of the keeper's output that names a library, which may be about to crash it.
LOADING = "Loading "
_NAMES = ("libdrmaa.so", "libdrmaa.so.1", "libdrmaa.so.1.0")
_DIRECTORIES = ("/usr/lib64", "/usr/local/lib")


def _libraries() -> list[Library]:
    """Return the quirks of each known library, in the order in which they are looked for."""
    systems = sorted(registry.loaded_systems(), key=lambda system: system.name)
    return [system.library for system in systems if system.library]


def _directories() -> list[str]:
    return [pattern for library in _libraries() for pattern in library.directories]


def candidates() -> Iterator[str]:
    """Yield paths, and names for the loader to search for, with the user's own choices first."""
    if named := os.environ.get("DRMAA_LIBRARY_PATH"):
        yield named
        return
    yield from _NAMES
    for pattern in (*_directories(), *_DIRECTORIES):
        first, _, rest = pattern.partition("/")
        root = os.environ.get(first[1:]) if first.startswith("$") else "/"
        if root:
            yield from sorted(glob.glob(os.path.join(glob.escape(root), rest, "libdrmaa.so*")))


def load() -> Any:
    """Import the ``drmaa`` package, bound to the first library that loads."""
    faults = []
    for path in candidates():
        print(f"{LOADING}{path}", file=sys.stderr, flush=True)
        try:
            if not hasattr(ctypes.CDLL(path), "drmaa_init"):
                raise OSError("it has no drmaa_init")
        except OSError as error:
            if not str(error).startswith(f"{path}: cannot open") or os.path.exists(path):
                faults.append(f"{path} will not load: {error}")
            continue
        return _bind(path)
    if faults:
        raise LibraryLoadError(
            f"{faults[0]}. If the batch system was upgraded, the library must be rebuilt for it. "
            "To use another, point DRMAA_LIBRARY_PATH at it."
        )
    named = os.environ.get("DRMAA_LIBRARY_PATH")
    roots = ", ".join(sorted(set(re.findall(r"\$\w+", " ".join(_directories())))))
    raise LibraryNotFoundError(
        f"libdrmaa was not found at DRMAA_LIBRARY_PATH={named}. Correct the path, or unset it."
        if named
        else f"libdrmaa was not found on the loader path, under {roots} or in the system's "
        "directories. Load your site's module for it, or point DRMAA_LIBRARY_PATH at the file."
    )


def _bind(path: str) -> Any:
    """Import the ``drmaa`` package so that it uses the library at ``path``."""
    for library in _libraries():
        library.before_loading(path)
    was_set = "DRMAA_LIBRARY_PATH" in os.environ
    os.environ["DRMAA_LIBRARY_PATH"] = path
    try:
        return importlib.import_module("drmaa")
    except (AttributeError, ImportError, OSError) as error:
        raise LibraryLoadError(f"The drmaa package will not load {path}: {error}") from None
    finally:
        if not was_set:  # jobs could inherit the variable
            del os.environ["DRMAA_LIBRARY_PATH"]
