"""Keep the journal in step with what a detached cluster owes. ``store.journal`` has the tables.

Changes collect in memory, and a thread writes them a moment later. Only a client that asks for a
confirmation waits for that, and the store before it deletes a file.
"""

import asyncio
import contextlib
import copy
import os
import secrets
from collections.abc import Callable, Collection, Iterable
from functools import partial
from time import monotonic
from typing import Any

from distributed.scheduler import TaskState

from ..control import usage
from ..control.controller import Controller
from ..control.interface import Event, JobEvent, TaskCounts
from ..dask_ext import owed, saved_tasks
from ..dask_ext.owed import FIRE_AND_FORGET, OwedPlugin
from ..dask_ext.saved_tasks import Definition
from ..dask_ext.scheduler import user_clients
from ..dask_ext.tasks import run_seconds
from ..errors import BatchSystemError
from ..store import journal, watchdog
from ..store.journal import Tables
from ..store.records import Progress
from ..utils.periodic import PeriodicTask
from . import plan, saved
from .owed_results import KEPT_INPUTS, OwedResults
from .records import Record

#: The pseudo-client that wants what clients wanted at a hand-over, until they have followed.
AWAITED = "drmaa-awaited"
_TABLE_OF = {FIRE_AND_FORGET: "fired", AWAITED: "awaited"}

#: This many tasks are pickled together, and taken from the scheduler without a pause.
_TASKS_PER_GRAPH = 500
#: The shortest and the longest pause between two writes that nobody waits for.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.25
#: The usage, and other figures that take some work, are noted this often.
_FIGURES_SECONDS = 5


