"""``dask-drmaa stop NAME``: end a detached cluster, or clear what is left of one."""

from ..service import health, records, stopping


def run(_keywords: object, cluster: str) -> int:
    try:
        record = health.examined(records.read(cluster))
    except records.DamagedRecordError:
        records.clear(cluster)
        print(
            f"The damaged record of {cluster!r} is cleared. No scheduler has mended it, so none "
            f"runs. If jobs named dask-{cluster}-* or scheduler-{cluster}-* are left, cancel them."
        )
        return 0
    stopping.stop(record)
    if record.ending:
        print(health.tell(record))
    print(f"The cluster {cluster!r} is gone, and none of its jobs is left.")
    return 0
