"""Find libdrmaa and load it."""

import ctypes
import glob
import importlib
import os
from collections.abc import Iterator
from typing import Any

from ...errors import LibraryLoadError, LibraryNotFoundError

_NAMES = ("libdrmaa.so", "libdrmaa.so.1", "libdrmaa.so.1.0")
_FOLDERS = (
    "/usr/lib/gridengine-drmaa/lib",  # Debian and Ubuntu
    "/usr/lib/slurm-drmaa/lib",
    "/usr/lib/pbs-drmaa/lib",
    "/usr/lib64",  # Red Hat
    "/usr/lib64/gridengine",
    "/opt/sge/lib/*",
    "/usr/local/lib",
)
_DEBIAN_SGE_ROOT = "/var/lib/gridengine"


def candidates() -> Iterator[str]:
    """Paths, and names for the loader to search for, most deliberate first."""
    if named := os.environ.get("DRMAA_LIBRARY_PATH"):
        yield named
        return
    yield from _NAMES
    root = os.environ.get("SGE_ROOT")
    roots = [f"{glob.escape(root)}/{folder}" for folder in ("lib/*", "drmaa/lib/*")] if root else []
    for folder in (*roots, *_FOLDERS):
        yield from sorted(glob.glob(f"{folder}/libdrmaa.so*"))


def load() -> Any:
    """The ``drmaa`` package, bound to the first library that loads."""
    faults = []
    for path in candidates():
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
    raise LibraryNotFoundError(
        f"libdrmaa was not found at DRMAA_LIBRARY_PATH={named}. Correct the path, or unset it."
        if named
        else "libdrmaa was not found on the loader path, under $SGE_ROOT or in the system's "
        "folders. Load your site's module for it, or point DRMAA_LIBRARY_PATH at the file."
    )


def _bind(path: str) -> Any:
    if "gridengine-drmaa" in path:  # Debian's commands have this default, and its library has not
        os.environ.setdefault("SGE_ROOT", _DEBIAN_SGE_ROOT)
    was_set = "DRMAA_LIBRARY_PATH" in os.environ
    os.environ["DRMAA_LIBRARY_PATH"] = path
    try:
        return importlib.import_module("drmaa")
    except (AttributeError, ImportError, OSError) as error:
        raise LibraryLoadError(f"The drmaa package will not load {path}: {error}") from None
    finally:
        if not was_set:  # Slurm's jobs would inherit it
            del os.environ["DRMAA_LIBRARY_PATH"]
