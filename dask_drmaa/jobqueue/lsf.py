"""dask-jobqueue's ``LSFCluster``."""

import math
from typing import Any

from ..backends.lsf.session import memory_unit
from ..backends.options import read_clock
from ..config import reference
from ..utils import checks
from .core import PARAMETERS, JobQueueCluster
from .core import missing_name as __getattr__  # noqa: F401
from .jobs import Job
from .settings import Settings, seconds, size, time_check


def _read_time(text: str) -> float | None:
    """Return the seconds in a time of the form ``[hours:]minutes``, or None for another form."""
    return read_clock(text, last_unit=60) if text.count(":") < 2 else None


def _unit(value: Any) -> int:
    """Return the bytes in a unit such as "mb"."""
    if not (letter := checks.text(value)[:1].lower()) or letter not in "kmgt":
        raise ValueError('give "kb", "mb", "gb" or "tb"')
    return int(1024 ** ("kmgt".index(letter) + 1))


class LSFJob(Job):
    """The commands with which ``LSFCluster`` submits and cancels jobs."""

    submit_command, cancel_command, config_name = "bsub", "bkill", "lsf"


@reference.with_parameters(
    """
    queue : str, optional
        Queue to submit to.
    project : str, optional
        Project of the jobs, as for ``bsub -P``.
    walltime : str, default "00:30"
        Time limit of each job, as ``[hours:]minutes``.
    ncpus : int, default ``cores``
        CPUs to request for each job.
    mem : int or str, default ``memory``
        Memory limit of each job, in bytes or with a unit.
    lsf_units : str, default the site's unit
        The unit in which LSF reads a memory limit: "kb", "mb", "gb" or "tb".
    use_stdin : bool, optional
        Accepted but without effect. Only a ``submit_command`` of your own gets a script, on stdin.
    """,
    PARAMETERS,
)
class LSFCluster(JobQueueCluster):
    """Run Dask workers in LSF jobs, with dask-jobqueue's keywords and the same request.

    Defaults come from ``jobqueue.lsf`` in Dask's configuration. The manual lists what
    differs from dask-jobqueue.
    """

    job_cls = _usual_job_cls = LSFJob
    config_name = LSFJob.config_name
    _fixed = {"backend": "lsf"}
    _directive = "#BSUB"
    _defaults = {"walltime": "00:30"}
    _checks = {
        "queue": checks.word,
        "project": checks.word,
        "walltime": time_check(_read_time),
        "ncpus": checks.positive,
        "mem": size,
        "lsf_units": _unit,
        "use_stdin": checks.flag,
    }

    def _request(self, settings: Settings, directives: list[str]) -> dict[str, Any]:
        cores = settings["ncpus"] or settings["cores"]
        # dask-jobqueue divides by powers of 1000, and LSF multiplies by powers of 1024.
        unit = settings["lsf_units"] or memory_unit() or 1024
        limit = math.ceil(
            (settings["mem"] or settings["memory"]) / 1000 ** round(math.log(unit, 1024))
        )
        walltime = settings.unless_skipped(settings["walltime"], "#BSUB -W {}")
        lines = {
            "-n ": f"#BSUB -n {cores}",
            "span[": '#BSUB -R "span[hosts=1]"',
            "-M ": f"#BSUB -M {limit}",
        }
        skipped = [ours for ours, theirs in lines.items() if settings.skips(theirs)]
        return {
            "job_name": settings.unless_skipped(settings["job_name"], "#BSUB -J {}"),
            "queue": settings.unless_skipped(settings["queue"], "#BSUB -q {}"),
            "project": settings.unless_skipped(settings["project"], '#BSUB -P "{}"'),
            "walltime": walltime and seconds(walltime, _read_time),
            "job_cpu": cores,
            "job_mem": limit * unit,
            "job_directives_skip": ["rusage[mem=", *skipped],
            "job_extra_directives": directives,
        }
