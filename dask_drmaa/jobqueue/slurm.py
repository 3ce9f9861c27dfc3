"""dask-jobqueue's ``SLURMCluster``."""

import math
from typing import Any

from ..backends.slurm.dialect import read_time
from ..config import reference
from ..utils import checks, units
from .core import PARAMETERS, JobQueueCluster
from .core import missing_name as __getattr__  # noqa: F401
from .jobs import Job
from .settings import NO_LIMIT, Settings, seconds, time_check


class SLURMJob(Job):
    """The commands with which ``SLURMCluster`` submits and cancels jobs."""

    submit_command, cancel_command, config_name = "sbatch", "scancel", "slurm"


@reference.with_parameters(
    """
    queue : str, optional
        Partition to submit to.
    account : str, optional
        Account to charge.
    project : str, optional
        dask-jobqueue's deprecated name for ``account``.
    walltime : str, default "00:30:00"
        Time limit of each job, as for ``sbatch --time``. A bare number is minutes.
    job_cpu : int, default ``cores``
        CPUs to request for each job.
    job_mem : str, default ``memory``
        Memory to request for each job, as for ``sbatch --mem``.
    """,
    PARAMETERS,
)
class SLURMCluster(JobQueueCluster):
    """Run Dask workers in Slurm jobs, with dask-jobqueue's keywords and the same request.

    Defaults come from ``jobqueue.slurm`` in Dask's configuration. The manual lists what
    differs from dask-jobqueue.
    """

    job_cls = _usual_job_cls = SLURMJob
    config_name = SLURMJob.config_name
    _fixed = {"backend": "slurm"}
    _directive = "#SBATCH"
    # YAML turns an unquoted 30:00 into seconds, which Slurm would read as minutes.
    _quoted = ("account", "project", "queue", "walltime")
    _checks = {
        "queue": checks.word,
        "account": checks.word,
        "project": checks.word,
        "walltime": time_check(read_time),
        "job_cpu": checks.positive,
        "job_mem": lambda value: _check_memory(checks.text(value)),
    }

    def _request(self, settings: Settings, directives: list[str]) -> dict[str, Any]:
        cores, memory = settings["job_cpu"] or settings["cores"], settings["job_mem"]
        if memory is None:
            mebibytes = units.mebibytes(settings["memory"])
            memory = f"{math.ceil(mebibytes / 1024)}G" if mebibytes >= 1024 else f"{mebibytes}M"
        account = settings["account"] or settings["project"]
        walltime = settings.unless_skipped(settings["walltime"], "#SBATCH -t {}")
        lines = {
            "--ntasks=": "#SBATCH -n 1",
            "--cpus-per-task=": f"#SBATCH --cpus-per-task={cores}",
            "--mem=": f"#SBATCH --mem={memory}",
        }
        skipped = [ours for ours, theirs in lines.items() if settings.skips(theirs)]
        several_nodes = str(settings.others.get("nodes") or 1) != "1"
        # No keyword of ours asks for one task whatever other options say, for all of a node's
        # memory, or for unlimited time.
        needed = {
            "--ntasks=1": "--ntasks=" not in skipped and not several_nodes,
            "--mem=0": _read_memory(memory) == 0 and "--mem=" not in skipped,
            "--time=0": str(walltime).lower() in NO_LIMIT,
        }
        native = [option for option, is_needed in needed.items() if is_needed]
        return {
            "job_name": settings.unless_skipped(settings["job_name"], "#SBATCH -J {}"),
            "queue": settings.unless_skipped(settings["queue"], "#SBATCH -p {}"),
            "account": settings.unless_skipped(account, "#SBATCH -A {}"),
            "walltime": walltime and seconds(walltime, read_time),
            "job_cpu": cores,
            "job_mem": _read_memory(memory) or settings["memory"],
            "job_directives_skip": skipped,
            "job_extra_directives": [*native, *directives],
        }


def _read_memory(text: str) -> int | None:
    """Return the bytes that sbatch reads: a bare number is MiB, and GB is binary."""
    return units.read_size(text.strip().rstrip("Bb"), bare=units.MiB)


def _check_memory(text: str) -> str:
    if _read_memory(text) is None:
        raise ValueError('write it as for sbatch --mem, such as "8G" or "8000"')
    return text
