"""Import the user's modules from *pinned* sources, whatever their files hold by now.

A module keeps its real path, so ``__file__`` and the data files beside it work as usual.
"""

import contextlib
import linecache
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from . import modules
from .sources import DELETED, Sources

#: Gets the name and path of a module that is imported, its source if that has come from the file
#: because it was not pinned, and whether this is a reload.
OnImport = Callable[[str, str, bytes | None, bool], object]


class PinnedImports:
    """A finder that goes in front of the others, and gives their modules our loader."""

    def __init__(self, sources: Sources, on_import: OnImport = lambda *_: None) -> None:
        self.sources, self._on_import = sources, on_import
        self._first_path = set(sys.path)
        sys.meta_path.insert(0, self)
        # A spawned process unpickles this dict before its target, so process pools get the pins.
        vars(multiprocessing.current_process())["_config"]["dask_drmaa"] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return PinnedImports, (dict(self.sources),)

    def pin(self, sources: Sources) -> None:
        for path, source in sources.items():
            if source == DELETED:
                self.sources.pop(path, None)
            else:
                self.sources[path] = source

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = [it for it in sys.meta_path if it is not self and hasattr(it, "find_spec")]
        spec = next(filter(None, (it.find_spec(name, path, target) for it in others)), None)
        spec = self._find_moved(name, path, spec.origin if spec else None) or spec
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            origin = os.path.abspath(spec.origin)
            if origin in self.sources or self._is_to_be_pinned(origin):
                spec.loader = _Loader(name, spec.origin, self, is_reload=target is not None)
        return spec

    def _find_moved(
        self, name: str, path: Sequence[str] | None, found: str | None
    ) -> ModuleSpec | None:
        """Find a pinned file that has gone, if Python would have come to it before ``found``."""
        found = found and os.path.abspath(found)
        if found in self.sources:
            return None
        for directory in sys.path if path is None else path:
            stem = os.path.abspath(os.path.join(directory, name.rpartition(".")[2]))
            for origin in (f"{stem}/__init__.py", f"{stem}.py"):
                if origin in self.sources and not os.path.exists(origin):
                    return spec_from_file_location(name, origin)
            if found and found.startswith((f"{stem}/", f"{stem}.")):
                break
        return None

    def _is_to_be_pinned(self, path: str) -> bool:
        """Leave out directories that tasks have added to ``sys.path``, as for generated code."""
        if not modules.is_own_source(path):
            return False
        added = [os.path.abspath(it) + "/" for it in sys.path if it not in self._first_path]
        return not path.startswith(tuple(added))

    def source_to_run(self, name: str, path: str, is_reload: bool) -> bytes:
        """Return the source with which a module is imported now. A reload reads the file."""
        from_file = Path(path).read_bytes() if is_reload or path not in self.sources else None
        if from_file is not None:
            self.sources[path] = from_file
        self._on_import(name, path, from_file, is_reload)
        return self.sources[path]


class _Loader(SourceFileLoader):
    """Loads a pinned source. It uses Python's cached bytecode while the file is unchanged."""

    def __init__(self, name: str, path: str, pins: PinnedImports, is_reload: bool) -> None:
        super().__init__(name, path)
        self._pins, self._is_reload = pins, is_reload
        self._source: bytes | None = None

    def exec_module(self, module: ModuleType) -> None:
        path = os.path.abspath(self.path)
        self._source = self._pins.source_to_run(self.name, path, self._is_reload)
        # Tracebacks read this cache, and so do compilers that use inspect.getsource().
        with contextlib.suppress(SyntaxError, UnicodeError):  # compiling raises a better error
            lines = [f"{line}\n" for line in decode_source(self._source).split("\n")]
            linecache.cache[self.path] = len(self._source), None, lines, self.path
        super().exec_module(module)

    def path_stats(self, path: str) -> Any:
        """Raise if the file has changed. Python then neither reads nor writes bytecode."""
        stats = super().path_stats(path)
        if self._source is not None and super().get_data(path) != self._source:
            raise OSError(f"{path} has changed")
        return stats

    def get_data(self, path: str) -> bytes:
        if path == self.path and self._source is not None:
            return self._source
        # Python would miss an edit that keeps the size and comes within a second.
        if path.endswith(".pyc") and os.stat(path).st_mtime_ns <= os.stat(self.path).st_mtime_ns:
            raise OSError(f"{path} may be out of date")
        return super().get_data(path)
