"""The keywords of a cluster and of its jobs, each with its check and its default.

A field that is ``Annotated`` with a check is a keyword, and also a key under ``drmaa:``.
"""

import logging
import math
import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from distributed import Scheduler, Security

from ..backends import registry
from ..backends.requests import MOST_CORES, JobRequest
from ..backends.system import Allocation
from ..utils import checks, permissions, units
from . import hints, places, template, worker_args

#: The ways to write "no limit".
_INFINITY = (math.inf, "inf", "infinity")
#: Keywords of a cluster that are short for a key of ``scheduler_options``.
SHORTCUTS = {
    "scheduler_port": "port",
    "dashboard_address": "dashboard_address",
    "protocol": "protocol",
}


def timeout_or_never(value: Any) -> float:
    """Accept a timeout, or infinity."""
    return math.inf if value in _INFINITY else units.timeout(value)


def _shared_directory(value: Any) -> str:
    if "://" in checks.text(value):
        raise ValueError(f"{value!r} is a URL. Give a directory that the nodes share")
    return checks.path(value)


def _store_size(value: Any) -> int:
    if value in _INFINITY:
        return sys.maxsize
    if not isinstance(value, bool) and units.read_size(str(value)) == 0:
        return 0
    try:
        return units.size(value)
    except ValueError as error:
        raise ValueError(f"{error}, or 0 for no store") from None


def _core_hours(value: Any) -> float | None:
    """Check a limit on core-hours. An infinite limit becomes None."""
    try:
        hours = float(value)
    except (OverflowError, TypeError, ValueError):
        hours = math.nan
    if isinstance(value, bool) or not hours > 0:
        raise ValueError("give a number of core-hours above 0, such as 500, or inf")
    return hours if hours < math.inf else None


@dataclass(frozen=True)
class JobOptions(JobRequest):
    """All keywords of a job, checked but not yet combined with the template."""

    job_name: Annotated[str | None, checks.name] = None
    job_cpu: Annotated[int | None, checks.between(1, MOST_CORES)] = None
    job_mem: Annotated[int | None, units.size] = None
    env: Annotated[Mapping[str, str], checks.environment] = field(default_factory=dict)
    login_shell: Annotated[bool, checks.flag] = False
    job_script_prologue: Annotated[tuple[str, ...], checks.lines] = ()
    job_script_epilogue: Annotated[tuple[str, ...], checks.lines] = ()
    python: Annotated[tuple[str, ...], checks.command] = (sys.executable,)
    script: Annotated[str | None, checks.existing_file] = None
    worker_extra_args: Annotated[tuple[str, ...], worker_args.check] = ()
    resources: Annotated[Mapping[str, float], checks.resources] = field(default_factory=dict)
    interface: Annotated[str | None, checks.word] = None
    local_directory: Annotated[str, lambda value: checks.argument(value) or None] = "$TMPDIR"
    nanny: Annotated[bool, checks.flag] = True
    death_timeout: Annotated[float, units.timeout] = 60
    start_timeout: Annotated[float, units.timeout] = 300
    retry_timeout: Annotated[float, units.timeout] = 1800
    max_idle: Annotated[float | None, timeout_or_never] = None
    task_timeout: Annotated[float | None, timeout_or_never] = None
    task_duration: Annotated[float | None, units.timeout] = None
    max_memory: Annotated[int | None, units.size] = None
    #: This is no keyword. It holds the template attributes among the overrides of a pool or call.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.processes > self.cores:
            raise ValueError(
                f"Bad processes={self.processes}: each process needs a core, and "
                f"cores={self.cores}. Did you mean cores={self.processes}?"
            )
        if self.processes > 1 and not self.nanny:
            raise ValueError("Bad nanny=False: a job of several processes needs nannies.")
        if (self.task_duration or 0) > (self.task_timeout or math.inf):
            raise ValueError(
                f"Bad task_duration: {units.hms(self.task_duration or 0)} is longer than the "
                f"task_timeout of {units.hms(self.task_timeout or 0)}."
            )

    def check_max_memory(self) -> None:
        """Raise if ``max_memory`` is below ``memory``. A pool may inherit a lower one."""
        if self.max_memory and self.memory and self.max_memory < self.memory:
            raise ValueError(
                f"Bad max_memory: {units.short_size(self.max_memory)} is less than memory, which "
                f"is {units.short_size(self.memory)}."
            )

    def changed(self, overrides: Mapping[str, Any]) -> "JobOptions":
        """Check ``overrides``, and return a copy of these options with them applied.

        The overrides are job keywords and template attributes. None restores a default.
        """
        given = dict(overrides)
        given.update(checks.mapping(given.pop("template", {})))
        values = checks.apply(JOB_CHECKS | template.CHECKS, given, advice=hints.advice())
        keywords = {name: values.pop(name) for name in JOB_CHECKS if name in values}
        attributes = _without_none({"jobName": keywords.get("job_name"), **values})
        for used, requested in {"cores": "job_cpu", "memory": "job_mem"}.items():
            if used in keywords:
                keywords.setdefault(requested, None)
        keywords["attributes"] = template.combined(self.attributes, attributes)
        options = JobOptions(**_without_none({**vars(self), **keywords}))
        if "max_memory" in keywords:
            options.check_max_memory()
        return options


