"""The keywords of a cluster and of its jobs: their defaults and their checks."""

from __future__ import annotations

import dataclasses
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distributed import Security

from . import checks, units, worker_args
from .dialects import DIALECTS
from .sessions import BACKENDS


@dataclass(frozen=True)
class JobOptions:
    """What one kind of job looks like. Sizes are bytes and times are seconds."""

    cores: int = 1
    processes: int = 1
    memory: int | None = None
    walltime: float | None = None
    gpus: int = 0
    queue: str | None = None
    account: str | None = None
    project: str | None = None
    job_name: str | None = None
    resource_spec: str | None = None
    #: What to request, if not the cores and memory that the workers use.
    job_cpu: int | None = None
    job_mem: int | None = None
    job_extra_directives: tuple[str, ...] = ()
    job_directives_skip: tuple[str, ...] = ()
    parallel_environment: str | None = None
    memory_resource: str | None = None
    gpu_resource: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    job_script_prologue: tuple[str, ...] = ()
    job_script_epilogue: tuple[str, ...] = ()
    python: tuple[str, ...] = (sys.executable,)
    script: str | None = None
    worker_extra_args: tuple[str, ...] = ()
    resources: Mapping[str, float] = field(default_factory=dict)
    interface: str | None = None
    local_directory: str = "$TMPDIR"
    nanny: bool = True
    death_timeout: float = 60
    start_timeout: float = 300

    def __post_init__(self) -> None:
        if self.processes > self.cores:
            raise ValueError(
                f"Bad processes={self.processes}: each process needs a core, and "
                f"cores={self.cores}. Did you mean cores={self.processes}?"
            )
        if self.processes > 1 and not self.nanny:
            raise ValueError("Bad nanny=False: a job of several processes needs nannies.")

    @property
    def threads(self) -> int:
        """Threads of each worker."""
        return int(worker_args.value(self.worker_extra_args, "--nthreads") or 0) or (
            self.cores // self.processes
        )

    @property
    def worker_resources(self) -> dict[str, float]:
        """Dask resources of each worker, from either of the two places that can give them."""
        listed = worker_args.value(self.worker_extra_args, "--resources") or ""
        return {**self.resources, **worker_args.read_resources(listed)}

    def as_requested(self) -> JobOptions:
        """A copy whose cores and memory are those to ask the batch system for."""
        cores, memory = self.job_cpu or self.cores, self.job_mem or self.memory
        processes = min(self.processes, cores)
        return dataclasses.replace(self, cores=cores, memory=memory, processes=processes)

    def changed(self, keywords: Mapping[str, Any]) -> JobOptions:
        """A copy with unchecked ``keywords`` applied. None restores a default."""
        requests = {"cores": "job_cpu", "memory": "job_mem"}
        outdated = dict.fromkeys(requests[name] for name in requests.keys() & keywords.keys())
        values = {**vars(self), **outdated, **checks.apply(JOB_CHECKS, keywords)}
        return JobOptions(**_without_none(values))


JOB_CHECKS: dict[str, checks.Check] = {
    "cores": checks.positive,
    "processes": checks.positive,
    "memory": units.size,
    "walltime": units.duration,
    "gpus": checks.count,
    "queue": checks.word,
    "account": checks.word,
    "project": checks.word,
    "job_name": checks.name,
    "resource_spec": checks.text,
    "job_cpu": checks.positive,
    "job_mem": units.size,
    "job_extra_directives": checks.directives,
    "job_directives_skip": checks.lines,
    "parallel_environment": checks.word,
    "memory_resource": checks.name,
    "gpu_resource": checks.name,
    "env": checks.environment,
    "job_script_prologue": checks.lines,
    "job_script_epilogue": checks.lines,
    "python": checks.command,
    "script": checks.existing_file,
    "worker_extra_args": worker_args.check,
    "resources": checks.resources,
    "interface": checks.word,
    "local_directory": checks.text,
    "nanny": checks.flag,
    "death_timeout": units.timeout,
    "start_timeout": units.timeout,
}


@dataclass(frozen=True)
class ClusterOptions:
    """What holds for a whole cluster."""

    n_workers: int = 0
    name: str | None = None
    backend: str = "auto"
    dialect: str | None = None
    security: Security | bool = True
    scheduler_options: Mapping[str, Any] = field(default_factory=dict)
    log_directory: str = "dask-logs"
    connection_file: str | None = None
    template: Mapping[str, Any] = field(default_factory=dict)
    max_jobs: int = 10_000
    batch_timeout: float = 60
    silence_logs: int = logging.WARNING


def _security(value: Any) -> Security | bool:
    try:
        return value if isinstance(value, Security) else checks.flag(value)
    except ValueError:
        raise ValueError("give True, False or a distributed.Security") from None


def _log_level(value: Any) -> int:
    if isinstance(value, bool):
        return logging.WARNING if value else logging.NOTSET
    level = logging.getLevelName(value.upper()) if isinstance(value, str) else value
    if not isinstance(level, int):
        raise ValueError('give a logging level, such as "error", or False')
    return level


CLUSTER_CHECKS: dict[str, checks.Check] = {
    "n_workers": checks.count,
    "name": checks.text,
    "backend": checks.one_of("auto", *BACKENDS),
    "dialect": checks.one_of(*(name for name in DIALECTS if name not in ("htcondor", "local"))),
    "security": _security,
    "scheduler_options": checks.mapping,
    "log_directory": checks.path,
    "connection_file": checks.path,
    "template": checks.mapping,
    "max_jobs": checks.positive,
    "batch_timeout": units.timeout,
    "silence_logs": _log_level,
}

CHECKS = JOB_CHECKS | CLUSTER_CHECKS


def parse(keywords: Mapping[str, Any]) -> tuple[ClusterOptions, JobOptions]:
    """Check a cluster's keywords, and sort them into the two kinds."""
    values = _without_none(checks.apply(CHECKS, keywords))
    of_jobs = {
        f.name: values.pop(f.name) for f in dataclasses.fields(JobOptions) if f.name in values
    }
    return ClusterOptions(**values), JobOptions(**of_jobs)


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
