"""``dask-drmaa logs NAME``: print the log of a detached cluster, even one that has ended."""

import shutil
import sys

from ..service import records


def run(_keywords: object, cluster: str) -> int:
    record = records.read(cluster)
    try:
        with open(record.log, "rb") as log:
            shutil.copyfileobj(log, sys.stdout.buffer)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no log {record.log}. The cluster is {record.state}."
        ) from None
    return 0
