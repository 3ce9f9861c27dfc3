"""Slurm. Generated options are spelt so that sbatch and slurm-drmaa read them alike."""

import math
import re
import shlex
from collections.abc import Iterator

from ...utils import units
from .. import launchers
from ..dialect import Dialect, Options, read_clock, unquoted, value
from ..requests import JobRequest, Submission

#: sbatch's options that have a keyword.
OF_SBATCH = {
    "partition": "queue",
    "time": "walltime",
    "cpus_per_task": "cores",
    "ntasks": "processes",
    "ntasks_per_node": "processes",
    "mem": "memory",
    "mem_per_cpu": "memory",
    "gres": "gpus",
    "gpus_per_node": "gpus",
    "output": "log_directory",
    "error": "log_directory",
    "export": "env",
}
_WITH_VALUE = ("qos", "constraint", "reservation", "nodelist", "exclude", "licenses", "comment",
               "dependency", "nice", "hint", "mail_type", "mail_user", "tmp")  # fmt: skip
#: Those that have none, as sbatch spells them.
NATIVE = {name: f"--{name.replace('_', '-')}=VALUE" for name in _WITH_VALUE}
NATIVE["exclusive"] = "--exclusive"


class Slurm(Dialect):
    drms_info = r"(?i)slurm"
    job_id = "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
    plain_job_id = "$SLURM_JOB_ID"
    log_id = "%A_$drmaa_incr_ph$"
    plain_log_id = "%j"
    log_index = "%a"
    directive = "#SBATCH"
    cancel_command = "scancel"
    launcher = launchers.Srun()
    granted_memory = (
        "${SLURM_MEM_PER_NODE:-$(( ${SLURM_MEM_PER_CPU:-0} * ${SLURM_CPUS_ON_NODE:-0}"
        " + ${SLURM_MEM_PER_GPU:-0} * ${SLURM_GPUS_ON_NODE:-0} ))}"
    )
    # These are Slurm's own sentences. What a site adds, such as "try again", says nothing.
    retryable = (
        r"Rate limit exceeded|(submissions|presently|temporarily) disabled|in standby mode"
        r"|not available \((inactive|down)|Partition in DOWN state|nodes are busy"
    )
    at_limit = (
        r"MaxSubmit|SubmitJobs?Limit|MaxJobCount|Unable to create job record|job queue full"
        r"|Resource temporarily unavailable|temporarily unable to accept"
    )
    too_large = r"Invalid job array specification"
    reserved = ("--array", "--clusters", "--wrap", "--wait")
    instead = {
        "--array": "Use scale(jobs=).",
        "--clusters": "Name the cluster in the variable SLURM_CLUSTERS.",
    }
    aliases = {
        "-A": "--account",
        "-D": "--chdir",
        "-J": "--job-name",
        "-M": "--clusters",
        "-N": "--nodes",
        "-W": "--wait",
        "-a": "--array",
        "-c": "--cpus-per-task",
        "-e": "--error",
        "-k": "--no-kill",
        "-n": "--ntasks",
        "-o": "--output",
        "-p": "--partition",
        "-t": "--time",
        "--requeue": "--no-requeue",
        # Slurm refuses a job that has two from one of these groups.
        "--cpus-per-gpu": "--cpus-per-task",
        **dict.fromkeys(["--mem-per-cpu", "--mem-per-gpu"], "--mem"),
        **dict.fromkeys(["-G", "--gpus", "--gpus-per-node", "--gpus-per-task"], "--gres gpu"),
    }
    attributes = {
        "--job-name": "jobName",
        "--output": "outputPath",
        "--error": "errorPath",
        "--chdir": "workingDirectory",
    }
    lists = {"--gres": ","}

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield "--no-requeue"
        if job.nodes > 1:
            yield f"--nodes={job.nodes}"
            yield "--ntasks-per-node=1"
            yield "--no-kill"  # when one of its nodes fails
        elif not given.keys() & {"--nodes", "--ntasks-per-node"}:
            yield "--ntasks=1"
        yield f"--cpus-per-task={job.cores}"
        if job.queue:
            yield f"--partition={job.queue}"
        if account := job.account_or_project:
            yield f"--account={account}"
        if job.walltime:
            yield f"--time={units.clock(math.ceil(job.walltime / 60) * 60)}"
        if job.memory:
            yield f"--mem={units.mebibytes(job.memory)}"
        if job.gpus:
            yield f"--gres=gpu:{job.gpus}"

    def template_options(self, submission: Submission) -> Iterator[tuple[str, ...]]:
        if submission.is_array:
            yield (f"--array=1-{submission.count}",)
        yield (f"--job-name={submission.template['jobName']}",)
        yield (f"--chdir={submission.template['workingDirectory']}",)
        yield (f"--output={submission.log_path('outputPath', self.log_index)}",)
        yield (f"--error={submission.log_path('errorPath', self.log_index)}",)
        if submission.held:
            yield ("--hold",)

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        text = value(options, "--time")
        # With one colon, slurm-drmaa reads H:M where sbatch reads M:S.
        if self.site.backend == "drmaa" and re.fullmatch(r"\d+:\d+", text):
            return read_clock(text, last_unit=60)
        return read_time(text)

    def memory(self, given: Options, job: JobRequest) -> int | None:
        if not (size := units.read_size(value(given, "--mem"), bare=units.MiB)):
            return None
        generated = "" if job.skips(f"--cpus-per-task={job.cores}") else str(job.cores)
        cpus = value(given, "--cpus-per-task") or generated
        times = {
            "--mem-per-cpu": int(cpus) if cpus.isdigit() else 1,
            "--mem-per-gpu": job.gpus or 1,
        }
        return size * times.get(given["--mem"].flag, 1)

    def spans_nodes(self, options: Options) -> bool:
        return value(options, "--nodes") not in ("", "1", "1-1")

    def granted_gpus(self, job: JobRequest) -> list[str]:
        return ["drmaa_gpus=${SLURM_JOB_GPUS:+${CUDA_VISIBLE_DEVICES-}}"]

    def can_find(self, native: str) -> bool:
        """The user's comment replaces our tag. Only sbatch's jobs also show their script."""
        return self.site.searchable and (self.site.backend != "drmaa" or "--comment" not in native)

    def split(self, line: str) -> list[str]:
        words: list[str] = []
        for word in shlex.split(line):
            joined = re.fullmatch(r"(--[\w-]+)=(.*)|(-[A-Za-z])(.+)", word, re.DOTALL)
            words += [part for part in joined.groups() if part is not None] if joined else [word]
        return words

    def items(self, flag: str, text: str) -> Iterator[tuple[str, str]]:
        return super().items(flag, re.sub(r"\bgres[:/]", "", text))

    def join(self, flag: str, items: list[str]) -> str:
        """slurm-drmaa passes --gres on as it is, without the prefix that sbatch adds."""
        release = re.search(r"\d\d\.\d\d", self.site.system)
        if self.site.backend != "drmaa" or not release or release[0] < "21.08":
            return super().join(flag, items)
        prefix = "gres:" if release[0] < "23.11" else "gres/"
        return super().join(flag, [prefix + item for item in items])

    def spell(self, flag: str, values: tuple[str, ...]) -> str:
        if flag.startswith("--") and values:
            return f"{flag}={self.quote(' '.join(values))}"
        return super().spell(flag, values)

    def quote(self, word: str) -> str:
        return unquoted(word) if self.site.backend == "drmaa" else shlex.quote(word)


def read_time(text: str) -> float | None:
    """Seconds in ``M``, ``[H:]M:S`` or ``D-H[:M[:S]]``. None for no limit."""
    days, _, rest = text.rpartition("-")
    colons = rest.count(":")
    if days.isdigit():
        return int(days) * 86400 + (read_clock(rest + ":00" * (2 - colons)) or 0) or None
    return read_clock(rest, last_unit=1 if colons else 60)
