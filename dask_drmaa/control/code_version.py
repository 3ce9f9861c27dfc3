"""Keep one version of the user's code in use on all workers.

A file is **pinned** when work is first submitted with it, or else when a worker first imports it.
Workers import the pinned source instead of the file. An edit is taken up as soon as no task could
have run, or could still run, the old version.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import distributed
from distributed import SchedulerPlugin

from ..dask_ext.client_overrides import SOURCES
from ..dask_ext.scheduler import Scheduler, is_our_worker, is_working
from ..dask_ext.worker_sources import IMPORTED, PIN
from ..state.events import EventStream
from ..utils.sources import DELETED, Sources, SourceWatcher


class CodeVersion(SchedulerPlugin):
    """Holds the pinned sources, sends them to workers, and warns of edits that they miss."""

    def __init__(self, scheduler: Scheduler, events: EventStream) -> None:
        self._scheduler, self._events = scheduler, events
        self._pinned: Sources = {}
        #: The files that differed from their pinned source when work was last submitted.
        self._edited: Sources = {}
        #: By address: the files that each of our workers has imported.
        self._imported: dict[str, set[str]] = {}
        #: The files that a connected worker has imported, or that a result may depend on.
        self._in_use: set[str] = set()
        #: By module name: the file that the latest client has, and the one that a worker has.
        self._clients_file: dict[str, str] = {}
        self._workers_file: dict[str, str] = {}
        #: By client: the files that it watches itself. A client of plain Dask watches none.
        self._watched: dict[str, set[str]] = {}
        self._watcher = SourceWatcher()
        #: Who has submitted work since the scheduler last checked the files that clients do not.
        self._unchecked_client: str | None = None
        self.advice = "To run the new code, call client.restart(), which drops all results."
        #: Called with the sources that have been pinned.
        self.on_pin: Callable[[Sources], object] = lambda _: None
        scheduler.stream_handlers[SOURCES] = self._on_sources
        scheduler.stream_handlers[IMPORTED] = self._on_import
        scheduler.handlers["drmaa_pinned_sources"] = lambda: dict(self._pinned)

    # From one scheduler to the next

    def saved(self) -> dict[str, tuple[bytes, bool]]:
        """Return by path each pinned source, and whether it is in use."""
        return {path: (source, path in self._in_use) for path, source in self._pinned.items()}

    def restore(self, saved: Mapping[str, tuple[bytes, bool]]) -> None:
        self._pin({path: source for path, (source, _) in saved.items()})
        self._in_use = {path for path, (_, is_in_use) in saved.items() if is_in_use}
        self._watcher.watch(saved)

    def warn_before_retry(self) -> None:
        """Take up edits or warn of them, as when work is submitted."""
        self._note_submitted(self._watcher.changes())

    # Submissions

    def _on_sources(self, client: str, sources: Sources, names: dict[str, str]) -> None:
        self._watched.setdefault(client, set()).update(sources)
        self._note_submitted(sources)
        for path, name in names.items():
            if sources[path] != DELETED and name != "__main__":
                self._clients_file[name] = path
                self._warn_of_namesake(name)

    def update_graph(
        self, scheduler: distributed.Scheduler, *, client: str, tasks: list[Any], **_: Any
    ) -> None:
        self._unchecked_client = client
        has_no_other_tasks = len(scheduler.tasks) == len(tasks)
        if has_no_other_tasks or not self._watcher.pause_left():
            self._check_files()
        else:
            self._review_edits()

    async def run(self) -> None:
        """Make up for a check that was left out in a burst of submissions."""
        if not self._watcher.pause_left():
            self._check_files()

    def _check_files(self) -> None:
        client, self._unchecked_client = self._unchecked_client, None
        if client:
            self._note_submitted(self._watcher.changes(skip=self._watched.get(client, ())))

    def _note_submitted(self, sources: Sources) -> None:
        """Pin new files, and note which of the others differ from their pinned source."""
        self._pin({path: sources[path] for path in sources.keys() - self._pinned.keys()})
        for path, source in sources.items():
            self._edited.pop(path, None)
            if source != self._pinned[path]:
                self._edited[path] = source
        self._review_edits()

    def _review_edits(self) -> None:
        """Take up edits where that is safe, and warn of the others."""
        if not self._edited:
            return
        if not self._has_tasks_or_results():
            self._in_use = set().union(*self._imported.values())
        if not self._has_unfinished_tasks():
            self._pin({path: self._edited[path] for path in self._edited.keys() - self._in_use})
        self._warn_of_edits(self._edited.keys() & self._in_use)

    def _has_unfinished_tasks(self) -> bool:
        scheduler = self._scheduler
        return bool(is_working(scheduler) or scheduler.queued or scheduler.unrunnable)

    def _has_tasks_or_results(self) -> bool:
        """Return whether there is a task or a result, other than failed or just arriving ones."""
        tasks = self._scheduler.tasks.values()
        return any(it.run_spec and it.state not in ("released", "erred") for it in tasks)

    def _pin(self, sources: Sources) -> None:
        if sources:
            self._pinned.update(sources)
            self._edited = {path: it for path, it in self._edited.items() if path not in sources}
            self.on_pin(sources)
            for address in self._imported:
                self._scheduler.worker_send(address, {"op": PIN, "sources": sources})

    def _warn_of_edits(self, paths: Iterable[str]) -> None:
        for path in sorted(paths):
            self._events.warn(
                f"{path} has been edited, but new tasks still run its old code, because a "
                f"computation never mixes two versions. {self.advice}",
                topic=(path, hash(self._edited[path])),
                condition=partial(self._is_edited, path, self._edited[path]),
            )

    def _warn_of_namesake(self, name: str) -> None:
        """Warn if workers have another file under this name, as from another checkout."""
        ours, theirs = self._clients_file.get(name), self._workers_file.get(name)
        if ours and theirs and self._pinned.get(ours) != self._pinned.get(theirs):
            self._events.warn(
                f"Tasks run the module {name!r} from {theirs}, but a client has other code for it "
                f"in {ours}. Workers search the sys.path of the process that made the cluster. To "
                "run that client's code, make a cluster there, or use client.upload_file()."
            )

    def _is_edited(self, path: str, source: bytes) -> bool:
        return self._edited.get(path) == source

    # Workers

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        if is_our_worker(scheduler.workers[worker]):
            if not (self._imported or self._has_tasks_or_results()):
                self._pin_files_as_they_are()
            self._imported[worker] = set()

    def _on_import(
        self, worker: str, name: str, path: str, source: bytes | None, is_reload: bool
    ) -> None:
        """Note a worker's import. ``source`` is what it has read, if it had no pinned version."""
        if worker not in self._imported:  # it is from before a restart
            return
        self._imported[worker].add(sys.intern(path))
        self._in_use.add(path)
        if source is not None and source != self._pinned.get(path):
            if self._pinned.get(path, DELETED) != DELETED and not is_reload:
                self._events.warn(
                    f"Workers have different versions of {path}, because one imported it before "
                    f"it could get the pinned version, as a preload does. {self.advice}"
                )
            else:
                self._watcher.watch([path])
                self._pin({path: source})
        self._workers_file[name] = path
        self._warn_of_edits(self._edited.keys() & [path])
        self._warn_of_namesake(name)

    def remove_worker(self, scheduler: distributed.Scheduler, worker: str, **_: Any) -> None:
        self._imported.pop(worker, None)

    def remove_client(self, scheduler: distributed.Scheduler, client: str) -> None:
        gone = self._watched.pop(client, set()).difference(*self._watched.values())
        self._clients_file = {name: it for name, it in self._clients_file.items() if it not in gone}

    def restart(self, scheduler: distributed.Scheduler) -> None:
        self.take_up_edits()

    def take_up_edits(self) -> None:
        """Pin all files as they are now. The caller must restart the workers."""
        self._imported.clear()
        self._pin_files_as_they_are()

    def _pin_files_as_they_are(self) -> None:
        """Take up all edits, while no worker has the old code. Plug-ins run before any task."""
        paths, self._pinned, self._edited = list(self._pinned), {}, {}
        self._in_use.clear()
        self._workers_file.clear()
        for path in paths:
            with contextlib.suppress(OSError):
                self._pinned[path] = Path(path).read_bytes()
        self._watcher.watch(paths)
        self.on_pin({**dict.fromkeys(paths, DELETED), **self._pinned})
