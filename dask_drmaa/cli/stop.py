"""``dask-drmaa stop NAME``: end a detached cluster, or clear what is left of one."""

import os

from ..control import usage
from ..detached import health, records, stopping
from ..display.usage import Usage
from ..errors import BatchSystemError


def run(_keywords: object, cluster: str) -> int:
    try:
        record = health.examined(records.read(cluster))
    except records.DamagedRecordError:
        return _clear(cluster)
    stopping.stop(record)
    if record.ending:
        print(health.tell(record))
    log = f" Its log stays in {record.log}" if os.path.exists(record.log) else ""
    print(f"The cluster {cluster!r} is gone, and none of its jobs is left.{log}")
    if saved := usage.read(record.log_folder):
        print(f"\n{Usage(saved)}")
    return 0


def _clear(name: str) -> int:
    for record in stopping.salvaged(name):
        try:
            print(stopping.kill(record, "Its record was damaged.").ending)
        except BatchSystemError as error:
            print(error)
    records.clear(name)
    print(f"The damaged record of {name!r} is cleared. Look in the queue for any jobs it has left.")
    return 0
