"""dask-jobqueue's ``SGECluster``."""

from typing import Any

from ..backends.options import read_clock
from ..config import reference
from ..utils import checks
from .core import PARAMETERS, JobQueueCluster
from .core import missing_name as __getattr__  # noqa: F401
from .jobs import Job
from .settings import Settings, seconds, time_check


class SGEJob(Job):
    """The commands with which ``SGECluster`` submits and cancels jobs."""

    submit_command, cancel_command, config_name = "qsub", "qdel", "sge"


@reference.with_parameters(
    """
    queue : str, optional
        Queue to submit to.
    project : str, optional
        Project of the jobs, as for ``qsub -P``.
    walltime : str, default "00:30:00"
        Time limit of each job, requested as ``h_rt``. A bare number is seconds.
    resource_spec : str, optional
        Further resources to request, as for ``qsub -l``.
    """,
    PARAMETERS,
)
class SGECluster(JobQueueCluster):
    """Run Dask workers in Grid Engine jobs, with dask-jobqueue's keywords.

    Unlike dask-jobqueue's class, this one also reserves the cores and the memory.

    Defaults come from ``jobqueue.sge`` in Dask's configuration. The manual lists what
    differs from dask-jobqueue.
    """

    job_cls = _usual_job_cls = SGEJob
    config_name = SGEJob.config_name
    _fixed = {"backend": "drmaa", "dialect": "gridengine"}
    _directive = "#$"
    _checks = {
        "queue": checks.word,
        "project": checks.word,
        "walltime": time_check(read_clock),
        "resource_spec": checks.argument,
    }

    def _request(self, settings: Settings, directives: list[str]) -> dict[str, Any]:
        walltime = settings.unless_skipped(settings["walltime"], "#$ -l h_rt={}")
        return {
            "job_name": settings.unless_skipped(settings["job_name"], "#$ -N {}"),
            "queue": settings.unless_skipped(settings["queue"], "#$ -q {}"),
            "project": settings.unless_skipped(settings["project"], "#$ -P {}"),
            "walltime": walltime and seconds(walltime, read_clock),
            "job_mem": settings["memory"],
            "resource_spec": _resource_spec(settings, walltime),
            # The texts also apply to options that dask-jobqueue does not write, such as -pe.
            "job_directives_skip": settings["job_directives_skip"],
            "job_extra_directives": directives,
            "login_shell": True,  # by default, Grid Engine starts a script in a login shell
        }


def _resource_spec(settings: Settings, walltime: str | None) -> str | None:
    """Return ``resource_spec``, without its h_rt if there is a walltime.

    In dask-jobqueue's script the walltime comes after ``resource_spec``, and so wins.
    """
    items = (settings.unless_skipped(settings["resource_spec"], "#$ -l {}") or "").split(",")
    kept = [item for item in items if not walltime or item.partition("=")[0].strip() != "h_rt"]
    if kept != items:
        settings.warnings.append(
            f"As in dask-jobqueue, walltime={walltime!r} replaces the h_rt in resource_spec. "
            "Give the time limit as walltime=."
        )
    return ",".join(kept) or None
