"""Build and submit the job that runs a detached cluster's scheduler."""

from dataclasses import replace

from ..backends import registry
from ..backends.keeper.client import KeeperClient
from ..backends.requests import Site
from ..config.job import resolve
from ..config.options import INHERITED, ClusterOptions, JobOptions
from ..errors import SubmissionError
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


class SchedulerJob:
    """The job of a scheduler. Making one writes its script to ``files``."""

    def __init__(self, plan: Plan, site: Site, files: ClusterFiles) -> None:
        dialect, job = registry.dialect_for(site), keywords(plan.options, plan.job)
        directives = dialect.signal_before_kill + job.job_extra_directives
        template = {
            "workingDirectory": plan.origin.directory,
            "submitCommand": plan.options.template.get("submitCommand"),
        }
        self._spec = resolve(replace(job, job_extra_directives=directives), template)
        self._command = [*job.python, *arguments(plan.record)]
        self._builder = JobBuilder(dialect, files, {})
        self._prepared = self._builder.build(self._spec, service=self._command)
        files.store(self._prepared.files)
        self.name: str = self._prepared.submission(1, "").template["jobName"]

    async def submit(self, keeper: KeeperClient) -> str:
        """Submit the job, without any options of ours that the site refuses. Return its id."""
        builder, job = self._builder, self._prepared
        while True:
            try:
                [job_id] = await keeper.call(
                    "submit", job.submission(1, f"{builder.files.tag.prefix}1")
                )
            except SubmissionError as refusal:
                if refusal.may_have_arrived or not builder.leave_out_refused(job.request, refusal):
                    raise
                job = builder.build(self._spec, service=self._command)
            else:
                return str(job_id)
