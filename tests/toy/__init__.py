"""A plug-in for a toy batch system, whose one command is ``toyq`` in this directory.

This is all that a package needs in order to add a batch system, together with an entry point:

    [project.entry-points."dask_drmaa.backends"]
    toy = "toy:SYSTEM"

The tests have that entry point in ``tests/toy-1.0.dist-info``.
"""

from dask_drmaa.backends.commands import check_output, run
from dask_drmaa.backends.dialect import Dialect
from dask_drmaa.backends.jobs import IdFormat, PollResult, Report, State
from dask_drmaa.backends.requests import Site
from dask_drmaa.backends.session import CommandSession
from dask_drmaa.backends.system import BatchSystem, Variables


class Toy(Dialect):
    """Options of ``toyq submit``. Job 1 of array 34 has the id ``34+1``."""

    id_format = IdFormat(r"(?P<array>\d+)\+(?P<task>\d+)")
    job_id = plain_job_id = "$TOY_JOB_ID"
    opens_logs = False
    cancel_command = "toyq cancel"

    def generate(self, job, given):
        yield f"-c {job.cores}"

    def template_options(self, submission):
        yield "-n", str(submission.count)
        yield "-N", submission.template["jobName"]


class ToySession(CommandSession):
    dialect_class = Toy
    no_answer = "cannot reach"
    refused = "illegal option"
    already_ended = "no such job"

    def __init__(self):
        check_output(
            "toyq", "list"
        )  # raises UnreachableError if the system cannot be used from here
        self.site = Site(backend="toy", dialect="toy", system="Toy 1.0", searchable=True)

    def run_submit(self, submission):
        options = "-t", submission.tag, *self.options(submission)
        return run("toyq", "submit", *options, submission.script)

    def submitted_ids(self, stdout, submission):
        return stdout.split()

    def poll(self, job_ids, tag):
        result = PollResult(reports={}, tags={})
        for line in check_output("toyq", "list").splitlines():
            job_id, status, job_tag, *_ = line.split()
            if tag.find(job_tag):
                result.tags[self.id_format.parse(job_id).array] = job_tag
                if status == "running":
                    result.reports[job_id] = Report(State.RUNNING)
                else:
                    result.reports[job_id] = Report(State.ENDED, exit_status=int(status))
        return result

    def cancel_targets(self, job_ids, whole_arrays):
        return job_ids


SYSTEM = BatchSystem(
    name="toy",
    title="Toy",
    dialect=Toy,
    session=ToySession,
    command="toyq",
    variables=Variables(in_job="TOY_JOB_ID", site=("TOY_SPOOL",)),
)
