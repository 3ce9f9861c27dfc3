"""Read the source files of the user's modules, and notice when they change."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from time import monotonic
from typing import Any

from . import modules

#: The contents of Python files, by their absolute paths.
Sources = dict[str, bytes]
#: Stands for the content of a file that has been deleted. No Python source has this byte.
DELETED = b"\0"

#: An import statement. Matching is quicker than parsing, and a false match is harmless.
_IMPORT = re.compile(rb"import[ \t]+(\([^)]*\)|(?:\\\r?\n|[^\n;#])*)")
_FROM = re.compile(rb"from[ \t]+(\.*)([\w.]*)[ \t]+$")
#: The pause after a check of the files is this many times as long as the check, up to a limit.
_PAUSE_FACTOR, _LONGEST_PAUSE = 100, 5


class SourceWatcher:
    """Follows the user's modules that this process has imported, and those that they import.

    The latter matter because a function may import a module only when a worker calls it.
    """

    def __init__(self) -> None:
        #: By path: the module's name, and what identifies the version that was last read.
        self._names: dict[str, str] = {}
        self._versions: dict[str, tuple[int, ...]] = {}
        self._seen_modules: set[str] = set()
        self._next_check = 0.0
        self._lock = threading.Lock()

    def watch(self, paths: Iterable[str]) -> None:
        """Follow these files too."""
        self._names = {**dict.fromkeys(paths, ""), **self._names}

    def name_of(self, path: str) -> str:
        """Return the name of the module in a file that is followed."""
        return self._names[path]

    def pause_left(self) -> float:
        """Return the seconds to wait before the next check, so that checks take little time."""
        return max(0, self._next_check - monotonic())

    def changes(self, skip: Collection[str] = ()) -> Sources:
        """Return the files that are new, changed or deleted since the last call."""
        with self._lock:
            began, changed = monotonic(), {}
            self._add_imported()
            unchecked = [path for path in self._names if path not in skip]
            for path in unchecked:
                if (source := self._read_if_changed(path)) is not None:
                    changed[path] = source
                    unchecked += self._add_named_in(path, source)
            if not changed:  # reading is rare, and must not put off the next check
                pause = min(_PAUSE_FACTOR * (monotonic() - began), _LONGEST_PAUSE)
                self._next_check = monotonic() + pause
            return changed

    def _add_imported(self) -> None:
        if len(sys.modules) != len(self._seen_modules):
            loaded = sys.modules.copy()
            for name in loaded.keys() - self._seen_modules:
                if path := own_file(loaded[name]):
                    self._names[path] = name
            self._seen_modules = set(loaded)

    def _read_if_changed(self, path: str) -> bytes | None:
        try:
            stat = os.stat(path)
            version = stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size, stat.st_ino
            if version != self._versions.get(path):
                source, self._versions[path] = Path(path).read_bytes(), version
                return source
        except OSError as error:
            if isinstance(error, FileNotFoundError) and self._versions.pop(path, ()):
                return DELETED
        return None

    def _add_named_in(self, path: str, source: bytes) -> list[str]:
        """Add the user's modules that a file's import statements name, and return the new paths."""
        package = self._names[path].split(".")
        if not path.endswith("/__init__.py"):
            package.pop()
        found = {
            origin: module
            for name in set(_imported_names(source, package)) - self._seen_modules
            for module, origin in _find_without_importing(name)
        }
        new = [path for path in found if path not in self._names]
        self._names.update(found)
        return new


def own_file(module: object) -> str | None:
    """Return the path of a module's file, if that is the user's own Python source."""
    path = _attribute(module, "__file__")
    path = os.path.abspath(path) if isinstance(path, str) else ""
    return path if modules.is_own_source(path) else None


def _attribute(module: object, name: str) -> Any:
    """Return a module's attribute or None. ``getattr`` would make a lazy module load itself."""
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(module, name)
    return None


def _imported_names(source: bytes, package: list[str]) -> Iterator[str]:
    """Yield the full name of all that a file imports, whether or not it is a module."""
    for match in _IMPORT.finditer(source):
        line = source[source.rfind(b"\n", 0, match.start()) + 1 : match.start()]
        prefix = []
        if origin := _FROM.search(line):
            parents = package[: len(package) + 1 - len(origin[1])] if origin[1] else []
            prefix = [*parents, *filter(None, [origin[2].decode()])]
            yield ".".join(prefix)
        for name in re.findall(rb"(?:^|[(,])(?:[\s\\]|#.*\n)*([\w.]+)", match[1]):
            yield ".".join([*prefix, name.decode()])


def _find_without_importing(name: str) -> Iterator[tuple[str, str]]:
    """Yield the name and file of a module and of its packages, unless they are imported already."""
    parts = name.split(".")
    path: Sequence[str] | None = None
    for count in range(1, len(parts) + 1):
        prefix, origin = ".".join(parts[:count]), None
        if module := sys.modules.get(prefix):
            path = _attribute(module, "__path__")
        elif spec := _find(prefix, path):
            path, origin = spec.submodule_search_locations, spec.origin
        else:
            return
        if origin and modules.is_own_source(origin := os.path.abspath(origin)):
            yield prefix, origin
        if not (path := [it for it in path or () if modules.is_own_source(f"{it}/__init__.py")]):
            return


def _find(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """Ask the finders that have no side effects: Python's own, and those of editable installs."""
    if path:  # under its full name, a namespace package would look for its parent in sys.modules
        return PathFinder.find_spec(name.rpartition(".")[2], path)
    editable = [it for it in sys.meta_path if "editable" in getattr(it, "__module__", "")]
    finders: list[Any] = [PathFinder, *editable]
    return next(filter(None, (it.find_spec(name, None) for it in finders)), None)
