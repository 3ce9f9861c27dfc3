"""``dask-drmaa logs NAME``: print the log of a detached cluster, even one that has ended."""

import shutil
import sys

from ..detached import records


def run(_keywords: object, cluster: str) -> int:
    record = records.read(cluster)
    try:
        with open(record.log, "rb") as log:
            shutil.copyfileobj(log, sys.stdout.buffer)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no log {record.log}. A scheduler's job has one only once it runs."
        ) from None
    return 0
