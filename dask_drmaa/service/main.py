"""The Python of a service. Its argument is the folder of its record, and its log standard error."""

import faulthandler
import logging
import os
import signal
import sys
from pathlib import Path

from .. import causes
from . import plan


def main() -> int:
    folder = Path(sys.argv[1])
    os.environ["XDG_STATE_HOME"] = str(folder.parents[2])  # a job may have another home, or none
    faulthandler.enable()
    for number in (signal.SIGHUP, signal.SIGUSR1):  # unlike SIG_IGN, this is not passed on to jobs
        signal.signal(number, lambda *_: None)
    logging.basicConfig(format="%(asctime)s - %(name)s - %(levelname)s - %(message)s")
    logging.getLogger("dask_drmaa").setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        planned = plan.take(folder)
    except ValueError as error:
        print(f"{causes.LOG_PREFIX}{error}", file=sys.stderr)
        return 1

    from distributed.compatibility import asyncio_run
    from distributed.config import get_loop_factory

    from .life import Life

    status: int = asyncio_run(Life(planned).run(), loop_factory=get_loop_factory())
    return status
