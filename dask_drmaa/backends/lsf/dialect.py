"""LSF's options and launcher, through bsub or lsf-drmaa."""

import math
import re
import shlex
from collections.abc import Iterator

from ...utils import units
from ..dialect import Dialect
from ..jobs import IdFormat
from ..launchers import Launcher
from ..options import Options, quote_without_escapes, read_clock, value
from ..requests import JobRequest, Submission
from . import resource_strings


class Blaunch(Launcher):
    """Starts a task on another host of a parallel job."""

    program = "blaunch"
    passes_environment = True
    directory = "${LSF_BINDIR:-/usr/bin}"
    hosts = """printf '%s %s\\n' $LSB_MCPU_HOSTS | awk '!seen[$1]++ { print $1 }'"""
    prefix = 'blaunch -no-shell -z "$drmaa_host"'


class LSF(Dialect):
    """Options of bsub. Job 1 of array 34 has the id ``34[1]``.

    ``Site.config`` is the number of bytes in the site's unit for memory, if that is known.
    """

    id_format = IdFormat(r"(?P<array>\d+)\[(?P<task>\d+)\]")
    job_id = "${LSB_JOBID}[${LSB_JOBINDEX}]"
    plain_job_id = "$LSB_JOBID"
    # No log_id: LSF would write the logs only when the job ends.
    log_index = "%I"
    array_placeholders, index_placeholders = ("%J",), (log_index,)
    directive = "#BSUB"
    submit_command, cancel_command = "bsub", "bkill"
    launcher = Blaunch()
    retryable = r"LSF is down|Connection refused|queue has been closed"
    at_limit = r"Pending job threshold|enough job slots"
    too_large = r"array index too large"
    reserved = ("-I", "-Ip", "-Is", "-K")  # bsub would wait for the job
    aliases = {"-r": "-rn", "-oo": "-o", "-eo": "-e", "-gpu -": "-gpu num"}
    attributes = {
        "-J": "jobName",
        "-o": "outputPath",
        "-e": "errorPath",
        "-cwd": "workingDirectory",
    }
    # The library keeps only the last -R, so all of them are joined into one.
    lists = {"-R": " ", "-gpu": ":"}
    single_lists = ("-gpu",)
    repeatable = ("-R select", "-R order", "-R same", "-f")
    extras = {"-rn": r"re-?run|(?<!\S)-rn\b", "-Jd": r"job description|-Jd\b"}
    tag_flag = "-Jd"
    attached = r"(-[PqR])(.+)|(-[MnW])(\d.*)"

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield "-rn"
        yield f"-n {job.nodes * job.cores}"
        yield from self._resources(job, given)
        if job.queue:
            yield f"-q {job.queue}"
        if account := job.account_or_project:
            yield f"-P {account}"
        if job.walltime:
            yield "-W {}:{:02}".format(*divmod(math.ceil(job.walltime / 60), 60))
        if job.memory and self.site.backend != "drmaa":  # the library knows no units for this
            yield f"-M {self._size(job.memory)}"

    def _resources(self, job: JobRequest, given: Options) -> Iterator[str]:
        """Yield the options for the job's hosts, and for its memory and GPUs on each."""
        own = " ".join(option.value for option in given.values() if option.flag == "-R")
        lines = [f"-R span[ptile={job.cores}]" if job.nodes > 1 else "-R span[hosts=1]"]
        if job.memory and not re.search(r"\bmem=(?!=)", own):
            lines.append(f"-R rusage[mem={self._size(job.memory)}/host]")
        if job.gpus and not re.search(r"\bngpus\w*=(?!=)", own):
            has_gpu_option = any(option.flag == "-gpu" for option in given.values())
            usage = f"-R rusage[ngpus_physical={job.gpus}]"
            lines.append(f"-gpu num={job.gpus}" if has_gpu_option else usage)
        for line in lines:
            if f"-R {resource_strings.COMPOUND}" not in given or line.startswith("-gpu"):
                yield line
            elif "rusage" in line and not job.skips(line):
                raise ValueError(
                    f"LSF takes no other -R beside one with braces, so {line} cannot be added. "
                    'Write it inside the braces, or give job_directives_skip=["rusage"].'
                )

    def _size(self, size: int) -> str:
        """Write a size in the site's unit, which submission filters expect, or else in MB."""
        unit = self.site.config
        if unit and unit <= 1024 * units.MiB:
            return str(math.ceil(size / unit))
        return f"{units.mebibytes(size)}MB"

    def template_options(self, submission: Submission) -> Iterator[tuple[str, ...]]:
        indices = f"[1-{submission.count}]" if submission.is_array else ""
        yield "-J", submission.template["jobName"] + indices
        yield "-cwd", submission.template["workingDirectory"]
        yield "-o", submission.log_path("outputPath", self.log_index)
        yield "-e", submission.log_path("errorPath", self.log_index)
        if submission.held:
            yield ("-H",)

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        return read_clock(value(options, "-W"), last_unit=60)

    def memory(self, given: Options, job: JobRequest) -> int | None:
        # Sites differ in whether rusage counts for each slot, so only -M is read.
        text = value(given, "-M").rstrip("Bb!")  # LSF's GB is binary
        if text.isdigit() and not self.site.config:
            return None
        return units.read_size(text, bare=self.site.config or 1)

    def spans_nodes(self, options: Options) -> bool:
        tile = re.search(r"ptile=(\d+)", value(options, "-R span"))
        slots = value(options, "-n")
        return bool(tile and slots.isdigit() and int(slots) > int(tile[1]))

    def items(self, flag: str, text: str) -> Iterator[tuple[str, str]]:
        return resource_strings.split(text) if flag == "-R" else super().items(flag, text)

    def join(self, flag: str, items: list[str]) -> str:
        return resource_strings.join(items) if flag == "-R" else super().join(flag, items)

    def quote(self, word: str) -> str:
        return quote_without_escapes(word) if self.site.backend == "drmaa" else shlex.quote(word)
