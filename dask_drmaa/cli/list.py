"""``dask-drmaa list``: show the detached clusters, and clean up after dead ones. No Dask."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..detached import health, records
from ..detached.record import Record
from ..errors import BatchSystemError
from ..utils.output import aligned

_HEADINGS = ("name", "state", "workers", "jobs", "started", "scheduler")


def run(_keywords: object, as_json: bool) -> int:
    with ThreadPoolExecutor(8) as threads:
        found = [each for each in threads.map(_living, records.names()) if each]
    if as_json:
        print(json.dumps([facts(record) for record in found], indent=2))
    elif found:
        rows = [[str(each[name]) for name in _HEADINGS] for each in map(facts, found)]
        print(aligned([_HEADINGS, *rows]))
    else:
        print("No detached cluster is running.")
    return 0


def _living(name: str) -> Record | None:
    """What has happened to the others goes to standard error."""
    try:
        record = health.examined(records.read(name))
    except records.NoRecordError:
        return None
    except (BatchSystemError, OSError, ValueError) as error:
        sys.stderr.write(f"{error}\n")
        return None
    if record.state == "ended" and not record.told:
        sys.stderr.write(f"{health.tell(record)}\n")
    return None if record.state == "ended" else record


def facts(record: Record) -> dict[str, Any]:
    why = f" ({' '.join(record.job_detail.split())})" if record.job_detail else ""
    return {
        "name": record.name,
        "state": record.state,
        "workers": record.workers,
        "jobs": record.jobs,
        "started": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.made_at)),
        "scheduler": record.place + why,
        "host": record.host or None,
        "pid": record.pid or None,
        "job_id": record.job_id or None,
        "address": record.address or None,
        "log": record.log,
    }