def _users_and_groups(value: Any) -> tuple[str, ...]:
    parts = [part.strip() for line in checks.lines(value) for part in line.split(",")]
    names = tuple(filter(None, parts))
    permissions.check_names(names)
    return names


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


def _scheduler_job(value: Any) -> dict[str, Any] | None:
    """Check the keywords of a scheduler's job. None means that the scheduler gets no job.

    They are returned unconverted, because ``JobOptions.changed`` converts them later.
    """
    if isinstance(value, bool):
        return {} if value else None
    try:
        checks.apply({name: JOB_CHECKS[name] for name in _SCHEDULER_JOB}, checks.mapping(value))
    except TypeError as error:
        raise ValueError(str(error)) from None
    return dict(value)


#: The keywords that a scheduler's job inherits from the workers' jobs.
INHERITED = ("queue", "account", "project", "parallel_environment", "memory_resource", "env",
             "login_shell", "job_script_prologue", "python", "start_timeout")  # fmt: skip
#: All keywords that ``scheduler_job`` takes.
_SCHEDULER_JOB = (*INHERITED, "cores", "memory", "walltime", "job_name", "resource_spec",
                  "job_extra_directives", "job_directives_skip", "local_directory")  # fmt: skip


@dataclass(frozen=True)
class ClusterOptions:
    """The keywords that hold for a whole cluster."""

    n_workers: Annotated[int, checks.count] = 0
    name: Annotated[str | None, checks.text] = None
    backend: Annotated[str, registry.check_backend] = "auto"
    dialect: Annotated[str | None, registry.check_dialect] = None
    security: Annotated[Security | bool, _security] = True
    scheduler_options: Annotated[Mapping[str, Any], checks.mapping] = field(default_factory=dict)
    log_directory: Annotated[str, checks.path] = "dask-logs"
    store_directory: Annotated[str | None, _shared_directory] = None
    max_store: Annotated[int, _store_size] = 10 * 1024 * units.MiB
    share_with: Annotated[tuple[str, ...], _users_and_groups] = ()
    connection_file: Annotated[str | None, checks.path] = None
    template: Annotated[Mapping[str, Any], checks.mapping] = field(default_factory=dict)
    max_jobs: Annotated[int, checks.positive] = 10_000
    max_core_hours: Annotated[float | None, _core_hours] = None
    batch_timeout: Annotated[float, units.timeout] = 60
    silence_logs: Annotated[int, _log_level] = logging.WARNING
    #: These two are only for detached clusters.
    scheduler_job: Annotated[Mapping[str, Any] | None, _scheduler_job] = None
    unused_timeout: Annotated[float, timeout_or_never] = 3600

    # The remaining fields are not keywords.

    scheduler_class: type[Scheduler] = Scheduler
    #: Warnings about the keywords and the configuration, which are shown at the start.
    warnings: tuple[str, ...] = ()
    #: Whether adaptive scaling submits large jobs for a ``memory`` resource without ``max_memory``.
    fits_large_tasks: bool = False
    #: A sentence to add to the error when a submission fails.
    submit_advice: str = ""
    #: With ``backend="allocation"``: the job that this process runs in, and the places in it.
    granted: Allocation | None = None
    room: tuple[places.Place, ...] | None = None
    #: Where the key is published. A scheduler's job may have another home directory than the user.
    key_directory: Path = field(default_factory=permissions.key_directory)
    #: A random text that tells this cluster's jobs and directories from those of other clusters.
    token: str = field(default_factory=lambda: secrets.token_hex(4))
    #: For a detached cluster: the token that it began with, which names its log directory. It gets
    #: a new ``token`` each time that it is resumed.
    first_token: str = ""


def _checks_of(options: type) -> dict[str, checks.Check]:
    """Return the check of each keyword, from the annotations of a dataclass."""
    fields = get_type_hints(options, include_extras=True).items()
    return {name: check for name, hint in fields for check in getattr(hint, "__metadata__", ())}


JOB_CHECKS = _checks_of(JobOptions)
CHECKS = JOB_CHECKS | _checks_of(ClusterOptions)


def expand_shortcuts(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords with the ``SHORTCUTS`` moved into ``scheduler_options``."""
    keywords = dict(given)
    moved = {key: keywords.pop(name, None) for name, key in SHORTCUTS.items()}
    if moved := {key: value for key, value in moved.items() if value not in (None, "")}:
        keywords["scheduler_options"] = {**moved, **(keywords.get("scheduler_options") or {})}
    if str(moved.get("protocol")).startswith("tcp") and keywords.get("security") is None:
        keywords["security"] = False
    return keywords


def parse(keywords: Mapping[str, Any]) -> tuple[ClusterOptions, JobOptions]:
    """Check a cluster's keywords, and sort them into its own and those of its jobs."""
    values = _without_none(checks.apply(CHECKS, keywords, advice=hints.advice()))
    if values.get("backend") == "allocation":
        if "scheduler_job" in values:
            raise ValueError('Bad scheduler_job: backend="allocation" submits no job.')
        room, values = places.divide(granted := registry.read_allocation(), values)
        values = _without_none({**values, "granted": granted, "room": tuple(room)})
    job = JobOptions(**{name: values.pop(name) for name in JOB_CHECKS if name in values})
    job.check_max_memory()
    return ClusterOptions(**values), job


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
