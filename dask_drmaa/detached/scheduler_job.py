"""Build the job that runs a detached cluster's scheduler."""

from dataclasses import replace

from ..backends import registry
from ..backends.requests import Site, Submission
from ..config.job import resolve
from ..config.options import INHERITED, ClusterOptions, JobOptions
from ..jobscript import script
from ..jobscript.builder import JobBuilder
from ..jobscript.files import ClusterFiles
from .plan import Plan
from .records import Record


def arguments(record: Record) -> list[str]:
    """Return the arguments with which a Python runs the record's service."""
    return ["-c", script.MAIN.format("detached"), str(record.directory)]


def keywords(options: ClusterOptions, worker_job: JobOptions) -> JobOptions:
    """Return the keywords of the scheduler's job. It inherits some from the workers' jobs."""
    inherited = {name: getattr(worker_job, name) for name in INHERITED}
    given = {
        "job_name": f"scheduler-{ClusterFiles(options).label}",
        **(options.scheduler_job or {}),
    }
    return JobOptions(**inherited, job_arrays=False).changed(given)


def prepare(plan: Plan, site: Site, files: ClusterFiles) -> Submission:
    """Write the script of a scheduler's job to these files, and return its submission."""
    dialect, job = registry.dialect_for(site), keywords(plan.options, plan.job)
    job = replace(job, job_extra_directives=dialect.signal_before_kill + job.job_extra_directives)
    spec = resolve(job, {"workingDirectory": plan.origin.directory})
    command = [*job.python, *arguments(plan.record)]
    prepared = JobBuilder(dialect, files, {}).build(spec, service=command)
    files.store(prepared.files)
    return Submission(prepared.template, 1, f"{files.tag.prefix}1", is_array=False)
