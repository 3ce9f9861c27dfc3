"""Give a new scheduler the pools, code, tasks and results that an earlier one's journal has."""

import contextlib
import os
import pickle
from collections.abc import Collection
from pathlib import Path
from time import monotonic
from typing import Any

from ..config.options import JobOptions
from ..control.controller import Controller
from ..control.interface import AdaptiveSettings
from ..dask_ext import owed, saved_tasks, tasks
from ..dask_ext.owed import FIRE_AND_FORGET
from ..dask_ext.saved_tasks import Definition
from ..errors import BatchSystemError
from ..store.journal import Tables
from ..store.records import Location
from .recorder import AWAITED


async def restore(controller: Controller, tables: Tables) -> None:
    """Restore a cluster that has just started. What is not restored is taken out of ``tables``."""
    runtime, cluster = controller.runtime, tables["cluster"]
    runtime.code.restore(tables["sources"])
    await _restore_plugins(controller, cluster.get("plugins", {}))
    # From here on nothing is awaited, so no loop sees the cluster half restored.
    if usage := cluster.get("usage"):
        controller.state.meter.restore(usage["totals"])
    if progress := cluster.get("progress"):
        runtime.outcomes.forgotten_done = progress["forgotten_done"]
        runtime.outcomes.forgotten_failed = progress["forgotten_failed"]
    _restore_tasks(controller, tables)
    if pools := cluster.get("pools"):
        _restore_pools(controller, **pools)


async def _restore_plugins(controller: Controller, plugins: dict[str, dict[str, bytes]]) -> None:
    scheduler = controller.scheduler
    scheduler.worker_plugins.update(plugins.get("worker", {}))
    scheduler.nanny_plugins.update(plugins.get("nanny", {}))
    for name, plugin in plugins.get("scheduler", {}).items():
        try:
            await scheduler.register_scheduler_plugin(plugin, name, idempotent=False)
        except Exception as error:
            controller.events.warn(f"The scheduler's plug-in {name!r} is not restored: {error!r}")


def _restore_pools(
    controller: Controller,
    pools: dict[str, Any],
    template: dict[str, Any],
    max_core_hours: float | None,
) -> None:
    """Restore the pools. Without unfinished work they are idle, so that no job is submitted."""
    state, has_work = controller.state, controller.snapshot().tasks.unfinished
    state.template = template
    state.limit_spending(max_core_hours, monotonic())
    for name, saved in pools.items():
        sets = [(JobOptions(**options), wanted) for options, wanted in saved["sets"]]
        if name not in state.pools:
            state.add_pool(name, sets[0][0])
        pool, settings = state.pools[name], saved["adaptive"]
        pool.set_adaptive(bool(settings), settings and AdaptiveSettings(**settings))
        pool.base.resize(sets[0][1])
        for options, wanted in sets[1:]:
            state.add_set(name, options).resize(wanted)
        if not has_work:
            for job_set in pool.sets:
                job_set.cap = 0
    state.follow_template()


def _restore_tasks(controller: Controller, tables: Tables) -> None:
    scheduler, runtime = controller.scheduler, controller.runtime
    if not runtime.store.is_on:
        tables["results"].clear()
    published = (key for keys, _ in tables["datasets"].values() for key in keys)
    wanted = {*tables["fired"], *tables["awaited"], *published}
    inputs = _inputs_by_key(tables, wanted, stop_at=())
    ended = {*tables["results"], *tables["failures"]}
    to_run = _inputs_by_key(tables, wanted, stop_at=ended).keys() - ended
    for name in ("tasks", "results", "failures"):
        tables[name] = {key: value for key, value in tables[name].items() if key in inputs}

    definitions, lost = _load_definitions(tables, inputs, to_run)
    saved_tasks.add(scheduler, definitions, inputs)
    _adopt_results(controller, tables)
    for client, table in {FIRE_AND_FORGET: "fired", AWAITED: "awaited"}.items():
        scheduler.client_desires_keys(list(tables[table]), client)
    for name, (keys, data) in tables["datasets"].items():
        owed.add_dataset(scheduler, name, {"data": saved_tasks.from_plain(data), "keys": keys})
    saved_tasks.start(scheduler)
    is_done = (it for it in scheduler.tasks.values() if it.state not in owed.UNFINISHED)
    runtime.outcomes.count_as_done([task for task in is_done if task.run_spec])

    _restore_failures(controller, tables["failures"])
    for key in lost.keys() & to_run & scheduler.tasks.keys():
        tasks.fail(scheduler, scheduler.tasks[key], BatchSystemError(lost[key]))
    # Dask has forgotten those of fire_and_forget whose results were stored.
    for name in ("tasks", "results", "failures", "fired"):
        tables[name] = {key: it for key, it in tables[name].items() if key in scheduler.tasks}
    still_fired = {task.key for task in owed.wanted_by(scheduler, FIRE_AND_FORGET)}
    tables["fired"] = dict.fromkeys(still_fired, True)


