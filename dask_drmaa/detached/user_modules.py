"""Keep the user's modules in a scheduler's own process at the version that its workers run.

A scheduler imports them when it unpickles a graph, and may live for weeks. With a stale module, it
could not read a graph that names a new function.
"""

import contextlib
import importlib
import sys

from ..dask_ext import saved_tasks
from ..dask_ext.scheduler import Scheduler
from ..utils import sources
from ..utils.pinning import PinnedImports
from ..utils.sources import Sources


class UserModules:
    """Makes this process import the pinned sources, and again whenever one changes."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._imports = scheduler, PinnedImports({})

    def pin(self, pinned: Sources) -> None:
        known = self._imports.sources
        changed = {path for path, source in pinned.items() if known.get(path, source) != source}
        loaded = sys.modules.copy() if changed else {}
        stale = [name for name, module in loaded.items() if sources.own_file(module) in changed]
        with saved_tasks.pickled_meanwhile(self._scheduler) if stale else contextlib.nullcontext():
            self._imports.pin(pinned)
            importlib.invalidate_caches()
            for name in stale:
                del sys.modules[name]
