"""The Python of a service, which gets ``DIRECTORY_OF_ITS_RECORD [JOB_ID JOB_STARTED]``.

Its log is standard error.
"""

import faulthandler
import logging
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from .. import causes
from . import plan


def main() -> NoReturn:
    directory, (job_id, started) = Path(sys.argv[1]), sys.argv[2:] or ("", "0")
    os.environ["XDG_STATE_HOME"] = str(directory.parents[2])  # a job may have another home, or none
    faulthandler.enable()
    for number in (signal.SIGHUP, signal.SIGUSR1):  # unlike SIG_IGN, this is not passed on to jobs
        signal.signal(number, lambda *_: None)
    try:
        planned = plan.take(directory)
    except ValueError as error:
        print(causes.Cause(causes.Kind.START_FAILED, str(error)).log_line(), file=sys.stderr)
        sys.exit(1)
    planned.record.job_id = job_id
    _reach_batch_system(planned.record.environ)

    from distributed.compatibility import asyncio_run
    from distributed.config import get_loop_factory

    from .life import Life

    # Only now, or Dask would do without its own handler, on which silence_logs= acts.
    logging.basicConfig(format="%(asctime)s - %(name)s - %(levelname)s - %(message)s")
    logging.getLogger("dask_drmaa").setLevel(logging.INFO)
    logging.captureWarnings(True)
    status = asyncio_run(Life(planned, int(started)).run(), loop_factory=get_loop_factory())
    sys.stdout.flush()
    os._exit(status)  # a thread that a client has started here must not keep the job alive


def _reach_batch_system(of_maker: dict[str, str]) -> None:
    """A job may start with a bare environment. The maker's commands are those known to work."""
    directories = [
        each.get("PATH", os.defpath).split(os.pathsep) for each in (of_maker, os.environ)
    ]
    path = os.pathsep.join(dict.fromkeys(directories[0] + directories[1]))
    os.environ.update({**of_maker, **os.environ, "PATH": path})
