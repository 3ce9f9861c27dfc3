"""HTCondor's options, which are the lines of a submit description."""

import math
from collections.abc import Iterable, Iterator, Sequence

from ...utils import units
from ..dialect import Dialect
from ..jobs import IdFormat
from ..options import Option, Options, read_clock, value
from ..requests import JobRequest, Submission

_MEMORY_OF_CORE = 2048 * units.MiB
#: The minutes of each ``JobFlavour`` at CERN.
_FLAVOURS = {"espresso": 20, "microcentury": 60, "longlunch": 120, "workday": 480,
             "tomorrow": 1440, "testmatch": 4320, "nextweek": 10080}  # fmt: skip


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
    submit_command, cancel_command = "condor_submit", "condor_rm"
    granted_memory = '$(sed -n "s/^Memory = //p" "${_CONDOR_MACHINE_AD:-/dev/null}")'
    at_limit = r"MAX_JOBS_PER_OWNER|MAX_JOBS_SUBMITTED"
    too_large = r"MAX_JOBS_PER_SUBMISSION"
    # With the last three, an array's jobs would come into being only as others start.
    reserved = ("executable", "arguments", "log", "max_idle", "materialize_max_idle",
                "max_materialize")  # fmt: skip
    attributes = {"batch_name": "jobName", "output": "outputPath", "error": "errorPath"}
    aliases = {
        f"{prefix}request{name}": f"request_{name}"
        for prefix in ("", "my.")
        for name in ("cpus", "memory", "disk", "gpus")
    } | {"my.accountinggroup": "accounting_group"}
    extras = {"stream_output": "stream", "stream_error": "stream", "my.maxruntime": "MaxRuntime"}
    refusal_advice = {
        "/eos": "The submission names the log directory and the working directory. Move both out "
        'of /eos, with log_directory= and template={"workingDirectory": ...}. Or keep both there, '
        "and run 'module load lxbatch/eossubmit' before you start Python."
    }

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
        if job.walltime and "my.jobflavour" not in given:  # CERN would otherwise give 20 minutes
            yield f"MY.MaxRuntime = {math.ceil(job.walltime)}"
        # HTCondor's own defaults are the size of the job script, on which no Python runs.
        yield f"request_memory = {units.mebibytes(job.memory or _MEMORY_OF_CORE * job.cores)}MB"
        yield f"request_disk = {job.processes}GB"
        if job.gpus:
            yield f"request_gpus = {job.gpus}"
        yield "stream_output = true"
        yield "stream_error = true"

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
        names = "allowed_execute_duration", "my.maxruntime", "my.jobflavour"
        return time_limit(*(value(options, name) for name in names)) or job.walltime

    def memory(self, given: Options, job: JobRequest) -> int | None:
        # HTCondor's GB is binary.
        return units.read_size(value(given, "request_memory").rstrip("Bb"), bare=units.MiB)

    def spans_nodes(self, options: Options) -> bool:
        return value(options, "machine_count") not in ("", "1")

    def check_submit_command(self, command: Sequence[str]) -> None:
        for flag in {"-name", "-remote", "-pool", "-addr", "-spool"}.intersection(command):
            raise ValueError(
                f"The submit command cannot have {flag}, because the cluster would lose sight of "
                "its jobs or their logs. Name another schedd in the variable _CONDOR_SCHEDD_HOST."
            )

    def granted_gpus(self, job: JobRequest) -> list[str]:
        return ["drmaa_gpus=${_CONDOR_AssignedGPUs:+${CUDA_VISIBLE_DEVICES-}}"]

    def parse(self, line: str) -> Iterator[Option]:
        if not line.strip() or line.lstrip().startswith("#"):
            return
        name, equals, text = (part.strip() for part in line.partition("="))
        if not equals or len(name.split()) != 1 or text.endswith("\\"):
            raise ValueError("HTCondor takes lines of the form name = value")
        yield Option(self.key(name.lower().replace("+", "my."), text), name, (text,))

    def arguments(self, option: Option) -> tuple[str, ...]:
        return (self.spell(option),)

    def spell(self, option: Option) -> str:
        return f"{option.flag} = {option.value}"

    def render(self, options: Iterable[Option]) -> str:
        return "\n".join(map(self.spell, options))


def time_limit(allowed_duration: object, max_runtime: object, flavour: object) -> float | None:
    """Return the seconds after which HTCondor or the site's policy ends a job, if that is known.

    The arguments are ``AllowedExecuteDuration``, ``MaxRuntime`` and ``JobFlavour``. Each may be
    missing, or an expression.
    """
    by_flavour = 60 * _FLAVOURS.get(str(flavour).strip('"').lower(), 0)
    limits = read_clock(str(allowed_duration)), read_clock(str(max_runtime)) or by_flavour
    return min(filter(None, limits), default=None)
