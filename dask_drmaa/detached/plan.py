"""What a maker leaves for its service to run. Dask reads some settings only as it is imported."""

import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import dask.config

from ..utils import atomic, modules
from .record import RELEASE, Record

if TYPE_CHECKING:
    from ..config.options import ClusterOptions, JobOptions
    from ..control.interface import AdaptiveSettings

_FILE = "plan.pickle"


class Plan(NamedTuple):
    record: Record
    options: "ClusterOptions"
    job: "JobOptions"
    #: To begin with, instead of ``n_workers``: workers, or how to adapt.
    size: "int | AdaptiveSettings | None"


def save(plan: Plan, settings: dict[str, Any], same_python: bool) -> None:
    """With the directories of the maker's modules, since a scheduler unpickles its clients' tasks."""
    content = RELEASE, modules.search_path(same_python), settings, cloudpickle.dumps(plan)
    atomic.write(plan.record.directory / _FILE, pickle.dumps(content), durable=True)


def take(directory: Path) -> Plan:
    """The file is deleted, as it holds the scheduler's key and the jobs' environment."""
    try:
        release, *content = pickle.loads((directory / _FILE).read_bytes())
    except FileNotFoundError:
        raise ValueError(
            f"This host does not see {directory}. Set XDG_STATE_HOME to a directory that the nodes share."
        ) from None
    (directory / _FILE).unlink()
    if release != RELEASE:
        raise ValueError(f"It was made by dask_drmaa {release}, and this Python has {RELEASE}.")
    path, settings, pickled = content
    modules.extend_path(*path)
    dask.config.update(dask.config.config, settings)
    plan: Plan = pickle.loads(pickled)
    return plan
