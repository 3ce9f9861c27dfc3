"""The base of the five clusters, which turns dask-jobqueue's keywords into ours."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import dask.config
import distributed
from distributed.deploy.utils import nprocesses_nthreads
from distributed.utils import NoOpAwaitable

from .. import DRMAACluster, adaptive
from ..config import defaults, hints, reference
from ..config.options import ClusterOptions, JobOptions
from ..control.interface import DEFAULT_POOL
from ..dask_ext.cluster import called_by_adaptive
from ..pool import Pool, postponable
from ..utils import checks, units
from . import jobs as job_classes
from . import script
from .settings import REQUEST_KEYWORDS, Settings, check_section, size

_NO_SPEC = "Workers are named after their job ids. See cluster.workers and cluster.add_pool()."
#: The keywords of ``adapt`` that decide how long an idle job is kept.
_TIMING = ("wait_count", "interval", "idle_timeout")
#: The entries that ``help()`` shows for all five clusters, after those of the batch system.
PARAMETERS = """
n_workers : int, default 0
    Number of workers to begin with.
cores : int
    Cores of each job. Required, here or under ``jobqueue:`` in Dask's configuration.
memory : str or int
    Memory of each job, such as ``"24GB"``. Required, like ``cores``. ``"8G"`` is decimal.
processes : int, default about the square root of ``cores``
    Workers in each job. Up to 4 cores, each core gets a worker.
job_name : str, default "dask-worker"
    Name of the jobs in the queue. Its key in the configuration is ``name``.
python : str, default ``sys.executable``
    A shell command that starts Python on the nodes.
interface : str, optional
    Network interface of the workers, such as ``"ib0"``.
death_timeout : str or float, default 60
    How long a worker tries to reach the scheduler.
local_directory : str, optional
    Where workers spill data. ``$NAME`` and ``${NAME:-text}`` expand on the node.
log_directory : str, default "dask-logs"
    Where each cluster makes a directory for its logs and keys.
shared_temp_directory : str, optional
    Used as ``log_directory`` if that is not given.
shebang : str, optional
    Only its flags count, since the script is always bash. ``-l`` gives a login shell, and ``-e``
    ends the job at a prologue line that fails.
job_script_prologue : list of str, optional
    Lines of bash to run before the workers. Directives at its head join the request.
job_extra_directives : list of str, optional
    Further options in the batch system's own words.
job_directives_skip : list of str, optional
    Leave out each line of dask-jobqueue's job header that contains one of these texts.
worker_extra_args : list of str, optional
    Arguments of ``dask worker``. They may hold quotes, but no shell variables.
worker_command : str, default "distributed.cli.dask_worker"
    The module that is run with ``python -m`` to start a worker.
env_extra, job_extra, header_skip, extra : list of str, optional
    dask-jobqueue's deprecated names for ``job_script_prologue``, ``job_extra_directives``,
    ``job_directives_skip`` and ``worker_extra_args``.
scheduler_options : dict, optional
    Keywords of the scheduler, such as ``port`` and ``dashboard_address``.
scheduler_cls : type, default ``distributed.Scheduler``
    A subclass of the scheduler to use, or a ``functools.partial`` of one.
config_name : str, default the batch system's section
    The section under ``jobqueue:`` in Dask's configuration that holds the defaults.
job_cls : type, default the cluster's ``job_cls``
    A subclass of that class, with a ``submit_command`` or ``cancel_command`` of your own.
loop : tornado.ioloop.IOLoop, optional
    The event loop to run on.
**keywords
    Any other keyword of ``dask_drmaa.DRMAACluster``, such as ``name``, ``gpus`` or ``security``.
"""


class _Unsupported:
    """An attribute of dask-jobqueue's clusters that ours lack. Reading it says what to use."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError(self._advice)