def _inputs_by_key(
    tables: Tables, wanted: Collection[Any], stop_at: Collection[Any]
) -> dict[Any, list[Any]]:
    """Return the inputs of the wanted tasks, and of theirs in turn, but not beyond ``stop_at``."""
    found: dict[Any, list[Any]] = {}
    stack = list(wanted)
    while stack:
        if (key := stack.pop()) not in found:
            _, found[key] = tables["tasks"].get(key, ("", []))
            stack += () if key in stop_at else found[key]
    return found


def _load_definitions(
    tables: Tables, keys: Collection[Any], to_run: Collection[Any]
) -> tuple[dict[Any, Definition], dict[Any, str]]:
    """Return a definition for each key, and for each task that cannot be computed, the reason.

    Raises if a task that has yet to run cannot be unpickled, since that may work with another
    Python or with a package installed again.
    """
    graphs: dict[str, dict[Any, Definition]] = {}
    errors: dict[str, Exception] = {}
    for graph, data in tables["graphs"].items():
        try:
            graphs[graph] = pickle.loads(data)
        except Exception as error:
            errors[graph] = error
    definitions, lost = {}, {}
    for key in keys:
        graph, _ = tables["tasks"].get(key, ("", []))
        values = definitions[key] = graphs.get(graph, {}).get(key, {})
        if graph in errors and key in to_run:
            raise ImportError(
                f"The task {key!r} cannot be unpickled from the journal: {errors[graph]!r}. "
                "Resume the cluster with the packages that it was started with. Its work is kept."
            )
        if graph not in graphs:
            why = "could not be read from" if graph else "was cancelled, or is missing from"
            lost[key] = f"The task {key!r} {why} the journal. Submit it again."
        elif "run_spec" not in values and key not in tables["results"]:
            lost[key] = (
                f"The data {key!r} was lost with its scheduler, because it was not in the store. "
                "Nothing can compute it again."
            )
        if key in lost:
            definitions[key] = {**values, **saved_tasks.stand_in(key, lost[key])}
    return definitions, lost


def _adopt_results(controller: Controller, tables: Tables) -> None:
    """Tell the store of the files in its directory, and of the records that are still needed."""
    if not (store := controller.runtime.store).is_on:
        return
    sizes, records = {}, {}
    for file in Path(store.index.directory).glob("*.records"):
        with contextlib.suppress(OSError):
            sizes[str(file)] = file.stat().st_size
    for key, (_, name, offset, size, nbytes, typename) in tables["results"].items():
        task, path = controller.scheduler.tasks[key], os.path.join(store.index.directory, name)
        task.set_nbytes(nbytes)
        task.type = typename
        # The store's first check finds a file that has gone or is too short.
        records[task], sizes[path] = (
            Location(path, offset, size),
            max(sizes.get(path, 0), offset + size),
        )
    store.adopt(records, sizes)


def _restore_failures(controller: Controller, failures: dict[Any, Any]) -> None:
    """Fail the tasks that had failed, with their own errors. Take out those that are not needed."""
    scheduler, outcomes = controller.scheduler, controller.runtime.outcomes
    outcomes.is_restoring = True
    for key, (_, failure, exception, traceback) in list(failures.items()):
        task = scheduler.tasks[key]
        task.traceback, task.traceback_text = (
            saved_tasks.from_plain(traceback),
            failure["traceback"],
        )
        tasks.fail_with(scheduler, task, saved_tasks.from_plain(exception), failure["cause"])
        if task in outcomes.failures:
            outcomes.failures[task] = failure
        else:
            del failures[key]
    outcomes.is_restoring = False