class Recorder(OwedPlugin):
    """Writes the journal of one scheduler."""

    def __init__(
        self, controller: Controller, record: Record, warnings: Callable[[], object]
    ) -> None:
        """``warnings`` returns the latest warnings, as the journal is to have them."""
        self._controller, self._record, self._warnings = controller, record, warnings
        runtime = controller.runtime
        self._scheduler, self._store = runtime.scheduler, runtime.store
        self._outcomes = runtime.outcomes
        self._writer = journal.Writer(saved.journal_path(record))
        self._keywords = plan.read_keywords(record)
        #: What the next write has to do: changes to the tables, and graphs to pickle, by their id.
        self._changes = journal.empty()
        self._graphs: dict[str, dict[Any, Definition]] = {}
        #: The id of the graph of each task in the journal, and the owed tasks that may lack one.
        self._graph_of: dict[TaskState, str] = {}
        self._unvisited: list[TaskState] = []
        #: By table: the task keys that it has now.
        self._keys_in = {name: set[Any]() for name in ("fired", "awaited", "results")}
        #: The tables that are compared as a whole with what was last written.
        self._written: Tables = {"sources": {}, "cluster": {}}
        self._results = OwedResults(runtime.scheduler, runtime.store)
        #: The most tasks that the journal has had since it was last compacted.
        self._most_tasks = 0
        #: The number of published results, and when that and the usage are next worked out.
        self._published_results = 0
        self._figures_due = 0.0
        self._writing = asyncio.Lock()
        self._is_closed = self._jobs_have_changed = False
        #: Why the journal cannot be written at the moment, if it cannot.
        self._trouble = ""
        #: Why a graph is not in the journal, until a client has been told.
        self._pickling_error: Exception | None = None
        #: The monotonic time at which owed work was last seen to be unfinished.
        self.had_work_at: float | None = None

    def begin(self, tables: Tables) -> None:
        """Begin a new file with an earlier journal's tables, whose tasks the scheduler has now."""
        tasks, store = self._scheduler.tasks, self._store
        self._graph_of = {tasks[key]: graph for key, (graph, _) in tables["tasks"].items()}
        self._keys_in = {name: set(tables[name]) for name in self._keys_in}
        self._written["sources"] = dict(tables["sources"])
        self._writer.replace(tables)
        self._loop = PeriodicTask(self._run, _LONGEST_PAUSE)
        self._scheduler.add_plugin(self, name="drmaa-journal")
        store.follow(self._note_record, self.flush)
        self._outcomes.on_change = self._note_failure
        self._controller.subscribe(self._note_event)
        for task in self._graph_of:
            self._results.keep_if_irreplaceable(task)
        for task in self._outcomes.failures:  # some are new, if the journal was damaged
            self._note_failure(task)
        if self._graph_of:
            store.lower_cost_threshold()

    async def store_results(self) -> None:
        """Have the workers store what they have of the owed work, and wait a moment for that."""
        await self._take_new_tasks()
        await self._results.store_now(self._graph_of)

    async def end(self) -> None:
        """Write the last changes. Later ones come from the close, and must not be kept."""
        self._loop.task.cancel()
        self._figures_due = 0
        with contextlib.suppress(BatchSystemError):  # a warning has said why
            await self._write_or_explain()
        self._is_closed = True

    def keep_futures(self) -> None:
        """Treat what the connected clients wait for as owed, so that it survives a hand-over."""
        for client in user_clients(self._scheduler):
            tasks = list(owed.wanted_by(self._scheduler, client))
            self._scheduler.client_desires_keys([task.key for task in tasks], AWAITED)
            self.work_owed(tasks, AWAITED)

    def release_futures(self) -> None:
        """Undo the previous scheduler's ``keep_futures``."""
        if keys := list(self._keys_in["awaited"]):
            for key in keys:
                self._set("awaited", key, None)
            self._scheduler.client_releases_keys(keys, AWAITED)

    def is_all_on_disk(self) -> bool:
        """Return whether nothing would be lost if the scheduler ended, other than running tasks."""
        scheduler = self._scheduler
        others = (name for name in scheduler.clients if name not in (KEPT_INPUTS, AWAITED))
        if any(owed.wanted_by(scheduler, it) for it in others if not owed.stands_for_owed_work(it)):
            return False  # as for a Variable or a Queue
        return not self._trouble and self._results.are_stored()

    # Following the scheduler

    def work_owed(self, tasks: Collection[TaskState], client: str) -> None:
        self._unvisited += tasks
        self._store.save(task for task in tasks if task.state == "memory")
        self.had_work_at = monotonic()
        self._store.lower_cost_threshold()
        if table := _TABLE_OF.get(client):
            for task in tasks:
                self._set(table, task.key, True)
        self._loop.wake()

    def datasets_changed(self, names: Iterable[Any]) -> None:
        datasets = owed.datasets(self._scheduler)
        for name in names:
            it = datasets.get(name)
            self._changes["datasets"][name] = it and (it["keys"], saved_tasks.to_plain(it["data"]))
        self._loop.wake()

    def transition(self, key: Any, start: str, finish: str, *_: Any, **details: Any) -> None:
        if finish == "memory":
            task = self._scheduler.tasks[key]
            if key in self._keys_in["fired"]:
                self._set("fired", key, None)
            if (
                task.who_wants
                and (task in self._graph_of or self._unvisited)
                and owed.is_owed(task)
            ):
                self._results.note_finished(task, run_seconds(details.get("startstops", ())))
        elif finish == "forgotten":
            for table in _TABLE_OF.values():
                if key in self._keys_in[table]:
                    self._set(table, key, None)
            if self._graph_of.pop(task := self._scheduler.tasks[key], None):
                self._changes["tasks"][key] = None

    def _note_event(self, event: Event) -> None:
        if isinstance(event, JobEvent):
            self._jobs_have_changed = True
            self._loop.wake()

    def _note_record(self, task: TaskState) -> None:
        graph, location = self._graph_of.get(task), self._store.index.locations.get(task)
        if graph and location:
            place = os.path.basename(location.path), location.offset, location.size
            self._set("results", task.key, (graph, *place, task.nbytes, task.type))
        elif graph and task.key in self._keys_in["results"]:
            self._set("results", task.key, None)

    def _note_failure(self, task: TaskState) -> None:
        if graph := self._graph_of.get(task):
            failure = self._outcomes.failures.get(task)
            error = map(saved_tasks.to_plain, (task.exception, task.traceback))
            self._changes["failures"][task.key] = failure and (graph, dict(failure), *error)
            self._loop.wake()

    def _set(self, table: str, key: Any, value: object) -> None:
        self._changes[table][key] = value
        (self._keys_in[table].add if value else self._keys_in[table].discard)(key)
        self._loop.wake()

    async def _take_new_tasks(self) -> None:
        """Add the new owed tasks to the changes, and all that they are computed from."""
        while self._unvisited:
            graph, definitions = secrets.token_hex(8), dict[Any, Definition]()
            while self._unvisited and len(definitions) < _TASKS_PER_GRAPH:
                task = self._unvisited.pop()
                self._results.keep_if_irreplaceable(task)
                if task in self._graph_of or task.state == "forgotten":
                    continue
                self._graph_of[task], definitions[task.key] = graph, saved_tasks.definition(task)
                self._changes["tasks"][task.key] = graph, [it.key for it in task.dependencies]
                self._unvisited += task.dependencies
                self._note_record(task)
                if task in self._outcomes.failures:
                    self._note_failure(task)
            if definitions:
                self._graphs[graph] = definitions
            await asyncio.sleep(0)

    # Writing

    async def confirm(self) -> None:
        await self._write_or_explain()
        if error := self._pickling_error:
            self._pickling_error = None
            raise BatchSystemError(f"The work cannot be pickled for the journal: {error!r}")
        if await self._results.wait_for_irreplaceable():
            await self._write_or_explain()

    async def _write_or_explain(self) -> None:
        """Write all changes so far, or raise if that fails or stalls."""
        writing = asyncio.ensure_future(self.flush())
        writing.add_done_callback(lambda it: it.cancelled() or it.exception())
        while not (await asyncio.wait([writing], timeout=1))[0] and not self._trouble:
            pass
        if not writing.done() or writing.exception():
            cause = self._trouble or writing.exception()
            raise BatchSystemError(f"The work has been accepted, but is not on disk. {cause}")

    async def _run(self) -> None:
        with contextlib.suppress(OSError):  # a warning has said why, and the next round tries again
            await self.flush()
        await asyncio.sleep(_SHORTEST_PAUSE)

    async def flush(self) -> None:
        """Write all changes so far. After an ``OSError`` they are kept for the next try."""
        await asyncio.shield(self._flush_in_turn())

    async def _flush_in_turn(self) -> None:
        async with self._writing:
            if self._is_closed:
                raise OSError("The scheduler is closing.")
            await self._take_new_tasks()
            counts = self._outcomes.counts()
            self._results.store_tiny_results(counts)
            self._note_cluster(counts)
            if not any(self._changes.values()):
                return
            changes, graphs = self._changes, self._graphs
            self._changes, self._graphs = journal.empty(), {}
            has_shrunk = len(self._graph_of) < self._most_tasks / 2
            self._most_tasks = max(len(self._graph_of), 0 if has_shrunk else self._most_tasks)
            try:
                await watchdog.run(partial(self._write, changes, graphs, has_shrunk), self._stalled)
            except OSError as error:
                self._changes = {it: {**changes[it], **self._changes[it]} for it in changes}
                self._warn(str(error.strerror or error))
                raise
            self._trouble = ""

    def _write(
        self, changes: Tables, graphs: dict[str, Any], has_shrunk: bool, progress: Progress
    ) -> None:
        for graph, definitions in graphs.items():
            try:
                changes["graphs"][graph] = saved_tasks.pickled(definitions)
            except Exception as error:  # the other graphs must still be written
                self._pickling_error = error
            progress()
        self._writer.append(changes, progress, has_shrunk)
        plan.save_keywords(self._record, self._keywords)  # someone may have deleted the directory

    def _stalled(self, seconds: int) -> None:
        self._warn(f"no answer in {seconds} s")

    def _warn(self, error: str) -> None:
        self._trouble = f"The journal {self._writer.path} cannot be written ({error})."
        self._controller.events.warn(
            f"{self._trouble} The work goes on, but what happens from now on is lost if the "
            "scheduler ends. Writing is tried again.",
            topic="journal",
            condition=lambda: self._trouble,
        )

    def _note_cluster(self, counts: TaskCounts) -> None:
        """Add what has changed of the cluster itself to the changes."""
        controller, scheduler, outcomes = self._controller, self._scheduler, self._outcomes
        state = controller.state
        if counts.unfinished and self._graph_of:
            self.had_work_at = monotonic()
        cluster = {**self._written["cluster"], "pools": self._pools(), "warnings": self._warnings()}
        cluster["plugins"] = {
            "worker": dict(scheduler.worker_plugins),
            "nanny": dict(scheduler.nanny_plugins),
            "scheduler": {
                name: it
                for name, it in scheduler.drmaa_sent_plugins.items()
                if name in scheduler.plugins
            },
        }
        if is_due := monotonic() >= self._figures_due:
            self._figures_due = monotonic() + _FIGURES_SECONDS
            self._published_results = owed.count_results(scheduler)
            self._results.release_inputs(bool(counts.unfinished or outcomes.failures))
        if is_due or self._jobs_have_changed:
            totals, self._jobs_have_changed = state.meter.saved(monotonic()), False
            cluster["usage"] = {"totals": totals, "report": usage.report(state)}
        self._note_differences("sources", controller.runtime.code.saved())
        sizes = {name: len(keys) for name, keys in self._keys_in.items()}
        sizes.update(tasks=len(self._graph_of), datasets=len(owed.datasets(scheduler)))
        sizes["sources"] = len(self._written["sources"])
        cluster["progress"] = {
            "tasks": {name: getattr(counts, name) for name in counts._fields[:4]},
            "results": self._published_results,
            "forgotten_done": outcomes.forgotten_done,
            "forgotten_failed": outcomes.forgotten_failed,
            "sizes": sizes,
        }
        self._note_differences("cluster", cluster)
        if "usage" in self._changes["cluster"]:  # again, in case the entry that has them is damaged
            self._changes["cluster"].update(pools=cluster["pools"], progress=cluster["progress"])

    def _note_differences(self, table: str, now: dict[str, Any]) -> None:
        before, self._written[table] = self._written[table], now
        for key in before.keys() | now.keys():
            if before.get(key) != now.get(key):
                self._changes[table][key] = now.get(key)

    def _pools(self) -> dict[str, Any]:
        """Return the pools with their sizes, and the cluster's other settings that can change."""
        state = self._controller.state
        pools = {
            name: {
                "sets": [
                    (plan.to_plain(job_set.options), job_set.wanted)
                    for job_set in pool.sets
                    if job_set not in pool.large_sets
                ],
                "adaptive": pool.settings and pool.settings._asdict(),
            }
            for name, pool in state.pools.items()
        }
        template = copy.deepcopy(state.template)
        return {"pools": pools, "template": template, "max_core_hours": state.max_core_hours}
