"""The options and launcher of PBS Pro, OpenPBS and Torque, through qsub or pbs-drmaa."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ...utils import units
from ..dialect import Dialect
from ..jobs import IdFormat
from ..launchers import Launcher
from ..options import NativeRequest, Option, Options, read_clock, setting, unquoted
from ..requests import JobRequest, Submission

#: Resources that PBS Pro refuses beside a select statement.
_BEFORE_SELECT = ("nodes", "ncpus", "mem", "ngpus", "vmem", "host", "vnode", "arch", "mpiprocs",
                  "ompthreads")  # fmt: skip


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
    submit_command, cancel_command = "qsub", "qdel"
    launcher = Pbsdsh()
    retryable = r"Could not connect|Connection refused|Queue is not enabled"
    at_limit = r"would exceed|Maximum number of jobs"
    too_large = r"Array job exceeds"
    vague_refusal = r"rejected by (all|filter)"
    reserved = ("-J", "-t", "-I", "-z", "-W block")
    instead = dict.fromkeys(["-J", "-t"], "Use scale(jobs=).")
    attributes = {"-N": "jobName", "-o": "outputPath", "-e": "errorPath"}
    lists = {"-l": ","}
    extras = {
        "-r": r"re-?run|(?<!\S)-r\b",
        "-W tolerate_node_failures": "tolerate|Undefined attribute",  # it came with PBS 19
    }
    attached = r"(-[AaceJjklMmNoPpqRrSuvW])(.+)"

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
        if job.walltime:
            yield f"-l walltime={units.hms(job.walltime)}"

    def read(self, lines: Sequence[str]) -> list[Option]:
        # In a script the first request for a resource counts, and on the command line the last.
        options = super().read(lines)
        first = {option.key: option for option in reversed(options)}
        return [option for option in options if option.flag != "-l" or option is first[option.key]]

    def warnings(self, given: Options, job: JobRequest) -> Iterator[str]:
        for source in job.option_sources:
            lines = "\n".join(source).splitlines()
            kept = self.read(lines)
            for option in (it for it in super().read(lines) if it not in kept):
                yield (
                    f"-l {option.value} has no effect, because PBS takes the first request for a "
                    "resource. Leave out one of them."
                )

    def key(self, flag: str, text: str) -> str:
        return f"-W {text.partition('=')[0]}" if flag == "-W" else flag

    def items(self, flag: str, text: str) -> Iterator[tuple[str, str]]:
        for item in re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*"|['"])+""", text):
            yield item.strip().partition("=")[0], item.strip()

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        return read_clock(setting(options, "-l walltime"))

    def memory(self, given: Options, job: JobRequest) -> int | None:
        match = re.search(r"\bmem=(\w+)", setting(given, "-l select"))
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
    """PBS Pro and OpenPBS, which take resources in a select statement or for the whole job."""

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield from super().generate(job, given)
        if account := job.account or job.project:
            yield f"-A {account}"
        if job.account and job.project:
            yield f"-P {job.project}"
        if "-l select" in given or not any(f"-l {name}" in given for name in _BEFORE_SELECT):
            yield f"-l select={job.nodes}:{':'.join(_resources(job, 1))}"
            if job.nodes > 1:
                yield "-l place=scatter"
        else:
            for resource in _resources(job, job.nodes):
                if not ("-l nodes" in given and _is_in_nodes(resource, setting(given, "-l nodes"))):
                    yield f"-l {resource}"
        if job.nodes > 1 and self.site.backend != "drmaa":
            yield "-W tolerate_node_failures=all"

    def complete(self, option: Option, job: JobRequest) -> Option:
        if option.key == "-l select":
            return _complete_chunks(option, job, _resources(job, 1))
        if option.key == "-l nodes" and "ncpus=" not in option.value:
            return _complete_chunks(option, job, [f"ppn={job.cores}"])
        is_arranged = re.search(r"[=:](free|pack|v?scatter)\b", option.value)
        if option.key == "-l place" and job.nodes > 1 and not is_arranged:
            return replace(option, values=(option.value.replace("=", "=scatter:", 1),))
        return option


def _resources(job: JobRequest, nodes: int) -> list[str]:
    """Return PBS Pro's requests for the cores, memory and GPUs of so many of the job's nodes."""
    memory = [f"mem={units.mebibytes(nodes * job.memory)}mb"] if job.memory else []
    gpus = [f"ngpus={nodes * job.gpus}"] if job.gpus else []
    return [f"ncpus={nodes * job.cores}", *memory, *gpus]


def _is_in_nodes(resource: str, nodes: str) -> bool:
    """Return whether the value of ``-l nodes`` asks for this resource. It always has the cores."""
    name = resource.partition("=")[0]
    return name == "ncpus" or bool(re.search(f":{name.replace('ngpus', 'n?gpus')}=", nodes))


def _complete_chunks(option: Option, job: JobRequest, resources: list[str]) -> Option:
    """Add to each chunk of ``select=`` or ``nodes=`` those ``resources`` that it does not name."""
    name, _, text = option.value.partition("=")
    if job.nodes > 1 and "+" not in text and re.match(r"\w+=", text):
        text = f"{job.nodes}:{text}"
    wanted = {it.partition("=")[0]: it for it in resources if not job.skips(f"-l {it}")}
    chunks = [
        ":".join([chunk, *(wanted[it] for it in wanted if f":{it}=" not in f":{chunk}")])
        for chunk in text.split("+")
    ]
    return replace(option, values=(f"{name}={'+'.join(chunks)}",))


class Torque(PBS):
    """Torque, which takes resources as ``nodes=N:ppn=M``. No Torque has run this code."""

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield from super().generate(job, given)
        if account := job.account_or_project:
            yield f"-A {account}"
        yield f"-l nodes={job.nodes}:{':'.join(self._of_node(job))}"
        if job.memory:
            yield f"-l mem={units.mebibytes(job.nodes * job.memory)}mb"

    def complete(self, option: Option, job: JobRequest) -> Option:
        is_nodes = option.key == "-l nodes"
        return _complete_chunks(option, job, self._of_node(job)) if is_nodes else option

    @staticmethod
    def _of_node(job: JobRequest) -> list[str]:
        return [f"ppn={job.cores}", *([f"gpus={job.gpus}"] if job.gpus else [])]

    def translate(self, job: JobRequest, refused: Collection[str] = ()) -> NativeRequest:
        request = super().translate(job, refused)
        if self.site.system == "Torque/PBS" and request.native != "-r n -l nodes=1:ppn=1":
            raise ValueError(
                "Torque's own libdrmaa silently ignores native options, so it cannot ask for "
                "cores, memory, walltime, GPUs, a queue or an account. Build pbs-drmaa, and "
                "point DRMAA_LIBRARY_PATH at it."
            )
        return request
