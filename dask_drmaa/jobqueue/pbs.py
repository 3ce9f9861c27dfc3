"""dask-jobqueue's ``PBSCluster``."""

import math
import os
import re
from typing import Any

from ..backends.options import read_clock
from ..config import reference
from ..utils import checks, units
from .core import PARAMETERS, JobQueueCluster
from .core import missing_name as __getattr__  # noqa: F401
from .jobs import Job
from .settings import Settings, seconds, time_check


class PBSJob(Job):
    """The commands with which ``PBSCluster`` submits and cancels jobs."""

    submit_command, cancel_command, config_name = "qsub", "qdel", "pbs"


@reference.with_parameters(
    """
    queue : str, optional
        Queue to submit to.
    account : str, default ``$PBS_ACCOUNT``
        Account to charge.
    project : str, optional
        dask-jobqueue's deprecated name for ``account``.
    walltime : str, default "00:30:00"
        Time limit of each job. A bare number is seconds.
    resource_spec : str, default a ``select`` with ``cores`` and ``memory``
        Resources to request, as for ``qsub -l``.
    """,
    PARAMETERS,
)
class PBSCluster(JobQueueCluster):
    """Run Dask workers in PBS jobs, with dask-jobqueue's keywords and the same request.

    Defaults come from ``jobqueue.pbs`` in Dask's configuration. The manual lists what
    differs from dask-jobqueue.
    """

    job_cls = _usual_job_cls = PBSJob
    config_name = PBSJob.config_name
    _fixed = {"backend": "pbs"}
    _directive = "#PBS"
    _checks = {
        "queue": checks.word,
        "account": checks.word,
        "project": checks.word,
        "walltime": time_check(read_clock),
        "resource_spec": checks.argument,
    }

    def _request(self, settings: Settings, directives: list[str]) -> dict[str, Any]:
        count, unit = units.mebibytes(settings["memory"]), "MB"
        if count >= 10 * 1024:
            count, unit = math.ceil(count / 1024), "GB"
        select = f"select=1:ncpus={settings['cores']}:mem={count}{unit}"
        resources = settings.unless_skipped(settings["resource_spec"] or select, "#PBS -l {}")
        account = settings["account"] or os.environ.get("PBS_ACCOUNT") or settings["project"]
        walltime = settings.unless_skipped(settings["walltime"], "#PBS -l walltime={}")
        limit = walltime and seconds(walltime, read_clock)
        earlier = resources.split(",") if resources else []
        earlier += [f"walltime={units.hms(limit.total_seconds())}"] if limit else []
        ours = ["-l select=", "-l nodes=", "-l ncpus=", "-l ppn=", "-l mem="]
        return {
            "job_name": settings.unless_skipped(settings["job_name"], "#PBS -N {}"),
            "queue": settings.unless_skipped(settings["queue"], "#PBS -q {}"),
            "account": settings.unless_skipped(account, "#PBS -A {}"),
            "walltime": limit,
            "job_mem": f"{count}{unit[0]}iB",
            "resource_spec": settings["resource_spec"] and resources,
            "job_directives_skip": ours if settings["resource_spec"] or not resources else [],
            "job_extra_directives": _first_wins(settings, earlier, directives),
            "login_shell": True,  # PBS starts a submitted script from a login shell
        }


def _first_wins(settings: Settings, earlier: list[str], directives: list[str]) -> list[str]:
    """Return the directives, with each ``earlier`` request in place of any that contradicts it.

    In dask-jobqueue's script those requests come first, and PBS takes the first for a resource.
    """
    first = {item.partition("=")[0]: item for item in reversed(earlier)}
    lists = re.findall(r"(?<!\S)-l\s*(\S+)", "\n".join(directives))
    later = {item.partition("=")[0]: item for item in ",".join(lists).split(",")}
    overruled = [name for name in later if first.get(name, later[name]) != later[name]]
    settings.warnings += [
        f"As in dask-jobqueue, PBS takes {first[name]} and not the directive's {later[name]}. "
        f'For that one, give job_directives_skip=["{name}="].'
        for name in overruled
    ]
    for name in overruled:
        directives = [line.replace(later[name], first[name]) for line in directives]
    return directives
