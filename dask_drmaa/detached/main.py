"""The entry point of a service.

Its arguments are ``RECORD_DIRECTORY [JOB_ID JOB_START_TIME]``, and its log is standard error.
Dask reads some settings only while ``distributed`` is imported. So nothing that imports
``distributed`` may be imported here before the plan's settings are in place.
"""

import faulthandler
import logging
import os
import pickle
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import dask.config

from .. import causes
from ..utils import modules, tuning
from .records import PLAN_FILE, RELEASE

if TYPE_CHECKING:
    from .plan import Plan


def main() -> NoReturn:
    """Run the service whose plan is in the given directory, until its cluster ends."""
    directory, (job_id, started) = Path(sys.argv[1]), sys.argv[2:] or ("", "0")
    os.environ["XDG_STATE_HOME"] = str(directory.parents[2])  # a job may have another home, or none
    faulthandler.enable()
    for number in (signal.SIGHUP, signal.SIGUSR1):  # jobs would inherit SIG_IGN, but not a handler
        signal.signal(number, lambda *_: None)
    try:
        plan = _load_plan(directory)
    except ValueError as error:
        print(causes.Cause(causes.Kind.START_FAILED, str(error)).log_line(), file=sys.stderr)
        sys.exit(1)
    plan.record.job_id = job_id
    _add_site_environment(plan.record.environ)

    from distributed.compatibility import asyncio_run
    from distributed.config import get_loop_factory

    from ..dask_ext import transfers
    from .service import Service
    from .succession import HandOver, wait_for_turn

    transfers.lift_message_limit()
    tuning.collect_garbage_rarely()
    # This follows the import, or Dask would not install its own handler, which silence_logs= needs.
    logging.basicConfig(format="%(asctime)s - %(name)s - %(levelname)s - %(message)s")
    logging.getLogger("dask_drmaa").setLevel(logging.INFO)
    logging.captureWarnings(True)
    hand_over = HandOver([])
    if plan.is_successor:
        if not (turn := wait_for_turn(plan.record)):
            sys.exit("The cluster has ended before its scheduler could hand over to this job.")
        plan, hand_over = plan._replace(record=turn[0]), turn[1]
    service = Service(plan, int(started), hand_over)
    status = asyncio_run(service.run(), loop_factory=get_loop_factory())
    sys.stdout.flush()
    os._exit(status)  # a thread that a client has started here must not keep the job alive


def _load_plan(directory: Path) -> "Plan":
    """Apply the saved settings, and return the plan.

    The file is deleted, because it holds the scheduler's key and the jobs' environment.
    """
    try:
        release, *content = pickle.loads((directory / PLAN_FILE).read_bytes())
    except FileNotFoundError:
        raise ValueError(
            f"This host does not see {directory}. Set XDG_STATE_HOME to a directory that the nodes "
            "share."
        ) from None
    (directory / PLAN_FILE).unlink()
    if release != RELEASE:
        raise ValueError(f"It was made by dask_drmaa {release}, and this Python has {RELEASE}.")
    search_path, dask_settings, pickled = content
    modules.extend_path(*search_path)
    dask.config.update(dask.config.config, dask_settings)
    plan: Plan = pickle.loads(pickled)
    return plan


def _add_site_environment(saved: dict[str, str]) -> None:
    """Add the variables with which the launching process reached the batch system.

    A job may start with a bare environment. The saved ``PATH`` comes first, because its commands
    are known to work.
    """
    paths = [environ.get("PATH", os.defpath).split(os.pathsep) for environ in (saved, os.environ)]
    path = os.pathsep.join(dict.fromkeys(paths[0] + paths[1]))
    os.environ.update({**saved, **os.environ, "PATH": path})
