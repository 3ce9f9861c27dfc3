"""What dask-jobqueue's clusters have in common, as a ``DRMAACluster``."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import distributed
from distributed.deploy.utils import nprocesses_nthreads

from ..adaptive import Adaptive
from ..cluster import DRMAACluster
from ..config.options import ClusterOptions, JobOptions
from ..control.interface import DEFAULT_POOL
from ..utils import checks
from . import script
from .settings import BOOKING, Settings, check_section, size

_NO_JOB_CLASS = (
    "There are no Job classes here. Give a site's options in job_extra_directives= and "
    "job_script_prologue=, or your own worker in script=. For another submit or cancel command, "
    "put a wrapper with the usual name on the PATH."
)
_NO_SPEC = "Workers are named after their job ids. See cluster.workers and cluster.add_pool()."


class _Lacking:
    """An attribute that dask-jobqueue's clusters have, and what to use in its place."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError(self._advice)


class JobQueueCluster(DRMAACluster):
    """Takes the keywords of dask-jobqueue 0.9, and any further ones of ``DRMAACluster``."""

    #: Its section under ``jobqueue:`` in Dask's configuration.
    config_name: ClassVar[str]
    #: The keywords that only this batch system has, and what dask-jobqueue takes without them.
    _checks: ClassVar[Mapping[str, checks.Check]]
    _defaults: ClassVar[Mapping[str, Any]] = {"walltime": "00:30:00"}
    #: Those of which YAML may have made another number, unless they are in quotes.
    _quoted: ClassVar[tuple[str, ...]] = ("account", "project", "queue")
    #: What marks a line at the head of a script as a directive.
    _directive: ClassVar[str]

    job_cls = _Lacking(_NO_JOB_CLASS)
    worker_spec = new_spec = _Lacking(_NO_SPEC)

    def __init__(
        self, n_workers: int = 0, job_cls: Any = None, loop: Any = None, **keywords: Any
    ) -> None:
        if job_cls or hasattr(type(self), "job_cls") or not hasattr(self, "_checks"):
            raise TypeError(_NO_JOB_CLASS)
        super().__init__(n_workers=n_workers, loop=loop, **keywords)

    def _options(self, keywords: dict[str, Any]) -> tuple[ClusterOptions, JobOptions]:
        scheduler_class = keywords.pop("scheduler_cls", None) or distributed.Scheduler
        if (config_name := keywords.pop("config_name", None)) not in (None, self.config_name):
            check_section(config_name)
        section = config_name or self.config_name
        settings = Settings(keywords, section, self._checks, self._defaults, self._quoted)
        ours = self._translate(settings)
        template = {**ours.get("template", {}), **settings.others.get("template", {})}
        of_cluster, of_jobs = super()._options({**ours, **settings.others, "template": template})
        warnings = tuple(settings.warnings)
        return replace(of_cluster, scheduler_class=scheduler_class, warnings=warnings), of_jobs

    def _translate(self, settings: Settings) -> dict[str, Any]:
        processes = settings["processes"] or nprocesses_nthreads(settings["cores"])[0]
        # The prologue follows the directives in dask-jobqueue's script, so it may add to them.
        lines = [line for line in settings["job_script_prologue"] if line]
        comments = itertools.takewhile(lambda line: line.startswith("#"), lines)
        directives = [line for line in comments if line.startswith(self._directive)]
        prologue = [line for line in lines if line not in directives]
        keywords = {
            **dict.fromkeys(BOOKING),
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
        """The keywords with which ``DRMAACluster`` books what dask-jobqueue would."""
        raise NotImplementedError

    def scale(
        self,
        n: int | None = None,
        jobs: int | None = 0,
        memory: str | float | None = None,
        cores: int | None = None,
    ) -> Any:
        """Hold the cluster at the largest of these amounts. ``n`` workers replace ``jobs``."""
        amounts = {
            "jobs": checks.one("jobs", jobs if n is None else 0, checks.count),
            "workers": checks.one("n", n, checks.count),
            "memory": checks.one("memory", memory or None, size),
            "cores": checks.one("cores", cores, checks.count),
        }
        spec = self.controller.snapshot().pools[DEFAULT_POOL].spec
        most = max((amount or 0) / spec.size(unit) for unit, amount in amounts.items())
        return super().scale(jobs=math.ceil(most))

    def adapt(self, Adaptive: type[distributed.Adaptive] = Adaptive, **keywords: Any) -> Any:
        for name in ("minimum_memory", "maximum_memory"):
            if isinstance(keywords.get(name), str):
                keywords[name] = checks.one(name, keywords[name], size)
        return super().adapt(Adaptive, **keywords)

    @property
    def job_header(self) -> str:
        """The request, in the batch system's words."""
        return self.job_script().partition("\n")[2].partition("\n\n")[0]

    @property
    def job_name(self) -> str:
        return str(self.template["jobName"])


def without_comments(directives: list[str]) -> list[str]:
    """Batch systems allow one at the end of a directive."""
    return [re.sub(r"""(?m)[ \t]+#[^'"\n]*$""", "", line.strip()) for line in directives]


def missing_name(name: str) -> NoReturn:
    """For the names in dask-jobqueue's modules that are not in ours."""
    if name.endswith("Job"):
        raise ImportError(f"Cannot import {name}. {_NO_JOB_CLASS}")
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
