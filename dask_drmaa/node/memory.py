"""Fit the workers' memory limit to what the job was granted."""

import os
import resource

from dask.utils import parse_bytes

from ..backends.requests import spare_address_space
from ..utils import units


def limit(asked: str, granted: str, processes: int) -> str:
    """For each worker. ``granted`` is the job's MiB, ``ulimit``, or blank if that is not known."""
    total = _from_ulimit(processes) if granted == "ulimit" else units.read_size(granted, units.MiB)
    if not (share := (total or 0) // processes):
        return asked
    return str(share if asked == "auto" else min(share, parse_bytes(asked)))


def _from_ulimit(processes: int) -> int:
    """Grid Engine sets the limit on RSS for one slot, and those on address space for the job."""
    sizes, slots = [], int(os.environ.get("DRMAA_SLOTS") or processes)
    for kind in (resource.RLIMIT_RSS, resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (size := resource.getrlimit(kind)[1]) != resource.RLIM_INFINITY:
            usable = max(size - spare_address_space(processes), size // 3)
            sizes.append(size * slots if kind == resource.RLIMIT_RSS else usable)
    return min(sizes, default=0)
