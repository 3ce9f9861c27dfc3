"""Read the batch job that this process runs in, for ``backend="allocation"``."""

import os

from ..errors import BatchSystemError, UnreachableError
from . import registry
from .system import Allocation, AllocationEndedError, Node

__all__ = ["Allocation", "AllocationEndedError", "Node", "read"]


def read() -> Allocation:
    """Return the job's nodes, what it has on each, and when it ends. This call may block."""
    titles = []
    for system in registry.all_systems():
        if not system.read_allocation:
            continue
        titles.append(system.title)
        if os.environ.get(variable := system.variables.in_allocation):
            try:
                return system.read_allocation(os.environ)
            except (KeyError, OSError, ValueError, UnreachableError) as error:
                what = f"{error} is missing" if isinstance(error, KeyError) else error
                raise UnreachableError(
                    f"Cannot find out what the job that has set ${variable} was granted: {what}"
                ) from None
    raise BatchSystemError(
        'backend="allocation" uses the nodes of the job that it runs in, and this process is not '
        f"in a job of {', '.join(titles[:-1])} or {titles[-1]}. Run it in a batch script or under "
        "salloc. To submit jobs, leave out backend=; to use only this machine, pass "
        'backend="local".'
    )
