"""The public cluster classes. They check the user's input, and pass it on to a controller."""

import asyncio
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import distributed
from distributed import Status
from distributed.utils import Log, Logs, NoOpAwaitable

from .adaptive import Adaptive
from .config import defaults, reference
from .config.options import CHECKS, ClusterOptions, JobOptions
from .control.controller import Controller
from .control.history import History
from .control.interface import DEFAULT_POOL, Event, Failure, WarningEvent
from .dask_ext.cluster import BaseCluster, called_by_adaptive
from .detached import launch, records
from .detached.remote import RemoteController
from .display.jobs import JobTable
from .display.jobs_page import add_jobs_page
from .display.progress import Wait
from .display.usage import Usage
from .display.view import ClusterView
from .errors import printable
from .pool import Pool, postponable
from .utils import checks, output, units

_Self = TypeVar("_Self", bound="DRMAACluster")
#: The running clusters whose scheduler is in this process.
_local_clusters: "weakref.WeakSet[DRMAACluster]" = weakref.WeakSet()


class _HandleRequest(NamedTuple):
    """The arguments of ``detached`` or ``from_name``, kept while a subclass's __init__ runs."""

    name: str
    #: The caller's own keywords. None means to attach only, and never to start a cluster.
    keywords: Mapping[str, Any] | None
    asynchronous: bool
    loop: Any
    #: Whether to resume a cluster that has ended and left work.
    may_resume: bool = True


