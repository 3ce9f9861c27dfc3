"""Explain a task that needs more memory or time than any job can have."""

from typing import NamedTuple

from ..config.job import Needs
from ..utils import annotations, units
from . import walltime
from .cluster import ClusterState

#: Without ``max_memory``, a task waits this long for the user to add a pool that is large enough.
POOL_SECONDS = 10


class Misfit(NamedTuple):
    text: str
    #: The seconds after which such tasks fail.
    patience: float = 0


def explain(state: ClusterState, needs: Needs) -> Misfit | None:
    """Say why no set can run such tasks, or return None if they lack another resource."""
    amounts = dict(needs)
    duration = amounts.pop(annotations.DURATION, 0)
    if sets := [job_set for job_set in state.sets if job_set.spec.slots(needs)]:
        longest = max(job_set.walltime or 0 for job_set in sets)
        return Misfit(
            f"Tasks with a task_duration of {units.hms(duration)} fit no job. The longest walltime "
            f"is {units.hms(longest)}, of which tasks get {units.hms(walltime.usable(longest))}. "
            "Raise walltime=, or have the tasks save their state as time_left() runs out."
        )
    memory = amounts.pop(annotations.MEMORY, None)
    specs = [it.spec for it in state.sets if it.spec.slots(tuple(amounts.items()))]
    limit = max((spec.max_memory or 0 for spec in specs), default=0)
    is_users_own = any(annotations.MEMORY in spec.resources for spec in specs) and not limit
    if memory is None or not specs or is_users_own:
        return None
    text = f"Tasks that need {units.short_size(memory)} of memory fit no job."
    if state.places is not None:
        return Misfit(f"{text} Inside an allocation, max_memory= cannot bring a larger one.")
    if limit:
        return Misfit(f"{text} Raise max_memory=, which is {units.short_size(limit)}.")
    advice = "Give the cluster max_memory=, or add a pool with that much memory= for each worker."
    return Misfit(f"{text} {advice}", POOL_SECONDS)


def describe(need: tuple[str, float]) -> str:
    """Return one need in words for a message."""
    name, amount = need
    if name == annotations.MEMORY and amount >= units.MiB:
        return f"{units.short_size(amount)} of memory"
    if name == annotations.DURATION:
        return f"{units.hms(amount)} of time"
    return "a GPU" if name == annotations.ANY_GPU else f"{name}={amount:g}"
