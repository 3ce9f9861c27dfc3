"""``dask-drmaa start NAME``: start a detached cluster, or attach to it."""

import os
import sys
from typing import Any

from ..cluster import DRMAACluster
from . import scale, status


def run(keywords: dict[str, Any], cluster: str, **size: Any) -> int:
    sys.path.append(os.getcwd())  # the scheduler unpickles the tasks of scripts that attach
    if not keywords["scheduler_options"]:  # so that the same call in Python has the same keywords
        del keywords["scheduler_options"]
    if of_job := keywords.get("scheduler_job"):
        keywords["scheduler_job"] = {name.replace("-", "_"): it for name, it in of_job.items()}
    with DRMAACluster.detached(cluster, **keywords) as handle:
        if size:
            scale.resize(handle.default_pool, **size)
        print(*status.heading(status.facts(handle)), sep="\n")
    line = f"import dask_drmaa; cluster = dask_drmaa.DRMAACluster.from_name({cluster!r})"
    print(f"Attach with:\n    {line}")
    return 0