class JobQueueCluster(DRMAACluster):
    """A cluster that takes the keywords of dask-jobqueue 0.9, and the others of DRMAACluster."""

    #: The class's section under ``jobqueue:`` in Dask's configuration.
    config_name: ClassVar[str]
    _usual_job_cls: ClassVar[type[job_classes.Job]]
    #: The check of each keyword that only this batch system has.
    _checks: ClassVar[Mapping[str, checks.Check]]
    #: dask-jobqueue's defaults for those keywords.
    _defaults: ClassVar[Mapping[str, Any]] = {"walltime": "00:30:00"}
    #: Keys that need quotes in a file, because YAML may read them as a different number.
    _quoted: ClassVar[tuple[str, ...]] = ("account", "project", "queue")
    #: The prefix of a directive at the head of a job script.
    _directive: ClassVar[str]
    #: Has the commands that submit and cancel jobs. A subclass of this cluster may name another.
    job_cls: type[job_classes.Job]

    #: Those of the ``_TIMING`` keywords that calls of ``adapt`` have given.
    _timing: Mapping[str, Any] = {}

    worker_spec = new_spec = _Unsupported(_NO_SPEC)

    def __init__(
        self, n_workers: int = 0, job_cls: Any = None, loop: Any = None, **keywords: Any
    ) -> None:
        if not hasattr(self, "_usual_job_cls"):
            raise TypeError("Use the class of your batch system, such as SLURMCluster.")
        self.job_cls = job_cls or self.job_cls
        job_classes.check_class(self.job_cls, self._usual_job_cls)
        super().__init__(n_workers=n_workers, loop=loop, **keywords)
        job_classes.clusters[self] = self.job_cls

    def _options(self, keywords: dict[str, Any]) -> tuple[ClusterOptions, JobOptions]:
        scheduler_class = keywords.pop("scheduler_cls", None) or distributed.Scheduler
        checks.apply_one("scheduler_cls", scheduler_class, _scheduler_class)
        usual = self._usual_job_cls.config_name
        of_class = (
            self.config_name if self.job_cls.config_name == usual else self.job_cls.config_name
        )
        if (section := keywords.pop("config_name", None) or of_class) != usual:
            check_section(section)
        settings = Settings(keywords, section, self._checks, self._defaults, self._quoted)
        ours = self._translate(settings)
        template = job_classes.template_of(self.job_cls) | ours.get("template", {})
        template.update(settings.others.get("template", {}))
        options, job = super()._options({**ours, **settings.others, "template": template})
        warnings = tuple(settings.warnings)
        return replace(options, scheduler_class=scheduler_class, warnings=warnings), job

    def _translate(self, settings: Settings) -> dict[str, Any]:
        """Return the keywords of ``DRMAACluster`` that mean the same as these settings."""
        processes = settings["processes"] or nprocesses_nthreads(settings["cores"])[0]
        # The prologue follows the directives in dask-jobqueue's script, so it may add to them.
        lines = [line for line in settings["job_script_prologue"] if line]
        comments = itertools.takewhile(lambda line: line.startswith("#"), lines)
        directives = [line for line in comments if line.startswith(self._directive)]
        prologue = [line for line in lines if line not in directives]
        keywords = {
            **dict.fromkeys(REQUEST_KEYWORDS),
            **{name: settings[name] for name in ("memory", "interface", "death_timeout")},
            "cores": max(settings["cores"], processes),
            "job_cpu": settings["cores"],
            "processes": processes,
            "silence_logs": "error",
            **self._request(settings, [*settings["job_extra_directives"], *directives]),
            **script.keywords(settings, prologue, processes),
        }
        if directory := settings["log_directory"] or settings["shared_temp_directory"]:
            keywords["log_directory"] = directory
        if options := settings["scheduler_options"]:
            keywords |= {"scheduler_options": options, "protocol": options.get("protocol")}
        return keywords

    def _request(self, settings: Settings, directives: list[str]) -> dict[str, Any]:
        """Return the keywords with which ``DRMAACluster`` requests what dask-jobqueue would."""
        raise NotImplementedError

    @reference.with_parameters(reference.SCALE)
    @postponable
    def scale(
        self,
        n: int | None = None,
        jobs: int | None = 0,
        memory: str | float | None = None,
        cores: int | None = None,
    ) -> Any:
        """Hold the cluster at the largest of the given amounts, rounded up to whole jobs.

        As in dask-jobqueue, ``jobs`` is ignored if ``n`` is given, and adaptive scaling goes on.
        """
        amounts = {
            "jobs": checks.apply_one("jobs", jobs if n is None else 0, checks.count),
            "workers": checks.apply_one("n", n, checks.count),
            "memory": checks.apply_one("memory", memory or None, size),
            "cores": checks.apply_one("cores", cores, checks.count),
        }
        pool = self.controller.snapshot().pools[DEFAULT_POOL]
        most = max((amount or 0) / pool.spec.size(unit) for unit, amount in amounts.items())
        is_adapting = self._adaptive and self._adaptive.state in ("starting", "running")
        if not is_adapting or called_by_adaptive():
            return super().scale(jobs=math.ceil(most))
        self.controller.resize(DEFAULT_POOL, math.ceil(most), "jobs", by_adaptive=False)
        self.controller.set_adaptive(DEFAULT_POOL, True, pool.settings)
        return NoOpAwaitable() if self.asynchronous else None

    @reference.with_parameters(reference.ADAPT)
    def adapt(
        self,
        Adaptive: type[distributed.Adaptive] = adaptive.Adaptive,
        **keywords: Any,
    ) -> Any:
        """Scale the cluster to its waiting tasks, and return the ``Adaptive``.

        As in dask-jobqueue, the tightest of several bounds counts, and a second call keeps all
        keywords but the bounds. If ``wait_count`` or ``interval`` is given, an idle job is kept for
        their product. ``worker_key`` is not needed, since a job's workers always leave together.
        """
        bounds = self._bounds(keywords)
        if issubclass(Adaptive, adaptive.Adaptive):
            keywords.pop("worker_key", None)
            self._timing = {
                **self._timing,
                **{it: keywords[it] for it in _TIMING if it in keywords},
            }
            keywords.update(_idle_timeout(self._timing))
        return super().adapt(Adaptive, **bounds, **keywords)

    def _bounds(self, keywords: dict[str, Any]) -> dict[str, float]:
        """Take all bounds out of ``keywords``, and return the tightest, in workers."""
        found: dict[str, list[float]] = {"minimum": [0], "maximum": [math.inf]}
        for bound in found:
            workers, jobs = keywords.pop(bound, None), keywords.pop(f"{bound}_jobs", None)
            given = {bound: workers} if jobs is None else {f"{bound}_jobs": jobs}
            given |= {it: keywords.pop(it, None) for it in (f"{bound}_cores", f"{bound}_memory")}
            for name, amount in given.items():
                if name.endswith("memory") and isinstance(amount, str):
                    amount = checks.apply_one(name, amount, size)
                in_workers = self.default_pool.bounds_in_workers({name: amount})
                found[bound] += adaptive.checked(in_workers).values()
        return {"minimum": max(found["minimum"]), "maximum": min(found["maximum"])}

    def start_workers(self, n: int = 1, **overrides: Any) -> Any:
        return super().start_workers(n, **_rename_deprecated(overrides))

    def add_pool(self, name: str, **overrides: Any) -> Pool:
        return super().add_pool(name, **_rename_deprecated(overrides))

    @property
    def job_header(self) -> str:
        """The request for one job, as directives of the batch system."""
        return self.job_script().partition("\n")[2].partition("\n\n")[0]

    @property
    def job_name(self) -> str:
        """The name of the jobs in the queue."""
        return str(self.template["jobName"])