@reference.with_parameters(reference.JOB, reference.CLUSTER)
class DRMAACluster(BaseCluster):
    """Run a Dask scheduler in this process, with its workers in jobs of a batch system.

    >>> with DRMAACluster(cores=4, memory="8GiB", walltime="2h") as cluster:
    ...     cluster.scale(20)
    ...     client = cluster.get_client()

    Every keyword is optional. Those from ``nodes`` to ``max_memory`` are the job keywords, which
    describe one job. Defaults can be set under ``drmaa:`` in Dask's configuration. A timeout is a
    number of seconds, or text such as ``"5m"``. The manual's page "Options" has the formats.
    """

    #: Defaults of a subclass, which win over the configuration but not over the caller's keywords.
    _fixed: ClassVar[Mapping[str, Any]] = {}
    _fits_large_tasks: ClassVar[bool] = False
    _handle_request: _HandleRequest | None = None
    #: What a subclass's __init__ has asked of an asynchronous handle that has yet to attach.
    _calls_at_start: Sequence[Callable[[], object]] = ()

    def __init__(
        self,
        template: Mapping[str, Any] | None = None,
        *,
        asynchronous: bool = False,
        loop: Any = None,
        **keywords: Any,
    ) -> None:
        if request := self._handle_request:
            asynchronous, loop = request.asynchronous, request.loop
        # These three attributes are for the package's own use, and are not part of the API.
        self.controller = self._make_controller({"template": template, **keywords})
        self.history = History()
        self.default_pool = Pool(DEFAULT_POOL, self, self.controller, self.history)
        self._pools = {DEFAULT_POOL: self.default_pool}
        self._view = ClusterView(self, self.controller, self.history, is_handle=bool(request))
        self.controller.subscribe(self.history.record)
        self.controller.subscribe(_log_warning)
        super().__init__(self.controller, asynchronous, loop)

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
        """Start a cluster that outlives this process, or attach to it, and return a handle.

        ``close()`` closes only the handle, and ``shutdown()`` ends the cluster. A cluster that has
        lost its scheduler is resumed. If it has other keywords, this raises ``ValueError``.

        Parameters
        ----------
        name : str
            The name by which ``from_name`` and the ``dask-drmaa`` command find the cluster.
        scheduler_job : dict or bool, optional
            Run the scheduler in a job with these job keywords. True asks for a job with the
            defaults. Otherwise the scheduler is a process on this host.
        asynchronous : bool, default False
            Whether the handle is used with ``await``.
        loop : tornado.ioloop.IOLoop, optional
            The event loop of the handle.
        **keywords
            Keywords of the class. They go through its ``__init__``, so a subclass's defaults apply.
        """
        if scheduler_job is not None:
            keywords["scheduler_job"] = scheduler_job
        return cls._make_handle(_HandleRequest(records.checked(name), keywords, asynchronous, loop))

    @classmethod
    def from_name(
        cls: type[_Self], name: str, *, asynchronous: bool = False, loop: Any = None
    ) -> _Self:
        """Return a handle on a detached cluster. One that has lost its scheduler is resumed.

        A subclass's ``__init__`` runs too, unless it requires arguments. The cluster keeps its
        keywords and its size, whatever that ``__init__`` passes on or asks for.

        Parameters
        ----------
        name : str
            The name that was given to ``detached`` or to ``dask-drmaa start``.
        asynchronous : bool, default False
            Whether the handle is used with ``await``.
        loop : tornado.ioloop.IOLoop, optional
            The event loop of the handle.
        """
        return cls._make_handle(_HandleRequest(name, None, asynchronous, loop))

    @classmethod
    def _make_handle(cls: type[_Self], request: _HandleRequest) -> _Self:
        """Make a handle through the class's own ``__init__``.

        The request is left on the object, because a subclass may not pass unknown keywords on.
        """
        handle = object.__new__(cls)
        handle._handle_request = request
        keywords = dict(request.keywords or {})
        # A subclass gets these only if its signature names them. DRMAACluster uses the request.
        optional = {
            "name": request.name,
            "asynchronous": request.asynchronous,
            "loop": request.loop,
        }
        if "scheduler_job" in keywords:
            optional["scheduler_job"] = keywords.pop("scheduler_job")
        # from_name has no keywords to give, so it takes the nearest __init__ that requires none.
        for kind in (base for base in cls.__mro__ if issubclass(base, DRMAACluster)):
            signature = inspect.signature(kind.__init__)
            named = {name: optional[name] for name in signature.parameters.keys() & optional}
            if request.keywords is not None or _accepts(signature, handle, **named):
                kind.__init__(handle, **named, **keywords)
                break
        handle.postponed_calls = None
        return handle

    def _make_controller(self, keywords: dict[str, Any]) -> Controller | RemoteController:
        """Return a controller in this process, or for a handle the link to a detached one."""
        request = self._handle_request
        if request is None:
            for name in ("scheduler_job", "unused_timeout"):
                if keywords.get(name) is not None:
                    kind = type(self).__name__
                    raise TypeError(f"{name}= is for a cluster from {kind}.detached().")
            return Controller(*self._options(keywords))
        # A subclass's __init__ may go on to scale, which must not resize a running cluster.
        self.postponed_calls = []
        if request.keywords is None:
            return RemoteController(
                (launch.find if request.may_resume else records.read)(request.name)
            )
        if "scheduler_job" in request.keywords:
            keywords["scheduler_job"] = request.keywords["scheduler_job"]
        options, job = self._options({**keywords, "name": request.name})
        # The caller's keywords identify the cluster, since a subclass's may differ on each call.
        record = launch.ensure(options, job, request.keywords)
        if record.token == options.token and request.asynchronous:
            self._calls_at_start = self.postponed_calls
        elif record.token == options.token:
            self.postponed_calls = None
        return RemoteController(record)

    def _options(self, keywords: dict[str, Any]) -> tuple[ClusterOptions, JobOptions]:
        """Check the keywords, and combine them with the class's and the configured defaults."""
        options, job = defaults.parse({**self._fixed, **keywords})
        return replace(options, fits_large_tasks=self._fits_large_tasks), job

    async def _start(self) -> None:
        if isinstance(self.controller, RemoteController):
            self.controller.on_move = self._follow_scheduler
            # Our clients look for this when they lose their connection.
            self.next_scheduler_address = self.controller.next_scheduler_address
        await super()._start()
        for call in self._calls_at_start:
            call()
        if isinstance(self.controller, Controller):
            add_jobs_page(self.scheduler, self._view.sections)
            for other in list(_local_clusters):
                _warn_of_other_cluster(self.controller, other)
            _local_clusters.add(self)

    def close_others(self) -> Any:
        """Close the other clusters whose scheduler is in this process. Detached ones run on."""
        closings = [cluster.close() for cluster in list(_local_clusters) if cluster is not self]
        pending = [closing for closing in closings if asyncio.iscoroutine(closing)]
        return asyncio.gather(*pending) if pending or self.asynchronous else None

    def _release(self) -> None:
        _local_clusters.discard(self)
        if isinstance(self.controller, RemoteController):
            self.history.live.clear()  # a closed handle would never learn that these jobs end
        for adaptive in filter(None, (pool.adaptive for pool in self._pools.values())):
            distributed.Adaptive.stop(adaptive)  # ours would stop a detached cluster's adapting
        super()._release()  # this ends silence_logs=, so it must follow whatever may log
        self._view.refresh()

    # Scaling

    @reference.with_parameters(reference.SCALE)
    def scale(
        self,
        n: int | None = None,
        *,
        jobs: int | None = None,
        cores: int | None = None,
        memory: str | float | None = None,
    ) -> Any:
        """Hold the cluster at a fixed size, rounded up to whole jobs. Give exactly one amount.

        This returns at once. Lost jobs are replaced, and surplus jobs hand over their work before
        they end. The call ends adaptive scaling, and resumes submission if failures had paused it.
        Added pools are not affected.
        """
        return self.default_pool.scale(n, jobs=jobs, cores=cores, memory=memory)

    @postponable
    def scale_up(self, n: int) -> None:
        """Grow the cluster to ``n`` workers, unless it already wants that many.

        Parameters
        ----------
        n : int
            The least number of workers.
        """
        n = checks.apply_one("n", n, checks.count)
        self.scale(max(n, self.controller.snapshot().pools[DEFAULT_POOL].wanted))

    def scale_down(self, workers: str | Iterable[str]) -> None:
        """End the jobs of these workers, after they have handed over their work.

        Parameters
        ----------
        workers : str or list of str
            Names or addresses of workers.
        """
        self.controller.stop(_listed(workers), called_by_adaptive())

    @postponable
    def start_workers(self, n: int = 1, **overrides: Any) -> Any:
        """Submit ``n`` more jobs as one array, and return the list of their ids.

        Parameters
        ----------
        n : int, default 1
            Number of jobs. Either all of them are submitted, or none is.
        **overrides
            Job keywords or template attributes, for these jobs and their replacements. ``args``
            and ``nativeSpecification`` add to the template's. All others replace the cluster's.
        """
        n = checks.apply_one("n", n, checks.count)
        self.controller.check(DEFAULT_POOL, overrides)
        return self.sync(self._start_workers, n, overrides)

    async def _start_workers(self, n: int, overrides: Mapping[str, Any]) -> list[str]:
        await self
        return await self.controller.submit(n, overrides)

    def stop_workers(self, ids: str | Iterable[str], sync: bool = False) -> Any:
        """End these jobs after they have handed over their work, and do not replace them.

        Parameters
        ----------
        ids : str or list of str
            Job ids, or records from ``workers``.
        sync : bool, default False
            Whether to wait until the jobs have ended.
        """
        job_ids = self.controller.stop(_listed(ids), by_adaptive=False)
        if sync:
            return self.sync(self._until_ended, job_ids)
        return NoOpAwaitable() if self.asynchronous else None

    async def _until_ended(self, job_ids: list[str]) -> None:
        while self.status == Status.running and self.history.live.keys() & job_ids:
            await asyncio.sleep(0.05)

    @reference.with_parameters(reference.ADAPT)
    def adapt(self, Adaptive: type[distributed.Adaptive] = Adaptive, **keywords: Any) -> Any:
        """Scale the cluster to its waiting tasks, and return the ``Adaptive``.

        A second call keeps the keywords that it does not repeat, and ``scale()`` ends adaptive
        scaling. Added pools are not affected.
        """
        return self.default_pool.adapt(Adaptive, **keywords)

    def add_pool(self, name: str, **overrides: Any) -> Pool:
        """Add another kind of job to this scheduler, and return its ``Pool``.

        The pool has no jobs until its own ``scale`` or ``adapt`` is called.

        Parameters
        ----------
        name : str
            Name of the pool, by which ``pools`` and the job table show it.
        **overrides
            The job keywords or template attributes that differ from the cluster's.
        """
        checks.apply_one("name", name or "", checks.name)
        self._add_pool(name, overrides)
        return self._pools.setdefault(name, Pool(name, self, self.controller, self.history))

    @postponable
    def _add_pool(self, name: str, overrides: Mapping[str, Any]) -> None:
        self.controller.check(DEFAULT_POOL, overrides)
        self.controller.add_pool(name, overrides)

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """Wait until enough workers are running, or raise the reason why they cannot start.

        Parameters
        ----------
        n_workers : int
            Number of workers to wait for, in all pools together.
        timeout : str or float, optional
            Raise Dask's timeout error after this long. A number is seconds.
        """
        n = checks.apply_one("n_workers", n_workers, checks.count)
        seconds = checks.apply_one("timeout", timeout or None, units.timeout)
        self.controller.require_open()
        if self.asynchronous:
            return self._wait_for_workers(n, seconds)
        # The loop runs in the caller's thread, so that Ctrl-C ends the wait and its progress line.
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
        """The dict of DRMAA job template attributes. A change applies to the next submission."""
        return self.controller.template

    @template.setter
    def template(self, template: dict[str, Any]) -> None:
        self.controller.template = template

    @property
    def max_core_hours(self) -> float | None:
        """The limit on what the jobs may cost, or None. Raising it resubmits jobs that it ended."""
        return self.controller.snapshot().max_core_hours

    @max_core_hours.setter
    @postponable
    def max_core_hours(self, hours: float | None) -> None:
        self.controller.limit_spending(
            checks.apply_one("max_core_hours", hours, CHECKS["max_core_hours"])
        )

    @property
    def pools(self) -> dict[str, Pool]:
        """The pools by name. The cluster's own ``scale`` and ``adapt`` act on ``"default"``."""
        self._pools = {
            name: self._pools.get(name) or Pool(name, self, self.controller, self.history)
            for name in self.controller.snapshot().pools
        }
        return dict(self._pools)

    @property
    def script(self) -> str:
        """The path of the script that jobs run. The cluster deletes its own copy at close."""
        return self.controller.script_path()

    def job_script(self) -> str:
        """Return the script that the next job would run, headed by its request and template."""
        return self.controller.job_script()

    @property
    def workers(self) -> JobTable:
        """The jobs that are queued or running, by job id. It prints as a table."""
        return JobTable(self.history.live)

    @property
    def jobs(self) -> JobTable:
        """The jobs in ``workers`` and those that have recently ended, by job id."""
        return JobTable(self.history.jobs())

    @property
    def decisions(self) -> list[tuple[float, dict[str, Any]]]:
        """The last 100 decisions of adaptive scaling, as (time, decision), the oldest first."""
        return list(self.history.decisions.copy())

    @property
    def dashboard_link(self) -> str:
        """The URL of Dask's dashboard. It is empty while the cluster is not running."""
        return self.controller.snapshot().dashboard_link

    def usage(self) -> Usage:
        """Return what the jobs have cost and used so far, in total and for each pool."""
        return Usage(self.controller.usage())

    def failures(self) -> list[Failure]:
        """Return the failed tasks that no client has to collect, the oldest first.

        Those are the tasks that were published or given to ``fire_and_forget``, and their inputs.
        Each is a dict of ``key``, ``function``, ``arguments``, ``cause``, ``traceback``, ``log``
        and ``time``.
        """
        return self.controller.failures()

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        """Return a dict of logs, by the name of their source.

        Parameters
        ----------
        cluster : bool, default True
            Whether to include the cluster's warnings.
        scheduler : bool, default True
            Whether to include the scheduler's log.
        workers : bool or list of str, default True
            The addresses of the workers to include. True includes every worker, and also the log
            files of jobs that have no worker, such as those that have ended.
        """
        if scheduler or workers:
            self.controller.require_open()
        return self.sync(self._collect_logs, cluster, scheduler, workers)

    async def _collect_logs(self, cluster: bool, scheduler: bool, workers: Any) -> Logs:
        logs = Logs({"Cluster": Log("\n".join(self.history.warnings))} if cluster else {})
        logs.update(await super().get_logs(False, scheduler, workers))  # type: ignore[no-untyped-call]
        if workers is True:
            logs.update(await self._view.job_logs())
        return Logs({name: Log(printable(log)) for name, log in logs.items()})

    # Display

    def __repr__(self) -> str:
        return self._view.text()

    def _repr_html_(self, cluster_status: object = None) -> str:
        return self._view.html()

    def _widget(self) -> Any:
        """Return what Dask shows in a notebook. With None, it shows the HTML."""
        return self._view.widget()

    # Dask's own Adaptive reads these.

    @property
    def plan(self) -> set[str]:
        """A name for each worker that the default pool wants, whether submitted yet or not."""
        unsubmitted = self.controller.snapshot().pools[DEFAULT_POOL].unsubmitted
        return self.requested | {f"unsubmitted {number}" for number in range(unsubmitted)}

    @property
    def requested(self) -> set[str]:
        """The names of the workers in the default pool's jobs, except in leaving or large jobs."""
        jobs = [job for job in self.default_pool.workers.values() if not job.status.departure]
        jobs = [job for job in jobs if not job.status.array.is_large]
        return {name for job in jobs for name in job.status.array.worker_names(job.job_id)}

    @property
    def observed(self) -> set[str]:
        """The names of the workers that are connected to the scheduler."""
        return {str(worker["name"]) for worker in self.controller.workers().values()}

    @property
    def _adaptive(self) -> distributed.Adaptive | None:
        return self.default_pool.adaptive

    @_adaptive.setter
    def _adaptive(self, adaptive: distributed.Adaptive | None) -> None:
        self.default_pool.adaptive = adaptive


