"""HTCondor's options, which are the lines of a submit description."""

import math
from collections.abc import Iterable, Iterator

from ...utils import units
from ..dialect import Dialect, Option, Options, read_clock, value
from ..jobs import IdFormat
from ..requests import JobRequest, Submission

_MEMORY_OF_CORE = 2048 * units.MiB


class HTCondor(Dialect):
    """Submit commands. The first job of array 34 has the id ``34.0``, and so does a plain job."""

    id_format = IdFormat(r"(?P<array>\d+)\.(?P<task>\d+)")
    job_id = plain_job_id = "$1"
    log_id = plain_log_id = "$(ClusterId).$(ProcId)"
    log_index = "$(ProcId)"
    array_placeholders = ("$(ClusterId)", "$(Cluster)")
    index_placeholders = (log_index, "$(Process)")
    plain_jobs_have_index = True
    plain_path = r"""[^$"'\\\x00-\x1f]+"""
    transfers_files = True
    cancel_command = "condor_rm"
    granted_memory = '$(sed -n "s/^Memory = //p" "${_CONDOR_MACHINE_AD:-/dev/null}")'
    at_limit = r"MAX_JOBS_PER_OWNER|MAX_JOBS_SUBMITTED"
    too_large = r"MAX_JOBS_PER_SUBMISSION"
    # With the last three, an array's jobs would come into being only as others start.
    reserved = ("executable", "arguments", "log", "max_idle", "materialize_max_idle",
                "max_materialize")  # fmt: skip
    attributes = {"batch_name": "jobName", "output": "outputPath", "error": "errorPath"}
    aliases = {f"request{name}": f"request_{name}" for name in ("cpus", "memory", "disk", "gpus")}

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        if job.nodes > 1:
            raise ValueError(
                f"Bad nodes={job.nodes}: HTCondor has no launcher that starts a job on further "
                "nodes. Leave it out, and scale to more jobs."
            )
        if job.queue:
            raise ValueError(
                f"Bad queue={job.queue!r}: HTCondor has no queues. Choose machines with "
                "job_extra_directives={'requirements': ...}."
            )
        yield f"request_cpus = {job.cores}"
        if account := job.account_or_project:
            yield f"accounting_group = {account}"
        if job.walltime:
            yield f"allowed_execute_duration = {math.ceil(job.walltime)}"
        # HTCondor's own defaults are the size of the job script, on which no Python runs.
        yield f"request_memory = {units.mebibytes(job.memory or _MEMORY_OF_CORE * job.cores)}"
        yield f"request_disk = {job.processes}GB"
        if job.gpus:
            yield f"request_gpus = {job.gpus}"

    def template_options(self, submission: Submission) -> Iterator[tuple[str, ...]]:
        yield "batch_name", submission.template["jobName"]
        yield "initialdir", submission.template["workingDirectory"]
        yield "output", submission.log_path("outputPath", self.log_index)
        yield "error", submission.log_path("errorPath", self.log_index)
        if submission.held:
            yield "hold", "true"

    def show(self, words: tuple[str, ...]) -> str:
        return " = ".join(words)

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        return read_clock(value(options, "allowed_execute_duration")) or job.walltime

    def memory(self, given: Options, job: JobRequest) -> int | None:
        # HTCondor's GB is binary.
        return units.read_size(value(given, "request_memory").rstrip("Bb"), bare=units.MiB)

    def spans_nodes(self, options: Options) -> bool:
        return value(options, "machine_count") not in ("", "1")

    def granted_gpus(self, job: JobRequest) -> list[str]:
        return ["drmaa_gpus=${_CONDOR_AssignedGPUs:+${CUDA_VISIBLE_DEVICES-}}"]

    def parse(self, line: str) -> Iterator[Option]:
        if not line.strip():
            return
        name, equals, text = (part.strip() for part in line.partition("="))
        if not equals or len(name.split()) != 1 or text.endswith("\\"):
            raise ValueError("HTCondor takes lines of the form name = value")
        yield Option(self.aliases.get(name.lower(), name.lower()), name, (text,))

    def arguments(self, option: Option) -> tuple[str, ...]:
        return (self.spell(option),)

    def spell(self, option: Option) -> str:
        return f"{option.flag} = {option.value}"

    def render(self, options: Iterable[Option]) -> str:
        return "\n".join(map(self.spell, options))
