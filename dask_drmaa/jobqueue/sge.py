"""dask-jobqueue's ``SGECluster``. Unlike that one, it reserves the cores and the memory."""

from typing import Any

from ..backends.dialect import read_clock
from ..utils import checks
from .core import JobQueueCluster, without_comments
from .core import missing_name as __getattr__  # noqa: F401
from .settings import Settings, seconds, time_check


class SGECluster(JobQueueCluster):
    """Workers in Grid Engine jobs, with dask-jobqueue's keywords. See docs/switching.md."""

    config_name = "sge"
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
            # These also reach what only we ask for, such as -pe.
            "job_directives_skip": settings["job_directives_skip"],
            "job_extra_directives": without_comments(directives),
            "login_shell": True,  # as installed, Grid Engine starts a submitted script in one
        }


def _resource_spec(settings: Settings, walltime: str | None) -> str | None:
    """``walltime`` follows it in dask-jobqueue's script, and so replaces an h_rt there."""
    items = (settings.unless_skipped(settings["resource_spec"], "#$ -l {}") or "").split(",")
    kept = [item for item in items if not walltime or item.partition("=")[0].strip() != "h_rt"]
    if kept != items:
        settings.warnings.append(
            f"As in dask-jobqueue, walltime={walltime!r} replaces the h_rt in resource_spec. "
            "Give the time limit as walltime=."
        )
    return ",".join(kept) or None
