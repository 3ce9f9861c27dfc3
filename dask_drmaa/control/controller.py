"""The one owner of a cluster's state. ``interface.Control`` documents its methods."""

import asyncio
import contextlib
import copy
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from distributed import SchedulerPlugin

from ..config import places
from ..config.job import JobSpec, resolve
from ..config.options import ClusterOptions, JobOptions
from ..config.template import Template
from ..dask_ext import connection_files, credentials, dashboard, internals, network, threads
from ..dask_ext.scheduler import Scheduler
from ..errors import ClosedError
from ..jobscript.files import ClusterFiles
from ..state import walltime
from ..state.cluster import ClusterState
from ..state.events import EventStream, Listener, ScalingEvent
from ..state.jobs import Job
from . import backlog, usage
from .interface import DEFAULT_POOL, AdaptiveSettings, Failure, Snapshot, TaskCounts
from .monitor import Notifier
from .runtime import Runtime

_T = TypeVar("_T")


class Controller:
    """Runs a cluster in this process.

    Making one checks the options and starts nothing. It can be scaled before it starts.
    """

    def __init__(self, options: ClusterOptions, job: JobOptions) -> None:
        internals.check()
        self._options, self._job = options, job
        self.silence_logs = options.silence_logs
        self._files = ClusterFiles(options)
        self.tag = self._files.tag
        self.name = options.name or options.token
        self.security = credentials.resolve(options.security)
        network.check(options.scheduler_options, self.security)
        if options.connection_file:
            connection_files.check_path(Path(options.connection_file))
        template = {
            "jobName": job.job_name or f"dask-{self._files.label}",
            "workingDirectory": os.getcwd(),
            "nativeSpecification": "",
            "jobEnvironment": {},
            "args": [],
            **copy.deepcopy(dict(options.template)),
        }
        self.state = ClusterState(Template(template), options.max_jobs, options.room)
        self.state.add_pool(DEFAULT_POOL, job)
        self.state.pools[DEFAULT_POOL].has_unlimited_memory = options.fits_large_tasks
        self.state.limit_spending(options.max_core_hours, time.monotonic())
        self._runtime: Runtime | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pid = os.getpid()
        #: The tasks as they were at the close, before Dask dropped them.
        self._last_counts: TaskCounts | None = None
        self._last_failures: list[Failure] = []
        #: Undoes the steps of the start that were done. It needs no event loop.
        self._cleanup = contextlib.ExitStack()
        self.check(DEFAULT_POOL, {})
        self.resize(DEFAULT_POOL, options.n_workers, "workers", by_adaptive=False)

    # For the process that holds the controller

    async def start(self, on_close: Callable[[], None]) -> str:
        """Start the scheduler and the loops, and return the scheduler's address on this host.

        ``on_close`` is called if the scheduler closes by itself.
        """
        self._loop, runtime = asyncio.get_running_loop(), Runtime(self.state, self._cleanup)
        await runtime.start(self._options, self._files, self.security)
        runtime.scheduler.add_plugin(_OnClose(on_close), name="drmaa-close")
        self._runtime = runtime
        return runtime.local_address

    @property
    def scheduler(self) -> Scheduler:
        if self._runtime is None:  # Dask's client asks with hasattr()
            raise AttributeError("There is no scheduler yet. Await the cluster first.")
        return self._runtime.scheduler

    @property
    def notifier(self) -> Notifier:
        return self.runtime.notifier

    @property
    def events(self) -> EventStream:
        return self.state.events

    def adaptive_settings(self, pool: str) -> AdaptiveSettings | None:
        return self.state.pools[pool].settings

    def has_pool(self, name: str, overrides: Mapping[str, Any]) -> bool:
        """Return whether a pool of that name exists, with exactly these overrides."""
        pool = self.state.pools.get(name)
        return pool is not None and pool.base.options == self._job.changed(overrides)

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            raise RuntimeError("The cluster has not started. Await the cluster first.")
        return self._runtime

    async def close(self) -> None:
        self.state.closed = True
        if self._runtime:
            outcomes = self._runtime.outcomes
            self._last_counts, self._last_failures = outcomes.counts(), self.failures()
            if not self._options.first_token:  # a detached cluster keeps that work
                remedy = " For work that outlives this process, use DRMAACluster.detached()."
                outcomes.warn_of_dropped_work("Closing", remedy)
            await self._runtime.close()

    def release(self) -> None:
        """Free what needs no event loop, after ``close`` or if the loop has gone."""
        self.state.closed = True
        self._cleanup.close()

    def shutdown(self) -> None:
        """Do nothing, since ``close`` has ended everything."""

    # Queries

    @property
    def template(self) -> dict[str, Any]:
        return self.state.template

    @template.setter
    def template(self, template: dict[str, Any]) -> None:
        self.state.template = Template(template)

    def subscribe(self, listener: Listener) -> None:
        self.state.events.subscribe(listener)

    def snapshot(self) -> Snapshot:
        state = self.state
        snapshot = Snapshot(
            {name: pool.status() for name, pool in state.pools.items()},
            max_jobs=state.job_limit,
            max_core_hours=state.max_core_hours,
            over_budget=state.over_budget,
            failed_jobs=state.meter.failed_jobs(),
            warnings=() if state.closed else state.events.displayed,
            time=time.monotonic(),
        )
        if (runtime := self._runtime) is None:
            return snapshot
        link = "" if state.closed else dashboard.link(*dashboard.host_and_port(runtime.scheduler))
        address = runtime.builder.address
        tasks = self._last_counts or runtime.outcomes.counts()
        return snapshot._replace(
            site=runtime.site, address=address, dashboard_link=link, tasks=tasks
        )

    def failures(self) -> list[Failure]:
        failures = self._runtime.outcomes.failures if self._runtime else {}
        return copy.deepcopy(self._last_failures or list(failures.values()))

    def usage(self, fresh: bool = True) -> dict[str, Any]:
        threads.require_process(self._pid)
        try:
            return threads.call(self._loop, lambda: usage.report(self.state))
        except ClosedError:  # the loop has stopped meanwhile
            return usage.report(self.state)

    def workers(self) -> dict[str, dict[str, Any]]:
        return {
            worker.address: worker.identity() for worker in list(self.scheduler.workers.values())
        }

    def check(self, pool: str, overrides: Mapping[str, Any], workers: int = 0) -> None:
        self.require_open()
        state = self.state.pools[pool]
        spec = resolve(state.base.options.changed(overrides), self.template)
        walltime.check_task_duration(spec)
        if self._options.room:
            most = {name: getattr(self._job, name) or 0 for name in places.GRANTED}
            places.check(vars(spec), most, "in this allocation, each of the cluster's jobs has")
        self.state.check_size(workers / spec.workers, instead_of=state.sets)
        if self._runtime:
            self._runtime.builder.build(spec)
        elif spec.script:
            self._files.read_script(spec.script)

    def job_script(self) -> str:
        return self.runtime.builder.describe(self._next_spec(), self._first_place())

    def script_path(self) -> str:
        job = self.runtime.builder.build(self._next_spec(), place=self._first_place())
        if not self.state.closed:
            self._files.store(job.files)
        return job.program

    def _first_place(self) -> places.Place | None:
        return next(iter(self._options.room or ()), None)

    def _next_spec(self) -> JobSpec:
        """Return the spec that the default pool's next submission would have."""
        retries = self.state.pools[DEFAULT_POOL].base.retries
        return retries.as_submitted(resolve(self._job, self.template))

    async def running_workers(self, awaited: int, waited: float) -> int:
        self.require_open()
        if (running := await self.runtime.monitor.running_workers(awaited, waited)) < awaited:
            self.runtime.open_files.check()
        if self.runtime.submitter.busy:  # a worker can connect before its job's id has reached us
            return min(running, sum(len(job.addresses) for job in self.state.jobs()))
        return running

    # Changes

    def add_pool(self, name: str, overrides: Mapping[str, Any]) -> None:
        self._change(self.state.add_pool, name, self._job.changed(overrides))

    def resize(self, pool: str, amount: int, unit: str, by_adaptive: bool) -> None:
        self._change(self.state.scale, pool, amount, unit, by_adaptive, self._load)

    def stop(self, workers: Sequence[str], by_adaptive: bool, at_once: bool = False) -> list[str]:
        now = time.monotonic()
        return self._change(self.state.stop, workers, by_adaptive, at_once, now, self._load)

    def limit_spending(self, core_hours: float | None) -> None:
        self._change(self.state.limit_spending, core_hours, time.monotonic())

    def set_adaptive(self, pool: str, adaptive: bool, settings: AdaptiveSettings | None) -> None:
        self._change(self.state.pools[pool].set_adaptive, adaptive, settings)

    async def adapt(self, pool: str, settings: AdaptiveSettings) -> list[ScalingEvent]:
        if self.state.closed:
            return []
        if events := await self.runtime.scaler.adapt(self.state.pools[pool], settings):
            self.runtime.wake()
        return events

    async def submit(self, n: int, overrides: Mapping[str, Any], replace: bool = True) -> list[str]:
        self.require_open()
        self.state.check_size(n)
        self.state.require_budget()
        self.state.pools[DEFAULT_POOL].wake()
        added = self.state.add_set(DEFAULT_POOL, self._job.changed(overrides))
        added.resize(n)
        submitted = self.runtime.submitter.submitted(added)
        self.runtime.wake()
        job_ids = await submitted
        if not replace:
            added.retries.disabled = True
        elif not overrides:
            self.state.pools[DEFAULT_POOL].base.merge(added)
        return job_ids

    # Helpers

    def _change(self, action: Callable[..., _T], *arguments: object) -> _T:
        """Apply a change on the event loop, so that nothing else sees it half done."""

        def change() -> _T:
            self.require_open()
            result = action(*arguments)
            if self._runtime:
                self._runtime.wake()
            return result

        self.require_open()
        return threads.call(self._loop, change)

    def _load(self, job: Job) -> tuple[int, ...]:
        return backlog.load(self.scheduler, job)

    def require_open(self) -> None:
        threads.require_process(self._pid)
        if self.state.closed:
            raise ClosedError


class _OnClose(SchedulerPlugin):
    """Reports that the scheduler closes, as on ``idle_timeout`` or a client's ``shutdown()``."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    async def before_close(self) -> None:
        self._callback()