@reference.with_parameters(reference.JOB, reference.CLUSTER)
class SGECluster(DRMAACluster):
    """A ``DRMAACluster`` for Grid Engine, with ``backend="drmaa"`` and ``dialect="gridengine"``.

    Under ``adapt()``, a task with ``resources={"memory": bytes}`` that no pool can serve gets a
    job that is large enough, even without ``max_memory``.
    """

    _fixed = {"backend": "drmaa", "dialect": "gridengine"}
    _fits_large_tasks = True


def attach_without_resuming(name: str) -> DRMAACluster:
    """Return a handle as ``from_name`` does, but raise for a cluster that is not running."""
    return DRMAACluster._make_handle(_HandleRequest(name, None, False, None, may_resume=False))  # noqa: SLF001


def _warn_of_other_cluster(controller: Controller, other: DRMAACluster) -> None:
    """Warn a new cluster's user of an earlier cluster that has jobs, or may yet submit some."""
    snapshot = other.controller.snapshot()
    if other.history.live:
        activity = f"still has {output.counted(len(other.history.live), 'job')}"
    elif any((pool.adapts or pool.wanted) and not pool.paused for pool in snapshot.pools.values()):
        activity = "is still open, and will submit jobs for any task that it gets"
    else:
        return
    controller.events.warn(
        f"The cluster {other.name!r} in this process {activity}.",
        topic=snapshot.address,
        remedy=" If it is left over from an earlier run of this cell, call close_others() on the "
        "new cluster.",
        condition=lambda: other.status is not Status.closed,
    )


def _accepts(signature: inspect.Signature, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _log_warning(event: Event) -> None:
    if isinstance(event, WarningEvent) and not event.shown:
        output.show_warning(str(event), drmaa_event=event)


def _listed(workers: Any) -> list[str]:
    """Return one or several ids, names, addresses or job records as a list of texts."""
    many = isinstance(workers, Iterable) and not isinstance(workers, str)
    return [str(getattr(item, "job_id", item)) for item in (workers if many else [workers])]
