"""PBS Pro and Torque, through pbs-drmaa. Written from its source, and not run."""

import re
from collections.abc import Iterator

from ... import units
from ..requests import JobRequest
from .base import Dialect, NativeRequest, Options, read_clock, setting, unquoted


class PBS(Dialect):
    job_id = "$PBS_JOBID"
    cancel_command = "qdel"
    # Its libraries fake an array with a loop, and lose the ids if that fails midway.
    has_arrays = False
    retryable = r"Could not connect|Connection refused|Queue is not enabled"
    at_limit = r"would exceed|Maximum number of jobs"
    reserved = ("-J", "-t")
    lists = {"-l": ","}

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield "-r n"
        if job.queue:
            yield f"-q {job.queue}"
        if account := job.account_or_project:
            yield f"-A {account}"
        if job.walltime:
            yield f"-l walltime={units.clock(job.walltime)}"

    def walltime(self, options: Options, job: JobRequest) -> float | None:
        return read_clock(setting(options, "-l walltime"))

    def memory(self, given: Options, job: JobRequest) -> int | None:
        match = re.search(r":mem=(\w+)", setting(given, "-l select"))
        # PBS's gb is binary.
        return units.read_size((match[1] if match else setting(given, "-l mem")).rstrip("Bb"))

    def spans_nodes(self, options: Options) -> bool:
        chunks = setting(options, "-l select") or setting(options, "-l nodes")
        return "+" in chunks or bool(re.match(r"([2-9]|\d\d+)(:|$)", chunks))

    def quote(self, word: str) -> str:
        return unquoted(word)


class PBSPro(PBS):
    drms_info = r"PBS Pro|OpenPBS"

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield from super().generate(job, given)
        # PBS Pro refuses a select statement beside any of the older ways to ask.
        if not given.keys() & {"-l nodes", "-l ncpus", "-l mem"}:
            memory = f":mem={units.mebibytes(job.memory)}mb" if job.memory else ""
            gpus = f":ngpus={job.gpus}" if job.gpus else ""
            yield f"-l select=1:ncpus={job.cores}{memory}{gpus}"


class Torque(PBS):
    drms_info = r"Torque"

    def generate(self, job: JobRequest, given: Options) -> Iterator[str]:
        yield from super().generate(job, given)
        yield f"-l nodes=1:ppn={job.cores}" + (f":gpus={job.gpus}" if job.gpus else "")
        if job.memory:
            yield f"-l mem={units.mebibytes(job.memory)}mb"

    def translate(self, job: JobRequest) -> NativeRequest:
        request = super().translate(job)
        if self.site.system == "Torque/PBS" and request.native != "-r n -l nodes=1:ppn=1":
            raise ValueError(
                "Torque's own libdrmaa silently ignores native options, so it cannot ask for "
                "cores, memory, walltime, GPUs, a queue or an account. Build pbs-drmaa, and "
                "point DRMAA_LIBRARY_PATH at it."
            )
        return request