def _idle_timeout(timing: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords with which an idle job is kept for as long as Dask's Adaptive keeps it.

    If the user has chosen neither of its two settings, our policy chooses the time.
    """
    configured = defaults.snapshot().get("distributed", {}).get("adaptive", {})
    chosen = {name.replace("-", "_"): value for name, value in configured.items()}
    values = adaptive.checked({it: timing.get(it, chosen.get(it)) for it in _TIMING})
    if not values or "idle_timeout" in values:
        return {}
    count = values.get("wait_count", dask.config.get("distributed.adaptive.wait-count"))
    interval = values.get("interval") or units.timeout(
        dask.config.get("distributed.adaptive.interval")
    )
    return {"interval": values.get("interval", interval), "idle_timeout": count * interval}


def _rename_deprecated(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the overrides with dask-jobqueue's deprecated keywords under their present names."""
    renamed = dict(overrides)
    for old, new in hints.DEPRECATED.items():
        if value := renamed.pop(old, None):
            if renamed.get(new):
                raise TypeError(f"{old!r} is another name for {new!r}. Give only one of them.")
            renamed[new] = value
    return renamed


def _scheduler_class(value: Any) -> None:
    kind = value.func if isinstance(value, functools.partial) else value
    if not (isinstance(kind, type) and issubclass(kind, distributed.Scheduler)):
        raise ValueError("give a subclass of distributed.Scheduler, or a functools.partial of one")


def missing_name(name: str) -> NoReturn:
    """Raise for a name that our modules lack, with advice if dask-jobqueue's modules have it."""
    if name.endswith("Job"):
        raise ImportError(
            f"There is no {name} in this module. Each batch system's module has its own, as in "
            "dask_drmaa.jobqueue.slurm.SLURMJob."
        )
    if name.endswith("Runner"):
        raise ImportError(
            f"There is no {name} here. Start your program once, without srun, and have it make "
            'a dask_drmaa.DRMAACluster(backend="allocation").'
        )
    if name.endswith("Cluster"):
        raise ImportError(
            f"There is no {name} here. Use dask_drmaa.DRMAACluster, which reaches Torque and "
            'other systems through libdrmaa, and this machine with backend="local".'
        )
    raise AttributeError(f"dask_drmaa.jobqueue has no attribute {name!r}")


__getattr__ = missing_name
