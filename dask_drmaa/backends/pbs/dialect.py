"""The options and launcher of PBS Pro, OpenPBS and Torque, through qsub or pbs-drmaa."""

import re
import shlex
from collections.abc import Iterator

from ...utils import units
from ..dialect import Dialect, NativeRequest, Options, read_clock, setting, unquoted
from ..jobs import IdFormat
from ..launchers import Launcher
from ..requests import JobRequest, Submission


class Pbsdsh(Launcher):
    """Addresses a host by its first line in the node file, which may list a host many times."""

    program = "pbsdsh"
    directory = '$(sed -n "s/^PBS_EXEC=//p" "${PBS_CONF_FILE:-/etc/pbs.conf}" 2>/dev/null)/bin'
    hosts = """awk '!seen[$0]++' "$PBS_NODEFILE\""""
    prefix = 'pbsdsh -n $(( $(grep -nxFm1 "$drmaa_host" "$PBS_NODEFILE" | cut -d: -f1) - 1 )) --'


class PBS(Dialect):
    """Options of every PBS. Job 1 of array ``34[].server`` has the id ``34[1].server``."""

    id_format = IdFormat(r"(?P<array>\d+)\[(?P<task>\d+)\](?P<server>.*)", "{array}[]{server}")
    job_id = plain_job_id = "$PBS_JOBID"
    # No log_id: PBS would write the logs only when the job ends.
    log_index = "^array_index^"
    index_placeholders = (log_index,)
    directive = "#PBS"
    remarks = (
        "-J 1-2:2 is an array of one job, for PBS refuses 1-1.",
        "The script opens its own logs, for PBS would deliver them only at the end.",
    )
    cancel_command = "qdel"
    launcher = Pbsdsh()
    retryable = r"Could not connect|Connection refused|Queue is not enabled"
    at_limit = r"would exceed|Maximum number of jobs"
    too_large = r"Array job exceeds"
    vague_refusal = r"rejected by (all|filter)"
    reserved = ("-J", "-t", "-I", "-z")
    instead = dict.fromkeys(["-J", "-t"], "Use scale(jobs=).")
    attributes = {"-N": "jobName", "-o": "outputPath", "-e": "errorPath"}
    lists = {"-l": ","}

    def uses_arrays(self, job: JobRequest) -> bool:
        # The libraries fake an array with a loop, and lose the ids if that fails midway.
        return job.job_arrays and self.site.backend != "drmaa"

    def template_options(self, submission: Submission) -> Iterator[tuple[str, ...]]:
        if submission.is_array:  # PBS refuses the range 1-1
            yield "-J", f"1-{submission.count}" if submission.count > 1 else "1-2:2"
        yield "-N", submission.template["jobName"]
        yield "-o", submission.log_path("outputPath", self.log_index)
        yield "-e", submission.log_path("errorPath", self.log_index)
        if submission.held:
            yield ("-h",)

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        if not self.uses_arrays(job):  # an array must be rerunnable
            yield "-r n"
        if job.queue:
            yield f"-q {job.queue}"
        if account := job.account_or_project:
            yield f"-A {account}"
        if job.walltime:
            yield f"-l walltime={units.hms(job.walltime)}"

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        return read_clock(setting(options, "-l walltime"))

    def memory(self, given: Options, job: JobRequest) -> int | None:
        match = re.search(r":mem=(\w+)", setting(given, "-l select"))
        # PBS's gb is binary. Outside a select statement, mem is for all nodes together.
        size = units.read_size((match[1] if match else setting(given, "-l mem")).rstrip("Bb"))
        return size if match or not size else size // job.nodes

    def spans_nodes(self, options: Options) -> bool:
        chunks = setting(options, "-l select") or setting(options, "-l nodes")
        return "+" in chunks or bool(re.match(r"([2-9]|\d\d+)(:|$)", chunks))

    def can_find(self, native: str) -> bool:
        # Through libdrmaa our tag is a variable, which the user's own -v replaces.
        replaced = self.site.backend == "drmaa" and "-v" in native.split()
        return self.site.searchable and not replaced

    def quote(self, word: str) -> str:
        return unquoted(word) if self.site.backend == "drmaa" else shlex.quote(word)


class PBSPro(PBS):
    """PBS Pro and OpenPBS, which take resources in a select statement."""

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield from super().generate(job, given)
        # PBS Pro refuses a select statement beside any of the older ways to ask.
        if not given.keys() & {"-l nodes", "-l ncpus", "-l mem"}:
            memory = f":mem={units.mebibytes(job.memory)}mb" if job.memory else ""
            gpus = f":ngpus={job.gpus}" if job.gpus else ""
            yield f"-l select={job.nodes}:ncpus={job.cores}{memory}{gpus}"
            if job.nodes > 1:
                yield "-l place=scatter"
        if job.nodes > 1 and self.site.backend != "drmaa":
            yield "-W tolerate_node_failures=all"


class Torque(PBS):
    """Torque, which takes resources as ``nodes=N:ppn=M``. No Torque has run this code."""

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield from super().generate(job, given)
        yield f"-l nodes={job.nodes}:ppn={job.cores}" + (f":gpus={job.gpus}" if job.gpus else "")
        if job.memory:
            yield f"-l mem={units.mebibytes(job.nodes * job.memory)}mb"

    def translate(self, job: JobRequest) -> NativeRequest:
        request = super().translate(job)
        if self.site.system == "Torque/PBS" and request.native != "-r n -l nodes=1:ppn=1":
            raise ValueError(
                "Torque's own libdrmaa silently ignores native options, so it cannot ask for "
                "cores, memory, walltime, GPUs, a queue or an account. Build pbs-drmaa, and "
                "point DRMAA_LIBRARY_PATH at it."
            )
        return request
