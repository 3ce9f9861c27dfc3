"""What runs in a job: ``python -m dask_drmaa.worker STARTED GPUS <dask worker's arguments>``.

Standard input holds the Dask configuration, credentials included. Unlike ``dask worker``, this
keeps a name such as ``123_4`` as text, imports Dask once, and gives each process its own GPUs.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from . import __version__

if TYPE_CHECKING:
    from distributed import Worker


def dask_setup(worker: Worker) -> None:
    """As a preload, for workers that a script of the user's starts."""
    job_id, started = os.environ["DRMAA_JOB_ID"], float(os.environ["DRMAA_JOB_START"])
    worker.startup_information.update(introduction(job_id, started))


def introduction(job_id: str, started: float) -> dict[str, Any]:
    """What a worker tells the scheduler. An age, unlike a time, is right on any host's clock."""
    return {
        "job_id": partial(_constant, job_id),
        "job_host": partial(_constant, socket.gethostname()),
        "dask_drmaa": partial(_constant, __version__),
        "job_age": partial(_age, started),
    }


def _constant(value: str, _worker: object) -> str:
    return value


def _age(started: float, _worker: object) -> float:
    return time.time() - started


def unstarted(dask_worker: Worker) -> list[Any]:
    """For a drain: the keys of tasks that this worker has accepted and will now never start."""
    if dask_worker.status.name != "closing_gracefully":
        return []
    tasks = dask_worker.state.tasks.values()
    return [task.key for task in tasks if task.state in ("waiting", "ready", "constrained")]


def _configure(settings: dict[str, Any]) -> None:
    """Comes before the import of distributed, which reads some settings only then."""
    env = settings.pop("job-env")
    # A wrapper may have dropped the environment. Then only a new interpreter can take all of it.
    may_fork = "PYTHONHASHSEED" in os.environ
    for name, value in env.items():
        os.environ.setdefault(name, value)

    import dask.config

    dask.config.update(dask.config.config, settings)

    import distributed  # noqa: F401  (imported here, the fork server has it too)

    from . import forkserver

    # The nanny would overwrite what the user has set with Dask's defaults.
    key = "distributed.nanny.pre-spawn-environ"
    dask.config.set({key: {name: os.environ.get(name) for name in dask.config.get(key)}})
    key = "distributed.worker.multiprocessing-method"
    if may_fork and not dask.config.get(key, None, settings) and forkserver.start():
        dask.config.set({key: "forkserver"})


def main() -> int:
    started, gpus, *arguments = sys.argv[1:]
    _configure(json.load(sys.stdin))

    from distributed.compatibility import asyncio_run
    from distributed.config import get_loop_factory

    from .servers import serve

    job = serve(float(started), gpus.split(",") if gpus else [], arguments)
    status: int = asyncio_run(job, loop_factory=get_loop_factory())
    return status


if __name__ == "__main__":
    # Under its own name, so that worker processes can find what is pickled for them.
    from dask_drmaa import worker

    sys.exit(worker.main())
