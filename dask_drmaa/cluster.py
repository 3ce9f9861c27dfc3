"""The cluster's public verbs."""

from __future__ import annotations

import asyncio
import copy
import os
from collections import deque
from collections.abc import Iterable, Mapping
from time import monotonic
from typing import Any, ClassVar

import distributed
from distributed import Scheduler, Status
from distributed.utils import Log, Logs, NoOpAwaitable, sync

from . import backlog, checks, compat, config, display, failures, network, options, units
from . import template as templates
from .adaptive import Adaptive
from .display import JobTable
from .fleet import Fleet
from .jobs import Job, State
from .kinds import Kind, Needs
from .lifecycle import Lifecycle
from .notices import Notices
from .runtime import Runtime
from .scaling import MAIN, WorkerPool, called_by_adaptive
from .waiting import Wait


class DRMAACluster(Lifecycle):
    """A Dask scheduler in this process, with workers in the jobs of a batch system.

    >>> with DRMAACluster(cores=4, memory="8GiB", walltime="2h") as cluster:
    ...     cluster.scale(20)
    ...     client = cluster.get_client()

    Every keyword is optional, and has a default under ``drmaa:`` in Dask's configuration.

    Size of a job
        cores, processes, memory, walltime, gpus, and job_cpu, job_mem to request other amounts
    Placement
        queue, account, project, job_name, resource_spec, job_extra_directives,
        job_directives_skip, and for Grid Engine parallel_environment, memory_resource, gpu_resource
    Inside the job
        env, job_script_prologue, job_script_epilogue, python, script, worker_extra_args,
        resources, interface, local_directory, nanny, death_timeout, start_timeout
    The cluster
        template, n_workers, name, backend, dialect, security, scheduler_options, log_directory,
        connection_file, max_jobs, batch_timeout, silence_logs, asynchronous, loop

    docs/options.md describes each.
    """

    #: Keywords that a subclass settles, unless the caller gives them.
    _fixed: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self,
        template: Mapping[str, Any] | None = None,
        *,
        asynchronous: bool = False,
        loop: Any = None,
        **keywords: Any,
    ) -> None:
        keywords = compat.cluster_keywords({"template": template, **keywords})
        given = {name: value for name, value in keywords.items() if name != "template" or value}
        self._options, job = options.parse(config.combine({**self._fixed, **given}))
        self._fleet, self._notices = Fleet(), Notices()
        self._runtime = Runtime(self._options, self._fleet, self._notices)
        templates.checked(self._options.template)
        #: DRMAA job template attributes. A change applies to the next submission.
        self.template: dict[str, Any] = {
            "jobName": job.job_name or f"dask-{self._runtime.folders.label}",
            "workingDirectory": os.getcwd(),
            "nativeSpecification": "",
            "jobEnvironment": {},
            "args": [],
            **copy.deepcopy(dict(self._options.template)),
        }
        self._main = WorkerPool(self, Kind(MAIN, job))
        self._main.check_size(self._options.n_workers / job.processes)
        self._main.pools[0].wanted = -(-self._options.n_workers // job.processes)
        self._groups = {MAIN: self._main}
        self._decisions: deque[tuple[float, dict[str, Any]]] = deque(maxlen=100)
        name = self._options.name or self._runtime.folders.token
        super().__init__(name, asynchronous, loop)

    async def _start_runtime(self) -> None:
        await self._runtime.start(
            self._main.kind, lambda: self.template, lambda pool: self._groups[pool.kind.pool].adapts
        )

    async def _shut_down(self) -> None:
        for group in self._groups.values():
            if group.adaptive:
                group.adaptive.stop()
        await super()._shut_down()

    # Scaling

    def scale(
        self,
        n: int | None = None,
        *,
        jobs: int | None = None,
        cores: int | None = None,
        memory: str | float | None = None,
    ) -> Any:
        """Hold the cluster at ``n`` workers, or at one of the other amounts, in whole jobs.

        Returns at once. Lost jobs are replaced, and surplus ones hand over their work first. Ends
        adaptation, and resumes submission after failures. Added pools scale on their own.
        """
        return self._main.scale(n, jobs=jobs, cores=cores, memory=memory)

    def scale_up(self, n: int) -> None:
        """Have at least ``n`` workers."""
        n = checks.apply({"n": checks.count}, {"n": n})["n"]
        pools = self._main.pools
        self.scale(max(n, sum(pool.wanted * pool.kind.options.processes for pool in pools)))

    def scale_down(self, workers: str | Iterable[str]) -> None:
        """End the jobs of these workers, given by name or address, after they hand over."""
        self._change(self._stop, _listed(workers), called_by_adaptive())

    def start_workers(self, n: int = 1, **overrides: Any) -> Any:
        """Submit ``n`` more jobs as one array, and return their ids.

        ``overrides`` are job keywords or template attributes, for these jobs and their
        replacements. ``args`` and ``nativeSpecification`` add to the stored ones.
        """
        n = checks.apply({"n": checks.count}, {"n": n})["n"]
        kind = self._main.kind.changed(compat.job_keywords(overrides))
        self._main.check_size(n, adding=True)
        self._check(kind)
        return self.sync(self._start_workers, n, kind, plain=not overrides)

    async def _start_workers(self, n: int, kind: Kind, plain: bool) -> list[str]:
        await self
        assert self._runtime.reconciler
        pool = self._fleet.add(kind)
        pool.wanted = n
        submitted = self._runtime.reconciler.errands.submitted(pool)
        self._wake()
        job_ids = await submitted
        if plain:
            self._main.pools[0].absorb(pool)
        return job_ids

    def stop_workers(self, ids: str | Iterable[str], sync: bool = False) -> Any:
        """End these jobs after they hand over, and want that many fewer.

        With ``sync``, return only when they have ended.
        """
        jobs: list[Job] = []
        self._change(lambda names: jobs.extend(self._stop(names, False)), _listed(ids))
        if sync:
            return self.sync(self._until_ended, jobs)
        return NoOpAwaitable() if self._on_loop() else None

    def _stop(self, workers: list[str], automatic: bool) -> list[Job]:
        by_address = self._runtime.reconciler.presence.job_ids if self._runtime.reconciler else {}
        found = dict.fromkeys(
            filter(None, (self._fleet.find(by_address.get(w, w)) for w in workers))
        )
        named = set(workers)
        for pool, job in found:
            # Dask's Adaptive thinks in workers. Ending a job for one of several would make it ask
            # for the others again.
            if not automatic or named.issuperset(job.names):
                pool.stop(job, monotonic(), may_stay=automatic)
        return [job for _, job in found]

    async def _until_ended(self, jobs: list[Job]) -> None:
        while self.status == Status.running and any(job.state is not State.ENDED for job in jobs):
            await asyncio.sleep(0.05)

    def adapt(self, Adaptive: type[distributed.Adaptive] = Adaptive, **keywords: Any) -> Any:
        """Follow the waiting tasks, between ``minimum`` and ``maximum`` workers.

        Also takes ``minimum_jobs``, ``maximum_jobs`` and ``idle_timeout``.
        """
        return self._main.adapt(Adaptive, **keywords)

    def add_pool(self, name: str, **overrides: Any) -> WorkerPool:
        """Another sort of job on this scheduler, with its own ``scale`` and ``adapt``."""
        checks.apply({"name": checks.name}, {"name": name or ""})
        if name in self._groups:
            raise ValueError(f"Bad name={name!r}: the cluster already has a pool of that name.")
        kind = self._main.kind.changed(compat.job_keywords(overrides), pool=name)
        self._check(kind)
        self._change(lambda: self._groups.update({name: WorkerPool(self, kind)}))
        return self._groups[name]

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """Block until that many workers are up. Raises the cause if they cannot come."""
        wanted = {"n_workers": n_workers, "timeout": timeout or None}
        n, seconds = checks.apply(
            {"n_workers": checks.count, "timeout": units.timeout}, wanted
        ).values()
        self._require_open()
        if self._on_loop():
            return self._wait_for_workers(n, seconds)
        # In the caller's thread, so that Ctrl-C ends the wait and its progress line.
        with Wait(n, seconds, self._runtime, self._fleet, self.scheduler_info) as wait:
            while not sync(self.loop, wait.is_over):
                wait.show()
        return None

    async def _wait_for_workers(self, n_workers: int = 0, timeout: float | None = None) -> None:
        await self
        with Wait(n_workers, timeout, self._runtime, self._fleet, self.scheduler_info) as wait:
            while not await wait.is_over():
                wait.show()

    # State

    @property
    def scheduler(self) -> Scheduler:
        return self._runtime.scheduler

    @property
    def workers(self) -> JobTable:
        """Live jobs, by job id."""
        return JobTable(self._fleet.live())

    @property
    def jobs(self) -> JobTable:
        """Live and recently ended jobs, by job id."""
        live = self._fleet.live()
        return JobTable({**self._fleet.ended(), **live})

    @property
    def decisions(self) -> list[tuple[float, dict[str, Any]]]:
        """What adaptive scaling has lately decided, and why: (time, decision), oldest first."""
        return list(self._decisions.copy())

    @property
    def plan(self) -> set[str]:
        """For Dask's Adaptive: a name for each wanted worker, submitted or not."""
        names: set[str] = set()
        for number, pool in enumerate(self._main.pools):
            names.update(name for job in pool.counted() for name in job.names)
            lacking = pool.missing() * pool.kind.options.processes
            names.update(f"unsubmitted {number} {index}" for index in range(lacking))
        return names

    @property
    def requested(self) -> set[str]:
        return {name for pool in self._main.pools for job in pool.counted() for name in job.names}

    @property
    def observed(self) -> set[str]:
        return {str(worker.name) for worker in list(self.scheduler.workers.values())}

    @property
    def dashboard_link(self) -> str:
        return network.dashboard_link(self.scheduler) if self.status == Status.running else ""

    @property
    def script(self) -> str:
        """The path of the job script, or of the user's own. Our copy is deleted at close."""
        draft = self._runtime.drafter.draft(self._main.kind, self.template)
        if self.status == Status.running:
            self._runtime.folders.store(draft.files)
        return draft.program

    def job_script(self) -> str:
        """What the next submission would run, after its template attributes as comments."""
        if not self._runtime.reconciler:
            raise RuntimeError(
                "The job script depends on the batch system. Await the cluster first."
            )
        return str(self._runtime.drafter.draft(self._main.kind, self.template))

    async def _get_logs(
        self, cluster: bool = True, scheduler: bool = True, workers: Any = True
    ) -> Logs:
        self._cluster_manager_logs = list(self._notices.history)
        logs: Logs = await super()._get_logs(cluster, scheduler, workers)  # type: ignore[no-untyped-call]
        if workers is True:
            silent = [job for job in self.jobs.values() if not job.addresses and not job.waits]
            for job in silent:
                if text := await asyncio.to_thread(failures.tail, job.stderr, 1000):
                    logs[job.job_id] = Log(text)
        return logs

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.name!r}, {self.scheduler_address!r}, "
            f"workers={self._worker_count()}, jobs: {display.counts(self.jobs.values())})"
        )

    def _repr_html_(self, cluster_status: object = None) -> str:
        jobs = self.jobs
        facts = {
            "Batch system": self._runtime.site.system
            if self._runtime.reconciler
            else "not started",
            "Scheduler": self.scheduler_address,
            "Workers": str(self._worker_count()),
            "Jobs": display.counts(jobs.values()),
        }
        title = f"{type(self).__name__} {self.name}"
        return display.cluster_html(title, facts, self.dashboard_link, jobs)

    def _worker_count(self) -> int:
        return sum(len(job.addresses) for job in self._fleet.live().values())

    # For pools and their Adaptive

    @property
    def _adaptive(self) -> distributed.Adaptive | None:
        return self._main.adaptive

    @_adaptive.setter
    def _adaptive(self, adaptive: distributed.Adaptive | None) -> None:
        self._main.adaptive = adaptive

    def _provide_for(self, every_need: set[Needs], group: WorkerPool) -> None:
        """A subclass may add kinds of job here, for tasks that no pool can serve."""

    def _check(self, kind: Kind) -> None:
        """Raise in the caller what would otherwise fail in the background."""
        self._require_open()
        if self._runtime.reconciler and not called_by_adaptive():
            self._runtime.drafter.draft(kind, self.template)

    def _load(self, job: Job) -> tuple[int, int]:
        return backlog.load(self.scheduler, job)


def _listed(workers: Any) -> list[str]:
    many = isinstance(workers, Iterable) and not isinstance(workers, str)
    return [str(getattr(each, "job_id", each)) for each in (workers if many else [workers])]
