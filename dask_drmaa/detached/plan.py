"""What a service is to run, and the copy of that from which a cluster is resumed."""

import os
import pickle
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from ..backends import registry
from ..config import defaults, places
from ..config.options import ClusterOptions, JobOptions
from ..control.controller import Controller
from ..control.interface import DEFAULT_POOL, AdaptiveSettings
from ..errors import newer_format
from ..utils import atomic, modules, permissions
from . import saved
from .records import PLAN_FILE, RELEASE, Record

_Options = TypeVar("_Options", ClusterOptions, JobOptions)

_KEYWORDS_FILE, _KEYWORDS_FORMAT = "keywords.pickle", 1
#: The options that hold only for one scheduler.
_NOT_SAVED = ("token", "warnings", "submit_advice", "granted", "room", "key_directory")
_DEFAULTS = {kind: kind() for kind in (ClusterOptions, JobOptions)}


class Origin(NamedTuple):
    """What each of a cluster's schedulers takes from the process that first started the cluster."""

    directory: str
    #: The directories of the user's modules. A scheduler unpickles its clients' tasks.
    search_path: tuple[list[str], list[str]]
    dask_settings: dict[str, Any]

    @classmethod
    def here(cls, same_python: bool) -> "Origin":
        return cls(os.getcwd(), modules.search_path(same_python), defaults.snapshot())


class Plan(NamedTuple):
    """What a service is to run."""

    record: Record
    options: ClusterOptions
    job: JobOptions
    origin: Origin
    #: The first size, which overrides ``n_workers``: a number of workers, or how to adapt.
    size: int | AdaptiveSettings | None = None
    #: Whether another scheduler is running, and this one is to take over from it.
    is_successor: bool = False

    def make_controller(self) -> Controller:
        """Return a controller that has not started. Raise if the plan is invalid."""
        controller = Controller(self.options, self.job)
        if isinstance(self.size, int):
            controller.resize(DEFAULT_POOL, self.size, "workers", by_adaptive=False)
        elif self.size:
            controller.check(DEFAULT_POOL, {}, workers=self.size.minimum)
            controller.set_adaptive(DEFAULT_POOL, True, self.size)
        return controller

    def for_resuming(self) -> bytes:
        """Return what ``resumed`` reads. Call it before a temporary key is put in the options."""
        logs = os.path.dirname(self.record.log_directory)
        options = to_plain(replace(self.options, log_directory=logs))
        content = {
            "format": _KEYWORDS_FORMAT,
            "options": {name: value for name, value in options.items() if name not in _NOT_SAVED},
            "job": to_plain(self.job),
            "origin": tuple(self.origin),
        }
        return cloudpickle.dumps(content)  # type: ignore[no-any-return]


def save_plan(plan: Plan) -> None:
    """Leave a plan for its service. What must be in place to unpickle it is saved apart."""
    content = RELEASE, plan.origin.search_path, plan.origin.dask_settings, cloudpickle.dumps(plan)
    atomic.write(plan.record.directory / PLAN_FILE, pickle.dumps(content), durable=True)


def save_keywords(record: Record, content: bytes) -> None:
    """Write what ``Plan.for_resuming`` has returned, unless the file is there."""
    if not (path := saved.directory(record) / _KEYWORDS_FILE).exists():
        permissions.make_private_directory(path.parent)
        atomic.write(path, content, durable=True)


def read_keywords(record: Record) -> bytes:
    return (saved.directory(record) / _KEYWORDS_FILE).read_bytes()


def resumed(record: Record) -> Plan:
    """Return the plan with which a cluster that has ended goes on under this new record."""
    path = saved.directory(record) / _KEYWORDS_FILE
    try:
        content = pickle.loads(read_keywords(record))
        version = content["format"]
    except Exception as error:
        raise ValueError(
            f"The cluster {record.name!r} cannot be resumed, because its keywords cannot be read "
            f"from {path}: {error!r}. To drop its work, run: dask-drmaa stop {record.name}"
        ) from None
    if version != _KEYWORDS_FORMAT:
        raise newer_format(path, version)
    options = ClusterOptions(**content["options"], token=record.token)
    job = JobOptions(**content["job"])
    if options.backend == "allocation":  # the cluster goes on in the job that this process is in
        granted = registry.read_allocation()
        room, _ = places.divide(granted, {it: getattr(job, it) for it in places.GRANTED[1:]})
        options = replace(options, granted=granted, room=tuple(room))
    return Plan(record, options, job, Origin(*content["origin"]))


def to_plain(options: _Options) -> dict[str, Any]:
    """Return the options that differ from their defaults, so that a later release can read them.

    ``python`` is always among them, because its default differs between processes.
    """
    default = _DEFAULTS[type(options)]
    return {
        field.name: value
        for field in fields(options)
        if (value := getattr(options, field.name)) != getattr(default, field.name)
        or field.name == "python"
    }
