"""The commands that start, change and stop a detached cluster."""

import os
import sys
import time
from typing import Any

from .. import adaptive
from ..cluster import DRMAACluster, attach_without_resuming
from ..config import defaults
from ..control import usage
from ..control.interface import DEFAULT_POOL, Event, State
from ..detached import health, launch, records, saved, stopping
from ..detached.remote import RemoteController
from ..display import tasks
from ..display.usage import Usage
from ..errors import BatchSystemError, suggestion
from ..utils.output import counted, echo
from .foreground import hide_pause_warnings, last_pause
from .reports import heading, status_of

#: How long ``start`` and ``scale`` wait for the submission, and for warnings such as that results
#: will be lost.
_SHORTEST_WAIT, _LONGEST_WAIT = 1, 10


def start(name: str, keywords: dict[str, Any], workers: int | None, bounds: dict[str, Any]) -> None:
    """Start a detached cluster unless it is running, set its size, and print how to attach."""
    sys.path.append(os.getcwd())  # the scheduler unpickles the tasks of scripts that attach
    hide_pause_warnings()
    # The keywords are spelt as in Python, so that detached() with the same ones attaches.
    keywords = {key: value for key, value in keywords.items() if value != {}}
    if given := keywords.get("scheduler_job"):
        keywords["scheduler_job"] = {key.replace("-", "_"): value for key, value in given.items()}
    options, job = defaults.parse({**keywords, "name": records.checked(name)})
    # The size is part of the launch, as this command may be gone when the scheduler's job starts.
    size = adaptive.settings_for(bounds) if bounds else workers
    is_new = launch.ensure(options, job, keywords, size).token == options.token
    with DRMAACluster.from_name(name) as handle:
        try:
            if size is not None:
                _resize(handle, DEFAULT_POOL, workers, bounds)
        except BatchSystemError:
            if is_new:  # its keywords cannot be corrected, so it is of no use
                handle.shutdown()
            raise
        echo("\n".join(heading(status_of(handle))))
    line = f"import dask_drmaa; cluster = dask_drmaa.DRMAACluster.from_name({name!r})"
    echo(f"Attach with:\n    {line}")


def scale(
    name: str,
    workers: int | None,
    bounds: dict[str, Any],
    pool: str = DEFAULT_POOL,
    max_core_hours: Any = None,
) -> None:
    """Set a pool's size or bounds, the cluster's limit on spending, or both."""
    hide_pause_warnings()
    with attach_without_resuming(name) as handle:
        if pool not in handle.pools:
            raise ValueError(f"There is no pool {pool!r}. {suggestion(pool, handle.pools)}")
        if max_core_hours is not None:
            handle.max_core_hours = max_core_hours
        if workers is not None or bounds:
            _resize(handle, pool, workers, bounds)


def _resize(handle: DRMAACluster, pool: str, workers: int | None, bounds: dict[str, Any]) -> None:
    """Scale a pool or let it adapt, and raise if the batch system refuses the jobs."""
    events: list[Event] = []
    handle.controller.subscribe(events.append)
    if workers is None:
        handle.pools[pool].adapt(**bounds)
    else:
        handle.pools[pool].scale(workers)
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _LONGEST_WAIT:
        if pause := last_pause(events):
            raise BatchSystemError(pause)
        draining = any(job.state is State.DRAINING for job in handle.pools[pool].workers.values())
        unsubmitted = handle.controller.snapshot().pools[pool].unsubmitted
        if waited > _SHORTEST_WAIT and not (draining or unsubmitted):
            return
        time.sleep(0.05)


def resume(name: str) -> None:
    """Start a scheduler for a cluster that has saved work, and wait until it is up."""
    try:
        records.read(name)
    except (records.DamagedRecordError, records.NoRecordError):
        for record in stopping.salvage(name):
            if saved.journal_path(record).exists():
                records.claim(record)  # in case it was deleted
                stopping.kill(record, record.ending or "Its record was damaged.")
    with DRMAACluster.from_name(name) as handle:
        echo(tasks.summary(handle.controller.snapshot().tasks))
        echo("\n".join(heading(status_of(handle))))


def retry(name: str, with_new_code: bool) -> None:
    """Run the failed tasks again, or have the next scheduler do so."""
    record = health.check(records.read(name))
    if record.phase is records.Phase.RUNNING or (record.ending and not saved.can_resume(record)):
        with attach_without_resuming(name) as handle:
            assert isinstance(handle.controller, RemoteController)
            count, when = handle.controller.retry(with_new_code), "."
    else:
        count = saved.ask_for_retry(record, with_new_code)
        with_new_code = saved.retry_request(record) == saved.NEW_CODE
        when = (
            f" after: dask-drmaa resume {name}" if record.ending else " when the scheduler is up."
        )
    echo(f"{counted(count, 'failed task')} will run again{when}")
    if with_new_code:
        echo("From now on, tasks run your modules as they are now.")
    elif when != ".":
        echo("They run the code that the cluster has. To take up your edits, add --new-code.")


def stop(name: str) -> None:
    """End a cluster, or clear what is left of one, and print its usage."""
    try:
        record = health.check(records.read(name))
    except records.DamagedRecordError:
        _clear_damaged(name)
        return
    dropped = stopping.stop(record)
    if record.ending:
        echo(health.report_ending(record))
    if dropped:
        echo(f"This has dropped {dropped}.")
    log = f" Its log stays in {record.log}" if os.path.exists(record.log) else ""
    if left := stopping.describe_jobs_left(record):
        echo(f"The cluster {name!r} is gone. {left}{log}")
    else:
        echo(f"The cluster {name!r} is gone, and none of its jobs is left.{log}")
    if figures := usage.latest(record.log_directory, (saved.report(record) or {}).get("usage")):
        echo(f"\n{Usage(usage.after_stop(figures))}")


def _clear_damaged(name: str) -> None:
    """Cancel the jobs that can be found without an intact record, and free the name."""
    for record in stopping.salvage(name):
        try:
            echo(stopping.kill(record, "Its record was damaged.").ending)
            saved.discard(record)
        except BatchSystemError as error:
            echo(error)
    records.clear(name)
    echo(f"The damaged record of {name!r} is cleared. Look in the queue for any jobs it has left.")
