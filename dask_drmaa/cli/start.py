"""``dask-drmaa start NAME``: start a detached cluster, or attach to it."""

import os
import sys
from typing import Any

from .. import adaptive
from ..cluster import DRMAACluster
from ..config import defaults
from ..control.interface import DEFAULT_POOL
from ..detached import launch, records
from ..errors import BatchSystemError
from . import scale, status
from .serve import hide_pause_warnings


def run(keywords: dict[str, Any], cluster: str, workers: int | None = None, **bounds: Any) -> int:
    sys.path.append(os.getcwd())  # the scheduler unpickles the tasks of scripts that attach
    hide_pause_warnings()
    keywords = _as_in_python(keywords)
    options, job = defaults.parse({**keywords, "name": records.checked(cluster)})
    # The size goes with the start, since nobody may be left to set it after a wait in the queue.
    size = adaptive.settings_for(bounds) if bounds else workers
    is_new = launch.ensure(options, job, keywords, size).token == options.token
    with DRMAACluster.from_name(cluster) as handle:
        try:
            if size is not None:
                scale.resize(handle, DEFAULT_POOL, workers, **bounds)
        except BatchSystemError:
            if is_new:  # its keywords cannot be changed
                handle.shutdown()
            raise
        print(*status.heading(status.facts(handle)), sep="\n")
    line = f"import dask_drmaa; cluster = dask_drmaa.DRMAACluster.from_name({cluster!r})"
    print(f"Attach with:\n    {line}")
    return 0


def _as_in_python(keywords: dict[str, Any]) -> dict[str, Any]:
    if of_job := keywords.get("scheduler_job"):
        keywords["scheduler_job"] = {name.replace("-", "_"): it for name, it in of_job.items()}
    return {name: value for name, value in keywords.items() if value != {}}
