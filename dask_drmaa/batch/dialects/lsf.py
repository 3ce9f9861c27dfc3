"""IBM Spectrum LSF, through IBM's lsf-drmaa. Written from its source, and not run."""

import math
import re
from collections.abc import Iterator

from ... import units
from ..requests import JobRequest
from .base import Dialect, Options, read_clock, value


class LSF(Dialect):
    drms_info = r".*\bLSF\b"
    job_id = "${LSB_JOBID}[${LSB_JOBINDEX}]"
    # No log_id: LSF would write the logs only when the job ends.
    cancel_command = "bkill"
    retryable = r"LSF is down|Connection refused|queue has been closed"
    at_limit = r"Pending job threshold|enough job slots"
    too_large = r"array index too large"
    attributes = {"-J": "jobName", "-o": "outputPath", "-e": "errorPath"}
    # The library keeps only the last -R, so all of them are joined into one.
    lists = {"-R": " "}

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield f"-rn -n {job.cores}"
        yield "-R span[hosts=1]"
        if job.queue:
            yield f"-q {job.queue}"
        if account := job.account_or_project:
            yield f"-P {account}"
        if job.walltime:
            yield "-W {}:{:02}".format(*divmod(math.ceil(job.walltime / 60), 60))
        if job.memory:
            # With its unit stated, the site's LSF_UNIT_FOR_LIMITS does not matter.
            yield f"-R rusage[mem={units.mebibytes(job.memory)}MB/host]"
        if job.gpus:
            yield f"-R rusage[ngpus_physical={job.gpus}]"

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        return read_clock(value(options, "-W"), last_unit=60)

    def spans_nodes(self, options: Options) -> bool:
        tile = re.search(r"ptile=(\d+)", value(options, "-R span"))
        slots = value(options, "-n")
        return bool(tile and slots.isdigit() and int(slots) > int(tile[1]))

    def items(self, flag: str, text: str) -> Iterator[tuple[str, str]]:
        section = r"(\w+)\[([^\]]*)\]"
        if rest := re.sub(section, "", text).strip():
            yield "select", f"select[{rest}]"
        for name, body in re.findall(section, text):
            if name != "rusage":
                yield name, f"{name}[{body}]"
                continue
            for use in re.split("[:,]", body):
                yield f"rusage {use.partition('=')[0].strip()}", f"rusage[{use}]"

    def join(self, flag: str, items: list[str]) -> str:
        uses = [item[len("rusage[") : -1] for item in items if item.startswith("rusage[")]
        others = [item for item in items if not item.startswith("rusage[")]
        return " ".join(others + [f"rusage[{':'.join(uses)}]"] * bool(uses))
