"""The Dask events by which workers and nannies report to the controller."""

import contextlib
import os
import traceback
from typing import NoReturn

import distributed

from .. import causes
from ..utils import processes

# Their topics.
CANCELLED_TASK_ENDED = "drmaa-cancelled-task-ended"
#: A death is reported with the worker's token, since a nanny may not know its address.
DIED = "drmaa-died"
NEEDS_RESTART = "drmaa-needs-restart"
#: Dask's own event, for a worker that its nanny ends because of its memory use.
OUT_OF_MEMORY = "worker-restart-memory"
PEAK = "drmaa-peak"
#: A task has read ``time_left()`` and raised ``Reschedule``.
RESCHEDULED = "drmaa-rescheduled"
SIGNALLED = "drmaa-signalled"
SPILL_FAILED = "drmaa-spill-failed"
UNMOVABLE = "drmaa-unmovable"
UNREADABLE = "drmaa-unreadable"


async def die(worker: distributed.Worker, cause: causes.Cause) -> NoReturn:
    """Report the cause, and exit so that the nanny restarts us. Closing would end the job."""
    traceback.print_exc()
    with contextlib.suppress(OSError):
        message = {"token": os.environ[processes.TOKEN], "cause": cause.to_event()}
        await worker.scheduler.log_event(topic=DIED, msg=message)
    os._exit(1)


def describe(error: BaseException) -> str:
    """Return an error as text that an event can carry."""
    return f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode()
