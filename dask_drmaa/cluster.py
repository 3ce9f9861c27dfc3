"""The cluster as users call it. It checks their input, and passes it to the controller."""

import asyncio
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import distributed
from distributed import Status
from distributed.utils import NoOpAwaitable

from .adaptive import Adaptive
from .config import defaults, hints
from .config.options import CHECKS, ClusterOptions, JobOptions
from .control.controller import Controller
from .control.history import History
from .control.interface import DEFAULT_POOL, Event, WarningEvent
from .dask_ext.cluster import called_by_adaptive
from .detached import launch, records
from .detached.remote import RemoteController
from .display.overview import add_jobs_page
from .display.progress import Wait
from .display.view import ClusterView
from .pool import Pool
from .utils import checks, output, units

_Self = TypeVar("_Self", bound="DRMAACluster")
#: Those whose scheduler is in this process.
_started: "weakref.WeakSet[DRMAACluster]" = weakref.WeakSet()


class DRMAACluster(ClusterView):
    """A Dask scheduler in this process, with workers in the jobs of a batch system.

    >>> with DRMAACluster(cores=4, memory="8GiB", walltime="2h") as cluster:
    ...     cluster.scale(20)
    ...     client = cluster.get_client()

    Every keyword is optional, and has a default under ``drmaa:`` in Dask's configuration.

    Size of a job
        nodes, walltime, and for each node cores, processes, memory, gpus; job_cpu and job_mem
        request other amounts
    Placement
        queue, account, project, job_name, resource_spec, job_extra_directives,
        job_directives_skip, job_arrays, and for Grid Engine parallel_environment,
        memory_resource, gpu_resource
    Inside the job
        env, login_shell, job_script_prologue, job_script_epilogue, python, script,
        worker_extra_args, resources, interface, local_directory, nanny, death_timeout,
        start_timeout
    When jobs fail
        retry_timeout
    Limits on spending
        max_idle, max_core_hours
    The cluster
        template, n_workers, name, backend, dialect, security, scheduler_options, log_directory,
        connection_file, max_jobs, batch_timeout, silence_logs, asynchronous, loop
    For ``detached()`` alone
        scheduler_job, unused_timeout

    docs/options.md describes each.
    """

    #: Keywords that a subclass settles, unless the caller gives them.
    _fixed: ClassVar[Mapping[str, Any]] = {}
    _fits_large_tasks: ClassVar[bool] = False

    def __init__(
        self,
        template: Mapping[str, Any] | None = None,
        *,
        asynchronous: bool = False,
        loop: Any = None,
        **keywords: Any,
    ) -> None:
        for name in ("scheduler_job", "unused_timeout"):
            if keywords.get(name) is not None:
                raise TypeError(f"{name}= is for a cluster from {type(self).__name__}.detached().")
        options = self._options({"template": template, **keywords})
        self._hold(Controller(*options), asynchronous, loop)

    @classmethod
    def detached(
        cls: type[_Self],
        name: str,
        scheduler_job: Mapping[str, Any] | bool | None = None,
        *,
        asynchronous: bool = False,
        loop: Any = None,
        **keywords: Any,
    ) -> _Self:
        """Start a cluster that outlives this process, or attach to it if it is running.

        Its scheduler gets a process of its own, or with ``scheduler_job`` a job that has those
        keywords. ``close()`` lets go of the cluster, and ``shutdown()`` ends it.
        """
        handle = object.__new__(cls)
        if scheduler_job is not None:
            keywords["scheduler_job"] = scheduler_job
        options = handle._options({**keywords, "name": records.checked(name)})
        handle._hold(RemoteController(launch.ensure(*options, keywords)), asynchronous, loop)
        return handle

    @classmethod
    def from_name(
        cls: type[_Self], name: str, *, asynchronous: bool = False, loop: Any = None
    ) -> _Self:
        """A handle on a detached cluster."""
        handle = object.__new__(cls)
        handle._hold(RemoteController(records.read(name)), asynchronous, loop)
        return handle

    def _hold(
        self, controller: Controller | RemoteController, asynchronous: bool, loop: Any
    ) -> None:
        # These three are for the package's own use, and are not part of the API.
        self.history = History()
        self.controller = controller
        self.default_pool = Pool(DEFAULT_POOL, self, controller, self.history)
        self._pools = {DEFAULT_POOL: self.default_pool}
        controller.subscribe(self.history.record)
        controller.subscribe(_log_warning)
        super().__init__(controller, asynchronous, loop)

    def _options(self, keywords: dict[str, Any]) -> tuple[ClusterOptions, JobOptions]:
        of_cluster, of_jobs = defaults.parse({**self._fixed, **keywords})
        return replace(of_cluster, fits_large_tasks=self._fits_large_tasks), of_jobs

    async def _start(self) -> None:
        await super()._start()
        if isinstance(self.controller, Controller):
            add_jobs_page(self.scheduler, self._repr_html_)
            for other in [each for each in _started if each.history.live]:
                self.controller.events.warn(
                    f"The cluster {other.name!r} in this process still has "
                    f"{len(other.history.live)} job(s).",
                    topic=other.controller.snapshot().address,
                    remedy=" If you have lost it, as by running its cell again, call "
                    "close_others() on the new one.",
                )
            _started.add(self)

    def close_others(self) -> Any:
        """Close this process's other clusters. Detached ones stay."""
        closings = [each.close() for each in list(_started) if each is not self]
        pending = [each for each in closings if asyncio.iscoroutine(each)]
        return asyncio.gather(*pending) if pending or self.asynchronous else None

    def _release(self) -> None:
        _started.discard(self)
        if isinstance(self.controller, RemoteController):
            self.history.live.clear()  # it would hear of their end no more
        for adaptive in filter(None, (pool.adaptive for pool in self._pools.values())):
            with self.log_filter.applied():
                distributed.Adaptive.stop(adaptive)  # ours would stop a detached cluster's adapting
        super()._release()  # last, since it ends silence_logs=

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
        return self.default_pool.scale(n, jobs=jobs, cores=cores, memory=memory)

    def scale_up(self, n: int) -> None:
        """Have at least ``n`` workers."""
        n = checks.one("n", n, checks.count)
        self.scale(max(n, self.controller.snapshot().pools[DEFAULT_POOL].wanted))

    def scale_down(self, workers: str | Iterable[str]) -> None:
        """End the jobs of these workers, given by name or address, after they hand over."""
        self.controller.stop(_listed(workers), called_by_adaptive())

    def start_workers(self, n: int = 1, **overrides: Any) -> Any:
        """Submit ``n`` more jobs as one array, and return their ids.

        ``overrides`` are job keywords or template attributes, for these jobs and their
        replacements. ``args`` and ``nativeSpecification`` add to the stored ones.
        """
        n, overrides = checks.one("n", n, checks.count), hints.job_keywords(overrides)
        self.controller.check(DEFAULT_POOL, overrides)
        return self.sync(self._start_workers, n, overrides)

    async def _start_workers(self, n: int, overrides: Mapping[str, Any]) -> list[str]:
        await self
        return await self.controller.submit(n, overrides)

    def stop_workers(self, ids: str | Iterable[str], sync: bool = False) -> Any:
        """End these jobs after they hand over, and want that many fewer.

        With ``sync``, return only when they have ended.
        """
        job_ids = self.controller.stop(_listed(ids), by_adaptive=False)
        if sync:
            return self.sync(self._until_ended, job_ids)
        return NoOpAwaitable() if self.asynchronous else None

    async def _until_ended(self, job_ids: list[str]) -> None:
        while self.status == Status.running and self.history.live.keys() & job_ids:
            await asyncio.sleep(0.05)

    def adapt(self, Adaptive: type[distributed.Adaptive] = Adaptive, **keywords: Any) -> Any:
        """Follow the waiting tasks, between ``minimum`` and ``maximum`` workers.

        Also takes ``minimum_jobs``, ``maximum_jobs`` and ``idle_timeout``.
        """
        return self.default_pool.adapt(Adaptive, **keywords)

    def add_pool(self, name: str, **overrides: Any) -> Pool:
        """Another sort of job on this scheduler, with its own ``scale`` and ``adapt``."""
        checks.one("name", name or "", checks.name)
        overrides = hints.job_keywords(overrides)
        self.controller.check(DEFAULT_POOL, overrides)
        self.controller.add_pool(name, overrides)
        return self.pools[name]

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """Block until that many workers are up. Raises the cause if they cannot come."""
        n = checks.one("n_workers", n_workers, checks.count)
        seconds = checks.one("timeout", timeout or None, units.timeout)
        self.controller.require_open()
        if self.asynchronous:
            return self._wait_for_workers(n, seconds)
        # In the caller's thread, so that Ctrl-C ends the wait and its progress line.
        wait = Wait(n, seconds, self.controller, self.history)
        with wait.line:
            while not self.sync(self._wait_is_over, wait):
                wait.line.show(wait.describe)
        return None

    async def _wait_for_workers(self, n_workers: int = 0, timeout: float | None = None) -> None:
        wait = Wait(n_workers, timeout, self.controller, self.history)
        with wait.line:
            while not await self._wait_is_over(wait):
                wait.line.show(wait.describe)

    async def _wait_is_over(self, wait: Wait) -> bool:
        await self
        if over := await wait.is_over():
            self._refresh_scheduler_info()
        return over

    # State

    @property
    def template(self) -> dict[str, Any]:
        """DRMAA job template attributes. A change applies to the next submission."""
        return self.controller.template

    @template.setter
    def template(self, template: dict[str, Any]) -> None:
        self.controller.template = template

    @property
    def max_core_hours(self) -> float | None:
        """The limit on what the jobs may cost. Raising it brings back those that it has ended."""
        return self.controller.snapshot().max_core_hours

    @max_core_hours.setter
    def max_core_hours(self, hours: float | None) -> None:
        self.controller.limit_spending(
            checks.one("max_core_hours", hours, CHECKS["max_core_hours"])
        )

    @property
    def pools(self) -> dict[str, Pool]:
        """By name. The cluster's own ``scale`` and ``adapt`` are those of ``"default"``."""
        self._pools = {
            name: self._pools.get(name) or Pool(name, self, self.controller, self.history)
            for name in self.controller.snapshot().pools
        }
        return dict(self._pools)

    @property
    def script(self) -> str:
        """The path of the job script, or of the user's own. Our copy is deleted at close."""
        return self.controller.script_path()

    def job_script(self) -> str:
        """What the next submission would run, headed by its request and its template."""
        return self.controller.job_script()

    # For Dask's Adaptive

    @property
    def plan(self) -> set[str]:
        """A name for each wanted worker, submitted or not."""
        unsubmitted = self.controller.snapshot().pools[DEFAULT_POOL].unsubmitted
        return self.requested | {f"unsubmitted {number}" for number in range(unsubmitted)}

    @property
    def requested(self) -> set[str]:
        jobs = [job for job in self.default_pool.workers.values() if not job.status.departure]
        return {name for job in jobs for name in job.status.array.worker_names(job.job_id)}

    @property
    def observed(self) -> set[str]:
        return {str(worker["name"]) for worker in self.controller.workers().values()}

    @property
    def _adaptive(self) -> distributed.Adaptive | None:
        return self.default_pool.adaptive

    @_adaptive.setter
    def _adaptive(self, adaptive: distributed.Adaptive | None) -> None:
        self.default_pool.adaptive = adaptive


def _log_warning(event: Event) -> None:
    if isinstance(event, WarningEvent) and not event.shown:
        output.show_warning(str(event), drmaa_event=event)


def _listed(workers: Any) -> list[str]:
    many = isinstance(workers, Iterable) and not isinstance(workers, str)
    return [str(getattr(each, "job_id", each)) for each in (workers if many else [workers])]
