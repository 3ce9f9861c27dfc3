"""The annotations of tasks that we act on, and the Dask resources that workers have implicitly."""

from typing import Any

# Users give these to ``dask.annotate``. The scheduler turns their values into seconds.
TIMEOUT = "task_timeout"
DURATION = "task_duration"

# The scheduler adds these.
#: The task's worker runs no other task beside it.
ALONE = "drmaa-alone"
#: An earlier run has shown that the task needs a job with this many seconds left.
NEEDS_SECONDS = "drmaa-needs-seconds"
#: For one worker: it must hand the task back unless its job has this many seconds left.
START_WITH_SECONDS = "drmaa-start-with-seconds"
#: The error log of the job whose worker died while it ran the task.
LOG = "drmaa-log"

#: A resource in bytes. A worker has as much as its memory limit, unless the user says otherwise.
MEMORY = "memory"
#: A resource that each worker with a GPU has. Tasks ask for none of it, so it limits no threads.
ANY_GPU = "drmaa-gpu"


def must_run_alone(task: Any) -> bool:
    """Return whether a task, as the scheduler or a worker has it, is annotated with ``ALONE``."""
    return ALONE in (task.annotations or ())
