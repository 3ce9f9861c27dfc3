"""dask-jobqueue's ``HTCondorCluster``."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..utils import checks, units
from .core import JobQueueCluster
from .core import missing_name as __getattr__  # noqa: F401
from .settings import Settings, size

#: Options of condor_submit and condor_rm that change nothing of what is booked or cancelled.
_WITHOUT_EFFECT = {"-verbose", "-terse", "-debug", "-unused", "-forcex"}
_SKIPPED = {
    "RequestCpus": "request_cpus",
    "RequestMemory": "request_memory",
    "RequestDisk": "request_disk",
}


class HTCondorCluster(JobQueueCluster):
    """Workers in HTCondor jobs, booked as by dask-jobqueue. See docs/switching.md."""

    config_name = "htcondor"
    _fixed = {"backend": "htcondor"}
    _directive = "\0"  # its prologue is no part of the submit description
    _defaults = {}
    _checks = {
        "disk": size,
        "submit_command_extra": lambda value: tuple(_appended(checks.words(value))),
        "cancel_command_extra": lambda value: tuple(_appended(checks.words(value))),
    }

    def _request(self, settings: Settings, directives: list[str]) -> dict[str, Any]:
        if not settings["disk"]:
            raise ValueError('HTCondorCluster needs the disk space of a job, as in disk="1GB".')
        skipped = [ours for it, ours in _SKIPPED.items() if it in settings["job_directives_skip"]]
        disk = [f"request_disk = {settings['disk'] // 1024}"] * ("request_disk" not in skipped)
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
    """The submit commands among the arguments of condor_submit."""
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
                "_CONDOR_SCHEDD_HOST, or put a wrapper for the command on the PATH"
            )
