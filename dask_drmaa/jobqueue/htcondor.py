"""dask-jobqueue's ``HTCondorCluster``."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..config import reference
from ..utils import checks, units
from .core import PARAMETERS, JobQueueCluster
from .core import missing_name as __getattr__  # noqa: F401
from .jobs import Job
from .settings import Settings, size

#: Options of condor_submit and condor_rm that do not affect what is requested or cancelled.
_WITHOUT_EFFECT = {"-verbose", "-terse", "-debug", "-unused", "-forcex"}
#: dask-jobqueue's name for each request in ``job_directives_skip``, and ours.
_SKIPPED = {
    "RequestCpus": "request_cpus",
    "RequestMemory": "request_memory",
    "RequestDisk": "request_disk",
}


class HTCondorJob(Job):
    """The commands with which ``HTCondorCluster`` submits and cancels jobs."""

    submit_command, cancel_command, config_name = "condor_submit", "condor_rm", "htcondor"


@reference.with_parameters(
    """
    disk : str or int
        Disk space of each job, such as ``"1GB"``. Required.
    submit_command_extra : list of str, optional
        Arguments of ``condor_submit``. Submit commands among them join the request, options that do
        not affect the jobs are dropped, and all others are refused.
    cancel_command_extra : list of str, optional
        Arguments of ``condor_rm``. They are checked in the same way, and are not used.
    """,
    PARAMETERS,
)
class HTCondorCluster(JobQueueCluster):
    """Run Dask workers in HTCondor jobs, with dask-jobqueue's keywords and the same request.

    Defaults come from ``jobqueue.htcondor`` in Dask's configuration. The manual lists what
    differs from dask-jobqueue.
    """

    job_cls = _usual_job_cls = HTCondorJob
    config_name = HTCondorJob.config_name
    _fixed = {"backend": "htcondor"}
    _directive = "\0"  # matches no line, since the prologue is not in the submit description
    _defaults = {}
    _checks = {
        "disk": size,
        "submit_command_extra": lambda value: tuple(_appended(checks.words(value))),
        "cancel_command_extra": lambda value: tuple(_appended(checks.words(value))),
    }

    def _request(self, settings: Settings, directives: list[str]) -> dict[str, Any]:
        if not settings["disk"]:
            raise ValueError('HTCondorCluster needs the disk space of a job, as in disk="1GB".')
        skipped = [_SKIPPED[name] for name in _SKIPPED if name in settings["job_directives_skip"]]
        disk = [] if "request_disk" in skipped else [f"request_disk = {settings['disk'] // 1024}KB"]
        native = [*disk, *directives, *(settings["submit_command_extra"] or ())]
        kept = [line for line in native if line.partition("=")[0].strip().lower() != "log"]
        if kept != native:
            settings.warnings.append(
                "The submit command log is left out: the cluster needs its own."
            )
        return {
            "job_name": settings["job_name"],
            "job_mem": settings["memory"] // units.MiB * units.MiB,
            "job_directives_skip": skipped,
            "job_extra_directives": kept,
        }


def _appended(arguments: Sequence[str]) -> Iterator[str]:
    """Yield the submit commands among the arguments of condor_submit. Raise for other options."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument in ("-a", "-append"):
            yield next(remaining, "")
        elif argument == "-batch-name":
            yield f"batch_name = {next(remaining, '')}"
        elif "=" in argument:
            yield argument
        elif argument not in _WITHOUT_EFFECT:
            raise ValueError(
                f"{argument} is not passed on. Name another schedd in the variable "
                "_CONDOR_SCHEDD_HOST, or set job_cls.submit_command or job_cls.cancel_command"
            )
